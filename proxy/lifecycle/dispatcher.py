"""The life of a sequence: place, hand off, relay, release, and again if a worker fails.

`_try_until_done` is that loop. Routing picks the workers and books their load. An `Attempt` has the
engine's adapter send the legs, a `Relay` carries the answer to the client, and leaving the attempt
releases everything. After a worker's fault, `RetryState` says whether to go on and when, and the
relay says what is still to generate: all of it, or the rest of a stream that has begun.

Say that a decode worker dies after 30 tokens of 100. `carry` raises a `WorkerFault`, and the
attempt is released. `_recover` returns a sequence whose prompt includes the 30 tokens and whose
limit is 70, and the loop goes round with that. Had all 100 come, it would return None, which ends
the loop.

A worker that refuses a sequence for its length is not at fault. If the model has a longer one, the
loop goes round for that. Nor is it at fault if a broken turn does not go on rightly there. The loop
then goes round for the next way to ask.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from functools import lru_cache
from math import inf
from time import monotonic
from typing import Any

from proxy.engines.openai_transcript import OpenAiTranscript
from proxy.engines.tokenizer import EngineTokenizer
from proxy.lifecycle.attempt import Attempt
from proxy.lifecycle.hedges import Hedges
from proxy.lifecycle.moves.move import Mover
from proxy.lifecycle.relays import ProbeRelay, Relay
from proxy.lifecycle.resume.safety import CannotResume, WentAstray
from proxy.lifecycle.resume.witnesses import Witnesses
from proxy.lifecycle.retries import (
    MAX_RESUMES,
    WAIT_FOR_WORKER,
    RetryBudget,
    RetrySettings,
    RetryState,
    is_refusal_for_length,
)
from proxy.lifecycle.states import PREFILLING
from proxy.lifecycle.token_audit import TokenAudit
from proxy.placement import Placement, Placer
from proxy.protocol.errors import ApiError, detach
from proxy.request import Sequence, Timeline
from proxy.routing.errors import Overloaded, QueueFull, Refusal, UnknownModel, Unservable
from proxy.routing.lengths import assumed
from proxy.upstream.faults import OUR_DOING, Cause, WorkerFault
from proxy.upstream.pools import WorkerPools

log = logging.getLogger(__name__)

MAX_MODELS = 64  # Whose retry budgets are kept. One that is dropped starts again with its reserve.

Dispatch = Callable[[Sequence, Relay], Coroutine[Any, Any, None]]
"""`Dispatcher.run`, perhaps with tracing around it."""


class Dispatcher:
    def __init__(
        self,
        placer: Placer,
        pools: WorkerPools,
        settings: RetrySettings,
        on_end: Callable[[Sequence], None],
    ) -> None:
        self._placer = placer
        self._pools = pools
        self._settings = settings
        self._budget_of = lru_cache(MAX_MODELS)(lambda _model: RetryBudget(monotonic()))
        hedges = Hedges(settings, pools.settings.silence_timeout, self._try_until_done)
        self._start_hedge = hedges.start
        self._on_end = on_end
        self._audit = TokenAudit(pools)
        placer.engine_tokens = self._audit.engine_tokens
        self._witnesses = Witnesses(placer, EngineTokenizer(pools), self._probe)
        self.mover = Mover(settings, self._witnesses, self._try_until_done)

    async def run(self, sequence: Sequence, relay: Relay) -> None:
        """Raises `ApiError` if the sequence cannot be generated."""
        self._budget_of(sequence.request.model.name).requests += 1
        sequence.resumes_left = MAX_RESUMES if self._settings.resume_streams else 0
        sequence.holds_calls = self._settings.hold_tool_calls
        try:
            await self._try_until_done(sequence, relay)
            sequence.timeline.status = 200
            self._audit.note(sequence)
            sequence.request.model.failures = None
        except Exception as error:
            sequence.timeline.status = error.status if isinstance(error, ApiError) else 500
            sequence.timeline.error_code = error.code if isinstance(error, ApiError) else None
            if sequence.timeline.status >= 500 and (faults := sequence.timeline.workers_faults):
                sequence.request.model.note_failure(faults[-1].worker.id, str(faults[-1]))
            raise
        finally:
            sequence.timeline.ended = monotonic()
            self._on_end(sequence)

    async def _try_until_done(
        self, sequence: Sequence | None, relay: Relay, retry_state: RetryState | None = None
    ) -> None:
        """Most sequences never fail, so `retry_state` is made at the first failure."""
        while sequence is not None:
            request, attempt = sequence.request, None
            try:
                placement = await self._placer.place(
                    request.model, sequence.routing, request.account
                )
                if retry_state is not None and await _turn_down(placement, sequence, retry_state):
                    continue
                with (attempt := self._attempt(sequence, relay, placement, retry_state)):
                    await relay.carry(attempt, await attempt.hand_off())
                break
            except Refusal as refusal:
                detach(refusal)
                if retry_state is None and not relay.has_begun:  # A new request waits for nothing.
                    raise client_error_for(refusal) from None
                retry_state = retry_state or self._retry_state(sequence, relay)
                pause = retry_state.after_refusal(client_error_for(refusal), monotonic())
                await asyncio.sleep(pause)
            except (ApiError, WentAstray) as error:
                if not await _go_another_way(error, attempt):
                    assert isinstance(error, ApiError)
                    await self._go_longer(error, attempt, retry_state)
            except WorkerFault as fault:
                assert attempt is not None
                detach(fault)
                _record(fault, sequence.timeline)
                hedge, attempt.hedge = attempt.hedge, None
                if hedge is not None and await hedge:
                    break
                retry_state = retry_state or self._retry_state(sequence, relay)
                sequence = await _recover(fault, attempt, relay, retry_state, self._witnesses)
        if retry_state is not None:
            retry_state.after_success()

    async def _probe(self, sequence: Sequence) -> None:
        """Run a request that a broken stream makes of its own. The workers may refuse it."""
        relay = ProbeRelay(OpenAiTranscript)
        retry_state = self._retry_state(sequence, relay)
        await sequence.request.account.regain_prefill_descriptor(retry_state.deadline)
        try:
            await self._try_until_done(sequence, relay, retry_state)
        except ApiError as error:
            if error.status not in (400, 404, 422):
                raise
            detach(error)

    def _attempt(
        self, sequence: Sequence, relay: Relay, placement: Placement, retry_state: RetryState | None
    ) -> Attempt:
        attempt = Attempt(sequence, relay, placement, self._pools, self._start_hedge)
        if self._settings.max_retries <= (retry_state.tries if retry_state else 0):
            attempt.rescue_after = inf  # No other try could follow this one.
        return attempt

    async def _go_longer(
        self, error: ApiError, refused: Attempt | None, retry_state: RetryState | None
    ) -> None:
        """Raises `error`, unless it is about length and a longer worker may take the sequence."""
        if refused is None or refused.has_output or not is_refusal_for_length(error):
            raise error
        sequence, placement = refused.sequence, refused.placement
        if not self._placer.move_to_longer(sequence.request.model, sequence.routing, placement):
            if retry_state is None or not _began_on_longer(refused):
                raise error
            await asyncio.sleep(retry_state.after_refusal(error, monotonic()))
        detach(error)
        sequence.timeline.retries += 1
        await _regain_descriptor(refused, monotonic() + WAIT_FOR_WORKER)

    def _retry_state(self, sequence: Sequence, relay: Relay) -> RetryState:
        budget = self._budget_of(sequence.request.model.name)
        return RetryState(self._settings, budget, lambda: relay.has_begun, monotonic())


def client_error_for(refusal: Refusal) -> ApiError:
    """What a client is told when routing has no worker for it."""
    match refusal:
        case UnknownModel():
            return ApiError(404, str(refusal), code="model_not_found", param="model")
        case QueueFull():
            return ApiError(429, str(refusal), code="queue_full", retry_after=refusal.retry_after)
        case Overloaded():
            code = f"{refusal.shortage}_overloaded"
            return ApiError(429, str(refusal), code=code, retry_after=refusal.retry_after)
        case Unservable():
            return ApiError(400, str(refusal), code="no_suitable_worker")
        case _:
            message = f"Cluster is not ready: {refusal}"
            return ApiError(503, message, code="not_ready", retry_after=1)


async def _turn_down(placement: Placement, sequence: Sequence, retry_state: RetryState) -> bool:
    """Release a later try's placement if it will not do. The sequence may then be placed again."""
    worker, continuation = placement.decode.worker, sequence.continuation
    if retry_state.has_busy_worker(placement):
        placement.release()
        await asyncio.sleep(retry_state.after_all_busy(monotonic()))
    elif continuation is not None and not continuation.suits(worker):
        placement.release()
        try:
            await continuation.prepare_for(worker, retry_state.deadline)
        except CannotResume as reason:
            raise _not_resumed(sequence.timeline.faults[-1], reason) from None
    else:
        return False
    return True


async def _go_another_way(error: ApiError | WentAstray, attempt: Attempt | None) -> bool:
    """Whether a continuation that went astray, or was refused, will be put differently."""
    if attempt is None or (continuation := attempt.sequence.continuation) is None:
        return False
    if isinstance(error, ApiError) and (error.status != 400 or is_refusal_for_length(error)):
        return False
    refusal = f"the next worker refused it ({error})"
    if not continuation.drop_way(why := refusal if isinstance(error, ApiError) else str(error)):
        return False
    log.info("A turn did not go on at %s: %r", attempt.decode.worker.id, why)
    detach(error)
    await _regain_descriptor(attempt, monotonic() + WAIT_FOR_WORKER)
    return True


async def _recover(
    fault: WorkerFault,
    attempt: Attempt,
    relay: Relay,
    retry_state: RetryState,
    witnesses: Witnesses,
) -> Sequence | None:
    """The sequence to try next, after a pause. None if the client has its whole answer."""
    timeline = attempt.sequence.timeline
    pause = retry_state.after_fault(fault, attempt, monotonic())
    try:
        sequence = await relay.remainder(attempt.sequence, witnesses, retry_state.deadline)
    except CannotResume as reason:
        raise _not_resumed(fault, reason) from None
    except ApiError as error:  # No worker came that could be asked about its tokens.
        raise error.saying(f"{fault.client_error.message} {error.message}") from None
    if sequence is not None:
        timeline.retries += not attempt.has_output
        await asyncio.sleep(pause)
        await _regain_descriptor(attempt, retry_state.deadline)
    return sequence


def _not_resumed(fault: WorkerFault, reason: CannotResume) -> ApiError:
    error = fault.client_error
    return error.saying(f"{error.message} The stream cannot be resumed, because {reason}.")


async def _regain_descriptor(failed: Attempt, deadline: float) -> None:
    if failed.state is not PREFILLING and failed.placement.prefill is not None:
        await failed.sequence.request.account.regain_prefill_descriptor(deadline)


def _began_on_longer(refused: Attempt) -> bool:
    """Whether a broken stream had a longer worker, whose restart is then worth waiting for."""
    began_on = refused.sequence.timeline.decode_worker
    return began_on is not None and assumed(began_on) > assumed(refused.placement.decode.worker)


def _record(fault: WorkerFault, timeline: Timeline) -> None:
    """A stream that waits for a restart meets the same fault every second, and logs it once."""
    repeated = timeline.faults and str(timeline.faults[-1]) == str(fault)
    quiet = repeated or fault.cause is Cause.STALE or fault.cause in OUR_DOING
    log.log(logging.DEBUG if quiet else logging.WARNING, "The %s", fault)
    timeline.note_fault(fault)
