"""What the scale loop and the spills must know of a partition's records."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any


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
