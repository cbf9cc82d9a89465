"""The attempt that this worker is running: how it should run, and the record that it keeps."""

import os
from contextlib import suppress
from typing import Any

from _spark_plugin import container
from _spark_plugin.container import YARN, Limits
from spark_itask.errors import too_small
from spark_itask.requeues import turns
from spark_itask.requeues.attempts import Attempt, AttemptFiles, Lesson, Outcome
from spark_itask.runtime.task import Task

_base = 0  # what this worker held when it had loaded its first functions
_WHILE_LOADING = 256 << 20


class CurrentAttempt:
    def __init__(self, task: Task, records: AttemptFiles, is_fresh: bool, can_slice: bool) -> None:
        """Create it before any of the user's code runs."""
        self._task, self._records, self.can_slice = task, records, can_slice
        self.record = Attempt(fresh=is_fresh, barrier=task.barrier, base=_base or _WHILE_LOADING)
        self.record.task, self.record.pid = task.attempt or 0, os.getpid()
        earlier = [] if task.barrier else records.earlier()
        self.last, self.number = earlier[-1] if earlier else None, len(earlier)
        self._lesson = lesson = Lesson(earlier)
        self._teaches = can_slice and (lesson.is_certain or records.stage_is_sliced())
        forced = task.settings.force_interrupts
        self.record.sliced = self._teaches or (can_slice and (lesson.slices or forced))
        # A first retry on slices runs beside other tasks. If it is ended too, the next runs alone.
        self.record.alone = lesson.alone and not (self._teaches and self.number == 1)
        self.size: Any = None
        """The size that its slices have reached, for the stage's later tasks."""
        if self._teaches:
            records.slice_stage()
            self.size = None if earlier else records.stage_size()

    def would_fail_again(self, failure: Attempt) -> bool:
        return self._lesson.is_final(failure, self.can_slice)

    def start(self) -> None:
        """Waits for its turn. From then on the watchdog may end it."""
        if self.record.fresh and self._task.yarn:
            _require_room_for_one_worker(self._task)
        if waited := turns.wait(self.record, self._records, self._task.patience):
            self._task.patience -= waited
            self._task.counters.unnamed.update({"parks": 1, "seconds_parked": waited})
        self._records.write(self.record)

    def has_loaded(self) -> None:
        global _base
        _base = _base or status("VmRSS")
        self.record.has_loaded, self.record.base = True, _base
        self._records.write(self.record)

    def narrow(self, start: int, rows: int) -> int:
        """Records the rows of the next call, and gives fewer if an earlier attempt calls for it."""
        self.record.start = start
        self.record.rows = self._lesson.narrow(start, rows) if self.record.sliced else rows
        self._records.write(self.record)
        return self.record.rows

    def write_subject(self, subject: str) -> None:
        self.record.subject = subject.encode(errors="backslashreplace")
        self._records.write(self.record)

    def run_out(self, is_certain: bool) -> None:
        self.record.outcome = Outcome.OUT_OF_MEMORY
        self._records.write(self.record)
        if is_certain and self.can_slice and self.record.fresh:
            self._records.slice_stage()

    def fail(self, as_before: Attempt | None) -> None:
        if self.record.outcome != Outcome.OUT_OF_MEMORY:
            self.record.outcome = Outcome.OTHER_ERROR
        self._records.write(as_before or self.record)
        self._records.close(keep=True)

    def abandon(self) -> None:
        """For a task that needs no more rows. A retry's record stays, for the next to read."""
        self.record.outcome = Outcome.OTHER_ERROR
        self._records.write(self.record)
        self._records.close(keep=self.number > 0)

    def succeed(self) -> None:
        if self._teaches and self.size:
            self._records.slice_stage(self.size)
        self._records.close(keep=False)


def status(name: str) -> int:
    """Bytes from this process's status, or 0 if that cannot be read."""
    with suppress(OSError, IndexError), open("/proc/self/status", "rb") as file:
        return int(file.read().partition(f"{name}:".encode())[2].split(None, 1)[0]) << 10
    return 0


def _require_room_for_one_worker(task: Task) -> None:
    """Raises if YARN would kill the container even without the other workers."""
    for room in container.rooms(Limits(yarn=task.yarn)):
        if room.source == YARN and room.is_enforced and room.spare < 0:
            tree = container.tree()
            others = filter(None, map(tree.process, set(tree.workers()) - {os.getpid()}))
            jvm = room.size - room.spare - room.python
            python = room.python - sum(other.resident for other in others)
            if jvm + python > room.size:
                raise too_small(room.size, jvm, python)
