"""The results as tables and as a plot."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.scale.bodies import MEGABYTES, Curve
from benchmarks.scale.figures import Figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass
class Results:
    by_workers: dict[int, list[Figure]] = field(default_factory=dict)
    bodies: list[Curve] = field(default_factory=list)
    others: list[Figure] = field(default_factory=list)


def tables(results: Results) -> str:
    """Markdown. A figure that misses its target says so."""
    by_workers = {f"{count:,} workers": each for count, each in results.by_workers.items()}
    bodies = {curve.name: list(curve.figures()) for curve in results.bodies}
    parts = (by_workers, bodies, {"Measured": results.others})
    return "\n\n".join(table(columns) for columns in parts if any(columns.values()))


def table(columns: dict[str, list[Figure]]) -> str:
    lines = [["", *columns, "Target"], ["---"] * (len(columns) + 2)]
    for row in zip(*columns.values(), strict=True):
        first = row[0]
        title = f"{first.title} ({first.unit})" if first.unit else first.title
        lines.append([title, *map(str, row), first.target])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(results: Results, path: Path) -> None:
    import matplotlib.figure  # Slow to import, so not before the measuring is done.

    figure = matplotlib.figure.Figure(figsize=(10, 8), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=(4, 3))
    _plot_budgets(top.subplots(), results.by_workers)
    cpu, memory = bottom.subplots(1, 2)
    _plot_growth(cpu, "CPU for one body, ms", {c.name: c.cpu_ms for c in results.bodies})
    _plot_growth(memory, "Peak memory, MB", {c.name: c.peak_mb for c in results.bodies})
    bottom.legend(*cpu.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


def _plot_budgets(axes: "Axes", by_workers: dict[int, list[Figure]]) -> None:
    height = 0.8 / max(len(by_workers), 1)
    for index, (workers, figures) in enumerate(by_workers.items()):
        judged = [figure for figure in figures if figure.at_most]
        rows = [row + index * height for row in range(len(judged))]
        shares = [100 * figure.value / figure.at_most for figure in judged]
        bars = axes.barh(rows, shares, height, align="edge", label=f"{workers:,} workers")
        labels = [f"{each.value:.3g} {each.unit}" for each in judged]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
        axes.set_yticks([row + 0.4 for row in range(len(judged))], [each.title for each in judged])
    axes.axvline(100, color="black", linewidth=1)
    axes.set_title("Percent of the target's limit", loc="left", fontweight="bold")
    axes.invert_yaxis()
    axes.legend(frameon=False, loc=(0.45, 0.7))
    axes.spines[["top", "right"]].set_visible(False)


def _plot_growth(axes: "Axes", title: str, curves: dict[str, list[float]]) -> None:
    for name, values in curves.items():
        (line,) = axes.loglog(MEGABYTES, values, marker="o", markersize=4, label=name)
        linear = [values[0] * size for size in MEGABYTES]
        axes.loglog(MEGABYTES, linear, color=line.get_color(), linestyle=":", linewidth=1)
    axes.set_xticks(MEGABYTES, [str(size) for size in MEGABYTES])
    axes.set_xticks([], minor=True)
    axes.set_xlabel("Body, MB (dotted: linear growth)")
    axes.set_title(title, loc="left", fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
