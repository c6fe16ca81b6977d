"""`python -m benchmarks.autoscale`."""

from pathlib import Path

import click

from benchmarks.autoscale import days, report, study
from benchmarks.routing.report import header, row

STARTUP_MINUTES = (1, 3, 10)


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("trace", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--startup",
    "startups",
    type=click.IntRange(0, 30),
    multiple=True,
    default=STARTUP_MINUTES,
    help="Minutes.",
)
@click.option("--scale", type=click.FloatRange(0.01, 10), default=1.0, help="Multiplies the rates.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Of the arrivals and the bursts.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="For the plots.")
def replay(trace: Path, startups: tuple[int, ...], scale: float, seed: int, out: Path | None):
    """Replay a day, from a CSV file with the columns `second` and `requests_per_second`.

    The manual's is from ServeGen (Alibaba, with Xiang and others; Apache 2.0).
    """
    try:
        rates = scale * days.read(trace)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    cases = []
    for name, each in (("As recorded", rates), ("With bursts", days.with_bursts(rates, seed))):
        for minutes in startups:
            cases.append(case := study.run_case(name, each, 60 * minutes, seed))
            click.echo(report.details(case) + "\n")
            if out:
                out.mkdir(parents=True, exist_ok=True)
                report.plot(case, out / f"autoscale-{name.split()[-1]}-{minutes}.png")
    click.echo(report.verdicts(cases))


@main.command()
@click.option("--seed", type=click.IntRange(0), default=0)
def check(seed: int):
    """Compare the day's coarse model with the production router and the devengine's batching."""
    click.echo(header("Prefill + decode", "Requests/s", "Good, coarse", "Good, detailed"))
    for size, rate, coarse, detailed in study.check_model(seed):
        click.echo(row(f"{size[0]} + {size[1]}", f"{rate:.1f}", f"{coarse:.1%}", f"{detailed:.1%}"))


main()
