"""Slow start for a DataFrame's rows, whose weight says nothing of the memory that a call needs.

The first call gets a few rows, and each later one is scaled by the same `Cost` as in `SlowStart`.
It differs from that class in these ways:

- The cost leaves out what the first call has loaded, and any peak that fewer rows did not lower.
- The size is set when a call ends, where `SlowStart` follows the room as that changes.
- A call that exceeds its room at least halves the next.
- A size that has failed is remembered, since a refused allocation does not show in any peak.
"""

import math

from spark_itask.runtime.sizing.size_search import UNLIMITED, RowSearch
from spark_itask.runtime.sizing.sizer import SPEED_UP, Footprint, Sizer
from spark_itask.runtime.sizing.slow_start import Cost

FEW = 4
PATIENCE = 64
"""After a size fails, this many calls must fit at half of it before it is tried again."""
CACHED, UNCACHED = 4 << 20, 32 << 20
"""A peak under CACHED fits the processor's cache. Above UNCACHED, malloc maps new pages."""
LONG = 0.05
"""Seconds. A longer call gains nothing from more rows, and may lose: a model pads each text to the
longest of its batch."""


class BatchSize(Sizer):
    """With `search`, it tries smaller calls once one peaks high or takes long.

    It is pickled, so that a stage's later tasks start from what an earlier one has learned.
    """

    smallest_abort = 32 << 20

    def __init__(self, search: bool = False, ceiling: bool = True) -> None:
        super().__init__(ceiling)
        self._may_search, self._row_weight = search, 1.0
        self._search: RowSearch | None = None
        self._measured = FEW
        self._limit = UNLIMITED  # half the last size that failed
        self._patience, self._fitted, self._retrying = PATIENCE, 0, False
        self._most_fitted = 0  # the most rows that have fitted, since a call last exceeded its room
        self._loaded = 0  # what a task's first call has left behind, such as a model
        self._too_costly: int | None = None  # the cost of the first call that exceeded its room

    @property
    def rows(self) -> int:
        """The most that the next call should have."""
        quickest = self._search.weight if self._search else UNLIMITED
        return min(self._measured, self._limit, quickest)

    def cap(self, room: int) -> int:
        """`rows` as a weight, which bounds the call if its rows are heavier than the last."""
        return min(math.ceil(self.rows * self._row_weight), self._ceiling)

    def rows_within_cap(self, rows: int, weight: int, room: int, is_first: bool) -> int:
        if is_first:
            self._row_weight = weight / max(rows, 1)
        return min(self.rows, super().rows_within_cap(rows, weight, room, is_first))

    def learn(self, call: Footprint, room: int) -> None:
        super().learn(call, room)
        if call.is_first:
            self._loaded = call.kept
        if not call.rows:
            return
        self._fitted += 2 * call.rows > self._limit
        if self._fitted >= self._patience:  # one large row may have set the limit
            self._limit, self._fitted, self._retrying = 2 * self._limit, 0, True
        self._row_weight, self.fixed_peak = call.weight / call.rows, min(self.fixed_peak, call.peak)
        kept = max(call.kept - self._loaded, 0)
        total = max(call.kept_before + call.peak, call.kept) - self._loaded - self.fixed_peak
        cost = Cost(max(total, 1), kept, call.freed_most)
        self.density = min(cost.total, call.peak) / max(call.weight, 1)
        if self._may_search and not call.is_first:  # the first call's time includes loading
            self._learn_speed(call, cost.total)
        factor = cost.factor(room)
        if factor < 1:
            return self._shrink(call, cost.total, factor)
        step = cost.step(room)
        if self._loaded > room // 16 and call.rows < 16 * FEW:
            # `_loaded` may be freed memory. A call that reuses it shows too low a peak.
            step = min(step, 2)
        self._most_fitted = max(self._most_fitted, call.rows)
        grown = call.rows * step
        if not cost.may_grow(room):
            grown = min(math.ceil(grown), self._most_fitted)
        # A call that got only the last few rows of a batch must not lower the size.
        self._measured = int(max(grown, min(self._measured, call.rows * factor)))
        self._too_costly = None

    def halve(self, rows: int, weight: int, room: int) -> None:
        self._patience = 2 * self._patience if self._retrying else self._patience
        self._measured = self._limit = max(rows // 2, 1)
        self._row_weight = weight / max(rows, 1)
        self._fitted, self._most_fitted, self._retrying, self._too_costly = 0, 0, False, 0

    def _is_too_large(self, rows: int, growth: int, room: int) -> bool:
        return rows > self.rows

    def _learn_speed(self, call: Footprint, cost: int) -> None:
        seconds = call.seconds_before + call.seconds  # with Spark's own work between calls
        # Halving such a peak would not make it fit the CPU's cache, so try a size that would.
        if not self._search and min(cost, call.peak) > UNCACHED:
            self._search = RowSearch(call.rows * CACHED // cost)
        elif not self._search and seconds > LONG:
            self._search = RowSearch(call.rows // SPEED_UP)
        if self._search:
            self._search.learn(call.rows, seconds, call.weight)

    def _shrink(self, call: Footprint, cost: int, factor: float) -> None:
        self._measured = max(int(call.rows * min(factor, 0.5)), 1)
        self._most_fitted = 0
        if call.rows > 1:
            self._too_costly = cost if self._too_costly is None else self._too_costly
        elif self._too_costly is not None and cost > 0.9 * self._too_costly:
            # Fewer rows have not helped, so this peak is the function's own and not the rows'.
            self.fixed_peak, self._measured, self._limit = call.peak, 2, UNLIMITED
