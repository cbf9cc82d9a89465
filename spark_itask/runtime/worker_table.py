"""The table through which the workers of one executor see each other's memory.

It is a file in the executor's local dirs. Each worker locks its own row for as long as it lives,
so the kernel gives a killed worker's share back.
"""

import enum
import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass

_ROW = struct.Struct("7q2d")


class State(enum.IntEnum):
    IDLE = 0
    RUNNING = 1
    PARKED = 2


class Rank(enum.IntEnum):
    """Tasks with a higher number are parked first."""

    BARRIER = 0
    MERGER = 1
    FINISHING = 2
    ORDINARY = 3


@dataclass
class Row:
    attempt: int = -1
    state: int = State.IDLE
    rank: int = Rank.ORDINARY
    resident: int = 0
    base: int = 0
    """What the worker would still hold if it were interrupted."""
    reserved: int = 0
    """The most that it may hold before it next reads the worker table."""
    need: int = 0
    """The least memory above `base` with which it can make progress."""
    began: float = 0.0
    progressed: float = 0.0


class WorkerTable:
    """Open only one in a process: closing any descriptor of the file drops all its locks."""

    def __init__(self, directory: str) -> None:
        path = os.path.join(directory, "spark-itask.workers")
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        with self._locked():
            self._slot = 1  # the lock on row 0 guards the table
            while not self._try_lock(self._slot):
                self._slot += 1
            self._write(Row())

    def close(self) -> None:
        os.close(self._file)

    @contextmanager
    def exchange(self, own: Row) -> Iterator[list[Row]]:
        """Gives the rows of the other live workers, then writes `own`, all under one lock."""
        with self._locked():
            table = os.pread(self._file, 1 << 20, 0)
            yield [
                Row(*_ROW.unpack_from(table, slot * _ROW.size))
                for slot in range(1, len(table) // _ROW.size)
                if slot != self._slot and self._is_alive(slot)
            ]
            self._write(own)

    def _write(self, row: Row) -> None:
        os.pwrite(self._file, _ROW.pack(*astuple(row)), self._slot * _ROW.size)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, 0)
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, 0)

    def _try_lock(self, slot: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _is_alive(self, slot: int) -> bool:
        if not self._try_lock(slot):
            return True
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, slot)
        return False
