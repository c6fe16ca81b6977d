"""What a booking tells its rank's `BatchEstimator`, which it does only if the model has targets.

A leg has a prefill, a stream of output, or both if one rank serves the request alone.
"""

from proxy.routing.goodput.batches import BatchEstimator
from proxy.routing.goodput.legs import Limits, Prefill, Progress, Stream


class TrackedLeg:
    __slots__ = ("_batch", "_limits", "_next_leg", "_prefill", "_started", "_tokens", "stream")

    def __init__(self, batch: BatchEstimator, tokens: int, limits: Limits, started: float) -> None:
        self.stream: Stream | None = None
        self._batch = batch
        self._tokens = tokens
        self._limits = limits
        self._started = started
        self._prefill: Prefill | None = None
        self._next_leg: TrackedLeg | None = None
        batch.add_booking(1, tokens)

    @property
    def is_prefilling(self) -> bool:
        return self._prefill in self._batch.prefills

    def add_prefill(self, prompt_tokens: int, hit: int, seen: bool, uses_spare: bool) -> None:
        self._prefill = self._batch.start_prefill(
            max(1, prompt_tokens - hit),
            prompt_tokens,
            seen,
            self._limits,
            uses_spare,
            self._started,
        )

    def add_stream(self, stream: Stream, first_leg: "TrackedLeg") -> None:
        """`first_leg` prefills the prompt. It may be this one."""
        self.stream, stream.prefill = stream, self._prefill
        self._batch.add_stream(stream, self._limits, self._started)
        if first_leg is not self:
            first_leg._next_leg = self

    def watch(self, progress: Progress) -> None:
        if stream := self.stream:
            stream.progress, stream.earlier_events = progress, progress.output_events

    def prefilled(self, missed: int, now: float) -> None:
        """`missed` is how many more tokens were computed than expected."""
        if self._prefill is not None:
            self._batch.end_prefill(self._prefill, max(1, self._prefill.tokens + missed), now)
            if (decode := self._next_leg) and decode.stream:
                decode._batch.hand_over(decode.stream, now)

    def started(self, now: float) -> None:
        if self.stream is not None:
            self._batch.begin(self.stream, now)

    def deactivate(self) -> None:
        self._batch.add_booking(-1, -self._tokens)

    def release(self, now: float) -> None:
        if self._prefill is not None:
            self._batch.end_prefill(self._prefill, None, now)
        if self.stream is not None:
            self._batch.remove_stream(self.stream, now)
