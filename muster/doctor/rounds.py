"""Examines the routes in three rounds, and puts the findings together in a report."""

import asyncio
from collections.abc import Iterable, Sequence
from itertools import count

from controlplane.health.probes import Prober
from controlplane.health.rules import ProbeResult
from controlplane.workers import Role, Worker
from muster.doctor.examination import Examination, Examiner, answers_alone
from muster.doctor.findings import Check, Finding, Problem, Result, fault, skipped
from muster.doctor.pairs import first_pairs, partners_of, second_pairs
from muster.doctor.private_proxy import Access, reclaim_memory
from muster.doctor.report import Report, WorkerReport, worker_report
from muster.doctor.survey import Survey
from muster.doctor.verdicts import Verdicts

# Each has one request open, which a cluster in production does not notice.
ROUTES_AT_ONCE = 4
PROBES_AT_ONCE = 64  # A probe costs a worker nothing, and a host that is gone takes all its time.

_NO_ANSWER = skipped("It does not answer.")


async def diagnose(survey: Survey, access: Access) -> Report:
    examiner, slots = Examiner(survey, access), asyncio.Semaphore(ROUTES_AT_ONCE)
    examined = count(1)

    async def examine(route: Sequence[Worker]) -> Examination:
        async with slots:
            exam = await examiner.examine(route)
            if next(examined) % ROUTES_AT_ONCE == 0:
                reclaim_memory()
            return exam

    async def examine_all(routes: Iterable[Sequence[Worker]]) -> list[Examination]:
        return await asyncio.gather(*map(examine, routes))

    exams = await _probe(survey.serving, access)
    exams += await examine_all([w] for w in _answering(survey.serving, exams) if answers_alone(w))
    # A worker that cannot answer would leave its partner's blocks pinned.
    answering = _answering(survey.serving, exams)
    pairs = first_pairs(answering)
    exams += await examine_all(pairs)
    exams += await examine_all(second_pairs(answering, pairs, Verdicts(exams)))
    return _report(survey, exams)


async def _probe(workers: Sequence[Worker], access: Access) -> list[Examination]:
    """An examination for each worker that fails its health check."""
    slots, failed = asyncio.Semaphore(PROBES_AT_ONCE), []

    async def probe(worker: Worker) -> None:
        async with slots:
            with Prober(worker.url, access.worker_api_key) as prober:
                if await prober.ask(access.timeout) is not ProbeResult.WELL:
                    finding = fault(Problem.DOWN, f"It is down: {prober.finding}.")
                    failed.append(Examination((worker,), {Check.ANSWERS: finding}))

    await asyncio.gather(*map(probe, workers))
    return failed


def _answering(workers: Sequence[Worker], exams: Sequence[Examination]) -> list[Worker]:
    findings = ((exam.workers[0].id, exam.findings[Check.ANSWERS]) for exam in exams)
    down = {worker_id for worker_id, finding in findings if finding.result is Result.FAULT}
    return [worker for worker in workers if worker.id not in down]


def _report(survey: Survey, exams: Sequence[Examination]) -> Report:
    verdicts = Verdicts(exams)
    # A partner that is dead has the fault itself. One that is parked would leave it unreported.
    dead = [worker for worker, finding in survey.left_out if finding.result is Result.FAULT]
    everyone = [*survey.serving, *dead]
    rows: list[WorkerReport] = []
    for worker in survey.serving:
        found = verdicts.of(worker)
        has_partner = bool(partners_of(worker, everyone))
        untried = {check: _not_made(check, worker, found, has_partner) for check in Check}
        rows.append(worker_report(worker, untried | found))
    for worker, finding in survey.left_out:
        reason = _NO_ANSWER if finding.result is Result.FAULT else finding
        rows.append(worker_report(worker, dict.fromkeys(Check, reason) | {Check.ANSWERS: finding}))
    return Report.of(rows, survey.notes)


def _not_made(
    check: Check, worker: Worker, found: dict[Check, Finding], has_partner: bool
) -> Finding:
    """Why a check has no finding."""
    if Check.ANSWERS in found and found[Check.ANSWERS].result is Result.FAULT:
        return _NO_ANSWER
    if check is Check.HAND_OFF and (failure := worker.any_role_failure):
        return fault(Problem.NOT_ANY_ROLE, f"It gets only whole requests: {failure}.")
    if worker.role is Role.AGGREGATED and check is Check.HAND_OFF:
        alone = "No worker that answers can be its partner, so it serves whole requests."
        return skipped(alone if worker.any_role else "It is aggregated.")
    if check is Check.GREEDY_TEXT and worker.role is Role.AGGREGATED:
        return skipped("No other worker's text can be compared with its own.")
    if not has_partner and check is Check.HAND_OFF:
        return fault(Problem.NO_PARTNER, "No worker in service can be its partner.")
    if Check.HAND_OFF not in found:
        return skipped("It has no partner that is in service and answers.")
    if found[Check.HAND_OFF].result is not Result.OK:
        return skipped("It takes a hand-off that works.")
    return skipped("It is never sent a prompt to compute.")
