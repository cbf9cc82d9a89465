"""Sorted runs, and their merge in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from spark_itask import kernel
from spark_itask.spill.partition import Partition
from spark_itask.spill.spill_file import Extents, Place, SpillFile
from spark_itask.spill.storage import StorageOwner

_READER = 1 << 10  # bytes that reading a run takes, besides its records
Merger = Callable[[tuple[Iterator[Any], ...]], Iterator[Any]]


def by_key(key: Callable[[Any], Any] | None, reverse: bool = False) -> Merger:
    return lambda runs: kernel.Merge(runs, key, reverse)


class _Run(Partition):
    """One sorted run. Read it only with `drain`, which unpacks each record as the merge needs it.

    That lets many more runs fit in one pass, and keeps a record in the CPU's cache until its use.
    """

    def __init__(self, file: SpillFile) -> None:
        super().__init__(file)
        self._needed = 0

    @property
    def needed(self) -> int:
        """The most memory that reading it holds at a time."""
        return _READER + max([self._needed, *(weight for _, weight in self._batches)])

    def _add(self, batch: list[Any], weight: int) -> None:
        super()._add(batch, weight)
        if self._spill_file().size:  # runs already spill, so write this while the CPU has it cached
            self.serialize()

    def _write(self, file: SpillFile, batch: list[Any], weight: int) -> Place:
        offset, length = file.write(batch, weight)
        if file.is_lazy(length):
            weight = length + max(map(kernel.weigh, batch))
        self._needed = max(self._needed, weight)
        return offset, length

    def _read(self, spilled: Extents, index: int) -> Iterable[Any]:
        return spilled.stream(index)


class SortedRuns:
    """All runs share one file, and a pass of the merge opens one more, whatever their number."""

    def __init__(self, owner: StorageOwner, merger: Merger) -> None:
        self._owner, self._merger = owner, merger
        self._file = SpillFile.of(owner)
        self._runs: list[_Run] = []

    def add(self, records: Iterable[Any]) -> None:
        """Adds a run. Runs stay in memory until the partition manager has spilled one."""
        run = _Run(self._file)
        run.extend(records)
        if len(run):
            self._runs.append(run)

    def merged(self) -> Iterator[Any]:
        """Every record in order, those of earlier runs first among equals. It empties the runs."""
        self._owner.budget.begin_merging()
        while len(groups := self._groups(self._runs)) > 1:
            self._owner.count("merge passes")
            # Skip as many runs as the final merge can read directly, beside this pass's results.
            spared = max(len(groups[0]) - len(groups), 0)
            groups = self._groups(self._runs[spared:])
            self._runs, self._file = self._runs[:spared], SpillFile.of(self._owner)
            for group in groups:
                self.add(self._merge(group))
                self._owner.budget.pressed()
        self._runs, self._file = [], SpillFile.of(self._owner)
        return self._merge(groups[0])

    def _merge(self, runs: list[_Run]) -> Iterator[Any]:
        return self._merger(tuple(run.drain() for run in runs))

    def _groups(self, runs: list[_Run]) -> list[list[_Run]]:
        """Groups of neighbouring runs, each as large as one merge has room for, or else two."""
        fan_in = 4 if self._owner.forced else self._owner.format.max_runs
        groups: list[list[_Run]] = [[]]
        weight = 0
        for run in runs:
            weight += run.needed
            if len(groups[-1]) >= (2 if weight > self._owner.budget.room * 2 // 3 else fan_in):
                groups.append([])
                weight = run.needed
            groups[-1].append(run)
        return groups
