"""Where a driver of release 0.1 looks for an executor's version, to say that the two differ."""

from _spark_plugin.version import VERSION

__all__ = ["VERSION"]
