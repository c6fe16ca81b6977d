"""What routing by targets keeps of a leg that this replica has sent."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple, Protocol

from proxy.routing.goodput.answers import RecentAnswers

NO_LIMIT = 1e9  # Seconds. Feeds carry no infinity.


class Limits(NamedTuple):
    """A model's targets, with a value for one that was left out."""

    ttft: float
    itl: float


class Progress(Protocol):
    """How far a sequence's answer has come, over all its attempts."""

    output_events: int
    last_token: float  # When the latest event came.
    output_tokens: int  # By the engine's count. 0 until it has told.
    counted_tokens: int | None  # Its count of the prompt.


@dataclass(slots=True, eq=False)
class Prefill:
    tokens: int  # Uncached.
    prompt: int
    seen: bool  # Whether its end will show.
    sent_at: float
    step: float  # Of the streams beside it.
    waited: float  # For the prefills ahead, as expected.
    seconds: float  # That it adds to the rank's work.
    due_at: float
    late_at: float  # If it ends after this, its forecast was far off.


@dataclass(slots=True, eq=False)
class Stream:
    """An answer, from the moment that its request is sent. It need not be streamed."""

    answers: RecentAnswers
    prompt: int
    shared: int  # Of the prompt's tokens, those that other streams probably hold too.
    max_tokens: float
    seen: bool  # Whether its tokens will show.
    promised_at: float  # The forecast for its first token, when it was sent.
    deadline: float  # For that token.
    prefill: Prefill | None = None  # Its own, if that is on the same rank.
    progress: Progress | None = None
    earlier_events: int = 0  # Those of the sequence's failed attempts.
    handed_at: float = 0.0  # When its prefill on another rank ended.
    due_at: float = inf  # For its first token.
    has_waited: bool = False  # Long after that.
    began_at: float = 0.0
    began_step: float = 0.0  # The rank's count of steps then.
    planned: int = 0  # Its part of the rank's load, like `kv_tokens`.
    kv_tokens: int = 0
    on_end: Callable[["Stream"], None] | None = None

    @property
    def events(self) -> int:
        return self.progress.output_events - self.earlier_events if self.progress else 0

    @property
    def shown_tokens(self) -> float:
        return self.events * self.answers.tokens_per_event

    @property
    def generated(self) -> float:
        """Its tokens so far: by the engine's count, or as they have shown, or as predicted."""
        if self.progress and self.progress.output_tokens and not self.earlier_events:
            return self.progress.output_tokens
        return self.shown_tokens if self.seen else max(0, self.kv_tokens - self.prompt)

    @property
    def last_token(self) -> float:
        return self.progress.last_token if self.progress else -inf

    def note_success(self) -> None:
        counted = self.progress.output_tokens if self.progress else 0
        if not self.earlier_events and (tokens := counted or round(self.shown_tokens)):
            self.answers.note_end(tokens, self.events if counted else 0)

    def plan(self) -> int:
        """Estimate the KV tokens that it holds, on average over its steps."""
        self.planned = self.prompt + int(min(self.answers.growth, self.max_tokens / 2))
        return self.planned

    def surely_left(self, generated: float) -> float:
        """The further tokens that it will almost surely have."""
        return max(0.0, min(self.answers.shortest, self.max_tokens) - generated)
