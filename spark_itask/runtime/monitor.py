"""The monitor: reads this worker's memory and the collector's work, and sends REDUCE or GROW."""

import enum
import threading
import time
import weakref
from typing import Any

from _spark_plugin import collector
from spark_itask import kernel
from spark_itask.runtime.limits import address_space_limit

LONG_COLLECTION = 0.5
"""Seconds. A full collection that takes longer and frees next to nothing is useless."""


class Signal(enum.Enum):
    REDUCE = enum.auto()
    GROW = enum.auto()


def signal_for(growth: int, room: int, useless_seconds: float, seconds: float) -> Signal:
    """REDUCE once a slice has filled its room, or spends half its time in useless collections."""
    return Signal.REDUCE if growth > room or useless_seconds > seconds / 2 else Signal.GROW


class Watch:
    """Memory since a slice began. A model that was loaded before it does not count as growth."""

    def __init__(self, monitor: "Monitor") -> None:
        self._monitor = monitor
        self.address_space = self.peak_address_space = monitor.address_space
        self.resident = self.peak_resident = monitor.resident
        self._began, self._useless_before = time.monotonic(), monitor.useless_seconds

    @property
    def growth(self) -> int:
        return self._above_start(self._monitor.address_space, self._monitor.resident)

    @property
    def peak_growth(self) -> int:
        return self._above_start(self.peak_address_space, self.peak_resident)

    def lower_start(self) -> None:
        """If memory has fallen below where it started, counts growth from the lower level."""
        self.address_space = min(self.address_space, self._monitor.address_space)
        self.resident = min(self.resident, self._monitor.resident)

    def _above_start(self, address_space: int, resident: int) -> int:
        mapped = address_space - self.address_space if self._monitor.address_limit else 0
        return max(mapped, resident - self.resident)

    def signal(self, room: int) -> Signal:
        useless = self._monitor.useless_seconds - self._useless_before
        return signal_for(self.growth, room, useless, time.monotonic() - self._began)


class Monitor:
    """Memory is read here and nowhere else."""

    def __init__(self) -> None:
        self.address_limit = address_space_limit()
        self.address_space = self.resident = 0
        self.useless_seconds = 0.0
        self._collection_began = 0.0
        self._watches: weakref.WeakSet[Watch] = weakref.WeakSet()
        self._lock = threading.RLock()  # a function may read its input in a thread of its own

    def start(self) -> None:
        self.address_limit = address_space_limit()
        kernel.watch(self.address_limit.bytes if self.address_limit else 0)
        collector.add_callback(self._on_collection)

    def stop(self) -> None:
        collector.remove_callback(self._on_collection)
        kernel.unwatch()

    def restart(self) -> None:
        """Maps the reserve of address space again, after it was freed to handle a MemoryError."""
        self.stop()
        self.start()

    def read(self) -> None:
        with self._lock:
            self.address_space, self.resident, peak_address_space, peak_resident = kernel.usage()
            for watch in self._watches:
                watch.peak_address_space = max(watch.peak_address_space, peak_address_space)
                watch.peak_resident = max(watch.peak_resident, peak_resident)

    def watch(self) -> Watch:
        with self._lock:
            self.read()
            watch = Watch(self)
            self._watches.add(watch)
        return watch

    def reclaim(self, collect: bool) -> None:
        """Frees the serializer's unused segments, and with `collect` runs the garbage collector."""
        collector.reclaim(collect)
        self.read()

    def _on_collection(self, phase: str, info: dict[str, Any]) -> None:
        if info["generation"] < 2:
            return
        now = time.thread_time()
        if phase == "start":
            self._collection_began = now
        elif now - self._collection_began > LONG_COLLECTION and info["collected"] < 1000:
            self.useless_seconds += now - self._collection_began
