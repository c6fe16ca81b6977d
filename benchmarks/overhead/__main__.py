"""`python -m benchmarks.overhead`."""

import json
import os
import platform
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path

import click

from benchmarks import release
from benchmarks.overhead import report, routers
from benchmarks.overhead.cases import CASES, Figures, measure
from benchmarks.peers import PEERS
from tests.harness.process import clean_up_on_sigterm


@click.command()
@click.option("--only", multiple=True, type=click.Choice(list(CASES)), help="Cases. [default: all]")
@click.option("--routers", "names", multiple=True, type=click.Choice(routers.NAMES))
@click.option("--repeats", type=click.IntRange(min=1), default=7, show_default=True)
@click.option("--out", type=Path, help="A folder for overhead.json and overhead.png.")
@click.option("--stock-peers", is_flag=True, help="Leave the peers a thread for each core.")
def main(
    only: tuple[str, ...], names: tuple[str, ...], repeats: int, out: Path | None, stock_peers: bool
) -> None:
    """Measure what each router costs. --only and --routers may be repeated."""
    clean_up_on_sigterm()
    cases = only or tuple(CASES)
    results: report.Results = {
        case: {name: [] for name in names or routers.NAMES} for case in cases
    }
    with tempfile.TemporaryDirectory() as folder:
        pools = routers.Pools(Path(folder))
        start = partial(routers.start, pools=pools, logs=Path(folder), one_thread=not stock_peers)
        # Routers take turns within each repeat, so that a noisy minute is shared between them.
        for repeat in range(repeats):
            for case, by_router in results.items():
                for name, runs in by_router.items():
                    with start(name, cache_aware=CASES[case].cache_aware) as router:
                        runs += measure([(CASES[case].measure, router)], pools, f"{case} {repeat}")
                    figures = ", ".join(f"{key} {value:.1f}" for key, value in runs[-1].items())
                    click.echo(f"{repeat + 1}/{repeats} {case} {name}: {figures}", err=True)
        beside_release = {case: duel(case, start, pools, repeats) for case in cases}
        pools.process.close()
    click.echo(f"{report.table(results)}\n\n{report.release_table(beside_release)}")
    if out:
        save(results, beside_release, out)


def duel(
    case: str,
    start: Callable[..., AbstractContextManager[routers.Router]],
    pools: routers.Pools,
    repeats: int,
) -> dict[str, list[Figures]]:
    """Muster and its last release under load at once. Taking turns could not show a 5% gap."""
    runs: dict[str, list[Figures]] = {"muster": [], release.NAME: []}
    for repeat in range(repeats):
        names = sorted(runs, reverse=bool(repeat % 2))
        with ExitStack() as stack:
            both = [
                stack.enter_context(start(n, cache_aware=CASES[case].cache_aware)) for n in names
            ]
            loads = [(CASES[case].measure, router) for router in both]
            figures = measure(loads, pools, f"{case} {repeat}")
        for name, own in zip(names, figures, strict=True):
            runs[name].append(own)
        click.echo(f"{repeat + 1}/{repeats} {case} beside {release.NAME}", err=True)
    return runs


def save(results: report.Results, beside_release: report.Results, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    document = {
        "machine": {"cores": os.cpu_count(), "python": platform.python_version()},
        "peers": {peer.name: peer.version for peer in PEERS.values()},
        "results": results,
        "beside_release": beside_release,
    }
    (out / "overhead.json").write_text(json.dumps(document, indent=1) + "\n")
    report.plot(results, out / "overhead.png")


main()
