"""The checks, and what one of them can find."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto


class Check(StrEnum):
    ANSWERS = "answers"
    HAND_OFF = "hand_off"
    GREEDY_TEXT = "greedy_text"
    TOKEN_COUNTS = "token_counts"
    KV_EVENTS = "kv_events"
    PREDICTED_HITS = "predicted_hits"
    RESUME = "resume"


class Result(StrEnum):
    """Where a worker has several results for one check, the last in this order stands."""

    SKIPPED = "skipped"
    OK = "ok"
    ADVICE = "advice"  # Answers are right, but something that Muster could do is not done.
    FAULT = "fault"


class Problem(Enum):
    """What `fixes` has an answer to."""

    DOWN = auto()
    KEY_REFUSED = auto()
    NO_PARTNER = auto()
    NOT_ANY_ROLE = auto()
    TRANSFER_FAILS = auto()
    OTHER_WEIGHTS = auto()
    NO_TOKENIZER = auto()
    OTHER_TOKENIZER = auto()
    OTHER_TEMPLATE = auto()
    NO_TEMPLATE = auto()
    EVENTS_OFF = auto()
    EVENTS_LOST = auto()
    EVENTS_UNUSABLE = auto()
    EVENTS_WRONG = auto()
    FEED_DOWN = auto()
    NO_CACHE_REPORT = auto()
    CACHE_OFF = auto()
    HITS_DIFFER = auto()
    NOT_RESUMED = auto()


@dataclass(frozen=True)
class Finding:
    result: Result
    detail: str  # One sentence or more. It may quote a worker.
    problem: Problem | None = None


def ok(detail: str) -> Finding:
    return Finding(Result.OK, detail)


def skipped(reason: str) -> Finding:
    return Finding(Result.SKIPPED, reason)


def advice(problem: Problem, detail: str) -> Finding:
    return Finding(Result.ADVICE, detail, problem)


def fault(problem: Problem, detail: str) -> Finding:
    return Finding(Result.FAULT, detail, problem)


def gravest(*findings: Finding) -> Finding:
    """The first of those with the gravest result."""
    return max(findings, key=lambda finding: list(Result).index(finding.result))


def together(*parts: Finding) -> Finding:
    """The finding of a check that has parts. An `ok` also says which of them were skipped."""
    worst = gravest(*parts)
    details = dict.fromkeys(part.detail for part in parts)  # Each direction may say the same.
    return ok(" ".join(details)) if worst.result is Result.OK else worst
