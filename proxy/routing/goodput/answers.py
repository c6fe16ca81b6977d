"""What a model's recent answers say of those to come: their length, and how late they begin."""

from bisect import insort
from collections import deque

from proxy.routing.goodput.tuning import (
    ANSWERS_KEPT,
    ASSUMED_LENGTH,
    EARLY_ENDINGS,
    LATE_BEGINNINGS,
)


class _Recent:
    def __init__(self) -> None:
        self.sorted: list[float] = []
        self._in_order: deque[float] = deque()

    def add(self, value: float) -> float:
        """Returns the value that this has pushed out, or 0."""
        self._in_order.append(value)
        insort(self.sorted, value)
        if len(self._in_order) <= ANSWERS_KEPT:
            return 0.0
        self.sorted.remove(oldest := self._in_order.popleft())
        return oldest

    def quantile(self, share: float) -> float:
        return self.sorted[int(share * (len(self.sorted) - 1))]


class RecentAnswers:
    def __init__(self) -> None:
        self.shortest = ASSUMED_LENGTH  # The length that nearly every answer reaches.
        self.delay = 0.0  # Nearly every first token comes within this of its forecast.
        self.tokens_per_event = 1.0  # Above 1 if an engine speculates, or sends tokens in groups.
        self.mean_age = 0.0  # The tokens that the running streams have, on average.
        self._lengths, self._delays = _Recent(), _Recent()
        self._sum = self._sum_of_squares = 0.0

    def note_beginning(self, delay: float) -> None:
        self._delays.add(delay)
        self.delay = max(0.0, self._delays.quantile(1 - LATE_BEGINNINGS))

    def note_end(self, tokens: int, events: int) -> None:
        """An answer has ended well. `events` is 0 unless it is a stream that the engine counted."""
        oldest = self._lengths.add(tokens)
        self._sum += tokens - oldest
        self._sum_of_squares += tokens**2 - oldest**2
        if self.are_known:
            self.shortest = self._lengths.quantile(EARLY_ENDINGS)
        if events and self._sum:
            weight = min(1.0, 4 * tokens / self._sum)
            self.tokens_per_event += weight * (max(1.0, tokens / events) - self.tokens_per_event)

    @property
    def are_known(self) -> bool:
        return len(self._lengths.sorted) >= 1 / EARLY_ENDINGS

    @property
    def mean(self) -> float:
        return max(self._sum / (len(self._lengths.sorted) or 1), self.mean_age)

    @property
    def growth(self) -> float:
        """The tokens that a stream has generated, on average over the steps of all streams.

        Long answers have more steps, hence the squares. They also end last, so after a change to
        longer ones only the running streams show it.
        """
        return max(self._sum_of_squares / (2 * self._sum or 1), self.mean_age)
