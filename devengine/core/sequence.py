"""One sequence to generate, and the steps in which it comes out."""

import time
from array import array
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from devengine.core.adapters import Adapter
from devengine.core.faults import NO_FAULTS, Faults
from devengine.core.model import Sampling, Token

FinishReason = Literal["stop", "length", "error", "abort"]


class Step(NamedTuple):
    token: Token | None  # None when the answer is broken off.
    text: str = ""
    finish_reason: FinishReason | None = None
    matched_stop: str | int | None = None


Emit = Callable[[Step], Awaitable[None]]
Run = Callable[[Emit], Awaitable[None]]
"""A job that is ready to go, in whatever role the worker has for it."""


async def collect(run: Run) -> list[Step]:
    steps: list[Step] = []

    async def emit(step: Step) -> None:
        steps.append(step)

    await run(emit)
    return steps


@dataclass(slots=True)
class Timings:
    """Moments on the monotonic clock; None for what has not happened."""

    arrived: float = field(default_factory=time.monotonic)
    scheduled: float | None = None
    transfer_started: float | None = None
    transfer_ended: float | None = None
    first_token: float | None = None
    last_token: float | None = None


@dataclass(slots=True, kw_only=True, eq=False)
class SequenceState:
    prompt: "array[int]"
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    cache_salt: str | None = None
    adapter: Adapter | None = None
    faults: Faults = NO_FAULTS

    # Filled in as the job runs.
    cached_tokens: int = 0
    reasoning_tokens: int | None = None  # None unless a parser counts them.
    output: list[int] = field(default_factory=list)
    timings: Timings = field(default_factory=Timings)

    @property
    def may_end(self) -> bool:
        """Whether the model may choose its end-of-sequence token next."""
        return not self.ignore_eos and len(self.output) >= self.min_tokens
