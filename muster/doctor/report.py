"""The doctor's report, as JSON and as text for a terminal."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Self

import click
import msgspec

from controlplane.capabilities import Engine
from controlplane.workers import ANY_ROLE, Role, Worker
from muster.doctor.findings import Check, Finding, Result
from muster.doctor.fixes import fix_for
from muster.logs import escape

_COLOURS = {Result.OK: "green", Result.ADVICE: "yellow", Result.FAULT: "red"}
_TITLES = {check: check.replace("_", " ") for check in Check}
_TITLES |= {Check.HAND_OFF: "hand-off", Check.KV_EVENTS: "KV events"}


class CheckReport(msgspec.Struct, frozen=True):
    result: Result
    detail: str
    fix: str | None


class WorkerReport(msgspec.Struct, frozen=True, kw_only=True):
    url: str
    id: str
    role: Role
    model: str
    engine: Engine
    engine_version: str
    checks: dict[Check, CheckReport]  # All of them, always.
    any_role: bool = False  # Its `role` is then `aggregated`.


class Report(msgspec.Struct, frozen=True, kw_only=True):
    version: int = 1
    ok: bool
    error: str | None = None  # Why nothing was checked.
    notes: list[str] = []
    workers: list[WorkerReport] = []

    @classmethod
    def of(cls, workers: Iterable[WorkerReport], notes: list[str]) -> Self:
        rows = sorted(workers, key=lambda row: (row.model, list(Role).index(row.role), row.url))
        results = {check.result for row in rows for check in row.checks.values()}
        error = "No worker could be checked." if results == {Result.SKIPPED} else None
        sound = error is None and Result.FAULT not in results
        return cls(ok=sound, error=error, notes=notes, workers=rows)


def worker_report(worker: Worker, findings: Mapping[Check, Finding]) -> WorkerReport:
    def reported(finding: Finding) -> CheckReport:
        fix = fix_for(finding.problem, worker.engine) if finding.problem else None
        return CheckReport(finding.result, finding.detail, fix)

    return WorkerReport(
        url=worker.url,
        id=worker.id,
        role=worker.role,
        model=worker.model,
        engine=worker.engine,
        engine_version=worker.version,
        checks={check: reported(findings[check]) for check in Check},
        any_role=worker.any_role,
    )


def render(report: Report) -> str:
    """Workers and whoever writes to the store choose this text, so all of it is escaped."""
    sections = [*map(_worker, report.workers), map(escape, report.notes), _summary(report)]
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _worker(worker: WorkerReport) -> Iterator[str]:
    engine = f"{worker.engine} {worker.engine_version}".rstrip()
    role = ANY_ROLE if worker.any_role else worker.role
    about = ", ".join(filter(None, (role, engine, worker.model)))
    yield f"{click.style(escape(worker.url), bold=True)}  {escape(about)}"
    for name, check in worker.checks.items():
        result = click.style(f"{check.result:<7}", fg=_COLOURS.get(check.result))
        yield f"  {result}  {_TITLES[name]:<14}  {escape(check.detail)}"
        if check.fix:
            yield f"  {'':<7}  {'':<14}  Fix: {check.fix}"


def _summary(report: Report) -> Iterator[str]:
    if report.error:
        yield click.style(escape(report.error), fg="red", bold=True)
        return
    counts = Counter(check.result for row in report.workers for check in row.checks.values())
    tally = ", ".join(f"{result}: {counts[result]}" for result in reversed(Result))
    faulty = [
        escape(row.url)
        for row in report.workers
        if any(check.result is Result.FAULT for check in row.checks.values())
    ]
    verdict = f"Faults were found on {', '.join(faulty)}." if faulty else "No fault was found."
    yield f"{click.style(verdict, fg='red' if faulty else 'green', bold=True)} ({tally})"
