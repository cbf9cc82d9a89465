"""Sorted runs of keys and their values, which stay as bytes until the merge outputs them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from spark_itask import kernel
from spark_itask.spill.spill_file import Extents, SpillFile
from spark_itask.spill.storage import StorageOwner

_READER = 1 << 10  # bytes that reading a run takes, besides its batch
Row = tuple[int, Any, Any]
"""A key's first position, the key, and its merged value."""


class PackedRuns:
    """Takes the batches of `kernel.fold_packed`. Reading the runs empties them."""

    def __init__(self, owner: StorageOwner, merge: Callable[[Any, Any], Any]) -> None:
        self._owner, self._merge = owner, merge
        self._file = SpillFile.of(owner)
        self._runs: list[Extents] = []
        self._needed = 0

    def add(self, batches: Iterable[bytes]) -> None:
        run, longest = Extents(self._file), 0
        for batch in batches:
            run.append(self._file.write_packed(batch, len(batch)))
            longest = max(longest, len(batch))
        if longest:
            self._runs.append(run)
            self._needed += _READER + longest

    @property
    def is_full(self) -> bool:
        """Whether merging the runs fills a third of the room. The rest is for `SortedRuns`."""
        most = 3 if self._owner.forced else self._owner.format.max_runs
        return len(self._runs) >= most or self._needed > self._owner.budget.room // 3

    def rows(self) -> Iterator[Any]:
        """A row for each key, in order."""
        return kernel.merge_packed(self._take(), self._merge, True)

    def pairs(self, *others: Iterator[Row]) -> Iterator[Any]:
        """(key, merged value) for each key here and each row of the other runs, in order."""
        return kernel.merge_packed((*self._take(), *others), self._merge, False)

    def _take(self) -> tuple[Iterator[bytes], ...]:
        runs, self._runs, self._needed = self._runs, [], 0
        self._file = SpillFile.of(self._owner)
        return tuple(run.packed() for run in runs)
