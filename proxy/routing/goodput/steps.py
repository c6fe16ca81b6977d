"""Times a rank's steps, which only the tokens of its streams show.

A sample is the mean gap between one stream's tokens over a few steps, together with the rank's mean
load in that time. One stream at a time is the probe, so the others cost nothing. An answer that is
not streamed shows only its end, and its whole duration is then one sample.
"""

from typing import NamedTuple

from controlplane.feeds.load import BatchLoad
from proxy.routing.goodput.costs import Costs
from proxy.routing.goodput.legs import Stream
from proxy.routing.goodput.tuning import SAMPLE_STEPS

LEAST_STEPS = 2  # For the first sample of all, and for the end of an answer.


class Mark(NamedTuple):
    """A moment of a stream, with the rank's running totals then."""

    tokens: float
    time: float
    clock: float
    stream_seconds: float
    kv_seconds: float
    prefilled: int
    backlog: int


class StepTimer:
    def __init__(self, costs: Costs, load: BatchLoad) -> None:
        """`load` is the rank's total. Call `advance` before each change of it."""
        self._costs = costs
        self._load = load
        self._probe: tuple[Stream, Mark] | None = None
        # Running totals, of which only differences are used.
        self.steps = 0.0  # As the costs predict them.
        self.prefilled = 0  # Tokens.
        self._clock = self._stream_seconds = self._kv_seconds = 0.0

    def advance(self, now: float) -> None:
        load, elapsed = self._load, now - self._clock
        if load.running:
            self._stream_seconds += elapsed * load.running
            self._kv_seconds += elapsed * load.kv_tokens
            if (step := self._costs.step(load.running, load.kv_tokens)) > 0:
                self.steps += elapsed / step
        self._clock = now

    def began(self, stream: Stream, now: float) -> None:
        self._probe = self._probe or (stream, self.mark(1, now))

    def ended(self, stream: Stream) -> None:
        if self._probe and self._probe[0] is stream:
            self._sample_probe(*self._probe, LEAST_STEPS)
            self._probe = None

    def review(self, newest: Stream, patience: float) -> None:
        """Take the probe's sample if it is ready. It is also replaced if it alone has stopped."""
        steps = SAMPLE_STEPS if self._costs.steps.samples else LEAST_STEPS
        if (
            self._probe is None
            or self._sample_probe(*self._probe, steps)
            or self._probe[0].last_token < newest.last_token - patience
        ):
            self._probe = newest, self.mark(newest.shown_tokens, newest.last_token)

    def mark(self, tokens: float, time: float) -> Mark:
        totals = self._clock, self._stream_seconds, self._kv_seconds
        return Mark(tokens, time, *totals, self.prefilled, self._load.backlog)

    def sample(self, start: Mark, tokens: float, time: float) -> None:
        steps, span, seconds = tokens - start.tokens, self._clock - start.clock, time - start.time
        if span <= 0 or seconds <= 0:
            return
        streams = max(1.0, (self._stream_seconds - start.stream_seconds) / span)
        kv_tokens = (self._kv_seconds - start.kv_seconds) / span
        # Nobody sees how much of the prefills that were under way at either end fell inside.
        backlog = self._load.backlog
        prefilled = max(0.0, self.prefilled - start.prefilled + (backlog - start.backlog) / 2)
        error = self._costs.stall(backlog + start.backlog) / 2
        self._costs.learn_step(
            seconds / steps, streams, kv_tokens, prefilled / steps, error / steps
        )

    def _sample_probe(self, probe: Stream, start: Mark, least_steps: int) -> bool:
        if is_ready := probe.shown_tokens - start.tokens >= least_steps:
            self.sample(start, probe.shown_tokens, probe.last_token)
        return is_ready
