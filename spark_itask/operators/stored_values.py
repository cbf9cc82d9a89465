"""A hot key's values, which stay on disk while the user reads them."""

from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any, NamedTuple

from _spark_plugin.stored_group import StoredGroup
from spark_itask.spill.spill_file import SpillFile


class StoredRange(NamedTuple):
    """A placeholder in a group for consecutive values on disk, which may include placeholders."""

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


class StoredValues(StoredGroup):
    def __init__(self, file: SpillFile, group: list[Any]) -> None:
        self._file, self._group = file, group
        ranges = _stored_ranges(group)
        super().__init__(_count(group, ranges), sum(stored.weight for stored in ranges))

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._batches())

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
