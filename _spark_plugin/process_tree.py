"""The processes of this executor, and what each holds. One that cannot be read is left out.

psutil would find them by reading every process of the machine.
"""

import mmap
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

LISTING_LIFE = 1.0
"""Seconds. The JVM lists its children thread by thread, which takes milliseconds."""
YOUNG = 1.0
"""Seconds. Younger processes do not count, as on YARN: before exec, one looks like its parent."""


class Process(NamedTuple):
    resident: int
    private: int
    """Without mapped files."""


class ProcessTree:
    def __init__(self, proc: str = "/proc", pid: int | None = None) -> None:
        self._proc, self._own = proc, pid or os.getpid()
        self.jvm = next((pid for pid in self._ancestors() if self._is_java(pid)), 0)
        """0 outside an executor."""
        self.not_python = [self.jvm]
        """The JVM, and on YARN the shell that has started it."""
        if b"CONTAINER_ID=" in self._read(shell := self._parent(self.jvm), "environ"):
            self.not_python += [shell] * (not self._is_java(shell))
        self._daemons: list[int] = []
        self._others: list[int] = []
        self._listed, self.listing_life = -LISTING_LIFE, LISTING_LIFE

    def command(self, pid: int) -> str:
        return self._read(pid, "cmdline").decode(errors="replace")

    def workers(self) -> list[int]:
        """The children of the daemons that run the daemon's own command."""
        return [pid for pid in self._forks() if "pyspark.daemon" in self.command(pid)]

    def read(self) -> dict[int, Process]:
        pids = {*self._forks(), self._own, *self.not_python, *self._daemons, *self._others}
        return {pid: process for pid in pids if (process := self.process(pid))}

    def process(self, pid: int) -> Process | None:
        fields = self._read(pid, "statm").split()
        if len(fields) < 3:
            return None
        resident, shared = int(fields[1]) * mmap.PAGESIZE, int(fields[2]) * mmap.PAGESIZE
        return Process(resident, resident - shared)

    def cpu_ticks(self, pid: int) -> int:
        return sum(map(int, self._stat(pid)[11:13]))

    def _forks(self) -> list[int]:
        if self.jvm and time.monotonic() > self._listed + self.listing_life:
            children, self._listed = self._children(self.jvm), time.monotonic()
            self._daemons = [pid for pid in children if "pyspark.daemon" in self.command(pid)]
            self._others = list(filter(self._is_old, self._descendants(children)))
        return [int(pid) for own in self._daemons for pid in self._of_thread(own, own)]

    def _descendants(self, pids: list[int]) -> Iterator[int]:
        for pid in pids:
            yield pid
            yield from self._descendants(self._children(pid))

    def _children(self, pid: int) -> list[int]:
        try:
            threads = os.listdir(f"{self._proc}/{pid}/task")
        except OSError:
            return []
        return [int(child) for thread in threads for child in self._of_thread(pid, thread)]

    def _of_thread(self, pid: int, thread: int | str) -> list[bytes]:
        return self._read(pid, f"task/{thread}/children").split()

    def _is_old(self, pid: int) -> bool:
        started = sum(map(int, self._stat(pid)[19:20])) / os.sysconf("SC_CLK_TCK")
        return time.clock_gettime(time.CLOCK_BOOTTIME) - started > YOUNG

    def _is_java(self, pid: int) -> bool:
        return self._read(pid, "comm") == b"java\n"

    def _ancestors(self) -> Iterator[int]:
        pid = self._own
        while pid := self._parent(pid):
            yield pid

    def _parent(self, pid: int) -> int:
        return sum(map(int, self._stat(pid)[1:2]))

    def _stat(self, pid: int) -> list[bytes]:
        """The fields after the name, from the state on."""
        return self._read(pid, "stat").rpartition(b")")[2].split()

    def _read(self, pid: int, name: str) -> bytes:
        try:
            with open(f"{self._proc}/{pid}/{name}", "rb", buffering=0) as file:
                return file.read()
        except OSError:
            return b""
