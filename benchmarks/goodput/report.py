"""A study's findings against their targets, as tables and as a plot."""

from collections.abc import Iterable, Iterator
from math import inf
from pathlib import Path

from benchmarks.goodput.capacity import AGGREGATED, ANY, GOOD_ENOUGH
from benchmarks.goodput.contestants import MUSTER, WITH_TARGETS
from benchmarks.goodput.study import OVERLOADS, Capacity, Findings, Run
from benchmarks.routing.report import header, row

WASTED_PREFILLS = 0.05


def tables(findings: Findings) -> str:
    columns = "Workload", "Router", "Setting", "Layout", "Capacity", "Between", "Requests/s"
    capacities = [header(*columns)]
    targets = [header("Workload", "Measure", "Target", "Result", "")]
    for name, found in _by_workload(findings).items():
        for each in sorted(found, key=lambda each: -each.load):
            figures = f"{each.load:.2f}", _bracket(findings, each), f"{each.rate:.1f}"
            capacities.append(row(name, *each.contestant, *figures))
        targets += [row(name, *cells) for cells in _verdicts(findings, name, found)]
    doubtful = [
        f"- {run.workload}; {run.contestant}; load {run.load}: {', '.join(doubts)}"
        for run in findings.runs
        if (doubts := _doubts(run))
    ]
    parts = [[findings.method], capacities, targets]
    if doubtful:
        parts.append([f"{len(doubtful)} of {len(findings.runs)} runs are doubtful:", *doubtful])
    return "\n\n".join("\n".join(lines) for lines in parts)


def _bracket(findings: Findings, found: Capacity) -> str:
    """A capacity is interpolated. These are the nearest loads that were carried, and not."""
    runs = findings.runs_of(found.workload, found.contestant)
    carried = {run.load: run.figures["attainment"] >= GOOD_ENOUGH for run in runs}
    low = max((n for n in carried if carried[n] and n <= round(found.load, 3)), default=0)
    high = min((n for n in carried if not carried[n] and n > low), default=inf)
    return f"{low:.2f} and {high:.2f}"


def _doubts(run: Run) -> list[str]:
    if not (conditions := run.conditions):
        return []
    return conditions.doubts + [f"{conditions.failed} requests failed"] * bool(conditions.failed)


def _by_workload(findings: Findings) -> dict[str, list[Capacity]]:
    groups = {}
    for each in findings.capacities:
        groups.setdefault(each.workload, []).append(each)
    return groups


def _best(found: Iterable[Capacity]) -> Capacity | None:
    return max((each for each in found if each.load), key=lambda each: each.load, default=None)


def _verdicts(findings: Findings, name: str, found: list[Capacity]) -> Iterator[tuple[str, ...]]:
    ours = [each for each in found if each.contestant.setting == WITH_TARGETS]
    flexible = next((each for each in ours if each.contestant.layout == ANY), None)
    fixed = _best(each for each in ours if each is not flexible)
    peers = [each for each in found if each.contestant.router != MUSTER]
    shifts = "shifting" in name
    if flexible and fixed:
        for each in (flexible, *peers) if shifts else ():
            if run := findings.run(name, each.contestant, fixed.load):
                measure = f"Good at the best fixed layout's capacity: {each.contestant}"
                good = run.figures["attainment"]
                untargeted = measure, "", f"{good:.3f}", ""
                yield at_least(measure, good, 0.95) if each is flexible else untargeted
        measure = f"Capacity over that of {fixed.contestant.layout}"
        yield at_least(measure, flexible.load / fixed.load, 1.25 if shifts else 0.97)
    if flexible and shifts and (peer := _best(peers)):
        yield at_least(f"Capacity over that of {peer.contestant}", flexible.load / peer.load, 1.4)
    for each in ours:
        layout = each.contestant.layout
        runs = {n: findings.run(name, each.contestant, n * each.load) for n in OVERLOADS}
        runs = {times: run for times, run in runs.items() if run}
        for times, run in runs.items():
            measure = f"Goodput at {times} times capacity over the full rate, {layout}"
            yield at_least(measure, run.figures["goodput"] / each.rate, 0.9)
        if runs:
            kept = min(run.figures["admitted_within_itl"] for run in runs.values())
            yield f"Admitted in overload and within the ITL target, {layout}", "", f"{kept:.3f}", ""
            latest = max(run.figures["latest_refusal_over_ttft"] for run in runs.values())
            measure = f"Latest refusal over the TTFT target, {layout}"
            yield measure, "at most 1", f"{latest:.3f}", _met(latest <= 1)
        if runs and layout != AGGREGATED:
            wasted = max(run.figures["wasted_prefills"] for run in runs.values())
            measure, verdict = f"Prefills wasted, {layout}", _met(wasted < WASTED_PREFILLS)
            yield measure, f"under {WASTED_PREFILLS}", f"{wasted:.3f}", verdict


def at_least(measure: str, result: float, limit: float) -> tuple[str, ...]:
    return measure, f"at least {limit:g}", f"{result:.3f}", _met(result >= limit)


def within(measure: str, result: float, low: float, high: float) -> tuple[str, ...]:
    return measure, f"{low:g} to {high:g}", f"{result:.2f}", _met(low <= result <= high)


def _met(holds: bool) -> str:
    return "met" if holds else "**missed**"


def plot(findings: Findings, path: Path):
    """A line for each contestant that was overloaded. Hollow marks are doubtful runs."""
    from matplotlib.figure import Figure  # Takes a second, which a run without a plot need not pay.

    groups = _by_workload(findings)
    columns = min(3, len(groups))
    rows = -(-len(groups) // columns)
    figure = Figure(figsize=(6 * columns, 4.4 * rows), layout="constrained")
    for place, (name, found) in enumerate(groups.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        for each in sorted(found, key=lambda each: -each.load):
            runs = sorted(findings.runs_of(name, each.contestant), key=lambda run: run.load)
            if runs[-1].load >= round(OVERLOADS[0] * each.load, 3):
                [line] = axes.plot(*_points(runs), marker="o", label=str(each.contestant))
                doubtful = _points(filter(_doubts, runs))
                axes.plot(*doubtful, "o", color=line.get_color(), markerfacecolor="white")
        axes.set(xlim=0, ylim=0, title=name)
        axes.set(xlabel="Requests a second", ylabel="Good requests a second")
        axes.axline((0, 0), slope=1, color="black", linestyle=":", label="every request good")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)


def _points(runs: Iterable[Run]) -> tuple[list[float], list[float]]:
    figures = [run.figures for run in runs]
    return [each["offered"] for each in figures], [each["goodput"] for each in figures]
