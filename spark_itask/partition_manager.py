"""The partition manager: decides which waiting data stays in memory."""

import weakref
from typing import Protocol


class Waiting(Protocol):
    """Records that no call is using, and that can go to disk at any time."""

    held: int
    """Their weight in memory."""

    def serialize(self) -> None: ...


class PartitionManager:
    """Spilled data comes back a batch at a time as it is read, so nothing is spilled twice."""

    def __init__(self) -> None:
        self.allowance = 64 << 20
        self._waiting: weakref.WeakSet[Waiting] = weakref.WeakSet()
        self._at_most = 0

    def grew(self, partition: Waiting, weight: int) -> None:
        """Notes what a partition has gained, and keeps all of them within the allowance."""
        self._waiting.add(partition)
        self._at_most += weight
        if self._at_most > self.allowance:
            self._at_most = sum(waiting.held for waiting in self._waiting)
            if self._at_most > self.allowance * 3 // 4:
                self.reduce(self.allowance // 2)

    def forget(self, partition: Waiting) -> None:
        self._waiting.discard(partition)

    def reduce(self, to: int = 0) -> int:
        """Spills the largest partitions until `to` bytes are left. Returns the weight spilled."""
        waiting = sorted(self._waiting, key=lambda partition: partition.held)
        before = left = sum(partition.held for partition in waiting)
        while left > to and waiting:
            partition = waiting.pop()
            left -= partition.held
            partition.serialize()
            self._waiting.discard(partition)
        self._at_most = left
        return before - left
