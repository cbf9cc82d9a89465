"""Finds the size of call that gets through the input soonest, among those that fit in memory.

A table that stays in the processor's cache fills much faster than one that takes the whole room.
But a function may also pay for each call, so only a measurement can tell.
"""

import math

UNLIMITED = 1 << 62
SMALLEST = 512 << 10
TRIAL = 0.1
"""The seconds that a size is tried for, or one call if that is longer."""
GAIN = 0.95
"""A new size is kept if it takes less than this fraction of the best size's time for a byte."""
LONGEST_REST = 256
"""The most time between two trials, as a multiple of a trial's."""


class SizeSearch:
    """Tries calls `step` times smaller, then larger, and goes on for as long as each step gains."""

    step, smallest = 4, SMALLEST
    slow = 200e-9  # seconds a byte. For a slower function, the CPU's cache makes no difference.

    def __init__(self) -> None:
        self.weight = UNLIMITED
        """The most input that the next call should have."""
        self._best = UNLIMITED  # what `weight` returns to after a trial
        self._size = self._pace = 0.0  # of the best calls: their weight, and seconds a byte
        self._upwards, self._rest, self._due = False, 1, TRIAL
        self._calls, self._read, self._work, self._seconds = 0, 0, 0, 0.0

    def learn(self, size: int, seconds: float, weight: int | None = None) -> None:
        """Time is judged by the byte, so a `size` that counts rows needs their `weight`."""
        self._calls += 1
        self._read += max(size, 1)
        self._work += max(weight or size, 1)
        self._seconds += seconds
        if self._seconds >= self._due:
            calls, seconds = self._calls, self._seconds
            self._decide(self._read / calls, seconds / self._work, seconds / calls)
            self._calls, self._read, self._work, self._seconds = 0, 0, 0, 0.0

    def _decide(self, size: float, pace: float, seconds: float) -> None:
        if self.weight == self._best or self._is_gain(size, pace):
            self._size, self._pace, self._due = size, pace, TRIAL
            if pace > self.slow:
                self.weight = self._best = UNLIMITED
                return
            self._best = max(int(size), self.smallest) if self.weight == UNLIMITED else self.weight
            self.weight = max(int(self._next_trial(size)), self.smallest)
            if self.weight != self._best:
                return
        self._upwards, self._rest = not self._upwards, min(2 * self._rest, LONGEST_REST)
        self.weight, self._due = self._best, self._rest * max(seconds, TRIAL)

    def _next_trial(self, size: float) -> float:
        return size * self.step if self._upwards else size / self.step

    def _is_gain(self, size: float, pace: float) -> bool:
        """A trial counts only if the calls changed size, which memory or a bucket may prevent."""
        moved = size > self._size if self._upwards else size < self._size
        return moved and pace < GAIN * self._pace


class RowSearch(SizeSearch):
    """Sizes in rows. It times one call at the present size, and then tries `first_trial` rows."""

    step, smallest, slow = 2, 1, math.inf

    def __init__(self, first_trial: int) -> None:
        super().__init__()
        self._first_trial, self._due = [first_trial], 0

    def _next_trial(self, size: float) -> float:
        return self._first_trial.pop() if self._first_trial else super()._next_trial(size)
