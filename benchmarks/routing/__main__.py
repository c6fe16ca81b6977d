"""python -m benchmarks.routing {replay,simulate,scale}"""

from itertools import chain, product
from pathlib import Path

import click

from benchmarks.routing import report, scale, workloads
from benchmarks.routing.contestants import CONTESTANTS
from benchmarks.routing.replay import replay_rows
from benchmarks.routing.sweep import sweep, targets

_FILE = click.Path(dir_okay=False, path_type=Path)
_SETTINGS = [contestant.setting for contestant in CONTESTANTS]
# Muster, and the peers' settings that a wider search found best on each workload. These run at
# once, so the whole replay takes about ten minutes. smg was the slowest on every workload.
FINALISTS = {
    "conversation": ("default", "kv-aware", "queued-4", "queued-2"),
    "agents": ("default", "balance-16", "direct-1.4", "tiers-16"),
    "mixed": ("default", "balance-64", "queued-1.4", "direct-2"),
    "coding-agents": ("default", "balance-64", "queued-2", "direct-1.7"),
}
trace_option = click.option(
    "--trace",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    envvar="MOONCAKE_TRACE",
    show_envvar=True,
    help="A trace in Mooncake's format. Without it, that workload is left out.",
)
agents_option = click.option(
    "--agents",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A trace of coding agents' conversations. Without it, that workload is left out.",
)


@click.group()
def main():
    pass


@main.command("replay")
@trace_option
@agents_option
@click.option("--workload", "names", multiple=True, type=click.Choice(workloads.NAMES))
@click.option(
    "--setting",
    "settings",
    multiple=True,
    type=click.Choice([*_SETTINGS, "all"]),
    help="By default, Muster and the peers' best settings for each workload.",
)
@click.option("--replicas", "counts", multiple=True, type=click.IntRange(1), default=(1, 4))
@click.option("--speed-up", type=click.FloatRange(0, min_open=True), default=10.0)
@click.option("--parallel", type=click.IntRange(1), default=6, help="Clusters to run at once.")
@click.option("--results", type=_FILE, help="Keeps each run. Those already there are not repeated.")
@click.option("--plot", type=_FILE)
def replay_command(trace, agents, names, settings, counts, speed_up, parallel, results, plot):
    """Replay workloads over HTTP through Muster, Dynamo, smg and vllm-router."""
    loads = [each.sped_up(speed_up) for each in workloads.standard(trace, agents)]
    runs = report.read(results)
    wanted = [
        (workload, contestant, replicas)
        for workload, replicas, contestant in product(loads, counts, CONTESTANTS)
        if workload.name in (names or workloads.NAMES)
        and ("all" in settings or contestant.setting in (settings or FINALISTS[workload.name]))
        and not any(run.is_of(workload, contestant, replicas) for run in runs)
    ]
    for case, outcome in replay_rows(wanted, parallel):
        runs.append(report.Run.of(*case, outcome))
        click.echo(runs[-1], err=True)
        report.write(results, runs)
    click.echo(report.tables(runs, loads))
    if plot:
        report.plot(runs, loads, plot)


@main.command()
@trace_option
@agents_option
@click.option("--seeds", type=click.IntRange(1), default=3, help="For the table of targets.")
@click.option("--conditions/--no-conditions", default=True, help="Try other loads and engines too.")
def simulate(trace, agents, seeds, conditions):
    """Run the routing code in virtual time, against its targets and under other conditions."""
    by_seed = [workloads.standard(trace, agents, seed) for seed in range(seeds)]
    for line in chain(targets(by_seed), sweep(by_seed[0]) if conditions else []):
        click.echo(line)


@main.command("scale")
def scale_command():
    """Measure decisions, memory and scheduling steps at 100 and 1,000 workers."""
    for line in scale.measure():
        click.echo(line)


if __name__ == "__main__":
    main()
