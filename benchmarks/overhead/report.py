"""The results as a table and as a plot."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmarks import release
from benchmarks.overhead.cases import CASES, Figures

Results = dict[str, dict[str, list[Figures]]]  # By case, then by router; one entry a repeat.
EARLIER = "earlier"
COMPARED = {"cpu": "CPU", "p50": "p50", "p99": "p99"}


@dataclass(frozen=True)
class Row:
    title: str
    target: float
    samples: dict[str, list[float]]  # By router.

    @property
    def medians(self) -> dict[str, float]:
        return {router: statistics.median(values) for router, values in self.samples.items()}

    @property
    def verdict(self) -> str:
        peers = self.medians
        ours = peers.pop("muster", None)
        if ours is None or not peers:
            return ""
        best = min(peers.values())
        outcome = "met" if ours <= self.target * best else "MISSED"
        return f"{ours / best:.2f} x (target {self.target}: {outcome})"


def rows(results: Results) -> list[Row]:
    return [
        Row(
            f"{CASES[case].title}, {label}",
            CASES[case].target,
            {router: [run[figure] for run in runs] for router, runs in routers.items()},
        )
        for case, routers in results.items()
        for figure, label in COMPARED.items()
        if figure in next(iter(routers.values()))[0]
    ]


def table(results: Results) -> str:
    """Markdown: each router's median in microseconds, and the range of its repeats."""
    routers = list(next(iter(results.values())))
    lines = [["Microseconds", *routers, "Muster / best peer"], ["---"] * (len(routers) + 2)]
    for row in rows(results):
        cells = (
            f"{row.medians[router]:.1f} ({min(values):.0f}-{max(values):.0f})"
            for router, values in row.samples.items()
        )
        lines.append([row.title, *cells, row.verdict])
    return markdown(lines)


def beside_table(results: Results) -> str:
    """The same for Muster beside an earlier commit, judged by the median of the repeats' ratios."""
    lines = [["Microseconds", "muster", EARLIER, f"Muster / {EARLIER}"], ["---"] * 4]
    for row in rows(results):
        verdict = paired_verdict(row.samples["muster"], row.samples[EARLIER], release.MOST_DEARER)
        lines.append([row.title, *(f"{median:.1f}" for median in row.medians.values()), verdict])
    return markdown(lines)


def paired_verdict(ours: list[float], theirs: list[float], target: float) -> str:
    """For figures that were taken in pairs, at the same time."""
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    ratio = statistics.median(ratios)
    outcome = "met" if ratio <= target else "MISSED"
    return f"{ratio:.2f} x ({min(ratios):.2f}-{max(ratios):.2f}; target {target}: {outcome})"


def markdown(lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import, so not before the measuring is done.

    shown = rows(results)
    figure = Figure(figsize=(7, 1.35 * len(shown)), layout="constrained")
    for row, (axes,) in zip(shown, figure.subplots(len(shown), squeeze=False), strict=True):
        colours = ["tab:blue" if router == "muster" else "silver" for router in row.medians]
        bars = axes.barh(list(row.medians), list(row.medians.values()), color=colours)
        axes.bar_label(bars, fmt="%.0f µs", padding=3)
        axes.set_title(row.title, loc="left", fontsize=10, fontweight="bold")
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.xaxis.set_visible(False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
