"""The goodput benchmark's own instruments."""

from contextlib import closing

import pytest

from benchmarks.goodput import report, study, workloads
from benchmarks.goodput.capacity import AGGREGATED, ANY, Layout
from benchmarks.goodput.contestants import MUSTER, WITH_TARGETS, Contestant
from benchmarks.goodput.outcomes import Outcome, Result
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


def study_of(capacities):
    """Each contestant serves all in time up to its capacity, and beyond it refuses half late."""
    hardware, findings = workloads.HARDWARE["small"], study.Findings("Made up.")

    def run(workload, contestant):
        good = Result(Request(0, 1, 1), sent=1, ttft=0, itl=0)
        refused = Result(good.request, sent=1, refused_after=1.5 * hardware.targets.ttft)
        is_carried = float(workload.name) <= capacities[contestant]
        return Outcome(workload, [good, good if is_carried else refused]), None

    return findings, study.Study(
        "w", lambda load: Workload(str(load), hardware, 1, []), run, findings
    )


def test_a_peer_gets_its_best_setting_even_if_several_carry_the_first_load():
    capacities = {Contestant("smg", str(n), AGGREGATED): n for n in (0.3, 0.55, 0.85, 0.6)}
    found = study.best_of_peer(study_of(capacities)[1], list(capacities), 0.5)
    assert found.contestant.setting == "0.85"
    assert found.load == pytest.approx(0.85, rel=0.06)


def test_chosen_contestants_take_turns_and_are_each_searched_once():
    capacities = {study.muster(ANY): 0.9, Contestant("dynamo", "stock", AGGREGATED): 0.55}
    findings, runs = study_of(capacities)
    study.of_chosen(runs, dict.fromkeys(capacities, 0.5))
    assert [run.contestant for run in findings.runs[:8]] == [*capacities] * 4
    assert len({(run.contestant, run.load) for run in findings.runs}) == len(findings.runs)
    found = sorted(each.load for each in findings.capacities)
    assert found == pytest.approx([0.55, 0.9], rel=0.12)


def test_the_report_tells_what_was_measured_of_a_capacity_and_of_late_refusals():
    findings, runs = study_of({study.muster(ANY): 0.55})
    runs.overload(runs.capacity(study.muster(ANY), 0.52, halvings=0))
    tables = report.tables(findings)
    assert "| 0.52 and 0.60 |" in tables
    assert "Latest refusal over the TTFT target, 8 any | at most 1 | 1.500 | **missed**" in tables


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
