"""Continuous batching, as a model with no I/O and no clock.

An engine works in steps. Each step gives every decoding job one token, and spends the rest of its
token budget on prompts, first come first served, so at most one prompt is ever partly computed. A
step takes `a + b x (tokens in the step) + c x (KV tokens that it attends to)` seconds.

A running job holds KV for its whole prompt and for what it has generated. A job waits until that
fits in the pool. When growing answers overflow the pool, the newest job is preempted: it keeps its
tokens, loses its KV, and goes to the head of the queue to be computed again.

The caller owns time. It calls `begin_step`, lets that many seconds pass, and calls `end_step`. It
may add and remove jobs at any moment.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class StepCosts:
    step_seconds: float  # a: for any step, mostly to read the weights.
    token_seconds: float  # b: for each token computed, of a prompt or of an answer.
    kv_token_seconds: float  # c: for each token of context of the step's jobs.
    transfer_token_seconds: float  # The caller spends this before it adds a transferred job.
    chunk_tokens: int  # The token budget of a step.


@dataclass(slots=True, eq=False)
class Job:
    prompt_tokens: int
    computed: int = 0  # Tokens that have their KV: cached or transferred, and then prefilled.
    generated: int = field(default=0, init=False)
    started: bool = field(default=False, init=False)  # It stays true through a preemption.

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.generated


class Batch:
    """The scheduler of one engine. `cached` gives a job's prefix hit when it is first scheduled."""

    def __init__(
        self,
        costs: StepCosts,
        kv_tokens: int,
        max_sequences: int = 256,
        cached: Callable[[Job], int] | None = None,
    ) -> None:
        self.costs = costs
        self.kv_tokens = kv_tokens
        self.max_sequences = max_sequences
        self.running: dict[Job, None] = {}  # Oldest first.
        self.waiting: OrderedDict[Job, None] = OrderedDict()  # Next first.
        self.kv_used = 0  # By running jobs.
        self.kv_pinned = 0  # Set by the caller: KV of hand-offs, which takes room and no time.
        self.preemptions = 0
        self._cached = cached
        self._partial: Job | None = None  # The newest running job, while its prompt is unfinished.

    def add(self, job: Job) -> None:
        self.waiting[job] = None

    def remove(self, job: Job) -> None:
        if job in self.running:
            self._stop(job)
        else:
            del self.waiting[job]

    def begin_step(self) -> float | None:
        """The seconds that the next step takes, or None if no job can run."""
        while self.running and not self._fits(0, len(self.running)):
            self._preempt(next(reversed(self.running)))
        costs = self.costs
        tokens = len(self.running)
        if partial := self._partial:
            tokens -= 1
            tokens += self._prefill(partial, costs.chunk_tokens - tokens)
        while self.waiting and tokens < costs.chunk_tokens and (job := self._admit()):
            tokens += self._prefill(job, costs.chunk_tokens - tokens)
        if not tokens:
            return None
        context = self.kv_used
        if partial := self._partial:
            context -= partial.tokens - partial.computed
        return costs.step_seconds + costs.token_seconds * tokens + costs.kv_token_seconds * context

    def end_step(self) -> list[Job]:
        """The jobs that gained a token. The caller removes those that have finished."""
        jobs = list(self.running)
        if self._partial:
            jobs.pop()
        for job in jobs:
            job.generated += 1
        self.kv_used += len(jobs)
        return jobs

    def _fits(self, more_tokens: int, jobs: int) -> bool:
        """A job that has the pool to itself always fits, since waiting could not help it."""
        if jobs == 1 and not self.kv_pinned:
            return True
        return self.kv_used + self.kv_pinned + more_tokens <= self.kv_tokens

    def _admit(self) -> Job | None:
        job, jobs = next(iter(self.waiting)), len(self.running) + 1
        if jobs > self.max_sequences or not self._fits(job.tokens, jobs):
            return None
        del self.waiting[job]
        self.running[job] = None
        self.kv_used += job.tokens
        if self._cached and not job.started:
            job.computed = max(job.computed, self._cached(job))
        job.started = True
        # The last token is always computed: it gives the next one.
        job.computed = min(job.computed, job.tokens - 1)
        return job

    def _prefill(self, job: Job, budget: int) -> int:
        chunk = min(job.tokens - job.computed, budget)
        job.computed += chunk
        self._partial = job if job.computed < job.tokens else None
        return chunk

    def _preempt(self, job: Job) -> None:
        self._stop(job)
        job.computed = 0
        self.waiting[job] = None
        self.waiting.move_to_end(job, last=False)
        self.preemptions += 1

    def _stop(self, job: Job) -> None:
        del self.running[job]
        self.kv_used -= job.tokens
        if job is self._partial:
            self._partial = None
