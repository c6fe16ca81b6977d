"""Finds the most streams that an engine runs at once, which its record does not tell.

A stream beyond that limit waits in the engine for another to end, and misses its TTFT target. So
when one waits while the others flow, the number that are running becomes the rank's ceiling. That
may have been chance, such as a slow transfer, and a limit that is set by memory moves with the
traffic. So the ceiling rises again: quickly at first, and more slowly each time that it is met anew
at about the same height.
"""

from math import inf

FIRST_GROWTH = 0.05  # For each review. It takes about thirty steps to double.
SLOWING = 4.0
LEAST_GROWTH = 0.001
SAME_HEIGHT = 1.2
SMALLEST_BASE = 16  # A lower ceiling rises by as much as this one, or it would take too long.


class Ceiling:
    __slots__ = ("_growth", "_met_at", "_was_waiting", "streams")

    def __init__(self) -> None:
        self.streams = inf
        self._met_at = 0
        self._growth = FIRST_GROWTH
        self._was_waiting = False

    def review(self, running: int, waiting: bool) -> None:
        is_same = self._met_at / SAME_HEIGHT <= running <= self._met_at * SAME_HEIGHT
        if waiting and running:
            if not self._was_waiting:
                slower = max(LEAST_GROWTH, self._growth / SLOWING)
                self._growth, self._met_at = slower if is_same else FIRST_GROWTH, running
                self.streams = running
            self.streams = max(self.streams, running)
        else:
            if running > self._met_at * SAME_HEIGHT:
                self._growth = FIRST_GROWTH
            rise = self._growth * max(self.streams, SMALLEST_BASE)
            self.streams = max(self.streams + rise, running)
        self._was_waiting = waiting
