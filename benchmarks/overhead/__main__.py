"""`python -m benchmarks.overhead`."""

import json
import os
import platform
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path

import click

from benchmarks import release
from benchmarks.overhead import report, routers
from benchmarks.overhead.cases import CASES, Figures, measure
from benchmarks.peers import PEERS
from tests.harness.process import clean_up_on_sigterm

Start = Callable[..., AbstractContextManager[routers.Router]]


@click.command()
@click.option("--only", multiple=True, type=click.Choice(list(CASES)), help="Cases. [default: all]")
@click.option("--routers", "names", multiple=True, type=click.Choice(routers.NAMES))
@click.option("--repeats", type=click.IntRange(min=1), default=3, show_default=True)
@click.option("--out", type=Path, help="A folder for the figures, as JSON and as a plot.")
@click.option("--stock-peers", is_flag=True, help="Leave the peers a thread for each core.")
@click.option(
    "--beside",
    metavar="COMMIT",
    callback=release.source_option,
    help="Compare with this commit's Muster, and not with the peers.",
)
@click.option("--no-policy", is_flag=True, help="With --beside: no targets, tenants or key.")
def main(
    only: tuple[str, ...],
    names: tuple[str, ...],
    repeats: int,
    out: Path | None,
    stock_peers: bool,
    beside: Path | None,
    no_policy: bool,
) -> None:
    """Measure what each router costs. --only and --routers may be repeated."""
    clean_up_on_sigterm()
    with tempfile.TemporaryDirectory() as folder:
        logs = Path(folder)
        pools = routers.Pools(logs)
        if beside:
            policy = {} if no_policy else {"prepare": routers.with_policy}
            compare = partial(duel, partial(routers.start_muster, pools, logs, **policy), beside)
        else:
            start = partial(routers.start, pools=pools, logs=logs, one_thread=not stock_peers)
            compare = partial(take_turns, start, names or routers.NAMES)
        results = {case: compare(case, pools, repeats) for case in only or CASES}
        pools.process.close()
    click.echo(report.beside_table(results) if beside else report.table(results))
    if out:
        save(results, out / ("beside" if beside else "overhead"))


def take_turns(
    start: Start, names: Sequence[str], name: str, pools: routers.Pools, repeats: int
) -> dict[str, list[Figures]]:
    """Routers take turns within each repeat, so that a noisy minute is shared between them."""
    case, runs = CASES[name], {each: [] for each in names}
    start = partial(start, cache_aware=case.cache_aware, record=case.record)
    with ExitStack() as stack:
        started = {each: stack.enter_context(start(each)) for each in runs}
        for repeat in range(repeats):
            for each, router in started.items():
                runs[each] += measure([(case.load_of(each), router)], pools, f"{name} {repeat}")
                _show(f"{repeat + 1}/{repeats} {name} {each}", runs[each][-1])
    return runs


def duel(
    start: Start, earlier: Path, name: str, pools: routers.Pools, repeats: int
) -> dict[str, list[Figures]]:
    """Muster and an earlier one under load at once. Taking turns could not show a 5% gap."""
    case, sources = CASES[name], {"muster": None, report.EARLIER: earlier}
    start = partial(start, cache_aware=case.cache_aware, record=case.record)
    runs: dict[str, list[Figures]] = {each: [] for each in sources}
    with ExitStack() as stack:
        started = {each: stack.enter_context(start(source)) for each, source in sources.items()}
        for repeat in range(repeats):
            order = sorted(runs, reverse=bool(repeat % 2))
            loads = [(case.measure, started[each]) for each in order]
            for each, figures in zip(order, measure(loads, pools, f"{name} {repeat}"), strict=True):
                runs[each].append(figures)
                _show(f"{repeat + 1}/{repeats} {name} {each}", figures)
    return runs


def _show(title: str, figures: Figures) -> None:
    listed = ", ".join(f"{key} {value:.1f}" for key, value in figures.items())
    click.echo(f"{title}: {listed}", err=True)


def save(results: report.Results, path: Path) -> None:
    """`path` lacks its suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    document = {
        "machine": {"cores": os.cpu_count(), "python": platform.python_version()},
        "peers": {peer.name: peer.version for peer in PEERS.values()},
        "results": results,
    }
    path.with_suffix(".json").write_text(json.dumps(document, indent=1) + "\n")
    report.plot(results, path.with_suffix(".png"))


main()
