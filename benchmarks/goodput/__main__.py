"""python -m benchmarks.goodput {simulate,replay,run,teams,report}"""

from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial, wraps
from pathlib import Path

import click

from benchmarks.goodput import report, study, teams, workloads
from benchmarks.goodput.capacity import ANY, FIXED
from benchmarks.goodput.contestants import DYNAMO, MUSTER, SETTINGS, WITH_TARGETS, Contestant
from benchmarks.goodput.scaling import Scale, shrunk
from benchmarks.goodput.simulation import Simulation
from benchmarks.goodput.stage import Stage
from benchmarks.goodput.study import Findings, Study
from benchmarks.peers import require_loopback_only
from benchmarks.routing.report import header, row
from tests.harness.process import clean_up_on_sigterm

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_POSITIVE = click.FloatRange(0, min_open=True)
_LAYOUTS = {str(layout).removeprefix(f"{workloads.WORKERS} "): layout for layout in (ANY, *FIXED)}
_ROUTERS = click.Choice([MUSTER, *SETTINGS])
_TRACES = {
    "azure-code": "Azure's code trace, as CSV.",
    "azure-conv": "Azure's conversation trace, as CSV.",
    "agents": "The coding agents' trace, as JSON lines.",
}
out_option = click.option(
    "--out", type=click.Path(file_okay=False, path_type=Path), default=".results", show_default=True
)


def with_workloads(*default: str):
    """Gives a command the `makers` of the chosen workloads, which without a default are all."""

    def decorate(command):
        @wraps(command)
        def chosen(azure_code, azure_conv, agents, names, **options):
            makers = workloads.standard(azure_code, azure_conv, agents)
            for name in set(names) - set(makers):
                reason = f"{name} is unknown, or needs a trace. There are {', '.join(makers)}"
                raise click.BadParameter(reason, param_hint="--workload")
            return command({name: makers[name] for name in names or makers}, **options)

        for name, text in _TRACES.items():
            chosen = click.option(f"--{name}", type=_FILE, help=text)(chosen)
        return click.option("--workload", "names", multiple=True, default=default)(chosen)

    return decorate


def with_scale(command):
    @click.option("--shrink", type=click.IntRange(1), default=8, help="Divides every length.")
    @click.option("--speed-up", type=_POSITIVE, default=1.25, help="Divides every time.")
    @click.option("--seconds", type=_POSITIVE, default=24.0, help="Of a run's arrivals.")
    @click.option("--seed", default=0, help="Of the arrivals and lengths.")
    @wraps(command)
    def scaled(*arguments, shrink, speed_up, seconds, seed, **options):
        return command(*arguments, scale=Scale(shrink, speed_up, seconds, seed), **options)

    return scaled


@click.group(context_settings={"show_default": True})
def main():
    clean_up_on_sigterm()


@main.command()
@with_workloads()
@click.option("--parallel", type=click.IntRange(1), default=2, help="Workloads to run at once.")
@out_option
def simulate(makers, parallel, out):
    """Search layouts and loads at full scale, with the routing code in virtual time."""
    findings = Findings("In virtual time, at full scale.")
    with ProcessPoolExecutor(parallel) as pool:
        for each in pool.map(_simulate, makers, makers.values()):
            findings.runs += each.runs
            findings.capacities += each.capacities
    out.mkdir(parents=True, exist_ok=True)
    _conclude(findings, out / "goodput-simulated.json")


def _simulate(name, maker) -> Findings:
    findings = Findings(name)
    study.in_virtual_time(Study(name, maker, study.simulate, findings))
    click.echo(f"Simulated {name} in {len(findings.runs)} runs", err=True)
    return findings


@main.command()
@with_workloads("shifting")
@with_scale
@click.option("--router", "routers", type=_ROUTERS, multiple=True, default=_ROUTERS.choices)
@click.option(
    "--only",
    type=(_ROUTERS, str, click.Choice(list(_LAYOUTS)), _POSITIVE),
    multiple=True,
    metavar="ROUTER SETTING LAYOUT LOAD",
    help="Search just this contestant, from this load, in place of every setting of each --router.",
)
@click.option("--resume", is_flag=True, help="Keep the last study's runs, unless they are spoiled.")
@out_option
def replay(makers, scale, routers, only, resume, out):
    """Find each router's capacity over HTTP, and overload it."""
    starts = {_contestant(*names): load for *names, load in only}
    if DYNAMO in ([each.router for each in starts] or routers):
        require_loopback_only()
    findings, path = Findings(_method(scale)), out / "goodput-http.json"
    if resume and path.exists():
        earlier = Findings.read(path)
        if earlier.method != findings.method:
            raise click.UsageError(f"{path} was made at another scale. {earlier.method}")
        findings.runs = [run for run in earlier.runs if not run.conditions.doubts]
    out.mkdir(parents=True, exist_ok=True)
    with closing(Stage()) as stage:
        for name, maker in makers.items():
            runs = Study(name, scale.apply(maker), stage.run, findings, path)
            if starts:
                study.of_chosen(runs, starts)
            else:
                study.over_http(runs, routers)
    _conclude(findings, path)


def _settings(router: str) -> list[str]:
    return list(SETTINGS.get(router, [WITH_TARGETS]))


def _contestant(router: str, setting: str, layout: str) -> Contestant:
    if setting not in _settings(router):
        raise click.UsageError(f"{router} has the settings {', '.join(_settings(router))}")
    if router != MUSTER and _LAYOUTS[layout] == ANY:
        raise click.UsageError(f"{router} has no workers of any role")
    return Contestant(router, setting, _LAYOUTS[layout])


@main.command()
@with_workloads("shifting")
@with_scale
@click.option("--router", type=_ROUTERS, default=MUSTER)
@click.option("--setting", help="A peer's. By default each is run.")
@click.option("--layout", type=click.Choice(list(_LAYOUTS)), required=True)
@click.option("--load", "loads", type=_POSITIVE, multiple=True, required=True)
def run(makers, scale, router, setting, layout, loads):
    """Make single runs over HTTP."""
    settings = [setting] if setting else _settings(router)
    contestants = [_contestant(router, each, layout) for each in settings]
    with closing(Stage()) as stage:
        for name, maker in makers.items():
            runs = Study(name, scale.apply(maker), stage.run, Findings(_method(scale)))
            for contestant in contestants:
                for load in loads:
                    click.echo(runs.run(contestant, load))


@main.command("teams")
@with_scale
@click.option("--layout", type=click.Choice(list(_LAYOUTS)), default="any")
@click.option("--replicas", "counts", type=click.IntRange(1), multiple=True, default=(2, 4))
@click.option("--simulated", is_flag=True, help="In virtual time, and not over HTTP.")
def teams_command(scale, layout, counts, simulated):
    """Measure fair shares and batch work. Its runs have lengths of their own."""

    def scaled(workload):
        return shrunk(workload, scale.shrink).sped_up(scale.speed_up)

    def rehearse(replicas, workload):
        return Simulation(scaled(workload), _LAYOUTS[layout], replicas=replicas).run()

    def over_http(stage, workload):
        outcome, conditions = stage.run(scaled(workload), study.muster(_LAYOUTS[layout]))
        if conditions.doubts or conditions.failed:
            click.echo(f"Doubtful: {conditions.doubts}; {conditions.failed} failed", err=True)
        return outcome

    click.echo(header("Replicas", "Measure", "Target", "Result", ""))
    for replicas in counts:
        with closing(Stage(replicas)) as stage:
            simulate = partial(rehearse, replicas)
            for cells in teams.rows(simulate if simulated else partial(over_http, stage), simulate):
                click.echo(row(replicas, *cells))


@main.command("report")
@click.argument("path", type=_FILE)
def report_command(path):
    """Print the tables of a study's JSON again, and draw its plot."""
    _conclude(Findings.read(path), path)


def _method(scale: Scale) -> str:
    return (
        f"Over HTTP, in runs of {scale.seconds:g} s, with lengths divided by {scale.shrink} and"
        f" times by {scale.speed_up:g}, and seed {scale.seed}."
    )


def _conclude(findings: Findings, path: Path):
    findings.write(path)
    click.echo(report.tables(findings))
    if findings.capacities:
        report.plot(findings, path.with_suffix(".png"))


if __name__ == "__main__":
    main()
