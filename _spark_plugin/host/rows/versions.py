"""The PySpark minors that this folder has been read against. On any other, it is all off."""

from _spark_plugin.host.features import version

# The code here repeats what PySpark does to each value and batch. A later version may do
# something else under the same names, so a Feature's `needs` cannot prove that it fits.
CHECKED = ("3.5", "4.0", "4.1", "4.2", "4.3")


def at_least(major: int, minor: int) -> bool:
    """Compares numbers, since as text 4.10 comes before 4.2."""
    return tuple(map(int, version().split("."))) >= (major, minor)
