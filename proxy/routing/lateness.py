"""How long requests queue on an aggregated rank, where none of them is streamed.

Such an answer shows only when it ends, so no prefill can be timed. But the best answers seen put a
bound on what a prompt's and an answer's tokens cost. An answer that takes several times that bound
has waited for the requests that were there before it, and a new one will wait as long for each.
"""

from math import inf

from proxy.routing.tuning import BATCHED_SLOWDOWN, IDLE_WEIGHT


class Lateness:
    __slots__ = ("_ahead", "_per_output", "_per_prompt", "_waited")

    def __init__(self) -> None:
        self._per_prompt = self._per_output = inf  # Seconds for a token, at most.
        self._waited = self._ahead = 0.0  # Means of the recent answers.

    def learn(self, seconds: float, prompt: int, output: int, ahead: int) -> None:
        """`ahead` is how many requests the rank had when this one was sent."""
        self._per_prompt = min(self._per_prompt, seconds / prompt)
        self._per_output = min(self._per_output, seconds / output)
        alone = max(self._per_prompt * prompt, self._per_output * output)
        self._waited += IDLE_WEIGHT * (max(0.0, seconds - BATCHED_SLOWDOWN * alone) - self._waited)
        self._ahead += IDLE_WEIGHT * (ahead - self._ahead)

    def wait(self, ahead: int) -> float:
        return ahead * self._waited / max(1.0, self._ahead)
