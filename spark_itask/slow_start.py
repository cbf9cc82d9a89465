"""Slow start: sizes each slice from the peaks of the calls before it.

A function's peak often comes after its input has ended, when a cut no longer helps. So the first
slice is small, and each call teaches how many bytes of peak one byte of input costs.
"""

import math

FIRST = 1 / 16
"""The part of its room that the first slice may fill with input."""
SPEED_UP = 4
SMALL = 256 << 10


class SlowStart:
    def __init__(self) -> None:
        self.density = 0.0
        self._weight = 0
        self._most_room = 0

    def cap(self, room: int) -> int:
        """The weight of input that the next call may have."""
        if not self._weight:
            return int(room * FIRST)
        fits = room / self.density
        # Half the way, on a log scale, is safe even if the peak grows with the square of the input.
        return int(min(fits, math.sqrt(fits * self._weight), SPEED_UP * self._weight))

    def learn(self, weight: int, peak: int, room: int) -> None:
        """Takes in a call that read `weight` and grew by `peak`, and after which `room` is left."""
        self._most_room = max(self._most_room, room)
        # Memory that is free but still resident hides a peak. It also takes room, so a lower
        # peak is believed only while most of the room is there, or the slices have become tiny.
        believed = room > 0.6 * self._most_room or weight < SMALL
        self._weight = max(weight, 1)
        remembered = self.density / SPEED_UP if believed else self.density
        self.density = max(max(peak, 1) / self._weight, remembered)
