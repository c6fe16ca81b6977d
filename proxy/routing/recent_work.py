"""What a rank has lately been given to prefill, as a forecast of what it will be given next.

Conversations stay where their cache is, so a rank that has had many requests will have more. Three
sums fade with time: the requests, their uncached tokens, and the squares of those. Divided by the
window they are the rates that queueing theory needs. The squares matter because a prefill twice as
long is met by twice as many requests, and each of them waits twice as long.
"""

from math import exp


class RecentWork:
    __slots__ = ("_faded_at", "requests", "squares", "tokens", "window")

    def __init__(self) -> None:
        self.requests = self.tokens = self.squares = 0.0
        self.window = 1.0  # Seconds in which the sums fade by a factor of e. The policy sets it.
        self._faded_at = 0.0

    def add(self, requests: int, tokens: int, now: float) -> None:
        if requests > 0:
            self.fade(now)
            self.requests += requests
            self.tokens += tokens
            self.squares += tokens * tokens / requests

    def fade(self, now: float) -> None:
        if now > self._faded_at:
            kept = exp((self._faded_at - now) / self.window)
            self._faded_at = now
            self.requests *= kept
            self.tokens *= kept
            self.squares *= kept
