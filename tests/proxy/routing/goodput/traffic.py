"""Small workloads for the simulation, of which a run takes about a second."""

from dataclasses import replace
from random import Random

from benchmarks.goodput.capacity import Layout
from benchmarks.goodput.simulation import Simulation
from benchmarks.goodput.workloads import Hardware, Request, Workload
from devengine.core.batching import StepCosts
from proxy.routing.settings import Targets

# Dear tokens keep batches and rates small. A request of 100 and 20 tokens takes about 0.25 s.
HARDWARE = Hardware(StepCosts(0.02, 2e-3, 4e-6, 1e-4, 128), 20_000, Targets(2.0, 0.1))
WORKER_RATE = 4.0  # Of such requests, which one worker could do if steps were free.
ANY, SPLIT, AGGREGATED = Layout(any_role=4), Layout(3, 1), Layout(aggregated=4)


def arrivals(rate, seconds, start=0.0, tokens=100, output=20, seed=0, **fields) -> list[Request]:
    random, requests, at = Random(seed), [], start
    while (at := at + random.expovariate(rate)) < start + seconds:
        lengths = (round(mean * random.uniform(0.6, 1.4)) for mean in (tokens, output))
        requests.append(Request(at, *lengths, **fields))
    return requests


def simulation(requests, layout, speed_up=1, hardware=HARDWARE, **options) -> Simulation:
    requests = sorted(requests, key=lambda request: request.at)
    workload = Workload("test", hardware, requests[-1].at + 1e-3, requests).sped_up(speed_up)
    return Simulation(workload, layout, **{"replicas": 1, "jitter": 0.002 / speed_up} | options)


def run(requests, layout, **options):
    return simulation(requests, layout, **options).run()


def between(outcome, start, end=float("inf")):
    return replace(outcome, results=[each for each in outcome.results if start <= each.sent < end])


def refused(outcome) -> float:
    return outcome.summary()["refused"] if outcome.admitted else 1.0
