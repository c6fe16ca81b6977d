"""One model replica: its cache, its prefill queue and its decode loop."""

import asyncio
import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from devengine.core.cache import PrefixCache
from devengine.core.detokenizer import Detokenizer, Holdback, hold_whole_tokens
from devengine.core.errors import Cut, EngineFailed
from devengine.core.faults import FaultPlan
from devengine.core.model import Context, Model, Token
from devengine.core.sequence import Emit, FinishReason, SequenceState, Step
from devengine.core.stats import Stats

# An unpaced stream never has to wait, so it must make way for other requests of its own accord.
TOKENS_PER_TURN = 64


@dataclass(frozen=True, slots=True)
class Pace:
    """Time added to the model's own. Zero adds none."""

    prefill_tokens_per_second: float = 0
    decode_seconds_per_token: float = 0


@dataclass(frozen=True, slots=True)
class Prefilled:
    """A job whose prompt has its KV, wherever that was computed."""

    job: SequenceState
    context: Context
    first_token: Token
    engine: "Engine"


class Engine:
    """Its requests never run out of memory, and its streams do not slow each other down."""

    transfer_token_seconds: float = 0

    def __init__(
        self, model: Model, cache: PrefixCache, pace: Pace, stats: Stats, faults: FaultPlan
    ) -> None:
        self.model = model
        self.cache = cache
        self.jobs: set[SequenceState] = set()  # Queued, prefilling or decoding.
        self.holdback: Holdback = hold_whole_tokens
        self._pace = pace
        self._stats = stats
        self._faults = faults
        self._queue = asyncio.Lock()  # Its waiters are served first in, first out.
        self._free_at = 0.0

    @property
    def running(self) -> int:
        return len(self.jobs) - self.waiting

    @property
    def waiting(self) -> int:
        return sum(job.timings.scheduled is None for job in self.jobs)

    @property
    def active_tokens(self) -> int:
        return sum(len(job.prompt) + len(job.output) for job in self.jobs)

    @property
    def queued_tokens(self) -> int:
        """Those of waiting requests that `active_tokens` leaves out."""
        return 0

    @property
    def preemptions(self) -> int:
        return 0

    def pin(self, job: SequenceState) -> None:
        """The prompt's KV waits for a decode worker, until `unpin`."""

    def unpin(self, job: SequenceState) -> None:
        pass

    async def generate(self, job: SequenceState, emit: Emit) -> None:
        await self.decode(await self.prefill(job), emit)

    async def prefill(self, job: SequenceState) -> Prefilled:
        queued_at = time.monotonic()
        with self._holding(job):
            async with self._queue:
                job.timings.scheduled = time.monotonic()
                self._stats.prefills += 1
                context = self.model.context(self.cached_kv(job))
                await self._compute(job, context, queued_at)
        return self._prefilled(job, context)

    async def _compute(self, job: SequenceState, context: Context, queued_at: float = 0) -> None:
        uncached = job.prompt[job.cached_tokens :]
        await context.feed(uncached)
        await self._spend_prefill_time(len(uncached), queued_at)
        self._stats.tokens_computed += len(uncached)
        self.cache.store(job.prompt, job.cache_salt, context, finished=False, adapter=job.adapter)

    def _prefilled(self, job: SequenceState, context: Context) -> Prefilled:
        return Prefilled(job, context, context.sample(job.sampling, may_end=job.may_end), self)

    def cached_kv(self, job: SequenceState) -> bytes:
        """As much of the prompt's KV as the cache holds, which the job records."""
        blocks = self.cache.lookup(job.prompt, job.cache_salt, job.adapter)
        job.cached_tokens = len(blocks) * self.cache.block_size
        self._stats.tokens_cached += job.cached_tokens
        return b"".join(blocks)

    async def adopt(self, job: SequenceState, kv: bytes, first_token: Token | None) -> Prefilled:
        """Take over a prompt whose KV came from another worker, with or without its first token."""
        job.timings.scheduled = job.timings.scheduled or time.monotonic()
        if first_token is None:
            context = self.model.context(kv[: -self.model.kv_bytes_per_token])
            await context.feed(job.prompt[-1:])
            first_token = context.sample(job.sampling, may_end=job.may_end)
        else:
            context = self.model.context(kv)
        self.cache.store(job.prompt, job.cache_salt, context, finished=False, adapter=job.adapter)
        return Prefilled(job, context, first_token, self)

    async def decode(self, prefilled: Prefilled, emit: Emit) -> None:
        """Emit the job's steps, the first token included. The last has a finish reason."""
        job, context, token = prefilled.job, prefilled.context, prefilled.first_token
        transcript = Detokenizer(self.model.tokenizer, job.prompt, job.stop, self.holdback)
        with self._holding(job):
            while True:
                step = await self._injected_step(job) or self._step(job, token, transcript)
                if step.finish_reason:
                    break
                await emit(step)
                await self._spend_decode_time(job)
                await context.feed(array("I", [token.id]))
                token = context.sample(job.sampling, may_end=job.may_end)
        # The last token was never fed, so it has no KV.
        sequence = job.prompt + array("I", job.output[:-1])
        self.cache.store(sequence, job.cache_salt, context, finished=True, adapter=job.adapter)
        await emit(step)

    @contextmanager
    def _holding(self, job: SequenceState) -> Iterator[None]:
        self.jobs.add(job)
        try:
            yield
        finally:
            self.jobs.remove(job)

    def _step(self, job: SequenceState, token: Token, transcript: Detokenizer) -> Step:
        if not job.max_tokens:
            return Step(None, finish_reason="length")
        job.output.append(token.id)
        self._stats.tokens_generated += 1
        job.timings.last_token = time.monotonic()
        job.timings.first_token = job.timings.first_token or job.timings.last_token

        may_stop = len(job.output) > job.min_tokens
        if token.id == self.model.tokenizer.end_id:
            return Step(token, transcript.rest(), "stop")
        if may_stop and token.id in job.stop_token_ids:
            return Step(token, transcript.rest(), "stop", token.id)
        text = transcript.add(token.id, may_stop=may_stop)
        reason: FinishReason
        if transcript.matched_stop or job.faults.finish_at_first_token:
            reason = "stop"
        elif len(job.output) >= job.max_tokens:
            reason = "length"
        else:
            return Step(token, text)
        return Step(token, text + transcript.rest(), reason, transcript.matched_stop)

    async def _injected_step(self, job: SequenceState) -> Step | None:
        faults, count = job.faults, len(job.output)
        if count == faults.stall_after and faults is self._faults.current:
            await self._faults.hang()
        if count == faults.cut_after:
            raise Cut
        if count == faults.error_after:
            raise EngineFailed("Injected failure")
        return Step(None, finish_reason="error") if count == faults.finish_error_after else None

    async def _spend_prefill_time(self, tokens: int, queued_at: float) -> None:
        if speed := self._pace.prefill_tokens_per_second:
            # Counted from when the previous prefill was due to end, so that the timer's lateness
            # does not add up along a queue.
            due = max(self._free_at, queued_at) + tokens / speed
            try:
                await asyncio.sleep(due - time.monotonic())
            finally:
                self._free_at = min(due, time.monotonic())

    async def _spend_decode_time(self, job: SequenceState) -> None:
        if self._pace.decode_seconds_per_token or len(job.output) % TOKENS_PER_TURN == 0:
            await asyncio.sleep(self._pace.decode_seconds_per_token)
