"""The planner's promises, on the coarse cluster of the benchmark and on samples made by hand."""

from copy import deepcopy
from random import Random

import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks.autoscale import cluster
from benchmarks.autoscale.cluster import PERIOD, Size, replay, size_for
from benchmarks.autoscale.rules import Planner
from controlplane.feeds.demand import ModelDemand, RankCosts, StepCosts, Traffic
from controlplane.planning.capacity import Mix
from controlplane.planning.forecast import Forecast
from controlplane.planning.planner import Memory, PoolSample, Sample, step
from controlplane.registry import records


def rates(*phases):
    return np.concatenate([np.full(seconds, rate) for rate, seconds in phases])


def attainment(day, since):
    return 1 - day.refused[since // PERIOD :].sum() / day.requests[since // PERIOD :].sum()


@pytest.mark.parametrize("rate", [0.3, 2.6, 4.1, 8.2, 30.0])
def test_a_steady_rate_is_served_by_a_cluster_that_stays_put(rate):
    day = replay(rates((rate, 5400)), Planner(), 60, seed=1)
    settled = day.workers[900 // PERIOD :]
    assert attainment(day, 900) > 0.97
    assert np.count_nonzero(np.diff(settled)) <= 4
    assert settled.mean() <= 1.1 * sum(size_for(rate)) + 2


def test_one_step_closes_a_large_gap_although_most_requests_are_refused():
    day = replay(rates((2, 300), (30, 600)), Planner(), 180)
    assert day.workers[310 // PERIOD] >= 0.85 * sum(size_for(30))
    assert day.workers.max() <= 1.35 * sum(size_for(30))
    assert attainment(day, 560) > 0.95


def test_it_goes_down_to_one_without_traffic_and_up_again_from_there():
    day = replay(rates((10, 300), (0, 600), (10, 600)), Planner(), 60)
    assert day.workers[600 // PERIOD] == 2
    assert attainment(day, 1100) > 0.95


def test_a_rise_is_met_a_start_up_ahead():
    planner, ramp = Planner(), np.linspace(10, 40, 1800)
    replay(ramp, planner, 300)
    assert "after a start-up of 300 s" in planner.memory.pools["generation"].reason
    assert planner.memory.decode.peak_within(300) > 1.04 * 40 * cluster.OUTPUT


def test_workers_that_are_still_starting_are_given_up_when_a_burst_ends():
    day = replay(rates((5, 600), (20, 60), (5, 600)), Planner(), 600)
    assert day.workers[650 // PERIOD] >= 20
    assert day.workers[800 // PERIOD] <= 12


def test_a_load_in_waves_shorter_than_a_start_up_gets_its_workers():
    day = replay(rates(*[(2, 60), (12, 60)] * 15), Planner(), 180)
    assert attainment(day, 1200) > 0.95


@pytest.mark.parametrize(("rate", "lump"), [(0.1, 1), (1, 10)])
def test_a_few_large_requests_after_a_silent_night_are_noticed(rate, lump):
    forecast = Forecast()
    for tokens in [0] * 5760 + np.random.default_rng(1).poisson(5 * rate, 180).tolist():
        forecast.note(tokens, 5, lump)
    assert forecast.rate > 0.6 * rate


@pytest.mark.parametrize("speed", [1.6, 2.5])
def test_costs_that_flatter_the_workers_are_corrected_by_refusals(speed):
    day = replay(rates((12, 3000)), Planner(speed), 60)
    assert attainment(day, 900) > 0.95
    assert day.workers[900 // PERIOD :].mean() < 1.5 * sum(size_for(12))


def test_advice_that_nobody_follows_builds_up_no_margin():
    planner = Planner()

    def capped(state):
        planner(state)
        return Size(2, 3)

    replay(rates((12, 3600)), capped, 60, size=Size(2, 3))
    assert sum(pool.desired for pool in planner.memory.pools.values()) <= sum(size_for(12)) + 4


def test_a_memory_that_was_stored_goes_on_exactly():
    day, forgetful = rates((5, 200), (15, 400), (4, 600)), Planner()

    def with_a_new_leader_each_time(state):
        forgetful.memory = records.decode(records.encode(forgetful.memory), Memory)
        return forgetful(state)

    expected = replay(day, Planner(), 60).workers
    assert list(replay(day, with_a_new_leader_each_time, 60).workers) == list(expected)


def worker(speed=1.0):
    """It prefills 10 mean requests a second, and decodes 16, or serves 6 whole."""
    costs = (each / speed for each in (0.005, 0.0005, 0.0, 0.00005))
    return [RankCosts(0.0001 / speed, StepCosts(*costs, longest=0.025))]


def sample(rate, missing=None, **pools):
    count = 5 * rate
    traffic = Traffic(
        requests=count,
        prompt_tokens=1000 * count,
        sent=count,
        sent_tokens=1000 * count,
        uncached_tokens=1000 * count,
        uncached_squares=1000**2 * count,
        ended=count,
        output_tokens=100 * count,
    )
    demand = ModelDemand(ttft_target=2.0, itl_target=0.03, patience=1.8, traffic=traffic)
    return Sample(
        5.0, {role: PoolSample(each, 20) for role, each in pools.items()}, demand, missing
    )


def advice_after(samples, memory=None):
    memory = memory or Memory()
    for each in samples:
        step(memory, each)
    return {role: memory.advice(role, pool.current, 0) for role, pool in memory.pools.items()}


def test_the_reason_has_the_numbers():
    advice = advice_after([sample(35, context=[worker()], generation=[worker()])])
    assert advice["context"].reason == (
        "Demand is 35 requests a second of 1,000 uncached prompt tokens; a worker serves 10, "
        "so a TTFT of 2 s takes 3.5 workers, with 1% of headroom."
    )
    assert (advice["context"].desired, advice["generation"].desired) == (4, 3)


def test_mixed_speeds_are_counted_so_that_any_worker_may_be_the_one_to_go():
    def desired(rate, *speeds, samples=20):
        pools = {"context": list(map(worker, speeds)), "generation": [worker(100)]}
        return advice_after([sample(rate, **pools)] * samples)["context"].desired

    assert desired(45, 1, 1, 3) == 3
    assert desired(25, 1, 1, 3) == 3  # Without the fast one, two would not do.
    assert desired(15, 1, 1, 3) == 2
    assert desired(75, 1, 1, 3, samples=1) == 5


def test_a_worker_of_several_ranks_counts_for_all_of_them():
    advice = advice_after([sample(35, context=[worker() * 2], generation=[worker() * 4])])
    assert (advice["context"].desired, advice["generation"].desired) == (2, 1)


def test_pools_of_every_role_share_the_load_and_settle():
    counts, memory, seen = {"context": 1, "generation": 1, "any": 2}, Memory(), []
    for _ in range(100):
        pools = {role: [worker()] * count for role, count in counts.items()}
        advice = advice_after([sample(60, **pools)], memory)
        seen.append(counts := {role: each.desired for role, each in advice.items()})
    assert seen[20:] == [counts] * 80
    assert 8 <= sum(counts.values()) <= 12  # The tokens alone take 7.5 to 9.75.


BUSY = sample(35, context=[worker()] * 4, generation=[worker()] * 3)
QUIET = sample(1, context=[worker()] * 4, generation=[worker()] * 3)
UNREADY = replace(QUIET.demand, unready_reason="it has no generation worker")


@pytest.mark.parametrize(
    ("blind", "words"),
    [
        (Sample(5, QUIET.pools, QUIET.demand, "proxy b does not tell"), "proxy b does not tell"),
        (Sample(5, QUIET.pools, None, "no proxy is registered"), "no proxy is registered"),
        (Sample(5, {"context": QUIET.pools["context"]}, UNREADY), "no generation worker"),
        (Sample(5, {}, None, "it has no worker"), "it has no worker"),
        (sample(1, context=[[]] * 4, generation=[[]] * 3), "workers' speeds"),
        (sample(0, "a proxy is silent", context=[[]] * 4, generation=[[]] * 3), "is silent"),
    ],
)
def test_missing_data_never_scales_in(blind, words):
    advice = advice_after([BUSY] * 5 + [blind] * 200)
    assert (advice["context"].desired, advice["generation"].desired) == (4, 3)
    assert words in advice["context"].reason
    assert advice_after([BUSY] * 5 + [blind] * 200 + [QUIET] * 20)["context"].desired == 1


def test_a_scale_in_that_has_been_advised_stops_when_data_go_missing():
    memory = Memory()
    assert advice_after([QUIET] * 20, memory)["context"].desired == 1
    assert advice_after([Sample(5, QUIET.pools, None, "silence")], memory)["context"].desired == 4


def test_a_spare_worker_that_leaves_by_itself_is_not_replaced():
    fewer = sample(1, context=[worker()] * 3, generation=[worker()] * 3)
    assert advice_after([QUIET, QUIET, fewer])["context"].desired == 3


def test_no_decode_worker_is_removed_before_answers_have_shown_their_length():
    running = sample(1, context=[worker()] * 4, generation=[worker()] * 3)
    running.demand.traffic.ended = 0
    advice = advice_after([running] * 20)
    assert (advice["context"].desired, advice["generation"].desired) == (1, 3)


def test_answers_that_began_together_are_not_taken_for_longer_than_they_are():
    assert Mix.of(Traffic(sent=10, output_tokens=10 * 190)).output == 190
    assert Mix.of(Traffic(sent=100, ended=90, output_tokens=95 * 200)).output == pytest.approx(
        200, 0.01
    )


def test_part_of_the_demand_can_still_scale_out():
    partial = sample(35, "proxy b does not tell", context=[worker()], generation=[worker()])
    assert advice_after([partial])["context"].desired == 4


@pytest.mark.parametrize(
    ("demand", "words"),
    [(ModelDemand(), "--ttft-target"), (replace(BUSY.demand, learns_costs=False), "predictive")],
)
def test_with_nothing_to_plan_by_it_says_so_and_follows_the_operator(demand, words):
    smaller = Sample(5, {"aggregated": PoolSample([worker()] * 2)}, demand)
    advice = advice_after([Sample(5, {"aggregated": PoolSample([worker()] * 5)}, demand), smaller])
    assert advice["aggregated"].desired == 2
    assert words in advice["aggregated"].reason


def test_a_role_of_unknown_speed_grows_by_its_refusals_and_holds_up_no_other():
    busy = sample(35, context=[worker()], generation=[[RankCosts()]] * 2)
    advice = advice_after([busy] * 2)
    assert (advice["context"].desired, advice["generation"].desired) == (4, 2)
    busy.demand.traffic.decode_refusals = 0.7 * busy.demand.traffic.requests
    assert advice_after([busy] * 2)["generation"].desired == 7


def test_a_role_that_the_model_now_does_without_leaves_the_plan():
    assert advice_after([BUSY] + [sample(5, any=[worker()])] * 2).keys() == {"any"}


def test_a_role_is_wanted_back_although_the_proxies_heard_late_of_its_loss():
    left = {"context": BUSY.pools["context"]}
    advice = advice_after([BUSY, Sample(5, left, BUSY.demand), Sample(5, left, UNREADY)])
    assert advice["generation"].desired == 3


@pytest.mark.parametrize("seed", range(30))
def test_any_samples_give_advice_that_can_be_stored(seed):
    random, memory = Random(seed), Memory()

    def amount():
        return random.choice([0, 0, 1, 10 ** random.uniform(-6, 9)])

    def rank():
        costs = StepCosts(*(amount() for _ in range(4)), *(amount() or 1e9 for _ in range(3)))
        return RankCosts(random.choice([None, amount()]), random.choice([None, costs, costs]))

    roles = random.sample(["context", "generation", "aggregated", "any"], random.randint(1, 4))
    for _ in range(60):
        traffic = Traffic(*(amount() for _ in Traffic.__struct_fields__))
        demand = ModelDemand(ttft_target=1, patience=amount(), traffic=traffic)
        pools = {
            role: PoolSample([[rank()] for _ in range(random.randint(0, 5))], amount())
            for role in roles
        }
        before, missing = deepcopy(memory), random.choice([None, None, "silence"])
        step(memory, Sample(random.choice([0, 1, 5, 600]), pools, demand, missing))
        assert records.decode(records.encode(memory), Memory) == memory
        for role, pool in memory.pools.items():
            least = max(pool.current, before.pools.get(role, pool).desired) if missing else 1
            assert least <= memory.advice(role, pool.current, 0).desired <= 10_000
