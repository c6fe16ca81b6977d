"""Counts that are read both since the replica started and over about the last minute."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

SLICE_SECONDS = 10.0
SLICES = 6  # The newest is still filling, so they cover between 50 and 60 seconds.


class Tally(Generic[K]):
    """Adding touches only the newest slice of time. Older ones are folded into one total."""

    def __init__(self, now: float) -> None:
        self._earlier: Counter[K] = Counter()
        self._slices: deque[defaultdict[K, int]] = deque([defaultdict(int)])
        self._newest_ends = now + SLICE_SECONDS

    def add(self, key: K, now: float) -> None:
        if now >= self._newest_ends:
            self._advance(now)
        self._slices[-1][key] += 1

    def total(self) -> Counter[K]:
        return self._summed(self._earlier.copy())

    def recent(self, now: float) -> tuple[Counter[K], float]:
        """The counts, and the seconds that they cover."""
        self._advance(now)
        seconds = len(self._slices) * SLICE_SECONDS - (self._newest_ends - now)
        return self._summed(Counter()), seconds

    def keep(self, is_wanted: Callable[[K], bool]) -> None:
        for counts in (self._earlier, *self._slices):
            for key in [key for key in counts if not is_wanted(key)]:
                del counts[key]

    def _summed(self, counts: Counter[K]) -> Counter[K]:
        for each in self._slices:
            counts.update(each)
        return counts

    def _advance(self, now: float) -> None:
        ended = int((now - self._newest_ends) // SLICE_SECONDS) + 1
        self._newest_ends += ended * SLICE_SECONDS
        self._slices.extend(defaultdict(int) for _ in range(min(ended, SLICES)))
        while len(self._slices) > SLICES:
            self._earlier.update(self._slices.popleft())
