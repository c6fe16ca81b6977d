"""Which runs are made, and what is kept of them.

A run over HTTP takes half a minute, so the simulation goes first. It names the layouts that are
worth a run, and the load at which each search should start. For the peers it stands in with
Muster's own `power_of_two`. Every figure that is reported as HTTP's comes from runs over HTTP.

Two clusters at once would overload a small machine. So the routers' searches take turns, a run
each, and a noisy stretch of minutes is shared between them.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from pathlib import Path
from typing import TypeVar

import click
import msgspec

from benchmarks.goodput.capacity import AGGREGATED, ANY, FIXED, GOOD_ENOUGH, Layout, capacity
from benchmarks.goodput.contestants import DYNAMO, MUSTER, SETTINGS, WITH_TARGETS, Contestant
from benchmarks.goodput.outcomes import FILLING, Outcome
from benchmarks.goodput.simulation import Simulation
from benchmarks.goodput.stage import Conditions
from benchmarks.goodput.workloads import WORKERS, Maker, Workload
from proxy.routing.settings import PolicyName

OVERLOADS = (2, 5)  # Times capacity.
STAND_IN = PolicyName.POWER_OF_TWO.value

Found = TypeVar("Found")
Runner = Callable[[Workload, Contestant], tuple[Outcome, Conditions | None]]


class Run(msgspec.Struct):
    workload: str
    contestant: Contestant
    load: float
    figures: dict[str, float]
    conditions: Conditions | None  # None in virtual time.

    def __str__(self) -> str:
        figures = ", ".join(f"{name} {round(value, 3):g}" for name, value in self.figures.items())
        line = f"{self.workload}; {self.contestant}; load {self.load:.3f}: {figures}"
        if conditions := self.conditions:
            cores = ", ".join(f"{part} {share:.2f}" for part, share in conditions.cores.items())
            line += f"\n  {conditions.prefills} prefills, {conditions.preemptions} preemptions."
            line += f" Cores: {cores}. Lateness as a share of the target: requests"
            line += f" {conditions.late_requests:.3f}, steps {conditions.late_steps:.3f}."
            if conditions.shim_seconds:
                line += f" The shim's {1000 * conditions.shim_seconds:.2f} ms are taken off TTFT."
            if conditions.failed:
                line += f"\n  {conditions.failed} failed, the first with {conditions.first_failure}"
            if conditions.doubts:
                line += f"\n  Spoiled: {', '.join(conditions.doubts)}."
        return line


class Capacity(msgspec.Struct):
    workload: str
    contestant: Contestant
    load: float
    rate: float  # Requests a second at that load: the full rate.


class Findings(msgspec.Struct):
    method: str
    runs: list[Run] = []
    capacities: list[Capacity] = []

    @classmethod
    def read(cls, path: Path) -> "Findings":
        return msgspec.json.decode(path.read_bytes(), type=cls)

    def write(self, path: Path):
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)))

    def runs_of(self, workload: str, contestant: Contestant) -> list[Run]:
        return [
            run for run in self.runs if (run.workload, run.contestant) == (workload, contestant)
        ]

    def run(self, workload: str, contestant: Contestant, load: float) -> Run | None:
        runs = self.runs_of(workload, contestant)
        return next((run for run in runs if run.load == round(load, 3)), None)


def simulate(workload: Workload, contestant: Contestant) -> tuple[Outcome, None]:
    with_targets = contestant.setting == WITH_TARGETS
    policy = PolicyName.PREDICTIVE if with_targets else PolicyName(contestant.setting)
    return Simulation(workload, contestant.layout, policy).run(), None


def muster(layout: Layout, setting: str = WITH_TARGETS) -> Contestant:
    return Contestant(MUSTER, setting, layout)


class _TurnOver(Exception):
    pass


class Study:
    """The runs of one workload. None is made twice, and `path` has each as soon as it is made."""

    def __init__(
        self, name: str, maker: Maker, runner: Runner, findings: Findings, path: Path | None = None
    ):
        self.name, self.maker = name, maker
        self._runner, self._findings, self._path = runner, findings, path
        self._runs_left = inf

    def in_turns(self, searches: list[Callable[[], Found]]) -> list[Found]:
        """What each search finds. One that has made its run is stopped, and on its next turn is
        begun again: it gets back to the same place at once, since no run is made twice.
        """
        found: dict[int, Found] = {}
        while len(found) < len(searches):
            for number, search in enumerate(searches):
                if number not in found:
                    self._runs_left = 1
                    with suppress(_TurnOver):
                        found[number] = search()
        self._runs_left = inf
        return [found[number] for number in range(len(searches))]

    def run(self, contestant: Contestant, load: float) -> Run:
        if known := self._findings.run(self.name, contestant, load):
            return known
        if not self._runs_left:
            raise _TurnOver
        self._runs_left -= 1
        load = round(load, 3)
        outcome, conditions = self._runner(self.maker(load), contestant)
        offered = len(outcome.settled) / ((1 - FILLING) * outcome.workload.seconds)
        run = Run(self.name, contestant, load, outcome.summary() | {"offered": offered}, conditions)
        self._findings.runs.append(run)
        if self._path:
            click.echo(run, err=True)
            self._findings.write(self._path)
        return run

    def attainment(self, contestant: Contestant, load: float) -> float:
        return self.run(contestant, load).figures["attainment"]

    def capacity(self, contestant: Contestant, start: float, halvings: int) -> Capacity:
        own = self.name, contestant
        for known in self._findings.capacities:
            if (known.workload, known.contestant) == own:
                return known
        load = capacity(partial(self.attainment, contestant), start, halvings=halvings)
        nearest = min(self._findings.runs_of(*own), key=lambda run: abs(run.load - load))
        found = Capacity(*own, load, nearest.figures["offered"] * load / nearest.load)
        self._findings.capacities.append(found)
        return found

    def best(self, contestants: list[Contestant], start: float, halvings: int) -> Capacity:
        """One that fails at the best capacity so far cannot be the best, and is not searched."""
        best = self.capacity(contestants[0], start, halvings)
        for contestant in contestants[1:]:
            load = best.load or start
            if not best.load or self.attainment(contestant, load) >= GOOD_ENOUGH:
                found = self.capacity(contestant, load, halvings)
                best = max(best, found, key=lambda each: each.load)
        return best

    def overload(self, found: Capacity):
        for times in OVERLOADS if found.load else ():
            self.run(found.contestant, times * found.load)


def _likely_splits(study: Study) -> list[Layout]:
    """The split that is nearest to the prefills' share of the work, and two on either side."""
    workload = study.maker(0.5)
    work, requests = workload.hardware.work, workload.requests
    share = sum(work(r.tokens, 0) for r in requests) / sum(
        work(r.tokens, r.output) for r in requests
    )
    splits = sorted(set(FIXED) - {AGGREGATED}, key=lambda each: abs(each.prefill - share * WORKERS))
    return splits[:5]


def shortlist(study: Study, setting: str, halvings: int) -> list[Capacity]:
    """The best split, and all aggregated. The better of the two comes first."""
    split = study.best([muster(layout, setting) for layout in _likely_splits(study)], 0.7, halvings)
    aggregated = study.capacity(muster(AGGREGATED, setting), split.load or 0.6, halvings)
    return sorted([split, aggregated], key=lambda each: -each.load)


def in_virtual_time(study: Study):
    fixed = shortlist(study, WITH_TARGETS, halvings=1)[0]
    flexible = study.capacity(muster(ANY), fixed.load or 0.6, halvings=1)
    for found in (fixed, flexible):
        study.overload(found)


def over_http(study: Study, routers: list[str]):
    rehearsal = Study(study.name, study.maker, simulate, Findings("rehearsal"))
    searches = []
    if MUSTER in routers:
        searches.append(partial(_of_muster, study, shortlist(rehearsal, WITH_TARGETS, halvings=1)))
    if peers := [router for router in routers if router != MUSTER]:
        guesses = shortlist(rehearsal, STAND_IN, halvings=1)
        searches += [partial(_of_peer, study, router, guesses) for router in peers]
    found = study.in_turns(searches)
    if MUSTER in routers:
        carried, *best_peers = found
        for each in best_peers:
            study.run(each.contestant, carried)


def _of_muster(study: Study, guesses: list[Capacity]) -> float:
    """Returns the load that the best fixed layout just carries."""
    fixed = []
    for guess in guesses:
        fixed.append(found := study.capacity(guess.contestant, guess.load or 0.3, halvings=0))
        if found.contestant.layout != AGGREGATED:  # Only a split can waste a prefill.
            study.overload(found)
    carried = max(each.load for each in fixed) or 0.3
    # The search starts at that load, where the report needs a run.
    study.overload(study.capacity(muster(ANY), carried, halvings=0))
    return carried


def _of_peer(study: Study, router: str, guesses: list[Capacity]) -> Capacity:
    load = guesses[0].load or 0.3
    layouts = [guess.contestant.layout for guess in guesses]
    if router == DYNAMO:  # Its queue lets short prompts pass, so fewer prefill workers may do.
        layouts += [Layout(n - 1, rest + 1) for n, rest, *_ in layouts if n > 1]
    entries = [Contestant(router, each, layout) for layout in layouts for each in SETTINGS[router]]
    found = best_of_peer(study, entries, load)
    study.run(found.contestant, OVERLOADS[0] * (found.load or load))
    return found


def of_chosen(study: Study, starts: dict[Contestant, float]):
    """Only these contestants, each searched from its own load and then overloaded."""

    def search(contestant: Contestant, start: float):
        # A peer's search is the finer one, for the reason that `best_of_peer` gives.
        found = study.capacity(contestant, start, halvings=int(contestant.router != MUSTER))
        for times in OVERLOADS if contestant.router == MUSTER else OVERLOADS[:1]:
            study.run(contestant, times * (found.load or start))

    study.in_turns([partial(search, *each) for each in starts.items()])


def best_of_peer(study: Study, entries: list[Contestant], load: float) -> Capacity:
    """One load cannot rank those that all carry it, so each of them stays in the running.

    A router without admission fails steeply, and a line between two distant loads would then
    understate its capacity. So this search is finer than Muster's own.
    """
    ranked = sorted(entries, key=lambda entry: -study.attainment(entry, load))
    carrying = sum(study.attainment(entry, load) >= GOOD_ENOUGH for entry in ranked)
    return study.best(ranked[: max(2, carrying)], load, halvings=1)
