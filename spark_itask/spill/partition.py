"""A queue of records with a cursor, in memory or on disk."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import length_hint
from typing import Any

from spark_itask import kernel
from spark_itask.runtime.worker import current_worker
from spark_itask.spill.spill_file import BATCH, Extents, Place, SpillFile


class Partition:
    """Spilled when memory is short. Reading releases a record, and none may change once added."""

    def __init__(self, file: SpillFile | None) -> None:
        self.held = 0
        """The weight of the records that `serialize` would move to disk."""
        self.weight = 0
        self._manager = current_worker().manager
        self._file = file
        self._length = self._loaded = 0
        self._lock = threading.RLock()  # one thread may read while the one that filled it spills
        # In order: the batch at the cursor (last record first), spilled batches, held batches.
        self._reading: list[Any] = []
        self._spilled: Extents | None = None
        self._next_spilled = 0
        self._batches: deque[tuple[list[Any], int]] = deque()

    def __len__(self) -> int:
        """All the records that were added, read or not."""
        return self._length

    @property
    def cursor(self) -> int:
        """The position of the first record that has not been read."""
        return self._loaded - len(self._reading)

    def append(self, record: Any) -> None:
        self._add([record], kernel.weigh(record))

    def extend(self, records: Iterable[Any]) -> None:
        source = iter(records)
        while (taken := kernel.take(source, BATCH))[0]:
            self._add(*taken)

    def has_next(self) -> bool:
        return self.cursor < self._length

    def __iter__(self) -> "Partition":
        return self

    def __next__(self) -> Any:
        if not self._reading:
            self._reading = list(self._next_batch())[::-1]
            if not self._reading:
                raise StopIteration
        return self._reading.pop()

    def serialize(self) -> None:
        """Moves the waiting records to disk. If the write fails, they are still in memory."""
        with self._lock:
            while self._batches:
                if self._spilled is None:
                    self._spilled = Extents(self._spill_file())
                batch, weight = self._batches[0]
                self._spilled.append(self._write(self._spilled.file, batch, weight))
                self._batches.popleft()
                self.held -= weight

    def deserialize(self) -> "Partition":
        """Brings the unread records back to memory. Reading does so by itself, batch by batch."""
        loaded = [(batch, sum(map(kernel.weigh, batch))) for batch in self._unread_spilled()]
        self._batches.extendleft(reversed(loaded))
        self._spilled, self._next_spilled = None, 0
        self.held += sum(weight for _, weight in loaded)
        self._manager.grew(self, 0)
        return self

    def _add(self, batch: list[Any], weight: int) -> None:
        self._length += len(batch)
        self.held += weight
        self.weight += weight
        if self._batches and self._batches[-1][1] + weight <= BATCH:
            last, last_weight = self._batches[-1]
            last += batch
            self._batches[-1] = last, last_weight + weight
        else:
            self._batches.append((batch, weight))
        self._manager.grew(self, weight)

    def _spill_file(self) -> SpillFile:
        """A subclass that passes no file to the constructor overrides this."""
        assert self._file
        return self._file

    def _write(self, file: SpillFile, batch: list[Any], weight: int) -> Place:
        return file.write(batch, weight)

    def _read(self, spilled: Extents, index: int) -> Iterable[Any]:
        return spilled[index][0]

    def _next_batch(self) -> Iterable[Any]:
        batch: Iterable[Any] = []
        with self._lock:
            if self._spilled:
                batch = self._read(self._spilled, self._next_spilled)
                self._next_spilled += 1
                if self._next_spilled == len(self._spilled):
                    self._spilled, self._next_spilled = None, 0
            elif self._batches:
                batch, weight = self._batches.popleft()
                self.held -= weight
        self._loaded += length_hint(batch)
        return batch

    def drain(self) -> Iterator[Any]:
        """Reads all the rest at C speed. The cursor moves a batch at a time."""
        reading, self._reading = self._reading[::-1], []
        return chain(reading, chain.from_iterable(iter(self._next_batch, [])))

    def batches(self) -> Iterator[list[Any]]:
        """The records that are unread now, without moving the cursor."""
        held = [batch for batch, _ in self._batches]
        return chain([self._reading[::-1]], self._unread_spilled(), held)

    def _unread_spilled(self) -> Iterator[list[Any]]:
        if (spilled := self._spilled) is None:
            return iter(())
        return (spilled[index][0] for index in range(self._next_spilled, len(spilled)))
