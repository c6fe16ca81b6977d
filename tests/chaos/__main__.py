"""`make chaos`: the full soak, judged against its targets."""

import sys
import tempfile
from pathlib import Path

import click

from tests.chaos.floods import BUDGET
from tests.chaos.soak import soak

MAX_PAUSE = 1.0
# "Flat", allowing for the allocator, for caches that fill to their bounds, and for a probe.
MEMORY_SLACK = 1.1
COUNT_SLACK = 3


@click.command()
@click.option("--seed", default=1)
@click.option("--requests", default=10_000, type=click.IntRange(100, 100_000))
@click.option("--engine", default="trtllm", type=click.Choice(["trtllm", "sglang", "vllm"]))
def main(seed, requests, engine):
    logs = Path(tempfile.mkdtemp(prefix="muster-chaos-"))
    print(f"Logs are in {logs}")
    report = soak(logs, seed=seed, requests=requests, engine=engine)
    tally, before, after = report.tally, report.before, report.after
    at_kill, at_freeze = report.pause_at_kill, report.pause_at_freeze
    checks = {
        f"{tally.right} right answers, under {report.blows.total()} blows": tally.right >= requests,
        f"{len(tally.turns)} were agents' turns, and blows broke {report.broken_turns} of those": (
            report.broken_turns > 0
        ),
        f"{len(tally.failed)} failed, and {tally.refused} were not admitted": not tally.failed,
        f"{len(tally.wrong)} wrong": not tally.wrong,
        f"{report.misused_tickets} tickets misused": not report.misused_tickets,
        f"tracebacks in {report.tracebacks}": not report.tracebacks,
        f"longest pause at a kill {at_kill:.2f} s": 0 < at_kill < MAX_PAUSE,
        # A shorter pause would mean that the freezes hit no stream.
        f"longest pause at a freeze {at_freeze:.1f} s": 1 < at_freeze < 15,
        f"memory {before.megabytes:.1f} to {after.megabytes:.1f} MB": (
            after.megabytes <= before.megabytes * MEMORY_SLACK
        ),
        f"peak memory {report.peak_megabytes:.1f} MB": (
            report.peak_megabytes <= before.megabytes + 1.5 * BUDGET / 1e6
        ),
        f"descriptors {before.descriptors} to {after.descriptors}": (
            after.descriptors <= before.descriptors + COUNT_SLACK
        ),
        f"tasks {before.tasks} to {after.tasks}": after.tasks <= before.tasks + COUNT_SLACK,
    }
    print(*tally.failed[:20], *tally.wrong[:20], sep="\n")
    for finding, met in checks.items():
        print("ok    " if met else "MISSED", finding)
    sys.exit(not all(checks.values()))


main()
