"""`python -m benchmarks.scale`."""

import gc
import json
import os
import platform
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

import click

from benchmarks.scale import disruptions, propagation, report, upkeep
from benchmarks.scale.bodies import large_bodies
from benchmarks.scale.figures import Figure
from benchmarks.scale.mirroring import mirroring
from benchmarks.scale.onlooker import peers_traffic
from benchmarks.scale.processes import shared_port
from benchmarks.scale.stage import staged, wait_for_caches, wait_for_tokenizers
from benchmarks.scale.streams import open_streams
from controlplane.net.serving import raise_descriptor_limit
from tests.harness.process import clean_up_on_sigterm

REPLICAS = 3


def cluster(workers: int) -> Iterator[Figure]:
    """Three replicas and a monitor, all on their defaults."""
    with staged(workers) as stage:
        for _ in range(REPLICAS - 1):
            wait_for_caches(stage.add_proxy(), workers)
        yield from upkeep.late_start(stage, workers)
        for proxy in stage.proxies:
            wait_for_tokenizers(proxy)
        yield from upkeep.at_rest(stage, stage.add_monitor())
        yield from upkeep.looking_on(stage)
        yield from propagation.joins_and_leaves(stage)
        yield from propagation.deaths(stage, workers)
        yield from disruptions.rush(stage, workers)
        yield from disruptions.abandonment(stage)


AT_EACH_SIZE = {"cluster": cluster, "streams": open_streams}
ONCE = {"peers": peers_traffic, "processes": shared_port, "mirroring": mirroring}
CASES = (*AT_EACH_SIZE, "bodies", *ONCE)


@click.command()
@click.option("--only", multiple=True, type=click.Choice(CASES), default=CASES)
@click.option(
    "--workers", "sizes", multiple=True, type=click.IntRange(2, 5000), default=(100, 1000)
)
@click.option("--out", type=Path, help="A folder for scale.json and scale.png.")
def main(only: tuple[str, ...], sizes: tuple[int, ...], out: Path | None) -> None:
    """Measure Muster against its targets for scale. --only and --workers may be repeated."""
    clean_up_on_sigterm()
    raise_descriptor_limit()
    gc.disable()  # A pause of ours would be charged to the proxies.
    results = report.Results()
    for case in only:
        if case in AT_EACH_SIZE:
            for size in sizes:
                results.by_workers.setdefault(size, []).extend(shown(AT_EACH_SIZE[case](size)))
        elif case in ONCE:
            results.others += shown(ONCE[case]())
        else:
            results.bodies += large_bodies()
        gc.collect()
    click.echo(report.tables(results))
    if out:
        save(results, out)


def shown(figures: Iterable[Figure]) -> Iterator[Figure]:
    for figure in figures:
        click.echo(f"{figure.title}: {figure} {figure.unit}", err=True)
        yield figure


def save(results: report.Results, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    machine = {"cores": os.cpu_count(), "python": platform.python_version()}
    document = {"machine": machine, "results": asdict(results)}
    (out / "scale.json").write_text(json.dumps(document, indent=1) + "\n")
    report.plot(results, out / "scale.png")


main()
