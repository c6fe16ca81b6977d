"""The cases against their targets, as tables and as a plot."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from benchmarks.autoscale.cluster import PERIOD, Day
from benchmarks.autoscale.rules import Sla, Thresholds
from benchmarks.autoscale.study import ATTAINMENT, Case
from benchmarks.routing.report import header, row

OVER_ORACLE = 1.2
OVER_DYNAMO = 0.8


def verdicts(cases: Iterable[Case]) -> str:
    """A figure in bold misses its target."""
    lines = [
        header(
            *("Day", "Start-up", f"Good ({ATTAINMENT:.0%})", "GPU-hours"),
            *(f"Over the oracle ({OVER_ORACLE})", "Over a fixed cluster"),
            *(f"Over Dynamo as documented ({OVER_DYNAMO})", "Over its thresholds, tuned"),
            f"Over its SLA rule, tuned ({OVER_DYNAMO})",
        )
    ]
    for case in cases:
        good, hours = case.planner.attainment, case.planner.gpu_hours
        lines.append(
            row(
                case.name,
                f"{case.startup / 60:g} min",
                _marked(f"{good:.1%}", good >= ATTAINMENT),
                f"{hours:.0f}",
                _ratio(hours, case.oracle.gpu_hours, OVER_ORACLE),
                _ratio(hours, case.fixed.gpu_hours),
                _ratio(hours, case.dynamo_hours(tuned=False), OVER_DYNAMO),
                _ratio(hours, case.dynamo_hours(tuned=True, kind=Thresholds), OVER_DYNAMO),
                _ratio(hours, case.dynamo_hours(tuned=True, kind=Sla), OVER_DYNAMO),
            )
        )
    return "\n".join(lines)


def details(case: Case) -> str:
    days = {"Muster": case.planner, "Oracle": case.oracle, "Fixed for the peak": case.fixed}
    for trial in case.dynamo:
        name = f"{type(trial.rule).__name__}: {trial.rule}"
        days[name if trial.is_documented else f"{name} (tuned)"] = trial.day
    title = f"{case.name}, with a start-up of {case.startup} s"
    rows = (
        row(name, f"{day.attainment:.1%}", f"{day.gpu_hours:.0f}", str(day.reversals))
        for name, day in days.items()
    )
    return "\n".join([header(title, "Good", "GPU-hours", "Reversals"), *rows])


def _ratio(ours: float, theirs: float | None, target: float = np.inf) -> str:
    if theirs is None:
        return "Not reached"
    return _marked(f"{ours / theirs:.2f}", ours / theirs <= target)


def _marked(text: str, is_met: bool) -> str:
    return text if is_met else f"**{text}**"


def plot(case: Case, path: Path):
    from matplotlib.figure import Figure  # Takes a second, which a run without a plot need not pay.

    figure = Figure(figsize=(10, 6.5), layout="constrained")
    demand, workers, good = figure.subplots(3, sharex=True, height_ratios=(3, 4, 3))
    sla = next(t.day for t in case.dynamo if t.is_documented and isinstance(t.rule, Sla))
    demand.plot(*_means(case.planner.requests / PERIOD, 60), color="black", linewidth=1)
    for name, day, color in (
        ("Oracle", case.oracle, "darkgray"),
        ("Dynamo's SLA rule", sla, "tab:orange"),
        ("Muster", case.planner, "tab:blue"),
    ):
        label = f"{name}: {day.gpu_hours:.0f} GPU-hours, {day.attainment:.1%} good"
        workers.step(*_means(day.workers, 60), label=label, color=color, linewidth=1.2)
        good.plot(*_attainments(day, 600), color=color, linewidth=1.2)
    demand.set(title=f"{case.name}, with a start-up of {case.startup / 60:g} minutes")
    demand.set(ylabel="Requests a second", ylim=0)
    workers.set(ylabel="Workers", ylim=0)
    workers.legend(frameon=False, fontsize=9)
    good.set(
        ylabel="Good in 10 minutes, %", xlabel="Hour", xlim=(0, len(sla.workers) * PERIOD / 3600)
    )
    for axes in (demand, workers, good):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def _means(values: np.ndarray, seconds: int) -> tuple[np.ndarray, np.ndarray]:
    """The hours, and the mean over so many seconds at each."""
    size = min(seconds // PERIOD, len(values))
    means = values[: len(values) // size * size].reshape(-1, size).mean(axis=1)
    return (np.arange(len(means)) + 0.5) * size * PERIOD / 3600, means


def _attainments(day: Day, seconds: int) -> tuple[np.ndarray, np.ndarray]:
    hours, requests = _means(day.requests, seconds)
    return hours, 100 - 100 * _means(day.refused, seconds)[1] / requests.clip(min=1e-9)
