"""The partition manager: decides which waiting data stays in memory."""

import threading
import weakref
from typing import Protocol

IDLE_MAX_HELD = 64 << 20
"""The weight that may wait in memory while no scale loop sets the limit."""


class Waiting(Protocol):
    """Records that no call is using, and that can go to disk at any time."""

    held: int
    """Their weight in memory."""

    def serialize(self) -> None: ...


class _Filled(threading.local):
    """Kept for each thread, so that none spills a partition while another is adding to it."""

    def __init__(self) -> None:
        self.waiting: weakref.WeakSet[Waiting] = weakref.WeakSet()
        self.at_most = 0


class PartitionManager:
    """It only spills. Data is read back a batch at a time as it is used, and not spilled again."""

    def __init__(self) -> None:
        self.max_held = IDLE_MAX_HELD
        self._filled = _Filled()

    def grew(self, partition: Waiting, weight: int) -> None:
        """Notes what a partition has gained, and keeps all of them within `max_held`."""
        filled = self._filled
        filled.waiting.add(partition)
        filled.at_most += weight
        if filled.at_most > self.max_held:
            filled.at_most = sum(waiting.held for waiting in filled.waiting)
            if filled.at_most > self.max_held * 3 // 4:
                self.reduce(self.max_held // 2)

    def forget(self, partition: Waiting) -> None:
        self._filled.waiting.discard(partition)

    def reduce(self, to: int = 0) -> int:
        """Spills the largest partitions until `to` bytes are left. Returns the weight spilled."""
        waiting = sorted(self._filled.waiting, key=lambda partition: partition.held)
        before = left = sum(partition.held for partition in waiting)
        while left > to and waiting:
            partition = waiting.pop()
            left -= partition.held
            partition.serialize()
            self._filled.waiting.discard(partition)
        self._filled.at_most = left
        return before - left
