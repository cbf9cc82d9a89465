"""The check that a SliceIterator runs as a slice is read. It watches memory, and ends the slice."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from spark_itask.kernel import SliceIterator
from spark_itask.runtime.budget import MemoryBudget
from spark_itask.runtime.record_format import Boundary, RecordFormat
from spark_itask.runtime.sizing.sizer import Sizer

STREAMING = 8
"""A call that has read this many bytes for each that it keeps is checked that much less often."""


@dataclass
class SliceReader:
    budget: MemoryBudget
    sizer: Sizer
    format: RecordFormat
    max_records: int | None = None  # None for a slice that may not be cut
    boundary: Boundary | None = None
    forced_length: int | None = None
    offset: int = 0
    on_check: Callable[[], None] | None = None
    run: tuple[Any, int] | None = None  # the boundary= value that delays a cut, and its position

    is_in_call = False  # False while the slice is only being stored, for a later call
    cause = ""
    extra_rows = 0  # the rows read so far, less the records: a DataFrame's batch is one record
    _last: tuple[int, Any] = -1, None  # the count after the last check, and its boundary value

    def check(self, iterator: SliceIterator, record: Any, weight: int) -> bool:
        """Whether to cut the slice before this record. If not, it sets when to check next."""
        budget, step, rows = self.budget, self.format.check_every, self.format.rows(record)
        if not iterator.count:
            budget.begin_call()
        if self.is_in_call:
            budget.expect(self.sizer.density * (iterator.weight + weight))
        if iterator.weight > STREAMING * max(budget.growth, step):
            step *= STREAMING
        due = iterator.weight + weight + min(step, budget.room // 8)
        if self.on_check:
            self.on_check()
        if self.max_records:
            if iterator.count and not self.cause:
                self.cause = self._cause(iterator, weight, rows, self.max_records)
            if self.cause and self._may_cut_before(iterator, record, weight):
                return True
            if self.boundary:
                self._last = iterator.count + 1, self.boundary.last(record)
            # A record weighs at least 1, so the next check comes before `max_records` is passed.
            last = iterator.weight + weight + self.max_records - iterator.count - 1
            due = min(due, self.sizer.best_weight(budget.room), last)
        iterator.due = 0 if self.cause or self.forced_length else due
        self.extra_rows += rows - 1
        return False

    def _cause(self, iterator: SliceIterator, weight: int, rows: int, max_records: int) -> str:
        budget, rows = self.budget, iterator.count + self.extra_rows + rows
        if max(iterator.count + 1, rows) > max_records:
            return "max_records"
        if self.forced_length and iterator.count >= self.forced_length:
            return "force"
        if self.forced_length and not self._should_read_memory(iterator, weight):
            return ""
        if budget.pressed():
            return "pressure"
        if budget.must_park:
            return "the scheduler"
        return self.sizer.cause_to_cut(iterator.weight + weight, rows, budget.growth, budget.room)

    def _may_cut_before(self, iterator: SliceIterator, record: Any, weight: int) -> bool:
        if self.boundary is None:
            return True
        value, (count, last) = self.boundary.first(record), self._last
        if iterator.count == count and value is not last and value != last:
            self.run = None
            return True
        self.run = value, self.offset + iterator.count + self.extra_rows
        if self._should_read_memory(iterator, weight):
            self.budget.require_fit()
        return False

    def _should_read_memory(self, iterator: SliceIterator, weight: int) -> bool:
        """For when `check` runs at every record: only at each 64th, and at large ones."""
        return not iterator.count % 64 or weight >= self.format.check_every // 64
