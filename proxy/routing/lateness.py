"""How long requests queue on an aggregated rank, where none of them is streamed.

Such an answer shows only when it ends, so no prefill can be timed. But the best answers seen put a
bound on what a prompt's and an answer's tokens cost. An answer that takes several times that bound
has waited for the requests that were there before it, and a new one will wait as long for each.
"""

from collections import deque
from math import inf

from proxy.routing.tuning import BATCHED_SLOWDOWN, LATE_IN_A_ROW


class Lateness:
    __slots__ = ("_learned_at", "_per_output", "_per_prompt", "_waits")

    def __init__(self) -> None:
        self._per_prompt = self._per_output = inf  # Seconds for a token, at most.
        self._waits: deque[float] = deque([0.0], LATE_IN_A_ROW)  # For each request ahead.
        self._learned_at = -inf

    def learn(self, seconds: float, prompt: int, output: int, ahead: int, now: float) -> None:
        """`ahead` is how many requests the rank had when this one was sent."""
        self._per_prompt = min(self._per_prompt, seconds / prompt)
        self._per_output = min(self._per_output, seconds / output)
        alone = max(self._per_prompt * prompt, self._per_output * output)
        self._waits.append(max(0.0, seconds - BATCHED_SLOWDOWN * alone) / ahead if ahead else 0.0)
        self._learned_at = now

    def wait(self, ahead: int, since: float) -> float:
        """By the least of the latest answers, if one has ended since that time."""
        return ahead * min(self._waits) if self._learned_at > since else 0.0
