"""Whether to try again after a failure, when, and whom to hold it against.

A request whose client has heard nothing can still be given a status, and its client can ask again.
So it is retried a few times and briefly. A stream that has begun has no such way out: it waits for
as long as workers take to restart, and no limit that is meant for new requests applies to it.

What a fault costs before the first token depends on its cause:

    cause                  uses a retry    draws on the budget    opens the worker's breaker
    UNREACHABLE            no              no                     at once
    STALE                  from the 2nd    no                     never
    CUT, SILENT, EVICTED   yes             no                     at once, if it is the first fault
    LATE, ERROR, DISPUTED  yes             yes                    as a strike
    BUSY                   yes             yes                    never
    PREEMPTED              no              no                     never

A strike, like any later fault of the third row, counts only once the sequence has succeeded on
another worker. A wait on a worker that is serving others is not held against it. After any fault
but STALE and PREEMPTED, the sequence avoids that worker for as long as there is another. After a
failed hand-off it avoids that pair above all, since each may work well with another partner.
"""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass

from controlplane.capabilities import Handoff
from proxy.lifecycle.attempt import Attempt
from proxy.placement import Booking, Placement
from proxy.protocol.errors import ApiError
from proxy.routing.requests import FailedHandoff
from proxy.upstream.faults import Cause, WorkerFault

FIRST_BACKOFF_SECONDS = 0.02  # Short, because the next try goes to another worker.
MAX_BACKOFF_SECONDS = 1.0
MAX_COSTLY_BACKOFF_SECONDS = 5.0  # For a try that may spend a prefill.

WAIT_FOR_WORKER = 5.0  # Outlasts a change of membership, and leaves the client time to ask again.
WAIT_FOR_RESTART = 300.0  # Loading a large model takes minutes.

# A stream that gets further each time starts its count of retries again, but only so often:
# it may be what kills the workers.
MAX_RESUMES = 8
MAX_HANDOFFS = 16  # The failed ones that a sequence remembers. Only a long wait meets more.

# Retrying these adds load to workers that are alive, and perhaps overloaded. A broken stream, or
# a dead worker's request, only moves, and so never waits for the budget.
_BUDGETED = frozenset({Cause.BUSY, Cause.ERROR, Cause.LATE, Cause.DISPUTED})

_HANDOFF_CAUSES = frozenset({Cause.ERROR, Cause.LATE})
# TensorRT-LLM tells of a failed transfer by a 400 or a cut. Avoiding a worker of any role for that
# would rule out the whole request that it can still serve.
_ANY_ROLE_HANDOFF_CAUSES = _HANDOFF_CAUSES | {Cause.DISPUTED, Cause.CUT}

# Every engine and release has its own words. A false match costs one more refusal, and only where
# context lengths differ.
_ABOUT_LENGTH = re.compile(r"context|length|too (long|large|many)|_len\b|max_\w*tokens", re.I)


@dataclass(frozen=True, slots=True, kw_only=True)
class RetrySettings:
    max_retries: int = 3
    wait_for_worker: float | None = None
    wait_for_restart: float | None = None
    resume_streams: bool = True
    hold_tool_calls: bool = True

    def wait_seconds(self, *, has_begun: bool) -> float:
        """How long a request that has lost its worker awaits another."""
        if has_begun and self.wait_for_restart is not None:
            return self.wait_for_restart
        if self.wait_for_worker is not None:
            return self.wait_for_worker
        return WAIT_FOR_RESTART if has_begun else WAIT_FOR_WORKER


class RetryBudget:
    """Keeps a model's retries to a fifth of its requests, beyond a reserve for bursts."""

    RESERVE = 500.0
    PER_REQUEST = 0.2
    PER_SECOND = 10.0

    def __init__(self, now: float) -> None:
        self._balance = self.RESERVE
        self._settled = now
        self.requests = 0  # Since the last retry.

    def spend(self, now: float) -> bool:
        earned = self.requests * self.PER_REQUEST + (now - self._settled) * self.PER_SECOND
        self._balance = min(self.RESERVE, self._balance + earned)
        self._settled, self.requests = now, 0
        if self._balance < 1:
            return False
        self._balance -= 1
        return True


class RetryState:
    """One sequence's failures. Told of one, it gives the seconds to pause, or raises to give up."""

    def __init__(
        self,
        settings: RetrySettings,
        budget: RetryBudget,
        has_begun: Callable[[], bool],
        now: float,
    ) -> None:
        self._has_begun = has_begun  # Whether the client has its 200.
        self._settings = settings
        self._budget = budget
        self._causes: list[Cause] = []  # Since the sequence last made progress.
        self._since = now  # When it last had a worker.
        self._pauses = 0
        self._suspects: list[Booking] = []
        self._busy: dict[str, ApiError] = {}  # Of the workers that said that they are busy.
        self._last_message = ""

    @property
    def deadline(self) -> float:
        """When the sequence stops waiting for a worker, or for anything else that it needs."""
        return self._since + self._settings.wait_seconds(has_begun=self._has_begun())

    @property
    def tries(self) -> int:
        """The failed ones that count towards `max_retries`."""
        causes = self._causes
        return len(causes) - causes.count(Cause.UNREACHABLE) - (Cause.STALE in causes)

    @property
    def cost_nothing(self) -> bool:
        """Whether every worker so far was busy or away, so that none has worked on the sequence."""
        return {*self._causes} <= {Cause.BUSY, Cause.UNREACHABLE, Cause.STALE}

    def after_fault(self, fault: WorkerFault, attempt: Attempt, now: float) -> float:
        if fault.cause is Cause.PREEMPTED:
            self._since = now
            return 0.0
        self._blame(fault, attempt)
        client_error, cause = fault.client_error, fault.cause
        self._last_message = client_error.message
        if attempt.has_output:
            self._causes, self._busy, self._pauses, self._since = [], {}, 0, now
            allowed = attempt.sequence.resumes_left > 0
        elif self._has_begun() and (fault.worker_is_away or cause is Cause.BUSY):
            allowed = now < self.deadline or self._may_retry(cause, now)
        else:
            if cause is not Cause.UNREACHABLE:
                self._since = now
            allowed = self._may_retry(cause, now)
        if cause is Cause.BUSY:
            self._busy[fault.worker.id] = client_error
            client_error = self._soonest_free()
        if not allowed:
            raise client_error
        free = cause is Cause.UNREACHABLE
        return self._pause(MAX_BACKOFF_SECONDS if free else MAX_COSTLY_BACKOFF_SECONDS)

    def after_refusal(self, refusal: ApiError, now: float) -> float:
        """When no worker is there to take the next try."""
        if now > self.deadline:
            raise refusal.saying(f"{self._last_message} {refusal.message}".lstrip())
        return self._pause(MAX_BACKOFF_SECONDS)

    def has_busy_worker(self, placement: Placement) -> bool:
        """Routing turns to a worker that has said that it is busy only when all of them have."""
        legs = (placement.prefill, placement.decode)
        return any(leg is not None and leg.worker.id in self._busy for leg in legs)

    def after_all_busy(self, now: float) -> float:
        refusal = self._soonest_free()
        if not self._has_begun() or now > self.deadline:
            raise refusal
        self._busy.clear()
        return min(refusal.retry_after or 0.0, self.deadline - now)

    def after_success(self) -> None:
        """It has succeeded elsewhere, so the errors that it met were the workers' doing."""
        for booking in self._suspects:
            booking.failed(certain=False)

    def _may_retry(self, cause: Cause, now: float) -> bool:
        causes = self._causes
        causes.append(cause)
        if cause is Cause.UNREACHABLE:  # It cost no worker anything.
            return now < self.deadline or len(causes) <= self._settings.max_retries
        if causes.count(Cause.DISPUTED) > 1:  # Two refusals are the client's after all.
            return False
        if self.tries > self._settings.max_retries:
            return False
        return self._has_begun() or cause not in _BUDGETED or self._budget.spend(now)

    def _soonest_free(self) -> ApiError:
        return min(self._busy.values(), key=lambda refusal: refusal.retry_after or 0.0)

    def _blame(self, fault: WorkerFault, attempt: Attempt) -> None:
        if fault.cause is Cause.STALE:
            return
        prefill, decode = attempt.placement.prefill, attempt.placement.decode
        booking = prefill if prefill and prefill.worker.id == fault.worker.id else decode
        booking.note_fault(fault.detail)
        routing = attempt.sequence.routing
        # A request that breaks one worker after another is more likely at fault than they are.
        first = not routing.avoid and not routing.failed_handoffs
        in_handoff = prefill is not None and _was_handing_off(attempt, fault)
        is_certain = fault.cause not in _BUDGETED and not in_handoff
        if fault.others_progress:
            if fault.cause is Cause.SILENT:
                booking.paused()
        elif is_certain and (first or fault.cause is Cause.UNREACHABLE):
            booking.failed(certain=True, stalled=fault.cause is Cause.SILENT)
        elif fault.cause is not Cause.BUSY:
            self._suspects.append(booking)
            if prefill and in_handoff:
                failed = FailedHandoff(prefill.worker.id, decode.worker.id, booking.worker.id)
                routing.failed_handoffs = (*routing.failed_handoffs[1 - MAX_HANDOFFS :], failed)
                return
        routing.avoid.add(booking.worker.id)

    def _pause(self, longest: float) -> float:
        self._pauses += 1
        ceiling = min(longest, FIRST_BACKOFF_SECONDS * 2.0 ** min(self._pauses - 1, 10))
        return random.uniform(ceiling / 2, ceiling)


def is_refusal_for_length(error: ApiError) -> bool:
    return error.status == 400 and bool(_ABOUT_LENGTH.search(f"{error.code} {error.message}"))


def _was_handing_off(attempt: Attempt, fault: WorkerFault) -> bool:
    """Whether the fault may be that of either worker, or of the two together."""
    decode = attempt.placement.decode.worker
    has_met = fault.worker.id == decode.id or decode.engine.can.handoff is Handoff.DUAL_DISPATCH
    causes = _ANY_ROLE_HANDOFF_CAUSES if decode.any_role else _HANDOFF_CAUSES
    return has_met and not attempt.has_output and fault.cause in causes
