"""The route without the C extension: a partitioner that defers every record to pickle."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from zc_serializer.image import header

INPUT_ENDED, ALL_DUE = -1, -2


class Partitioner:
    """Stands in for the one in _native.pyi. Its segments are empty, with all records deferred."""

    reduced = 0
    reductions: list[Any]

    def __init__(self, host: Any, reducers: int, function: Callable[[Any], Any], *_: Any) -> None:
        self._reducers, self._function = reducers, function
        self._batches: defaultdict[int, list[Any]] = defaultdict(list)
        self.deferred_bound = 0

    def fill(self, records: Iterator[Any]) -> int:
        batches, function, reducers = self._batches, self._function, self._reducers
        for count, (key, value) in enumerate(records):
            batches[function(key) % reducers].append((key, value))
            if count >= self.deferred_bound:
                return ALL_DUE
        return INPUT_ENDED

    def take(self, reducer: int, release: bool) -> tuple[Any, ...]:
        batch = self._batches.pop(reducer)
        return bytearray(header.SIZE), 0, header.SIZE, 0, (0, 0), len(batch), batch

    def waiting(self) -> list[int]:
        return list(self._batches)
