"""Zero-change object transmission (ZCOT) for PySpark shuffles.

Set `spark.python.serializer=zc_serializer.ZCSerializer`; no import is needed.
"""

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from zc_serializer.counters import Stats
    from zc_serializer.serializer import ZCSerializer
    from zc_serializer.spark import enable, stats

__all__ = ["Stats", "ZCSerializer", "enable", "stats"]

# Agents and daemons import this package too, and must not wait for PySpark.
_HOMES = {"Stats": "counters", "ZCSerializer": "serializer", "enable": "spark", "stats": "spark"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
