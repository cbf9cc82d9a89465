"""The scale loop: hands a task its input in slices that end when memory runs short.

    Spark adapter -> scale loop -> user function -> contract -> downstream
                         |-> monitor -> partition manager -> scheduler

A slice ends as any iterator does. The task finishes as usual, which releases its locals and the
input it has read, and the next slice starts at the first record that it has not seen.
"""

import os
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from types import TracebackType
from typing import Any

from spark_itask import kernel, limits
from spark_itask.ceiling import Ceiling
from spark_itask.counters import Sample
from spark_itask.errors import CannotFitError, SpillError, brief
from spark_itask.kernel import Gate
from spark_itask.ledger import Rank
from spark_itask.monitor import Signal, Watch
from spark_itask.runtime import runtime
from spark_itask.scheduler import Decision
from spark_itask.slow_start import FIRST, Footprint, SlowStart
from spark_itask.task import current_task

SHARE = 0.45
"""The part of the headroom that a slice may fill. The rest lets a dict double its table."""
LEAST_ROOM = 1 << 20
CHECK_EVERY = 1 << 20
CONSULT_EVERY = 0.02
SAMPLE_EVERY = 0.1

_REMEDIES = {
    limits.ADDRESS_SPACE: "raise spark.executor.pyspark.memory (it is divided among the cores)",
    limits.SETTING: "raise spark.itask.memory",
    limits.FREE_MEMORY: "run on a machine with more free memory",
}


@dataclass(frozen=True)
class Slice:
    """The part of the partition that one call sees."""

    offset: int = 0
    """How many records, or rows of a DataFrame, went to earlier calls."""
    is_first: bool = True


@dataclass
class Boundary:
    """A cut may fall only where a record's `first` value is not its predecessor's `last`."""

    first: Callable[[Any], Any]
    last: Callable[[Any], Any]


class ScaleLoop:
    """One ITask's run, as a context manager. A MemoryError leaves it as a CannotFitError.

    Without `slow_start`, only real pressure cuts a slice: for tasks that peak while they read.
    Without `ceiling`, slices may grow too: for a task that ends only when one takes all the input.
    """

    def __init__(self, name: str, *, slow_start: bool = True, ceiling: bool = True) -> None:
        self.name = name
        self.task = current_task()
        self.runtime = runtime()
        self.forced = self.task.settings.force_interrupts
        self.cuts = self.task.cuts
        self.slice = Slice()
        self.rank = Rank.ORDINARY
        self.rows: Callable[[Any], int] | None = None
        """How many rows a record is, if not one."""
        self.subject: Callable[[], str | None] | None = None
        """Names what is being held, for the error if it cannot fit."""
        self.headroom = self.room = LEAST_ROOM
        self.pacer = SlowStart() if slow_start else None
        self.ceiling = Ceiling() if ceiling else None
        self._last_call = Footprint()
        self._all_calls: Watch | None = None
        self._forced_lengths = self.task.forced_lengths() if self.forced else None
        self._gate: Gate | None = None
        self._rows_read = 0
        self._must_park = False
        self._more_follows = True
        self._consulted = self._sampled = 0.0

    def __enter__(self) -> "ScaleLoop":
        self._watch = self._recent = self.runtime.monitor.watch()
        self.runtime.enter(self)
        try:
            self.count("tasks")
            self.admit()
            self.runtime.announce(self.task)
        except BaseException:
            self.runtime.leave(self)
            raise
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        out_of_memory = isinstance(error, MemoryError)
        if out_of_memory:
            kernel.release_reserve()
            traceback.clear_frames(trace)
        try:
            self._sample()
            if out_of_memory and not isinstance(error, CannotFitError):
                raise self.cannot_fit() from error
        finally:
            self.runtime.leave(self)
            # These refer back to the loop, and the cycle would keep upstream ITasks open.
            self._gate = self.subject = None

    def count(self, counter: str, amount: float = 1) -> None:
        """Adds to one of this function's counters in `stats(sc)`."""
        self.task.tally.counts[self.name][counter] += amount  # type: ignore[assignment]

    def cap(self) -> int:
        """The weight of input that one call may have."""
        if not (self.cuts and self.ceiling):
            return 1 << 62
        most = self.ceiling.weight
        return min(self.pacer.cap(self.room), most) if self.pacer else most

    def forced_length(self) -> int | None:
        """The records in the next slice under spark.itask.forceInterrupts."""
        return next(self._forced_lengths, None) if self._forced_lengths else None

    def slices(self, records: Iterable[Any], boundary: Boundary | None = None) -> Iterator[Gate]:
        """Consecutive slices: one if there are no records, and otherwise none that is empty.

        A slice's `cut` says that another follows. Let go of what it built before asking for that
        one. A slice that is not read to its end is the last.
        """
        source, self._more_follows = iter(records), False
        pending = list(islice(source, 1))
        while True:
            cutter = _Cutter(self, boundary)
            gate = Gate(source, cutter.check, pending)
            with self._call(gate):
                yield gate
            if not gate.cut:
                return
            self.interrupted(cutter.cause)

    @contextmanager
    def whole(
        self, records: Iterable[Any], check: Callable[[], None], last: bool = False
    ) -> Iterator[Gate]:
        """A slice that cannot be cut. `check` runs every so often while it is read."""
        self._more_follows = not last

        def on_record(gate: Gate, record: Any, weight: int) -> bool:
            self._before_record(gate, weight)
            self._pass_record(record)
            check()
            return False

        gate = Gate(iter(records), on_record, [])
        with self._call(gate):
            yield gate

    def ahead(self, source: Iterator[Any], pending: list[Any], boundary: Boundary | None) -> Gate:
        """The next slice, to be stored for a later call. What follows it waits in `pending`."""
        return Gate(source, _Cutter(self, boundary).check, pending)

    def aborted(self, weight: int) -> None:
        """Forgets a call on `weight` of input that did not fit. The next gets half at most."""
        self.count("replays")
        self._gate = None
        self.cuts = True  # even in `check`'s whole run, or the same call would be tried for ever
        self.runtime.monitor.reclaim(collect=True)
        self.runtime.monitor.restart()
        self.interrupted("replay")
        if self.pacer:
            self.pacer.halve(weight, self.room)

    def is_only_call(self) -> bool:
        """Whether the present call is known to have had the whole partition."""
        ended = self._gate is not None and self._gate.ended
        return ended and self.slice.is_first and not self._more_follows

    def interrupted(self, cause: str) -> None:
        """Counts an interrupt, and waits until the scheduler lets the task go on."""
        self.count("interrupts")
        self.count(f"interrupts by {cause}")
        self._sample(interrupted=True)
        self.admit()

    def admit(self) -> None:
        """Starts a new stretch of work, whose growth counts from here. It may park the task."""
        self._watch = self.runtime.monitor.watch()
        self._consult()
        if self._must_park:
            self.runtime.manager.reduce()
            self.runtime.monitor.reclaim(collect=False)
            kernel.trim()
            self._watch = self.runtime.monitor.watch()
            began = time.monotonic()
            self._publish()
            self.runtime.scheduler.park(self.name, self._claim)
            self.count("parks")
            self.count("seconds_parked", time.monotonic() - began)

    def begin_merging(self) -> None:
        """For after the last call. The room that its memory took is better used on fewer passes."""
        self.rank = Rank.MERGER
        kernel.trim()
        self.admit()

    def pressed(self) -> bool:
        """Whether the task should let go of what it has built since the slice began."""
        self._read()
        return self._pressure()

    @property
    def growth(self) -> int:
        """What the worker has gained since the slice began, at the monitor's last reading."""
        return self._watch.growth

    def insist(self) -> None:
        """For work that cannot be cut: makes what room it can, and fails past the whole limit."""
        if self.pressed():
            self._refuse_beyond_limit(self._watch.growth)

    def cannot_fit(self, subject: str | None = None) -> CannotFitError:
        """The error for `subject`, by default whatever the task is holding."""
        limit, advice = self.runtime.limit(), "Make it smaller"
        subject = subject or (self.subject() if self.subject else None)
        if subject is None:
            read = self._read_so_far()
            subject = f"the record at position {self.slice.offset + max(read - 1, 0)}"
            if self._gate and not (self._gate.cut or self._gate.ended):
                subject += " or the next"
            if self._gate and self._gate.count > 1:
                subject += f", with the {read - 1} before it in the same call,"
                advice = "Use replay=True if the function has no side effects, make it hold less"
        remedy = _REMEDIES.get(limit.source, "raise spark.executor.memoryOverhead")
        return CannotFitError(
            f"{self.name} ran out of memory in {self.task.label}: {subject} cannot fit in "
            f"{limit}. {advice}, or {remedy}."
        )

    @contextmanager
    def _call(self, gate: Gate) -> Iterator[None]:
        self._gate, self._rows_read = gate, 0
        self.count("calls")
        try:
            yield
        except GeneratorExit:
            self.count("records", self._read_so_far())
            raise
        if isinstance(gate.error, (SpillError, MemoryError)):
            raise gate.error  # the function swallowed it, and has not seen all its input
        monitor, watch = self.runtime.monitor, self._watch
        monitor.reclaim(collect=False)
        least_need = watch.peak_growth if self._read_so_far() == 1 else 0
        self.runtime.scheduler.row.need = least_need * 5 // 4
        if self.runtime.scheduler.limit.source == limits.SETTING:
            self._refuse_beyond_limit(least_need)
        if watch.growth > max(self.room // 2, 8 * LEAST_ROOM):
            monitor.reclaim(collect=True)
        self.count("records", self._read_so_far())
        self.slice = Slice(self.slice.offset + self._read_so_far(), is_first=False)
        self._gate = None
        self._learn(gate.weight, watch)

    def _learn(self, weight: int, watch: Watch) -> None:
        # What is kept is read as a level. A sum of each call's growth would drift upwards, since
        # mapped and resident memory rise at different times, and either may fall between calls.
        peak, self._all_calls = watch.peak_growth, self._all_calls or watch
        self._all_calls.lower_start()
        call = Footprint(weight, peak, self._last_call.kept, self._all_calls.growth)
        self._last_call = call
        if self.pacer:
            self.pacer.learn(call)
        if self.ceiling:
            self.ceiling.learn(call, self.room)

    def _read_so_far(self) -> int:
        return self._rows_read if self.rows else self._gate.count if self._gate else 0

    def _before_record(self, gate: Gate, weight: int) -> None:
        if not gate.count:
            # What the function loaded before its first record is not the slice's doing.
            self._watch = self.runtime.monitor.watch()
            if self._watch.resident > self.runtime.scheduler.row.base + LEAST_ROOM:
                self._consult()
        gate.due = 0 if self.rows else gate.weight + weight + min(CHECK_EVERY, self.room // 8)

    def _pass_record(self, record: Any) -> None:
        if self.rows:
            self._rows_read += self.rows(record)

    def _read(self) -> None:
        self.runtime.monitor.read()
        now = time.monotonic()
        if now - self._consulted > CONSULT_EVERY:
            self._consult()
            if now - self._sampled > SAMPLE_EVERY:
                self._sample()

    def _pressure(self) -> bool:
        if self._watch.signal(self.room) is Signal.GROW:
            return False
        if self.runtime.manager.reduce():
            self.runtime.monitor.reclaim(collect=False)
        return self._watch.signal(self.room) is Signal.REDUCE

    def _refuse_beyond_limit(self, growth: int) -> None:
        limit = self.runtime.scheduler.limit
        # The overhead allowance is a guess: a heap that is not full leaves more.
        if growth > limit.bytes * (1 if limit.source == limits.SETTING else 0.9) and (
            limit.source != limits.OVERHEAD
        ):
            raise self.cannot_fit()

    def _publish(self) -> None:
        row, loops = self.runtime.scheduler.row, self.runtime.loops
        row.resident = self.runtime.monitor.resident
        row.base = min(self._watch.resident, row.resident)
        row.rank = Rank.BARRIER if self.task.barrier else min(loop.rank for loop in loops)

    def _consult(self) -> None:
        self._publish()
        self.runtime.scheduler.consult(self._claim)
        self._consulted = time.monotonic()

    def _claim(self, decision: Decision) -> int:
        """Takes the scheduler's decision, and answers with the most that this slice may reach."""
        monitor, row = self.runtime.monitor, self.runtime.scheduler.row
        self._must_park = not decision.run
        self.headroom = decision.headroom
        if monitor.address_limit:
            unmapped = monitor.address_limit.bytes - self._watch.address_space
            self.headroom = min(self.headroom, unmapped)
        stacked = len(self.runtime.loops) ** 0.5
        self.room = max(int(self.headroom * SHARE / stacked), LEAST_ROOM)
        self.runtime.manager.allowance = 0 if self.forced else self.room // 3
        committed = self.pacer.density * self._gate.weight if self.pacer and self._gate else 0
        planned = self.room if decision.run else 0
        return row.base + int(1.5 * max(planned, min(committed, 2 * self.room), self.growth))

    def _sample(self, interrupted: bool = False) -> None:
        recent, self._recent = self._recent, self.runtime.monitor.watch()
        limit, tally = self.runtime.limit(), self.task.tally
        mapped = limit.source == limits.ADDRESS_SPACE
        memory = recent.peak_address_space if mapped else recent.peak_resident
        worker = f"{os.uname().nodename}:{self.runtime.pid}"
        tally.note_sample(Sample(time.time(), memory, limit.bytes, interrupted, self.name, worker))
        tally.peaks[self.name] = max(tally.peaks[self.name], recent.peak_resident)
        self._sampled = time.monotonic()


class _Cutter:
    """Decides where one slice ends."""

    def __init__(self, loop: ScaleLoop, boundary: Boundary | None) -> None:
        self.cause = ""
        self._loop, self._boundary = loop, boundary
        self._length = loop.forced_length()
        # The gate does not ask about every record, so `_last` counts only at `_last_count`.
        self._last: Any = None
        self._last_count = -1

    def check(self, gate: Gate, record: Any, weight: int) -> bool:
        loop = self._loop
        loop._before_record(gate, weight)
        if gate.count and loop.cuts and not self.cause:
            self.cause = self._cause(gate, weight)
        if self.cause and self._may_cut_before(gate, record):
            return True
        if self._boundary and (self.cause or self._length or loop.rows or not gate.count):
            self._last, self._last_count = self._boundary.last(record), gate.count + 1
        loop._pass_record(record)
        gate.due = 0 if self.cause or self._length else min(gate.due, loop.cap())
        return False

    def _cause(self, gate: Gate, weight: int) -> str:
        loop = self._loop
        if self._length:
            if gate.count >= self._length:
                return "force"
            if gate.count % 64 and weight < CHECK_EVERY // 64:
                return ""
        if loop.pressed() or (loop.ceiling and gate.weight + weight > loop.ceiling.weight):
            return "pressure"
        if loop._must_park:
            return "the scheduler"
        if loop.pacer:
            held = loop.growth if loop.slice.is_first else 0
            if gate.weight + weight > loop.cap() or held > max(2 * FIRST * loop.room, 2 << 20):
                return "slow start"
        return ""

    def _may_cut_before(self, gate: Gate, record: Any) -> bool:
        if self._boundary is None:
            return True
        value = self._boundary.first(record)
        if gate.count == self._last_count and value is not self._last and value != self._last:
            self._loop.subject = None
            return True
        position = self._loop.slice.offset + self._loop._read_so_far()
        self._loop.subject = lambda: (
            f"the run of records with the boundary value {brief(value)}, at position {position},"
        )
        if not position % 64 or self._loop.rows or kernel.weigh(record) > CHECK_EVERY // 64:
            self._loop.insist()
        return False
