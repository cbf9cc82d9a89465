"""The ceiling on a slice's input, for when freed memory stays with the worker.

A slice reuses what earlier ones have left, which the monitor cannot see, and may then grow by its
own room. Left alone, each would be larger than the last, until the worker met its limit.
"""

from spark_itask.runtime.slow_start import FIRST, SMALL, Footprint

BACK_OFF = 0.7


class Ceiling:
    def __init__(self) -> None:
        self.weight = 1 << 62
        self._tolerated = 0

    def learn(self, call: Footprint, room: int) -> None:
        crowded = call.kept_before > room
        creeping = crowded and call.kept > self._tolerated + max(room // 8, 2 * SMALL)
        if creeping:
            # With a floor, since a function's own cache grows however small its slices are.
            self.weight = int(max(BACK_OFF * call.weight, FIRST * room, SMALL))
        if creeping or not crowded:
            self._tolerated = call.kept
