"""The memory that one ITask may use now, and what it does when that is not enough.

An ITask works in steps: a call, or the merge of one bucket. `growth` is the bytes by which the
worker has grown since the step began, and `room` is the most that it should grow by.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from _spark_plugin.container import SETTING, YARN
from _spark_plugin.settings import format_bytes
from spark_itask import kernel
from spark_itask.errors import MAKE_IT_SMALLER, CannotFitError, cannot_fit
from spark_itask.runtime import limits
from spark_itask.runtime.counters import Sample
from spark_itask.runtime.monitor import Signal, Watch
from spark_itask.runtime.scheduler import Decision
from spark_itask.runtime.task import Task
from spark_itask.runtime.worker import current_worker, refusing_limit
from spark_itask.runtime.worker_table import Rank

SHARE = 0.45
"""The fraction of the available memory that a step may use. The rest lets a dict double in size."""
HARD_LINE = 0.8
"""The fraction of the available memory at which a call that can be replayed is aborted."""
MIN_ROOM = 1 << 20
CONSULT_EVERY = 0.02
SAMPLE_EVERY = 0.1


class MemoryBudget:
    def __init__(self, name: str, task: Task) -> None:
        self.name, self.task = name, task
        self.worker = current_worker()
        self.rank = Rank.ORDINARY
        self.room = self._available = self._tolerated = MIN_ROOM
        self.must_park = False
        self._expected = self._consulted = self._sampled = 0.0
        self._written_at = 0  # the growth at which the subject was last written down
        self._subject: Callable[[], str | None] | None = None
        self._position: Callable[[], tuple[str, str]] | None = None

    def open(self, position: Callable[[], tuple[str, str]]) -> None:
        """`position` tells an error what did not fit and what to do, unless `naming` does."""
        self._position = position
        self._watch = self._recent = self.worker.monitor.watch()
        self.worker.enter(self)
        try:
            self.admit()
            self.worker.announce(self.task)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.worker.leave(self)
        # These refer back to the ITask. That cycle would keep upstream ITasks from being closed.
        self._subject = self._position = None

    @property
    def growth(self) -> int:
        """At the monitor's last reading."""
        return self._watch.growth

    def admit(self) -> None:
        """Starts a new step of work. It may park the task first."""
        self._watch, self._expected = self.worker.monitor.watch(), 0
        self._consult()
        if self.must_park:
            self.worker.manager.reduce()
            self.worker.monitor.reclaim(collect=False)
            kernel.trim()
            self._watch = self.worker.monitor.watch()
            began = time.monotonic()
            self._publish()
            self.worker.scheduler.park(self.name, self._reserve)
            self.task.count(self.name, "parks")
            self.task.count(self.name, "seconds_parked", time.monotonic() - began)

    def begin_call(self) -> None:
        """At a call's first record. Growth counts from here, so a loaded model is left out."""
        self._watch = self.worker.monitor.watch()
        if self._watch.resident > self.worker.scheduler.row.base + MIN_ROOM:
            self._consult()

    def expect(self, growth: float) -> None:
        """Reserves memory for a peak that will come after the call has read its input."""
        self._expected = growth

    def end_call(self, records: int) -> Watch:
        """Frees the call's garbage, and returns the record of how much memory it used."""
        monitor, watch = self.worker.monitor, self._watch
        monitor.reclaim(collect=False)
        least_need = watch.peak_growth if records == 1 else 0
        self.worker.scheduler.row.need = least_need * 5 // 4
        if self.worker.scheduler.limit.source == SETTING:
            self._refuse_beyond_limit(least_need)
        if watch.growth > max(self.room // 2, 8 * MIN_ROOM):
            monitor.reclaim(collect=True)
        return watch

    def abort_call(self) -> None:
        self.worker.monitor.reclaim(collect=True)
        self.worker.monitor.restart()

    def end_input(self) -> None:
        """A task that is nearly done is among the last to be parked."""
        self.rank = Rank.FINISHING

    def begin_merging(self) -> None:
        """After the last call: gives its memory back to the system, so the merge has more room."""
        self.rank = Rank.MERGER
        kernel.trim()
        self.admit()

    def pressed(self) -> bool:
        """Whether memory is short, even after spilling all the data that no call is using."""
        self.worker.monitor.read()
        if (now := time.monotonic()) - self._consulted > CONSULT_EVERY:
            self._consult()
            if now - self._sampled > SAMPLE_EVERY:
                self.sample()
        if self._watch.signal(self._tolerated) is Signal.GROW:
            return False
        if self.worker.manager.reduce():
            self.worker.monitor.reclaim(collect=False)
        return self._watch.signal(self._tolerated) is Signal.REDUCE

    def is_past_hard_line(self, unavoidable: int) -> bool:
        line = max(self._available * HARD_LINE, self.room)
        return self.pressed() and self.growth - unavoidable > line

    def require_fit(self) -> None:
        """For work that cannot be interrupted: spills, and raises if it alone fills the limit."""
        if self.pressed():
            self._refuse_beyond_limit(self.growth)
            self._write_down_if_grown()

    @contextmanager
    def naming(self, subject: Callable[[], str | None]) -> Iterator[None]:
        """Names what this ITask holds during the block. After an error the name stays.

        It does not replace `Task.subject`, which all the pipelined ITasks of a task share.
        """
        outer, self._subject = self._subject, subject
        self._write_down_if_grown()
        yield
        self._subject = outer
        if self._written_at:
            self._written_at = 0
            self.task.write_down(self.task.subject)

    def cannot_fit(self, limit: limits.Limit | None = None) -> CannotFitError:
        """The error for passing `limit`, or without one for an allocation that has failed."""
        self.sample()
        limit = limit or refusing_limit(self.task)
        subject, advice = self._subject() if self._subject else None, MAKE_IT_SMALLER
        if subject is None and self._position:
            subject, advice = self._position()
        text = cannot_fit(self.name, self.task.label, subject, limit, advice)
        peak = format_bytes(self.task.counters.peaks[self.name])
        hint = self.task.subject().partition("\n")[2]
        return CannotFitError(f"{text} Its worker's peak was {peak} resident. {hint}".rstrip())

    def sample(self, interrupted: bool = False) -> None:
        """Adds a point to the report's timeline."""
        recent, self._recent = self._recent, self.worker.monitor.watch()
        limit, counters = self.worker.limit(), self.task.counters
        mapped = limit.source == limits.ADDRESS_SPACE
        memory = recent.peak_address_space if mapped else recent.peak_resident
        worker = f"{os.uname().nodename}:{self.worker.pid}"
        resident = recent.peak_resident if mapped else None
        counters.note_sample(
            Sample(time.time(), memory, limit.bytes, interrupted, self.name, worker, resident)
        )
        counters.peaks[self.name] = max(counters.peaks[self.name], recent.peak_resident)
        self._sampled = time.monotonic()

    def _write_down_if_grown(self) -> None:
        """In case the watchdog ends this worker. Finding a name is slow, so it is done seldom."""
        if self._subject and self.growth > max(2 * self._written_at, self.room // 4):
            self._written_at = self.growth
            self.task.write_down(self._subject)

    def _refuse_beyond_limit(self, growth: int) -> None:
        limit = self.worker.scheduler.limit
        # On YARN, only the watchdog decides that the container is full.
        if growth > limit.bytes * (1 if limit.source == SETTING else 0.9) and limit.source != YARN:
            raise self.cannot_fit(limit)

    def _publish(self) -> None:
        row = self.worker.scheduler.row
        row.resident = self.worker.monitor.resident
        row.base = min(self._watch.resident, row.resident)
        ranks = (itask.rank for itask in self.worker.running)
        row.rank = Rank.BARRIER if self.task.barrier else min(ranks)

    def _consult(self) -> None:
        self._publish()
        self.worker.scheduler.consult(self._reserve)
        self._consulted = time.monotonic()

    def _reserve(self, decision: Decision) -> int:
        """Sets `room` from the scheduler's decision. Returns the bytes to reserve for the step."""
        worker = self.worker
        self.must_park, self._available = not decision.run, decision.available
        limit, share = worker.monitor.address_limit, SHARE / len(worker.running) ** 0.5
        own = limit.bytes - self._watch.address_space if limit else 1 << 62
        self._available = min(self._available, own)
        self.room = self._tolerated = max(int(self._available * share), MIN_ROOM)
        # A first attempt may fill most of its container, since the watchdog ends it in time.
        if worker.scheduler.is_roomy and self.task.settings.operators and not self.task.is_retry:
            self._tolerated = max(int(own * share), self.room)
        worker.manager.max_held = 0 if self.task.settings.force_interrupts else self.room // 3
        planned = self.room if decision.run else 0
        most = max(planned, min(self._expected, 2 * self.room), self.growth)
        return worker.scheduler.row.base + int(1.5 * most)
