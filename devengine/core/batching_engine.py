"""An engine whose requests share steps and a KV pool, in real time.

The `Batch` says when each request may have its next token, and the request's own task then makes
that token as it would on any engine. A preempted request keeps its context and loses only time, so
its answer cannot change. Between the end of a step and the start of the next, every task that was
woken has its turn, so the next step sees who has finished and what was pinned.

Each step is counted from when the last was due to end. A late timer therefore delays one token,
and the steps after it catch up.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import cast

from devengine.core.batching import Batch, Job
from devengine.core.cache import PooledCache
from devengine.core.engine import Engine, Pace, Prefilled
from devengine.core.faults import FaultPlan
from devengine.core.model import Model, Token
from devengine.core.sequence import SequenceState
from devengine.core.stats import Stats
from devengine.settings import Batching

TIMER_SECONDS = 0.001  # The event loop's timers are no finer.


@dataclass(slots=True, eq=False, kw_only=True)
class _Seat(Job):
    """A sequence's place in the batch."""

    sequence: SequenceState
    cached_kv: bytes = b""
    blocks: list[int] = field(default_factory=list)  # What it keeps in the cache while it runs.
    woken: asyncio.Future[None] | None = None


class BatchingEngine(Engine):
    cache: PooledCache

    def __init__(
        self, model: Model, cache: PooledCache, batching: Batching, stats: Stats, faults: FaultPlan
    ) -> None:
        super().__init__(model, cache, Pace(), stats, faults)
        pool = cache.capacity * cache.block_size
        self.batch = Batch(batching.costs, pool, batching.max_sequences, self._schedule)
        self.transfer_token_seconds = batching.costs.transfer_token_seconds
        self.steps = 0
        self.step_seconds = 0.0  # Of the latest step.
        self._seats: dict[SequenceState, _Seat] = {}
        self._preempted: list[_Seat] = []
        self._complete: list[_Seat] = []  # They have all their tokens, and leave before next step.
        self._pins: dict[SequenceState, list[int]] = {}
        self._due: float | None = None  # When the current step ends. None while idle.
        self._loop = asyncio.get_running_loop()

    @property
    def running(self) -> int:
        return len(self.batch.running)

    @property
    def waiting(self) -> int:
        return len(self.batch.waiting)

    @property
    def active_tokens(self) -> int:
        return self.batch.kv_used + self.batch.kv_pinned

    @property
    def queued_tokens(self) -> int:
        return sum(job.tokens for job in self.batch.waiting)

    @property
    def preemptions(self) -> int:
        return self.batch.preemptions

    async def prefill(self, job: SequenceState) -> Prefilled:
        seat = await self._join(job, computed=0)
        context = self.model.context(seat.cached_kv)
        await self._compute(job, context)
        return self._prefilled(job, context)

    async def adopt(self, job: SequenceState, kv: bytes, first_token: Token | None) -> Prefilled:
        await self._join(job, computed=len(job.prompt))
        return await super().adopt(job, kv, first_token)

    def pin(self, job: SequenceState) -> None:
        self._leave(job)  # Or its prompt would count twice.
        self._pins[job] = self.cache.hold(job.prompt, job.cache_salt, job.adapter)
        self.batch.kv_pinned += len(job.prompt)
        self._wake()

    def unpin(self, job: SequenceState) -> None:
        self.cache.release(self._pins.pop(job))
        self.batch.kv_pinned -= len(job.prompt)
        self._wake()

    # A request's side.

    async def _join(self, job: SequenceState, computed: int) -> _Seat:
        """Returns when the job may have its first token."""
        seat = self._seats[job] = _Seat(len(job.prompt), computed, sequence=job)
        self.batch.add(seat)
        self._wake()
        seat.woken = self._loop.create_future()
        try:
            await seat.woken
        except asyncio.CancelledError:
            self._leave(job)
            raise
        return seat

    @contextmanager
    def _holding(self, job: SequenceState) -> Iterator[None]:
        try:
            yield
        finally:
            self._leave(job)

    async def _spend_decode_time(self, job: SequenceState) -> None:
        # The batch does not wait for a slow reader, which then finds its tokens ready.
        if (seat := self._seats.get(job)) and seat.generated <= len(job.output):
            seat.woken = self._loop.create_future()
            await seat.woken

    def _leave(self, job: SequenceState) -> None:
        if seat := self._seats.pop(job, None):
            self.batch.remove(seat)
            self._release(seat)
            self._wake()

    # The batch's side.

    def _wake(self) -> None:
        if self._due is None:
            self._due = time.monotonic()
            self._loop.call_soon(self._begin_step, self._due)

    def _begin_step(self, start: float) -> None:
        while self._complete:
            self._leave(self._complete.pop().sequence)
        preemptions = self.batch.preemptions
        seconds = self.batch.begin_step()
        if self._preempted or self.batch.preemptions > preemptions:
            self._stats.preemptions += self.batch.preemptions - preemptions
            self._follow_preemptions()
        self.cache.make_room(self.active_tokens)
        if seconds is None:
            self._due = None
            return
        self.step_seconds, self._due = seconds, start + seconds
        if (delay := self._due - time.monotonic()) < TIMER_SECONDS / 2:
            self._end_step(self._due)
        else:
            self._loop.call_later(delay, self._end_step, self._due)

    def _end_step(self, due: float) -> None:
        self.steps += 1
        self._stats.count_step(late=time.monotonic() - due)
        for seat in cast(list[_Seat], self.batch.end_step()):
            if seat.woken and not seat.woken.done():
                seat.woken.set_result(None)
            if seat.generated >= seat.sequence.max_tokens:
                self._complete.append(seat)
        self._loop.call_soon(self._begin_step, due)

    def _schedule(self, job: Job) -> int:
        seat = cast(_Seat, job)
        seat.sequence.timings.scheduled = time.monotonic()
        self._hold(seat)
        if seat.computed:  # It was transferred, and its hit was counted then.
            return 0
        self._stats.prefills += 1
        seat.cached_kv = self.cached_kv(seat.sequence)
        return seat.sequence.cached_tokens

    def _follow_preemptions(self) -> None:
        """The cache may evict a job's blocks while that job is preempted."""
        for seat in self._preempted:
            if seat in self.batch.running:
                self._hold(seat)
        self._preempted = []
        for seat in cast(Iterator[_Seat], iter(self.batch.waiting)):
            if not seat.started:  # The preempted are at the head of the queue.
                break
            self._release(seat)
            self._preempted.append(seat)

    def _hold(self, seat: _Seat) -> None:
        job = seat.sequence
        seat.blocks = self.cache.hold(job.prompt, job.cache_salt, job.adapter)

    def _release(self, seat: _Seat) -> None:
        self.cache.release(seat.blocks)
        seat.blocks = []
