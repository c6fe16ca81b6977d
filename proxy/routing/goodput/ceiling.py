"""Finds the most streams that an engine runs at once, which its record does not tell.

A stream beyond that limit waits in the engine for another to end, and misses its TTFT target. So
when one is late while the others flow, the number that are running becomes the rank's ceiling. That
may have been chance, such as a slow transfer. So the rank is still given one stream more, and those
that should find a place free by the time they need it. If more then run, the ceiling rises with
them, and once it has been clearly passed it is dropped.
"""

from math import inf

from controlplane.feeds.load import BatchLoad

CLEARLY_PASSED = 1.2  # Replicas hear late of each other's streams ending, so counts are rough.


class Ceiling:
    __slots__ = ("_met_at", "most", "running", "streams")

    def __init__(self) -> None:
        self.streams = inf  # That the rank may be given.
        self.running = inf  # That it runs at once.
        self._met_at = inf
        self.most = 0  # That it has ever run.

    def review(self, load: BatchLoad, turnover: float) -> None:
        """`turnover` is the share of the streams that end while a new one is on its way."""
        running = load.running
        self.most = max(self.most, running)
        # A stream is also late if it waits behind a prefill.
        is_explained = load.prefills and running < self.most - 1
        if load.waiting and running and not is_explained:
            self._met_at = self.running = running
        elif running > CLEARLY_PASSED * self._met_at:
            self._met_at = self.running = inf
        self.running = max(self.running, running)
        self.streams = self.running * (1 + turnover) + 1


def lend(ceilings: list[Ceiling]) -> None:
    """Engines are mostly started alike. So spare the others from running into the same limit."""
    highest = max((each.running for each in ceilings if each.running < inf), default=0)
    if highest and all(each.most <= CLEARLY_PASSED * highest for each in ceilings):
        for each in ceilings:
            if each.running == inf:
                each._met_at = each.running = highest
                each.streams = highest + 1
