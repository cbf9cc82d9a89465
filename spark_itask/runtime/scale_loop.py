"""The scale loop: hands a task its input in slices that end when memory runs short.

A slice ends as any iterator does. The task finishes as usual, which releases its locals and the
input it has read, and the next slice starts at the first record that it has not seen.
"""

import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from types import TracebackType
from typing import Any

from spark_itask import errors, kernel
from spark_itask.errors import MAKE_IT_SMALLER, Advice, CannotFitError, SpillError, brief
from spark_itask.kernel import SliceIterator
from spark_itask.runtime.budget import CONSULT_EVERY, MemoryBudget
from spark_itask.runtime.monitor import Watch
from spark_itask.runtime.record_format import Boundary, RecordFormat
from spark_itask.runtime.sizing.size_search import UNLIMITED
from spark_itask.runtime.sizing.sizer import Footprint, Sizer
from spark_itask.runtime.sizing.slow_start import SlowStart
from spark_itask.runtime.slice_reader import SliceReader
from spark_itask.runtime.task import Task
from spark_itask.runtime.worker_table import Rank


@dataclass(frozen=True)
class Slice:
    """The part of the partition that one call sees."""

    offset: int = 0
    """How many records, or rows of a DataFrame, went to earlier calls."""
    is_first: bool = True


class ScaleLoop:
    """One ITask's run, as a context manager. A MemoryError leaves it as a CannotFitError."""

    def __init__(
        self,
        name: str,
        task: Task,
        sizer: Sizer | None = None,
        *,
        cuts: bool = True,
        max_records: int | None = None,
        advice: Advice = errors.FOR_FUNCTION,
    ) -> None:
        self.name, self.task = name, task
        self.budget = MemoryBudget(name, task)
        self.format = RecordFormat()
        self.forced = task.settings.force_interrupts
        self.slice = Slice()
        self._sizer, self._advice = sizer or SlowStart(), advice
        self._cuts, self._max_records = cuts and task.cuts, int(max_records or UNLIMITED)
        self._part: Callable[[], str] | None = None
        self._call_began = self._call_ended = self._admitted = 0.0
        self._all_calls: Watch | None = None
        self._kept = 0
        self._forced_lengths = task.forced_lengths() if self.forced else None
        self._iterator: SliceIterator | None = None
        self._reader = SliceReader(self.budget, self._sizer, self.format)
        self._more_follows = True

    def __enter__(self) -> "ScaleLoop":
        self.count("tasks")
        self.budget.open(self._position)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        out_of_memory = isinstance(error, MemoryError)
        if out_of_memory:
            kernel.release_reserve()
            traceback.clear_frames(trace)
        try:
            self.budget.sample()
            if out_of_memory and not isinstance(error, CannotFitError):
                # PySpark shows a UDF's error without its cause, which has the user's frames.
                raise self.budget.cannot_fit().with_traceback(trace) from error
        finally:
            self.budget.close()
            self._iterator = self._reader.on_check = None  # these refer back to the loop

    def read_as(self, format: RecordFormat, sizer: Sizer | None = None) -> None:
        """Call it before the first slice, once the kind of record is known."""
        self.format, self._sizer = format, sizer or self._sizer

    def begin_part(self, part: Callable[[], str]) -> None:
        """Starts on other input, such as the next group, and keeps the sizes. `part` names it."""
        self._part, self.slice, self._more_follows = part, Slice(), True
        self.budget.rank = Rank.ORDINARY

    def count(self, counter: str) -> None:
        self.task.count(self.name, counter)

    def cap(self) -> int:
        """The weight of input that one call may have."""
        return self._sizer.cap(self.budget.room) if self._cuts else UNLIMITED

    def best_weight(self) -> int:
        """The weight of input that one call should have: `cap` or less."""
        return self._sizer.best_weight(self.budget.room) if self._cuts else UNLIMITED

    def rows_within_cap(self, rows: int, weight: int) -> int:
        """How many rows one call may have, of a batch with these `rows` and this `weight`."""
        if not self._cuts:
            return max(rows, 1)
        is_first = self._all_calls is None and not self._iterator
        fits = self._sizer.rows_within_cap(rows, weight, self.budget.room, is_first)
        return max(min(fits, self._max_records), 1)

    def is_past_hard_line(self) -> bool:
        """Whether a call that can be replayed should be aborted."""
        past = self.budget.is_past_hard_line(self._sizer.fixed_peak)
        return past and self.budget.growth > self._sizer.smallest_abort

    def search_for_size(self, seconds_owed: float = 0) -> None:
        """From now on calls may be smaller than memory allows, where that is quicker.

        `seconds_owed` is added to the present call's time, for merging that it causes later.
        """
        self._call_began -= seconds_owed
        if self._cuts and not self.forced:
            self._sizer.start_search()

    def forced_length(self) -> int | None:
        """The records in the next slice under spark.itask.forceInterrupts."""
        return next(self._forced_lengths, None) if self._forced_lengths else None

    def slices(
        self, records: Iterable[Any], boundary: Boundary | None = None
    ) -> Iterator[SliceIterator]:
        """Consecutive slices: one if there are no records, and otherwise none that is empty.

        If a slice's `cut` is set, another follows: release what was built from this one before
        asking for it. A slice that is not read to its end is the last.
        """
        source, self._more_follows = iter(records), False
        pending = list(islice(source, 1))
        while True:
            with self._call(iterator := self._next_slice(source, pending, boundary)):
                yield iterator
            if not iterator.cut:
                return
            self.format.put_back(pending)
            self.interrupted(self._reader.cause)

    @contextmanager
    def whole(
        self, records: Iterable[Any], check: Callable[[], None], last: bool = False
    ) -> Iterator[SliceIterator]:
        """A slice that cannot be cut. `check` runs every so often while it is read."""
        self._more_follows = not last
        run = self._reader.run  # the slice may have been stored by `ahead`
        self._reader = SliceReader(self.budget, self._sizer, self.format, on_check=check, run=run)
        with self._call(iterator := SliceIterator(iter(records), self._reader.check, [])):
            yield iterator

    def ahead(
        self, source: Iterator[Any], pending: list[Any], boundary: Boundary | None
    ) -> SliceIterator:
        """The next slice, to be stored for a later call. What follows it waits in `pending`."""
        self.format.put_back(pending)
        return self._next_slice(source, pending, boundary)

    def aborted(self, weight: int, rows: int) -> None:
        """Notes that a call on this much input did not fit. The next gets half of it at most."""
        self.count("replays")
        self._iterator, self._call_ended = None, 0.0
        self._cuts = True  # even where cuts were off, or the same call would be tried for ever
        self.budget.abort_call()
        self.interrupted("replay")
        self._sizer.halve(rows, weight, self.budget.room)

    def is_only_call(self) -> bool:
        """Whether the present call has read the whole partition, so that nothing needs merging."""
        ended = self._iterator is not None and self._iterator.ended
        return ended and self.slice.is_first and not self._more_follows

    def interrupted(self, cause: str) -> None:
        """Counts an interrupt, and waits until the scheduler lets the task go on."""
        self.count("interrupts")
        self.count(f"interrupts by {cause}")
        # Calls on a few rows are too short to consult the scheduler after each one.
        if self.format.has_rows and cause != "replay" and not self.budget.must_park:
            if time.monotonic() < self._admitted + CONSULT_EVERY:
                return
            self._admitted = time.monotonic()
        self.budget.sample(interrupted=True)
        self.budget.admit()

    def _next_slice(
        self, source: Iterator[Any], pending: list[Any], boundary: Boundary | None
    ) -> SliceIterator:
        most = self._max_records if self._cuts else None
        cutting = most, boundary, self.forced_length(), self.slice.offset
        self._reader = SliceReader(self.budget, self._sizer, self.format, *cutting)
        return SliceIterator(source, self._reader.check, pending)

    def _position(self) -> tuple[str, str]:
        """What the call was reading when it ran out of memory, and what to do about that."""
        iterator, first, read = self._iterator, self.slice.offset, self._read_so_far()
        if run := self._reader.run:
            subject = f"the run of records with the boundary value {brief(run[0])}"
            return f"{subject}, at position {run[1]},", MAKE_IT_SMALLER
        if self.format.has_rows:
            within = f" of {self._part()}" if self._part else ""
            if read:
                advice = MAKE_IT_SMALLER if read == 1 else self._advice.call
                return errors.rows_at(first, read) + within, advice
            return f"the batch at position {first}{within}", self._advice.batch
        subject = f"the record at position {first + max(read - 1, 0)}"
        if iterator and not (iterator.cut or iterator.ended):
            subject += " or the next"
        if iterator and iterator.count > 1:
            subject += f", with the {read - 1} before it in the same call,"
            return subject, errors.REPLAY_OR_HOLD_LESS
        return subject, MAKE_IT_SMALLER

    @contextmanager
    def _call(self, iterator: SliceIterator) -> Iterator[None]:
        self._iterator, self._reader.is_in_call = iterator, True
        self.count("calls")
        self._call_began = time.perf_counter()
        try:
            yield
        except GeneratorExit:
            self.task.count(self.name, "records", self._read_so_far())
            raise
        if isinstance(iterator.error, (SpillError, MemoryError)):
            raise iterator.error  # the function swallowed it, and has not seen all its input
        watch = self.budget.end_call(read := self._read_so_far())
        self.task.count(self.name, "records", read)
        self.slice, self._iterator = Slice(self.slice.offset + read, is_first=False), None
        self._sizer.learn(self._footprint(iterator.weight, read, watch), self.budget.room)

    def _footprint(self, weight: int, rows: int, watch: Watch) -> Footprint:
        is_first, peak, kept_before = self._all_calls is None, watch.peak_growth, self._kept
        # What is kept is measured from the first call's start. A sum of each call's growth would
        # drift upwards, since mapped and resident memory rise and fall at different times.
        self._all_calls = self._all_calls or watch
        self._all_calls.lower_start()
        self._kept, began = self._all_calls.growth, self._call_began
        pause, self._call_ended = began - (self._call_ended or began), time.perf_counter()
        seconds = self._call_ended - began
        return Footprint(weight, peak, kept_before, self._kept, rows, is_first, seconds, pause)

    def _read_so_far(self) -> int:
        return self._iterator.count + self._reader.extra_rows if self._iterator else 0
