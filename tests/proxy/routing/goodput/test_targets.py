"""Routing by targets, in virtual time, before the devengine's model of batching."""

from dataclasses import replace

import pytest

from benchmarks.goodput.capacity import Layout
from benchmarks.goodput.workloads import BLOCK_TOKENS, Hardware, Request
from devengine.core.batching import StepCosts
from proxy.routing.settings import Targets
from tests.proxy.routing.goodput.traffic import (
    AGGREGATED,
    ANY,
    HARDWARE,
    SPLIT,
    WORKER_RATE,
    arrivals,
    between,
    refused,
    run,
    simulation,
)

FULL = 4 * WORKER_RATE


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (ANY, {"replicas": 2}),
        (ANY, {"speed_up": 20}),
        (ANY, {"speeds": (0.6, 1.5)}),
        (SPLIT, {}),
        (AGGREGATED, {}),
    ],
    ids=["any", "faster-time", "mixed-speeds", "split", "aggregated"],
)
def test_under_overload_the_admitted_are_good_and_the_rest_are_refused_in_time(layout, options):
    """From a cold start, of which the first seconds are left out."""
    outcome = run(arrivals(3 * FULL, 18), layout, **options)
    figures = between(outcome, 4 / options.get("speed_up", 1)).summary()
    assert figures["goodput"] / options.get("speed_up", 1) > 0.7 * FULL
    assert min(figures["admitted_within_ttft"], figures["admitted_within_itl"]) > 0.93
    assert figures["median_refusal_over_ttft"] == 0
    assert figures["latest_refusal_over_ttft"] < 1


@pytest.mark.parametrize("layout", [SPLIT, AGGREGATED], ids=str)
def test_answers_that_are_not_streamed_are_protected_too(layout):
    figures = between(run(arrivals(2 * FULL, 30, stream=False), layout), 15).summary()
    assert figures["refused"] > 0.4
    assert min(figures["admitted_within_ttft"], figures["admitted_within_itl"]) > 0.9


def test_no_prefill_is_spent_where_decoding_is_what_is_short():
    sim = simulation(arrivals(12, 15, tokens=20, output=100), SPLIT)
    outcome = sim.run()
    assert refused(outcome) > 0.5
    assert all(each.workers is None for each in outcome.results if each.refused_after is not None)
    assert outcome.summary()["admitted_within_itl"] > 0.95


def test_the_split_follows_the_traffic():
    long_prompts = arrivals(3.5, 20, tokens=350, output=8)
    long_answers = arrivals(8, 20, start=20, tokens=20, output=100)
    outcome = run(long_prompts + long_answers, ANY)

    def decoders(start, end):
        results = between(outcome, start, end).admitted
        used = [each.workers[1] for each in results]
        return sum(used.count(worker) > 0.1 * len(used) for worker in set(used))

    assert decoders(5, 20) == 1
    assert decoders(28, 40) >= 3
    assert outcome.attainment > 0.95
    for fixed in (SPLIT, Layout(1, 3)):
        assert run(long_prompts + long_answers, fixed).attainment < 0.85


def test_a_worker_of_a_fixed_role_keeps_it_beside_those_of_any():
    outcome = run(arrivals(0.8 * FULL, 10), Layout(prefill=1, decode=1, any_role=2))
    prefills, decodes = map(set, zip(*(each.workers for each in outcome.admitted), strict=True))
    assert prefills == {"w000", "w002", "w003"}
    assert "w001" in decodes
    assert "w000" not in decodes


def test_service_is_normal_soon_after_a_burst():
    outcome = run(arrivals(FULL / 2, 20) + arrivals(5 * FULL, 4, start=5, seed=1), ANY)
    assert refused(between(outcome, 5, 9)) > 0.5
    assert between(outcome, 12).attainment == 1


def conversations(rate, seconds, turns, pause=1.0):
    """Each turn adds a block, which only its own conversation has."""
    firsts = []
    for number, first in enumerate(arrivals(rate, seconds)):
        then = None
        for turn in range(turns, 0, -1):
            blocks = tuple(number * 100 + block for block in range(turn))
            then = Request(pause, turn * BLOCK_TOKENS + 10, 20, blocks, then)
        firsts.append(replace(then, at=first.at))
    return firsts


FOR_CHATS = replace(
    HARDWARE,
    costs=replace(HARDWARE.costs, token_seconds=4e-4, kv_token_seconds=4e-7, chunk_tokens=512),
    kv_tokens=200_000,
)


def test_a_running_conversation_goes_before_a_new_one():
    results = run(conversations(5, 30, turns=6), ANY, hardware=FOR_CHATS).results
    new, later = (
        [r.refused_after is not None for r in results if r.is_later_turn == is_later]
        for is_later in (False, True)
    )
    assert sum(new) > 0.4 * len(new)
    assert sum(later) < 0.03 * len(later)


def test_where_prompts_are_mostly_cached_a_turn_is_served_whole_by_the_worker_that_has_them():
    outcome = between(run(conversations(0.8, 30, turns=8), ANY, hardware=FOR_CHATS), 15)
    later = [each for each in outcome.admitted if each.is_later_turn]
    assert sum(each.workers[0] == each.workers[1] for each in later) > 0.95 * len(later)
    assert sum(each.request.tokens - each.cached for each in later) < 1.2 * 522 * len(later)
    assert len({each.workers[1] for each in later}) == 4


def test_an_engines_own_limit_on_its_batch_is_found():
    hardware = replace(HARDWARE, max_sequences=8)
    outcome = run(arrivals(12, 25, tokens=20, output=60), Layout(1, 2), hardware=hardware)
    assert refused(outcome) > 0.2
    assert between(outcome, 10).summary()["admitted_within_ttft"] > 0.9


def test_a_kv_pool_is_not_overfilled():
    hardware = replace(HARDWARE, kv_tokens=1500)
    sim = simulation(arrivals(12, 20, output=40), SPLIT, hardware=hardware)
    admitted = len(sim.run().admitted)
    assert 60 < admitted < 200
    assert sum(engine.batch.preemptions for engine in sim.engines.values()) < 0.05 * admitted


def test_a_prompt_too_long_for_the_target_is_served_late_and_costs_the_others_nothing():
    outcome = run(arrivals(2, 30) + arrivals(0.5, 25, start=5, tokens=3000, seed=1), SPLIT)
    long = [each for each in outcome.admitted if each.request.tokens > 1000]
    assert len(long) >= 4
    assert all(outcome.is_good(each) for each in outcome.results if each.request.tokens < 1000)


def test_an_itl_target_that_no_step_can_meet_does_not_stop_the_cluster():
    assert refused(run(arrivals(4, 6, output=10), ANY, targets=Targets(2.0, 0.015))) == 0


@pytest.mark.parametrize("targets", [Targets(ttft=2.0), Targets(itl=0.1)], ids=["ttft", "itl"])
def test_either_target_works_alone(targets):
    figures = run(arrivals(2 * FULL, 8), ANY, targets=targets).summary()
    if targets.ttft:
        assert figures["admitted_within_ttft"] > 0.9 and figures["refused"] > 0.2
    else:
        assert figures["admitted_within_itl"] > 0.95 and figures["refused"] == 0


@pytest.mark.parametrize(
    "layout", [Layout(2, 1), Layout(aggregated=3), Layout(any_role=3)], ids=str
)
def test_a_slow_first_request_is_soon_forgotten(layout):
    sim = simulation([Request(0, 100, 20), *arrivals(5, 25, start=12)], layout)
    delays = iter([10.0])
    sim.extra_delay = lambda worker, leg: next(delays, 0.0)
    outcome = between(sim.run(), 22)
    assert outcome.attainment > 0.97
    assert len({each.workers[0] for each in outcome.admitted}) >= 2


A_GPU = Hardware(StepCosts(0.015, 5e-5, 5e-8, 2e-6, 2048), 400_000, Targets(2.0, 0.05))


def test_a_slow_first_answer_does_not_close_a_worker_to_those_that_are_not_streamed():
    light = arrivals(6, 15, start=7, tokens=300, output=100, stream=False)
    sim = simulation(
        [Request(0, 300, 50, stream=False), *light], Layout(aggregated=1), hardware=A_GPU
    )
    delays = iter([5.0])
    sim.extra_delay = lambda worker, leg: next(delays, 0.0)
    assert refused(between(sim.run(), 15)) == 0


def test_a_burst_that_a_worker_can_serve_is_served_though_nothing_is_known_yet():
    assert run([Request(0, 200, 100)] * 60, Layout(aggregated=1), hardware=A_GPU).attainment == 1


def test_answers_too_short_to_time_a_step_do_not_wait_for_that():
    outcome = run(arrivals(200, 3, tokens=20, output=1), Layout(aggregated=1), hardware=A_GPU)
    assert max(each.ttft for each in between(outcome, 2).results) < 0.2


def test_a_very_long_prompt_gets_the_worker_that_light_traffic_leaves_idle():
    long = [Request(5 + 5 * n, 50_000, 50) for n in range(3)]
    outcome = run(
        arrivals(2, 20, tokens=300, output=200) + long, Layout(any_role=2), hardware=A_GPU
    )
    assert refused(outcome) == 0
    assert all(outcome.is_good(each) for each in outcome.results if each.request.tokens < 1000)


@pytest.mark.parametrize("layout", [Layout(1, 1), Layout(aggregated=1)], ids=str)
def test_one_request_that_hangs_does_not_close_its_worker(layout):
    sim = simulation([*arrivals(1, 30), Request(10, 77, 1)], layout)
    sim.extra_delay = lambda worker, leg: 20.0 if leg.request.output == 1 else 0.0
    assert refused(sim.run()) < 0.1


def test_a_worker_that_was_slow_for_a_while_gets_its_share_again():
    sim = simulation(arrivals(4, 50), Layout(2, 2))
    sim.extra_delay = lambda worker, leg: 5.0 * (worker == "w002" and 5 < sim.timeline.now < 15)
    decodes = [each.workers[1] for each in between(sim.run(), 30).admitted]
    assert decodes.count("w002") > 0.3 * len(decodes)


@pytest.mark.parametrize(
    ("layout", "stream"), [(SPLIT, True), (SPLIT, False), (AGGREGATED, True), (AGGREGATED, False)]
)
def test_without_targets_requests_are_admitted_by_the_first_tokens_timeout(layout, stream):
    requests = arrivals(2, 5, output=3, stream=stream)
    requests += arrivals(2 * FULL, 40, start=5, output=3, stream=stream)
    outcome = between(run(requests, layout, targets=Targets(), first_token_timeout=6), 25)
    waits = sorted(each.ttft for each in outcome.admitted)
    assert 0.3 < refused(outcome) < 0.7
    assert waits[int(0.9 * len(waits))] < (6 if stream or layout is SPLIT else 8)
