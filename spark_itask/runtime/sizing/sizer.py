"""Decides how much input each call gets. It works on plain numbers, and never reads memory."""

from dataclasses import dataclass

from spark_itask.runtime.sizing.size_search import UNLIMITED, SizeSearch

FIRST = 1 / 16
"""The weight of the first slice, as a fraction of the room."""
SPEED_UP, BACK_OFF = 4, 0.7
SMALL = 256 << 10


@dataclass(frozen=True)
class Footprint:
    """What one call read, and the memory and time that it took."""

    weight: int = 0
    peak: int = 0
    kept_before: int = 0
    kept: int = 0
    """The worker's growth over all calls so far. It may be a model, or freed memory that is still
    resident. A call that reuses freed memory shows a lower peak than it really has."""
    rows: int = 0
    is_first: bool = False
    seconds: float = 0
    seconds_before: float = 0
    """Between the end of the previous call and the start of this one."""

    @property
    def freed_most(self) -> bool:
        return self.kept - self.kept_before < self.peak / 2


class Sizer:
    """The base policy, for a task that grows as it reads: a call ends when memory runs short.

    A call that reuses freed memory shows no growth for that part, so each call could take more
    input than the last, without end. The `ceiling` on a call's input stops that. With
    `ceiling=False`, one call may take all the input.
    """

    density = 0.0
    """The peak to expect for each byte of input. That much is reserved while a call reads."""
    fixed_peak = smallest_abort = 0
    """What a call needs however small it is, and the growth below which it is never aborted."""

    def __init__(self, ceiling: bool = True) -> None:
        self._has_ceiling, self._ceiling = ceiling, UNLIMITED
        self._kept = self._tolerated = 0
        self._size_search: SizeSearch | None = None

    def cap(self, room: int) -> int:
        """The greatest weight of input that the next call can safely have."""
        return self._ceiling

    def best_weight(self, room: int) -> int:
        """`cap`, or less if smaller calls are quicker."""
        # Slow start stops growing calls once the worker holds over `room` bytes from earlier ones.
        # A smaller trial size would then stay for good.
        if self._size_search and self._kept < room:
            return min(self._size_search.weight, self.cap(room))
        return self.cap(room)

    def rows_within_cap(self, rows: int, weight: int, room: int, is_first: bool) -> int:
        """`cap` in rows, for a batch with these `rows` and this `weight`."""
        return rows * self.cap(room) // max(weight, 1)

    def cause_to_cut(self, weight: int, rows: int, growth: int, room: int) -> str:
        """Why a call that has grown by `growth` may not have this much input, or "" if it may."""
        if weight > self._ceiling:
            return "pressure"
        if weight > self.cap(room) or self._is_too_large(rows, growth, room):
            return "slow start"
        return "size search" if self._size_search and weight > self.best_weight(room) else ""

    def start_search(self) -> None:
        self._size_search = self._size_search or SizeSearch()

    def learn(self, call: Footprint, room: int) -> None:
        """Adjusts the sizes after a call that has finished."""
        self._kept = call.kept
        if self._size_search:
            self._size_search.learn(call.weight, call.seconds)
        keeps_much = self._has_ceiling and call.kept_before > room
        if not keeps_much:
            self._tolerated = call.kept
        elif call.kept > self._tolerated + max(room // 8, 2 * SMALL):
            # The ceiling has a minimum, since a function's own cache grows with any slice size.
            self._ceiling = int(max(BACK_OFF * call.weight, FIRST * room, SMALL))
            self._tolerated = call.kept

    def halve(self, rows: int, weight: int, room: int) -> None:
        """Adjusts the sizes after a call that did not fit."""

    def _is_too_large(self, rows: int, growth: int, room: int) -> bool:
        return False


class MapSideSizer(Sizer):
    """Leaves half the room to the shuffle's writer. Interrupts are cheap here: none spills."""

    def cause_to_cut(self, weight: int, rows: int, growth: int, room: int) -> str:
        return "pressure" if growth > room // 2 else super().cause_to_cut(weight, rows, 0, room)

    def learn(self, call: Footprint, room: int) -> None:
        """Caps later slices, since one that reuses freed memory could get too large to pickle."""
        super().learn(call, room)
        self._ceiling = min(self._ceiling, max(call.weight, room // 2))
