"""Whether a request was good: it ended well, and met each latency target that is set.

A stream shows both of its latencies. An answer that is not streamed shows less. If it was handed
off, the prefill worker's reply marks its first token, and the engine's count of its tokens gives
their mean gap. If one worker made all of it, only the total time is seen. That says nothing of
either target alone, so the answer is good if a stream that just met both would have ended no
sooner. With one target, or no count of tokens, a longer time proves nothing: it is unmeasured.

A stream whose client left is late if its first token was overdue by then. Otherwise a cluster so
slow that its clients give up would be judged only by the few who stayed.
"""

from enum import StrEnum
from typing import NamedTuple

from proxy.protocol.errors import ApiError, NoRoom
from proxy.request import CLIENT_LEFT, Sequence, Timeline
from proxy.routing.requests import Tier
from proxy.routing.settings import Targets


class Outcome(StrEnum):
    GOOD = "good"
    LATE = "late"
    UNMEASURED = "unmeasured"
    REFUSED = "refused"
    FAILED = "failed"


class RefusalCause(StrEnum):
    QUEUE_FULL = "queue_full"
    PREFILL_OVERLOADED = "prefill_overloaded"
    DECODE_OVERLOADED = "decode_overloaded"
    MEMORY = "memory"
    OPEN_FILES = "open_files"
    CONCURRENCY = "concurrency"
    WORKERS_BUSY = "workers_busy"
    NOT_READY = "not_ready"
    TENANT_RATE = "tenant_rate"
    TENANT_CONCURRENCY = "tenant_concurrency"
    OTHER = "other"


# By an error's code, or by the resource that a `NoRoom` names.
_CAUSES: dict[str | None, RefusalCause] = {
    **{cause.value: cause for cause in RefusalCause},
    "no_memory": RefusalCause.MEMORY,
    "worker_busy": RefusalCause.WORKERS_BUSY,
    "rate_limit_exceeded": RefusalCause.TENANT_RATE,
    "concurrency_limit_exceeded": RefusalCause.TENANT_CONCURRENCY,
    "shutting_down": RefusalCause.NOT_READY,
}
_REFUSALS = (429, 503)


class Verdict(NamedTuple):
    outcome: Outcome
    # Whether an answer met that target. None if there is no target, or no measurement.
    ttft: bool | None = None
    itl: bool | None = None
    cause: RefusalCause | None = None
    wasted_prefill: bool = False  # It was refused after its prompt had been computed.


_GOOD, _LATE, _UNMEASURED = map(Verdict, (Outcome.GOOD, Outcome.LATE, Outcome.UNMEASURED))
_GAVE_UP = Verdict(Outcome.LATE, ttft=False)


def judge(sequence: Sequence, targets: Targets) -> Verdict | None:
    """For a sequence that has ended. None if its client made a mistake, or left in good time."""
    timeline = sequence.timeline
    has_targets = targets and sequence.routing.share.tier is not Tier.FLEX
    if timeline.status == CLIENT_LEFT and has_targets and sequence.request.stream:
        waited = (timeline.first_token or timeline.ended) - timeline.arrived
        return _GAVE_UP if targets.ttft is not None and waited > targets.ttft else None
    if timeline.status != 200:
        if timeline.first_token and timeline.status in _REFUSALS:  # A stream found no new worker.
            return Verdict(Outcome.FAILED)
        return _unanswered(timeline.status, timeline.error_code, bool(timeline.prefilled))
    if not has_targets:
        return _GOOD
    if timeline.first_token:
        return _by_each_target(timeline, timeline.first_token, targets)
    if timeline.prefill_worker is not None and timeline.prefilled >= timeline.placed:
        return _by_each_target(timeline, timeline.prefilled, targets)
    return _by_total_time(timeline, targets)


def judge_error(error: ApiError) -> Verdict | None:
    """The same, for a request that never became a sequence."""
    return _unanswered(error.status, error.resource if isinstance(error, NoRoom) else error.code)


def _unanswered(status: int, code: str | None, was_prefilled: bool = False) -> Verdict | None:
    if status in _REFUSALS:
        cause = _CAUSES.get(code, RefusalCause.OTHER)
        return Verdict(Outcome.REFUSED, cause=cause, wasted_prefill=was_prefilled)
    return Verdict(Outcome.FAILED) if status >= 500 else None


def _by_each_target(timeline: Timeline, first_token: float, targets: Targets) -> Verdict:
    tokens = max(timeline.output_tokens, timeline.output_events)
    ttft = None if targets.ttft is None else first_token - timeline.arrived <= targets.ttft
    itl = None
    if targets.itl is not None and tokens > 1:
        itl = timeline.ended - first_token <= targets.itl * (tokens - 1)
    if ttft is False or itl is False:
        return Verdict(Outcome.LATE, ttft, itl)
    is_known = targets.itl is None or tokens > 0
    return Verdict(Outcome.GOOD if is_known else Outcome.UNMEASURED, ttft, itl)


def _by_total_time(timeline: Timeline, targets: Targets) -> Verdict:
    tokens = timeline.output_tokens
    allowed = (targets.ttft or 0.0) + (targets.itl or 0.0) * max(0, tokens - 1)
    if timeline.ended - timeline.arrived <= allowed:
        return _GOOD
    is_known = targets.ttft is not None and (tokens == 1 or (targets.itl is not None and tokens))
    return _LATE if is_known else _UNMEASURED
