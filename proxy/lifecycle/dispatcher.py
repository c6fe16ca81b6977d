"""The life of a job: place, hand off, relay, release, and again if a worker fails."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable
from functools import lru_cache, partial
from math import inf
from time import monotonic
from typing import Protocol

from msgspec.structs import replace

from proxy.engines import hand_off
from proxy.engines.adapter import Answer
from proxy.lifecycle.attempt import Attempt
from proxy.lifecycle.refusals import api_error
from proxy.lifecycle.resume.safety import CannotResume
from proxy.lifecycle.retries import MAX_RESUMES, RetryBudget, RetrySettings, RetryState
from proxy.placement import Placer
from proxy.protocol.errors import ApiError, NoRoom, detach
from proxy.request import Job
from proxy.routing.errors import Refusal
from proxy.timeline import Timeline
from proxy.upstream.faults import Cause, WorkerFault
from proxy.upstream.pools import WorkerPools

log = logging.getLogger(__name__)


MAX_MODELS = 64  # Whose retry budgets are kept. One that is dropped starts again with its reserve.


class Relay(Protocol):
    @property
    def has_begun(self) -> bool:
        """Whether the client has been sent its 200."""

    async def carry(self, attempt: Attempt, answer: Answer) -> None:
        """Deliver the answer."""

    async def remainder(self, job: Job, deadline: float) -> Job | None:
        """What is still to generate after a failure, or None. It may wait until `deadline`."""


class Dispatcher:
    def __init__(
        self,
        placer: Placer,
        links: WorkerPools,
        settings: RetrySettings,
        on_end: Callable[[Job], None],
    ) -> None:
        self._placer = placer
        self._links = links
        self._settings = settings
        self._budget_of = lru_cache(MAX_MODELS)(lambda _model: RetryBudget(monotonic()))
        # Stuck requests ask again and again, which must not use up the retries of the others.
        self._copy_budget = RetryBudget(monotonic())
        self._on_end = on_end

    async def run(self, job: Job, relay: Relay) -> None:
        """Raises `ApiError` if the job cannot be done."""
        self._budget_of(job.model.name).requests += 1
        job.resumes_left = MAX_RESUMES if self._settings.resume_streams else 0
        try:
            await self._persist(job, relay)
            job.timeline.status = 200
        except Exception as error:
            job.timeline.status = error.status if isinstance(error, ApiError) else 500
            raise
        finally:
            job.timeline.ended = monotonic()
            self._on_end(job)

    async def _persist(
        self, job: Job | None, relay: Relay, setbacks: RetryState | None = None
    ) -> None:
        start_copy = partial(self._start_copy, relay)
        while job is not None:
            try:
                placement = await self._placer.place(job.model, job.ask, job.account)
                if setbacks is not None and setbacks.has_been_refused_by(placement):
                    placement.release()
                    await asyncio.sleep(setbacks.after_all_refused(monotonic()))
                    continue
                with Attempt(job, placement, self._links, start_copy) as attempt:
                    if self._settings.max_retries <= (setbacks.tries if setbacks else 0):
                        attempt.rescue_after = inf  # No other try could follow this one.
                    await relay.carry(attempt, await hand_off(attempt))
                break
            except Refusal as refusal:
                detach(refusal)
                if setbacks is None and not relay.has_begun:  # A new job waits for nothing.
                    raise api_error(refusal) from None
                setbacks = setbacks or self._setbacks(job, relay)
                await asyncio.sleep(setbacks.after_refusal(api_error(refusal), monotonic()))
            except WorkerFault as fault:
                detach(fault)
                _record(fault, job.timeline)
                copy, attempt.copy = attempt.copy, None
                if copy is not None and await copy:
                    break
                setbacks = setbacks or self._setbacks(job, relay)
                job = await _recover(fault, attempt, relay, setbacks)
        if setbacks is not None:
            setbacks.overcome()

    def _start_copy(self, relay: Relay, original: Attempt, fault: WorkerFault) -> bool:
        """It is a retry, though one that leaves the first try running. The first answer wins."""
        job = original.job
        if job.timeline.retries >= self._settings.max_retries:
            original.rescue_after = inf
            return True
        if (room := job.account.room_for_copy()) is None:
            return False
        if not self._copy_budget.spend(monotonic()):
            room.close()
            return False
        job.timeline.retries += 1
        original.copy = asyncio.create_task(self._run_copy(relay, original, fault))
        original.copy.add_done_callback(lambda _: room.close())
        return True

    async def _run_copy(self, relay: Relay, original: Attempt, fault: WorkerFault) -> bool:
        job = original.job
        copy = replace(
            job,
            ask=dataclasses.replace(job.ask, avoid=job.ask.avoid | original.awaited_workers),
            timeline=replace(job.timeline, prefilled=0.0, cached_tokens=None),
        )
        setbacks = RetryState(self._settings, self._copy_budget, lambda: False, monotonic())
        try:
            await self._persist(copy, relay, setbacks)
        except ApiError as error:
            detach(error)
            # A copy that was only turned away has cost no worker anything, and so is no retry.
            refused = (
                error.status in (429, 503)
                and not isinstance(error, NoRoom)
                and setbacks.cost_nothing
            )
            job.timeline.retries = job.timeline.retries - 1 if refused else copy.timeline.retries
            pause = max(error.retry_after or 0.0, self._links.settings.silence_timeout)
            original.rescue_after = monotonic() + pause
            return False
        job.timeline = copy.timeline
        original.fail(fault)
        return True

    def _setbacks(self, job: Job, relay: Relay) -> RetryState:
        budget = self._budget_of(job.model.name)
        return RetryState(self._settings, budget, lambda: relay.has_begun, monotonic())


async def _recover(
    fault: WorkerFault, attempt: Attempt, relay: Relay, setbacks: RetryState
) -> Job | None:
    """The job to try next, after a pause."""
    timeline = attempt.job.timeline
    pause = setbacks.after_fault(fault, attempt, monotonic())
    try:
        job = await relay.remainder(attempt.job, setbacks.deadline)
    except CannotResume as reason:
        verdict = fault.verdict
        message = f"{verdict.message} The stream cannot be resumed, because {reason}."
        raise verdict.saying(message) from None
    if job is not None:
        timeline.retries += not attempt.started
        await asyncio.sleep(pause)
        if attempt.prefilled and attempt.placement.prefill is not None:
            await job.account.regain_context_descriptor(setbacks.deadline)
    return job


def _record(fault: WorkerFault, timeline: Timeline) -> None:
    """A stream that waits for a restart meets the same fault every second."""
    repeated = timeline.faults and str(timeline.faults[-1]) == str(fault)
    quiet = repeated or fault.cause is Cause.STALE
    log.log(logging.DEBUG if quiet else logging.WARNING, "The %s", fault)
    timeline.note_fault(fault)
