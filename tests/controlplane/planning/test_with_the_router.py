"""The planner on what the production router counts and learns, in virtual time."""

from dataclasses import replace
from statistics import fmean

import pytest

from benchmarks.autoscale.detailed import PlannedSimulation
from benchmarks.goodput import workloads
from benchmarks.goodput.capacity import Layout
from benchmarks.goodput.simulation import Simulation
from proxy.routing.requests import Share, Tier

CHATS = [(2400, 100)]


def total(advice):
    return sum(each.desired for each in advice.values())


@pytest.mark.parametrize(
    ("layout", "streams", "speeds"),
    [
        (Layout(1, 1), True, (1.0,)),
        (Layout(1, 1), False, (1.0, 0.6)),
        (Layout(any_role=1), True, (1.0,)),
        (Layout(aggregated=8), True, (1.0,)),
    ],
    ids=str,
)
def test_the_cluster_finds_a_size_that_serves_the_load_and_little_more(layout, streams, speeds):
    workload = workloads.generated("chats", CHATS, 0.3, seconds=70)
    requests = [replace(request, stream=streams) for request in workload.requests]
    simulation = Simulation(replace(workload, requests=requests), layout, speeds=speeds)
    planned, outcome = PlannedSimulation(simulation, startup=10), simulation.run()
    assert fmean(outcome.is_good(each) for each in outcome.results if each.sent > 35) > 0.95
    assert 3 <= total(planned.advice[-1]) <= 5 / fmean(speeds)  # The tokens alone take 2.4.


def test_cached_tokens_need_no_workers():
    simulation = Simulation(workloads.about_documents(0.15, seconds=70), Layout(any_role=2))
    planned = PlannedSimulation(simulation, startup=10)
    simulation.run()
    assert total(planned.advice[-1]) <= 3  # With nothing cached, the prompts alone would take 4.


def test_batch_work_is_no_demand():
    workload = workloads.generated("chats", CHATS, 0.2, seconds=15)
    simulation = Simulation(workload.of(Share("batch", tier=Tier.FLEX)), Layout(1, 1))
    planned = PlannedSimulation(simulation, startup=10)
    simulation.run()
    assert total(planned.advice[-1]) == 2
    assert "no traffic" in planned.advice[-1]["context"].reason
