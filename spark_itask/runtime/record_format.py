"""What the scale loop and the spills must know of a partition's records."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any


def is_frame(value: object) -> bool:
    """Whether it is a pandas or Arrow table, without importing either."""
    return hasattr(type(value), "columns") and any(
        kind.__module__.startswith(("pandas", "pyarrow")) for kind in type(value).__mro__
    )


def is_column(value: object) -> bool:
    """The same for a pandas Series or an Arrow array."""
    return any(
        kind.__module__.startswith(("pandas", "pyarrow"))
        and kind.__name__ in ("Series", "Array", "ChunkedArray")
        for kind in type(value).__mro__
    )


@dataclass
class Boundary:
    """A cut may fall only where a record's `first` value is not its predecessor's `last`."""

    first: Callable[[Any], Any]
    last: Callable[[Any], Any]
    values: Callable[[Iterable[Any]], Iterator[Any]]
    """The value at each position of some records."""


class RecordFormat:
    """Plain records. The batches of a DataFrame are a subclass."""

    has_rows = False
    check_every = 1 << 20
    """Memory is read each time this weight has passed. With 0, it is read at every record."""
    max_buckets = 1024
    max_runs = 4096
    """The sorted runs that one pass may merge."""

    def rows(self, record: Any) -> int:
        """The rows in a record. A format that can have more than one sets `check_every` to 0."""
        return 1

    def put_back(self, pending: list[Any]) -> None:
        """`pending` has the first record after a cut. A format may take it back, to split it."""

    def reduce(self, value: Any) -> Any:
        """A better way to spill a value than its own `__reduce__`, or NotImplemented."""
        return NotImplemented
