"""The replays' results against their targets, as tables and as a plot."""

from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

import msgspec

from benchmarks.routing.contestants import Contestant
from benchmarks.routing.outcomes import Outcome
from benchmarks.routing.workloads import Workload

ROUTERS = {"muster": "#1f6fb2", "dynamo": "#5b9a1e", "smg": "#d9822b", "vllm-router": "#8a8f98"}
TALLEST = 7  # Times the ideal. A router that has collapsed would flatten the other bars.
IDEAL = "one pooled cache, one queue"


class Run(msgspec.Struct):
    workload: str
    seconds: float
    router: str
    setting: str
    replicas: int
    outcome: Outcome

    @classmethod
    def of(cls, workload: Workload, contestant: Contestant, replicas: int, outcome: Outcome):
        seconds = workload.requests[-1].at
        return cls(workload.name, seconds, contestant.router, contestant.setting, replicas, outcome)

    def is_of(self, workload: Workload, contestant: Contestant, replicas: int) -> bool:
        return self == Run.of(workload, contestant, replicas, self.outcome)


def read(path: Path | None) -> list[Run]:
    return msgspec.json.decode(path.read_bytes(), type=list[Run]) if path and path.exists() else []


def write(path: Path | None, runs: list[Run]):
    if path:
        path.write_bytes(msgspec.json.encode(runs))


def row(*cells) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header(*titles) -> str:
    return row(*titles) + "\n|" + "---|" * len(titles)


def tables(runs: list[Run], workloads: list[Workload]) -> str:
    results = [header("Workload", "Replicas", "Router", "Mean, ms", "p99, ms", "Hit rate", "Late")]
    targets = [header("Workload", "Measure", "Target", "Result", "")]
    for workload in workloads:
        own = _runs_of(workload, runs)
        for run in _best(own):
            mean, p99 = (round(1000 * seconds) for seconds in (run.outcome.mean, run.outcome.p99))
            name, hits = f"{run.router}, {run.setting}", f"{run.outcome.hit_rate:.3f}"
            results.append(
                row(workload.name, run.replicas, name, mean, p99, hits, run.outcome.failed or "")
            )
        ideal = round(1000 * workload.ideal_ttft), "", f"{workload.pooled_hit_rate:.3f}", ""
        results.append(row(workload.name, "", IDEAL, *ideal))
        targets += [row(workload.name, *verdict) for verdict in _verdicts(workload, own)]
    return "\n".join([*results, "", *targets])


def _runs_of(workload: Workload, runs: list[Run]) -> list[Run]:
    same = workload.name, workload.requests[-1].at
    return [run for run in runs if (run.workload, run.seconds) == same]


def _best(runs: list[Run]) -> list[Run]:
    """Each router's setting with the lowest mean, for each number of replicas."""
    best = {}
    for run in sorted(runs, key=lambda run: (run.replicas, run.router, run.outcome.mean)):
        best.setdefault((run.replicas, run.router), run)
    return list(best.values())


def _verdicts(workload: Workload, runs: list[Run]) -> Iterable[tuple[str, ...]]:
    ours = {run.replicas: run.outcome for run in _best(runs) if run.router == "muster"}
    for replicas, outcome in ours.items():
        peers = [run.outcome for run in runs if run.replicas == replicas and run.router != "muster"]
        if peers:
            mean, p99 = min(peer.mean for peer in peers), min(peer.p99 for peer in peers)
            # No router could be much better than a peer that is itself near the ideal.
            limit = max(0.8, 1.1 * workload.ideal_ttft / mean)
            count = _replicas(replicas)
            yield _at_most(f"Mean TTFT / best peer's, {count}", outcome.mean / mean, limit)
            yield _at_most(f"p99 / best peer's, {count}", outcome.p99 / p99, 1.0)
    yield from own_verdicts([(workload, ours)])


def own_verdicts(trials: list[tuple[Workload, dict[int, Outcome]]]) -> Iterable[tuple[str, ...]]:
    """The targets that need no peer. A trial has Muster's outcome for each number of replicas."""
    name, counts = trials[0][0].name, trials[0][1].keys()
    for n in counts:
        ratio = fmean(ours[n].mean / workload.ideal_ttft for workload, ours in trials)
        yield _at_most(f"Mean TTFT / ideal router's, {_replicas(n)}", ratio, 1.3)
        if name == "coding-agents":
            ratio = fmean(ours[n].mean / workload.pooled_ttft for workload, ours in trials)
            yield _at_most(f"Mean TTFT / prefill with no queue, {_replicas(n)}", ratio, 2.5)
        share = fmean(ours[n].hit_rate / workload.pooled_hit_rate for workload, ours in trials)
        met = _met(share >= 0.95)
        yield f"Hit rate / pooled, {_replicas(n)}", "at least 0.95", f"{share:.3f}", met
    if {1, 4} <= counts:
        ratio = fmean(ours[4].mean / ours[1].mean for _, ours in trials)
        yield _at_most("Mean TTFT, 4 replicas / 1", ratio, 1.1)


def _replicas(count: int) -> str:
    return f"{count} replica{'s' * (count > 1)}"


def _at_most(measure: str, result: float, limit: float) -> tuple[str, ...]:
    return measure, f"at most {limit:.3g}", f"{result:.2f}", _met(result <= limit)


def _met(holds: bool) -> str:
    return "met" if holds else "**missed**"


def plot(runs: list[Run], workloads: list[Workload], path: Path):
    from matplotlib.figure import Figure  # Takes a second, which a run without a plot need not pay.

    figure = Figure(figsize=(3.8 * len(workloads), 5.4), layout="constrained")
    columns = figure.subplots(2, len(workloads), squeeze=False).T
    for workload, (latency, hits) in zip(workloads, columns, strict=True):
        best = _best(_runs_of(workload, runs))
        _bars(
            latency, best, lambda outcome: 1000 * outcome.mean, 1000 * workload.ideal_ttft, "%.0f"
        )
        _bars(hits, best, lambda outcome: outcome.hit_rate, workload.pooled_hit_rate, "%.2f")
        latency.set_title(workload.name)
    columns[0][0].set_ylabel("Mean TTFT, ms")
    columns[0][1].set_ylabel("Token hit rate")
    handles, labels = columns[0][0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)


def _bars(axes, runs: list[Run], measure, bound: float, layout: str):
    counts = sorted({run.replicas for run in runs})
    for offset, (router, colour) in enumerate(ROUTERS.items()):
        if not (own := [run for run in runs if run.router == router]):
            continue  # Or the legend would name it.
        places = [counts.index(run.replicas) + 0.22 * (offset - 1.5) for run in own]
        heights = [measure(run.outcome) for run in own]
        drawn = [min(height, TALLEST * bound) for height in heights]
        bars = axes.bar(places, drawn, 0.2, color=colour, label=router)
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
        labels = [layout % height + " (cut)" * (height > TALLEST * bound) for height in heights]
        axes.bar_label(bars, labels, fontsize=8, padding=3, bbox=backing)
    axes.axhline(bound, color="black", linestyle=":", label=IDEAL)
    axes.set_xticks(range(len(counts)), [_replicas(n) for n in counts])
    axes.margins(y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
