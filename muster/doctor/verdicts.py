"""From what was found on routes to what is true of each worker. Nothing here does I/O.

Routes of one model are compared with each other, and the answer that most of them give stands.

A fault of a pair may lie at either end. A worker that passes the same check with another partner is
cleared, unless its first partner does too, and then the fault is in the link between them. A worker
is not blamed for a partner that is known to be broken. If nothing tells the ends apart, both get
the fault, and it says so.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from controlplane.workers import Worker
from muster.doctor.client import CONFIRMATIONS
from muster.doctor.examination import Examination
from muster.doctor.findings import (
    Check,
    Finding,
    Problem,
    Result,
    fault,
    gravest,
    ok,
    skipped,
    together,
)

T = TypeVar("T", bound=Hashable)

Findings = dict[Check, Finding]


@dataclass(frozen=True)
class _Meeting:
    """What one check found on one of a worker's pairs."""

    exam: Examination
    partner: Worker
    finding: Finding

    @property
    def failed(self) -> bool:
        return self.finding.result is Result.FAULT


class Verdicts:
    def __init__(self, exams: Sequence[Examination]) -> None:
        self._own: defaultdict[str, list[Findings]] = defaultdict(list)  # All these by worker id.
        self._meetings: defaultdict[tuple[str, Check], list[_Meeting]] = defaultdict(list)
        self._broken_alone: set[str] = set()
        for exam, findings in _compared(exams).items():
            first = exam.workers[0]
            self._own[first.id].append(exam.cache_findings)
            if exam.is_pair:
                for worker, partner in (exam.workers, exam.workers[::-1]):
                    for check, finding in findings.items():
                        self._meetings[worker.id, check].append(_Meeting(exam, partner, finding))
            else:
                self._own[first.id].append(findings)
                if any(finding.result is Result.FAULT for finding in findings.values()):
                    self._broken_alone.add(first.id)

    def of(self, worker: Worker) -> Findings:
        """A check that was not made is left out."""
        verdicts = {}
        for check in Check:
            own = [findings[check] for findings in self._own[worker.id] if check in findings]
            paired = [self._share(worker, check, m) for m in self._meetings[worker.id, check]]
            # A worker of any role has a hand-off to tell of in each direction.
            join = together if worker.any_role and check is Check.HAND_OFF else gravest
            if parts := [join(*found) for found in (own, paired) if found]:
                verdicts[check] = together(*parts)
        return verdicts

    def is_in_doubt(self, worker: Worker) -> bool:
        """Whether some check has failed on every pair that it was in."""
        return any(self._failures(worker, c) and not self._passes(worker, c) for c in Check)

    def is_suspect(self, worker: Worker) -> bool:
        return worker.id in self._broken_alone or self.is_in_doubt(worker)

    def _share(self, worker: Worker, check: Check, meeting: _Meeting) -> Finding:
        """What a finding on a pair says of one of its workers."""
        finding, partner, culprit = meeting.finding, meeting.partner, meeting.exam.culprit
        detail = f"With {partner.url}: {finding.detail}"
        if worker.any_role:
            way = "From" if meeting.exam.workers[0] is partner else "To"
            detail = f"{way} {partner.url}: {finding.detail}"
        if not meeting.failed:
            return replace(finding, detail=detail) if check is Check.HAND_OFF else finding
        if culprit is not None and check is Check.HAND_OFF:
            is_ours, why = culprit.id == worker.id, ""
        elif self._passes_in_reverse(worker, check, meeting):
            is_ours, why = True, "The two work in the other direction."
        elif self._passes(partner, check):
            both = self._passes(worker, check)
            is_ours, why = True, "Each works with another." if both else "That works with another."
        elif self._passes(worker, check) or self._is_worse(partner, worker, check):
            is_ours, why = False, ""
        elif self._is_worse(worker, partner, check):
            is_ours, why = True, ""
        else:
            is_ours, why = True, "No other partner tells which of the two is at fault."
        if not is_ours:
            return skipped(f"Its partner {partner.url} is at fault, and no other was tried.")
        return replace(finding, detail=f"{detail} {why}".rstrip())

    def _is_worse(self, one: Worker, other: Worker, check: Check) -> bool:
        """Whether `one` has shown a fault without `other`, which has shown none without `one`."""

        def fails_elsewhere(worker: Worker) -> bool:
            return worker.id in self._broken_alone or self._failures(worker, check) > 1

        return fails_elsewhere(one) and not fails_elsewhere(other)

    def _passes_in_reverse(self, worker: Worker, check: Check, failed: _Meeting) -> bool:
        return any(
            meeting.partner.id == failed.partner.id and meeting.finding.result is Result.OK
            for meeting in self._meetings[worker.id, check]
        )

    def _passes(self, worker: Worker, check: Check) -> bool:
        results = (meeting.finding.result for meeting in self._meetings[worker.id, check])
        return any(result in (Result.OK, Result.ADVICE) for result in results)

    def _failures(self, worker: Worker, check: Check) -> int:
        return sum(meeting.failed for meeting in self._meetings[worker.id, check])


def _compared(exams: Sequence[Examination]) -> dict[Examination, Findings]:
    """Each route's findings, with what a comparison with its model's other routes adds."""
    findings = {exam: dict(exam.findings) for exam in exams}
    by_model = defaultdict(list)
    for exam in exams:
        by_model[exam.workers[0].model].append(exam)
    for peers in by_model.values():
        for check, compare in _COMPARISONS.items():
            # A route that is known to be wrong has no vote.
            voters = [exam for exam in peers if not _has_fault(exam, check)]
            for exam, finding in compare(voters):
                findings[exam][check] = gravest(findings[exam].get(check, finding), finding)
    return findings


def _has_fault(exam: Examination, check: Check) -> bool:
    return check in exam.findings and exam.findings[check].result is Result.FAULT


def _compare_texts(exams: Iterable[Examination]) -> Iterator[tuple[Examination, Finding]]:
    def equal_texts(one: Sequence[str], other: Sequence[str]) -> int:
        return sum(map(str.__eq__, one, other))

    def agree(one: Sequence[str], other: Sequence[str]) -> bool:
        return len(one) - equal_texts(one, other) < CONFIRMATIONS

    texts = {exam: exam.texts for exam in exams if exam.texts}
    for exam, peer, is_tied in _vote(texts, agree):
        equal = f"{equal_texts(exam.texts, peer.texts)} of {len(exam.texts)} answers equal"
        if agree(exam.texts, peer.texts):
            yield exam, ok(f"{equal} those of {_name(peer)}.")
        else:
            detail = f"Only {equal} those of {_name(peer)}{_standing(is_tied)}"
            yield exam, fault(Problem.OTHER_WEIGHTS, detail)


def _compare_chats(exams: Iterable[Examination]) -> Iterator[tuple[Examination, Finding]]:
    counts = {exam: exam.chat_tokens for exam in exams if exam.chat_tokens}
    for exam, peer, is_tied in _vote(counts, int.__eq__):
        if counts[exam] != counts[peer]:
            detail = f"A chat has {counts[exam]} tokens here, and {counts[peer]} on {_name(peer)}"
            yield exam, fault(Problem.OTHER_TEMPLATE, detail + _standing(is_tied))


_COMPARISONS = {Check.GREEDY_TEXT: _compare_texts, Check.TOKEN_COUNTS: _compare_chats}


def _vote(
    given: Mapping[Examination, T], agree: Callable[[T, T], bool]
) -> Iterator[tuple[Examination, Examination, bool]]:
    """For each route, the peer to judge it by, and whether the vote was tied.

    That peer has the answer which most routes agree with. In a tie, each side judges the other.
    """
    if len(given) < 2:
        return
    tally = Counter(given.values())
    support = {one: sum(n for other, n in tally.items() if agree(one, other)) for one in tally}
    ranked = sorted(given, key=lambda exam: (-support[given[exam]], -tally[given[exam]]))
    best, most = ranked[0], support[given[ranked[0]]]
    rivals = (e for e in ranked if support[given[e]] == most and not agree(given[e], given[best]))
    rival = next(rivals, None)
    for exam in given:
        if rival is not None and agree(given[exam], given[best]):
            yield exam, rival, True
        elif exam is not best:
            yield exam, best, rival is not None
        else:
            yield exam, next(e for e in ranked[1:] if agree(given[e], given[best])), False


def _name(exam: Examination) -> str:
    return " with ".join(worker.url for worker in exam.workers)


def _standing(is_tied: bool) -> str:
    return ", and no majority tells which is right." if is_tied else ", which most agree with."
