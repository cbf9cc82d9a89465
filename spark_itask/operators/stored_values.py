"""A hot key's values, which stay on disk while the user reads them."""

from collections.abc import Iterator
from itertools import chain, groupby
from operator import attrgetter
from typing import Any, NamedTuple

from spark_itask import kernel
from spark_itask.spill.spill_file import SpillFile


class StoredRange(NamedTuple):
    """Stands in a group for consecutive values on disk. Those may include further ranges."""

    offset: int
    length: int
    values: int
    weight: int


def has_stored_ranges(group: list[Any]) -> bool:
    return StoredRange in map(type, group)


def _stored_ranges(group: list[Any]) -> list[StoredRange]:
    return [item for item in group if type(item) is StoredRange] if has_stored_ranges(group) else []


def _count(group: list[Any], ranges: list[StoredRange]) -> int:
    return len(group) + sum(stored.values - 1 for stored in ranges)


def store(file: SpillFile, values: list[Any], weight: int) -> StoredRange:
    inner = _stored_ranges(values)
    whole = weight + sum(stored.weight for stored in inner)
    return StoredRange(*file.write(values, weight), _count(values, inner), whole)


class StoredValues:
    """Can be read any number of times. It keeps its file open, and is pickled as a plain list."""

    def __init__(self, file: SpillFile, group: list[Any]) -> None:
        self._file, self._group = file, group
        ranges = _stored_ranges(group)
        self._length = _count(group, ranges)
        self.nbytes = sum(stored.weight for stored in ranges)
        """What the runtime weighs it by, since whatever pickles it loads it."""

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._batches())

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)

    def __repr__(self) -> str:
        return f"<{self._length} values on disk>"

    def _batches(self) -> Iterator[list[Any]]:
        waiting: list[list[Any] | StoredRange] = [self._group]
        while waiting:
            item = waiting.pop()
            batch = self._file.read(*item[:2])[0] if isinstance(item, StoredRange) else item
            if not has_stored_ranges(batch):
                yield batch
                continue
            for stored, run in groupby(reversed(batch), lambda value: type(value) is StoredRange):
                items = list(run)
                waiting += items if stored else [items[::-1]]


kernel.weigh_by(StoredValues, attrgetter("nbytes"))
