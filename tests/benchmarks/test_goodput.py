"""The goodput benchmark's own instruments."""

from contextlib import closing

import pytest

from benchmarks.goodput import workloads
from benchmarks.goodput.capacity import Layout
from benchmarks.goodput.contestants import MUSTER, WITH_TARGETS, Contestant
from benchmarks.goodput.scaling import shrunk
from benchmarks.goodput.stage import Stage
from benchmarks.goodput.workloads import Hardware, Request, Workload
from devengine.core.batching import StepCosts
from proxy.routing.settings import Targets


@pytest.mark.parametrize("name", workloads.MIXES)
def test_a_shrunk_workload_is_the_same_work(name):
    def work(workload):
        return sum(workload.hardware.work(each.tokens, each.output) for each in workload.requests)

    whole = workloads.standard()[name](0.5, seconds=20)
    assert work(shrunk(whole, 8)) == pytest.approx(work(whole), rel=0.01)


def test_a_replay_follows_conversations_and_times_their_answers():
    hardware = Hardware(StepCosts(0.01, 1e-4, 0, 0, 4096), 20_000, Targets(20, 1))
    talk = Request(0, 1100, 30, (1, 2), then=Request(0.2, 1600, 5, (1, 2, 3)))
    workload = Workload("talk", hardware, 30, [talk, Request(0.1, 100, 1)])
    with closing(Stage()) as stage:
        outcome, conditions = stage.run(workload, Contestant(MUSTER, WITH_TARGETS, Layout(1, 1)))
    first, _, later = outcome.results
    assert (outcome.attainment, conditions.failed, conditions.prefills) == (1, 0, 3)
    assert first.ttft > 0.11
    assert later.sent > first.sent + first.ttft + 29 * first.itl + 0.19 > 0.6
    assert (first.cached, later.cached, later.is_later_turn) == (0, 1024, True)
