"""Every rule on the same day, and the comparison at equal attainment."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from benchmarks.autoscale import cluster, oracle, rules
from benchmarks.autoscale.cluster import Day, Size, replay
from benchmarks.goodput.capacity import Layout
from benchmarks.goodput.simulation import Simulation
from benchmarks.goodput.workloads import WORKERS, generated

ATTAINMENT = 0.95


@dataclass(frozen=True)
class Trial:
    rule: rules.Thresholds | rules.Sla
    is_documented: bool
    day: Day


@dataclass(frozen=True)
class Case:
    name: str
    startup: int
    planner: Day
    oracle: Day
    fixed: Day
    dynamo: list[Trial]

    def dynamo_hours(self, *, tuned: bool, kind: type = object) -> float | None:
        """The least GPU-hours for the planner's attainment. None if no setting reaches that.

        Between two settings of one rule, both figures are interpolated.
        """
        trials = [t for t in self.dynamo if isinstance(t.rule, kind) and (tuned or t.is_documented)]
        wanted = self.planner.attainment
        above = [trial for trial in trials if trial.day.attainment >= wanted]
        hours = [trial.day.gpu_hours for trial in above]
        for high, low in product(above, trials):
            if low.day.attainment < wanted and type(high.rule) is type(low.rule):
                points = [(each.day.attainment, each.day.gpu_hours) for each in (low, high)]
                hours.append(np.interp(wanted, *zip(*points, strict=True)))
        return min(hours, default=None)


def run_case(name: str, rates: np.ndarray, startup: int, seed: int) -> Case:
    settings = [(True, rules.documented()), (False, rules.tuned())]
    return Case(
        name,
        startup,
        replay(rates, rules.Planner(), startup, seed),
        oracle.oracle(rates, startup, ATTAINMENT, seed),
        oracle.fixed(rates, ATTAINMENT, seed),
        [
            Trial(rule, is_documented, replay(rates, rule, startup, seed))
            for is_documented, each in settings
            for rule in each
        ],
    )


def check_model(seed: int) -> Iterator[tuple[Size, float, float, float]]:
    """A size, a steady rate, and its attainment in the coarse model and in the detailed one."""
    work = cluster.WORKER.work(cluster.PROMPT, cluster.OUTPUT)
    for size, rate in product([Size(4, 7), Size(5, 6)], [7.4, 8.2, 9.4]):
        mixes, load = [(cluster.PROMPT, cluster.OUTPUT)], rate * work / WORKERS
        workload = generated("steady", mixes, load, cluster.WORKER, 450, seed)
        outcome = Simulation(workload, Layout(*size), seed=seed).run()
        rate = len(outcome.settled) / 300
        coarse = replay(np.full(10_000, rate), lambda _, size=size: size, 0, seed, size)
        yield size, rate, coarse.attainment, np.mean(list(map(outcome.is_good, outcome.settled)))
