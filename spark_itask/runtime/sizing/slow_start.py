"""Slow start: sizes each slice from the peak of the call before it.

A function's peak often comes after its input has ended, when a cut no longer helps. So the first
slice is small, and each later one is scaled by how much of its room the last call used.

`Cost` is that rule. `SlowStart` applies it to the weight of records, and `BatchSize` to rows.
"""

import math
from typing import NamedTuple

from spark_itask.runtime.sizing.sizer import FIRST, SMALL, SPEED_UP, Footprint, Sizer


class Cost(NamedTuple):
    """The memory that the last call needed, and how much larger the next call may therefore be."""

    total: int
    """Its peak, plus what earlier calls had left behind, since it may have reused that unseen."""
    kept: int
    """What all the calls so far have left behind. The next call may reuse it."""
    freed_most: bool

    def factor(self, room: int) -> float:
        """How many times `total` the next call may need. Below 1, it must be smaller."""
        return (room + self.kept) / self.total

    def step(self, room: int) -> float:
        """How many times the input it may have, even if memory grows with the square of that."""
        return min(math.sqrt(self.factor(room)), SPEED_UP)

    def may_grow(self, room: int) -> bool:
        """False once calls keep their memory, and together have kept more than `room`."""
        return self.freed_most or self.kept < room


class SlowStart(Sizer):
    _weight = _peak = 0
    _cost = Cost(0, 0, freed_most=False)

    def cap(self, room: int) -> int:
        if not self._weight:
            return int(room * FIRST)
        if self._weight < SMALL and self._peak < room // 16:
            return min(SPEED_UP * self._weight, self._ceiling)
        most = self._cost.step(room) if self._cost.may_grow(room) else 1
        return min(int(self._weight * min(self._cost.factor(room), most)), self._ceiling)

    def learn(self, call: Footprint, room: int) -> None:
        super().learn(call, room)
        self._weight, self._peak = max(call.weight, 1), max(call.peak, 1)
        self.density = self._peak / self._weight
        total = max(call.kept_before + self._peak, call.kept)
        self._cost = Cost(total, call.kept, call.peak > 0 and call.freed_most)

    def halve(self, rows: int, weight: int, room: int) -> None:
        self._weight, self._peak = max(weight, 1), room
        self._cost = self._cost._replace(total=2 * (room + self._cost.kept))

    def _is_too_large(self, rows: int, growth: int, room: int) -> bool:
        """Before `density` is known, a call also ends once it has grown by twice its first cap."""
        return not self.density and growth > max(2 * FIRST * room, 2 << 20)
