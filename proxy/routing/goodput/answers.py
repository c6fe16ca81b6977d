"""What a model's recent answers say of the ones that are running, whose lengths nobody knows."""

from bisect import insort
from collections import deque

from proxy.routing.goodput.tuning import EARLY_ENDINGS, LENGTHS_KEPT


class AnswerLengths:
    def __init__(self) -> None:
        self.tokens_per_event = 1.0  # Above 1 if an engine speculates, or sends tokens in groups.
        self.mean_age = 0.0  # The tokens that the running streams have, on average.
        self._recent: deque[int] = deque()
        self._sorted: list[int] = []
        self._sum = self._sum_of_squares = 0

    def note(self, tokens: int, events: int) -> None:
        """An answer has ended well. `events` is 0 unless it is a stream that the engine counted."""
        if len(self._recent) == LENGTHS_KEPT:
            oldest = self._recent.popleft()
            self._sorted.remove(oldest)
            self._sum, self._sum_of_squares = self._sum - oldest, self._sum_of_squares - oldest**2
        self._recent.append(tokens)
        insort(self._sorted, tokens)
        self._sum, self._sum_of_squares = self._sum + tokens, self._sum_of_squares + tokens**2
        if events and self._sum:
            weight = min(1.0, 4 * tokens / self._sum)
            self.tokens_per_event += weight * (max(1.0, tokens / events) - self.tokens_per_event)

    @property
    def growth(self) -> float:
        """The tokens that a stream has generated, on average over the steps of all streams.

        Long answers have more steps, hence the squares. They also end last, so after a change to
        longer ones only the running streams show it.
        """
        return max(self._sum_of_squares / (2 * self._sum or 1), self.mean_age)

    @property
    def shortest(self) -> int:
        """The length that nearly every answer reaches."""
        return self._sorted[int(EARLY_ENDINGS * len(self._sorted))] if self._sorted else 1
