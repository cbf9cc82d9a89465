"""What a task's attempts write down for the next, and what that one does differently.

A killed worker cannot write, so each attempt records what it is about to do. The records are in
the executor's local dirs, and a retry on another executor finds none.
"""

import enum
import fcntl
import glob
import os
import pickle
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from _spark_plugin.container import CGROUP, SETTING, YARN
from _spark_plugin.local_dirs import attempts_directory

_RECORD = struct.Struct("<b???qq??qqq?bqq600s")
SOURCES = SETTING, YARN, CGROUP
SHRINK = 8
"""After a slice has failed, its task's slices are at least this many times shorter."""


class Outcome(enum.IntEnum):
    RUNNING = 0
    DIED = 1
    OUT_OF_MEMORY = 2
    OTHER_ERROR = 3
    ENDED = 4  # by the watchdog
    WAITING = 5  # for its turn


_LIVE = Outcome.RUNNING, Outcome.WAITING


@dataclass
class Attempt:
    outcome: int = Outcome.RUNNING
    fresh: bool = True
    """Whether its worker had run no other task, whose leftovers could have caused a failure."""
    has_loaded: bool = False
    """Whether its functions have been unpickled."""
    sliced: bool = False
    start: int = 0
    rows: int = 0
    """The length of the slice being processed, which begins at `start`. 0 between two slices."""
    alone: bool = False
    barrier: bool = False
    task: int = 0
    pid: int = 0
    base: int = 0
    """What its worker held when it had loaded its first functions."""
    # What the watchdog adds.
    crowded: bool = False
    """Whether other tasks were running, whose memory could have caused its failure."""
    source: int = 0
    limit: int = 0
    peak: int = 0
    subject: bytes = b""
    """What it was working on, in the words of an error."""

    @property
    def ran_out(self) -> bool:
        return self.outcome in (Outcome.DIED, Outcome.OUT_OF_MEMORY, Outcome.ENDED)

    @property
    def is_to_blame(self) -> bool:
        return self.fresh and not self.crowded


class Lesson:
    """How to run a task, given its earlier attempts. None stands for one that left no record."""

    def __init__(self, earlier: Sequence[Attempt | None]) -> None:
        self._failures = failures = [own for own in earlier if own and own.ran_out]
        self._slices = [own for own in failures if own.sliced and own.rows]
        self.is_certain = len(failures) > 1 or any(
            own.is_to_blame or own.sliced for own in failures
        )
        """Whether whole batches are known not to fit."""
        self.slices = self.is_certain or (len(earlier) >= 2 and None in earlier)
        """Spark allows four attempts, so the third slices even if the cause is not known."""
        self.alone = any(own.crowded for own in failures)
        self._most = min(
            (max(own.rows // SHRINK, 1) for own in self._slices if own.rows > 1), default=1 << 62
        )

    def narrow(self, start: int, rows: int) -> int:
        """The rows of a slice that has failed go one by one, to find the row at fault."""
        for failed in self._slices:
            if start < failed.start + failed.rows:
                rows = min(rows, max(failed.start - start, 1))
        return min(rows, self._most)

    def is_final(self, failure: Attempt, can_slice: bool) -> bool:
        """Whether another attempt would fail as this one has."""
        before = [own for own in self._failures if own is not failure]
        if not failure.is_to_blame:
            return False
        # Something else may have caused one death, and an operator's retry spills sooner.
        if not can_slice:
            return failure.outcome == Outcome.OUT_OF_MEMORY or bool(before)
        stuck = any(own.sliced and failure.start < own.start + own.rows for own in before)
        if failure.outcome == Outcome.DIED and not before:
            return False
        return failure.sliced and (failure.rows <= 1 or stuck)


class AttemptFiles:
    """The records of one step of a task, a file for each attempt. Disk errors are ignored."""

    def __init__(self, stage: int, function: int, partition: int, number: int) -> None:
        self._stage, self._number, self._file = "", number, -1
        with suppress(OSError):
            self._stage = os.path.join(attempts_directory(), f"{stage}.{function:x}")
            self._task = f"{self._stage}.{partition}"
            self._file = os.open(f"{self._task}.{number}", os.O_WRONLY | os.O_CREAT, 0o600)
            fcntl.flock(self._file, fcntl.LOCK_SH)  # until this worker is done or dead

    def earlier(self) -> list[Attempt | None]:
        return list(map(self._read, range(self._number)))

    def write(self, attempt: Attempt) -> None:
        with suppress(OSError):
            os.pwrite(self._file, _RECORD.pack(*vars(attempt).values()), 0)

    def close(self, keep: bool) -> None:
        if self._file >= 0:
            if not keep:
                with suppress(OSError):
                    os.unlink(f"{self._task}.{self._number}")
            os.close(self._file)
            self._file = -1

    def stage_is_sliced(self) -> bool:
        return os.path.exists(self._stage)

    def slice_stage(self, size: Any = None) -> None:
        """Has the stage's later tasks slice their batches, and start from `size` if it is given."""
        if self._stage and (size or not self.stage_is_sliced()):
            with suppress(OSError):
                with open(draft := f"{self._stage}.draft{os.getpid()}", "wb") as file:
                    pickle.dump(size, file)
                os.replace(draft, self._stage)

    def stage_size(self) -> Any:
        with suppress(OSError), open(self._stage, "rb") as file:
            return pickle.load(file)

    def _read(self, number: int) -> Attempt | None:
        if not self._stage:
            return None
        attempt = read(own := f"{self._task}.{number}")
        if attempt and attempt.outcome == Outcome.DIED:
            # When one step fails, Spark may kill the workers of its task's other steps.
            stage, _, partition = os.path.basename(self._task).split(".")
            pattern = f"{glob.escape(os.path.dirname(own))}/{stage}.*.{partition}.{number}"
            others = {
                other.outcome for other in map(read, set(glob.glob(pattern)) - {own}) if other
            }
            if others & {Outcome.OUT_OF_MEMORY, Outcome.ENDED}:
                attempt.outcome = Outcome.OTHER_ERROR
            attempt.crowded = Outcome.DIED in others
        return attempt


def read(path: str) -> Attempt | None:
    with suppress(OSError, struct.error), open(path, "rb") as file:
        attempt = Attempt(*_RECORD.unpack(file.read()))
        attempt.subject = attempt.subject.rstrip(b"\0")
        if attempt.outcome in _LIVE:
            with suppress(BlockingIOError):  # its worker still has the lock
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                attempt.outcome = Outcome.DIED
        return attempt
    return None


def write(path: str, attempt: Attempt) -> None:
    """Overwrites another worker's record, as the watchdog does."""
    with suppress(OSError), open(path, "r+b") as file:
        file.write(_RECORD.pack(*vars(attempt).values()))


def live() -> dict[str, Attempt]:
    """The executor's attempts that run or wait, by their files."""
    paths = glob.glob(f"{glob.escape(attempts_directory())}/*.*.*.*")
    return {path: own for path in paths if (own := read(path)) and own.outcome in _LIVE}
