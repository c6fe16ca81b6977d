from collections import Counter
from random import Random

import pytest

from controlplane.capabilities import Engine
from proxy.routing.settings import PolicyName, Targets
from tests.proxy.routing.rig import BLOCK, SECONDS_PER_TOKEN, Rig, first, fresh, worker

EVEN_POLICIES = [name for name in PolicyName if name not in ("random", "power_of_two")]
CACHE_POLICIES = ["predictive", "kv_cache_aware", "cache_aware"]


def load(rig, name, requests):
    return [rig.place([1], avoid=set(rig.router.workers) - {name}) for _ in range(requests)]


@pytest.mark.parametrize("policy", EVEN_POLICIES)
@pytest.mark.parametrize("gap", [0.0, 0.001, 0.02])
def test_forty_prompts_that_get_no_answer_spread_evenly(policy, gap):
    rig, shares = Rig("c0 c1 c2 c3 g0", policy), Counter()
    for _ in range(40):
        shares[first(rig.place())] += 1
        rig.advance(gap)
    assert all(9 <= shares[f"c{n}"] <= 11 for n in range(4))


@pytest.mark.parametrize("policy", ["predictive", "kv_cache_aware", "load_balancing"])
def test_a_newcomer_gets_its_share_of_light_traffic_and_no_more(policy):
    rig = Rig("a0 a1 a2", policy)
    for _ in range(300):
        rig.serve()
    rig.join(worker("a3"))
    assert 10 <= Counter(first(rig.serve()) for _ in range(40))["a3"] <= 12


def test_random_uses_every_worker():
    rig = Rig("a0 a1 a2", "random")
    assert len({first(rig.serve()) for _ in range(40)}) == 3


def test_power_of_two_never_takes_the_busiest():
    rig = Rig("a0 a1 a2", "power_of_two")
    load(rig, "a1", 3)
    assert {first(rig.serve()) for _ in range(40)} == {"a0", "a2"}


@pytest.mark.parametrize(("use_tokens", "expected"), [(False, "a0"), (True, "a1")])
def test_load_is_requests_or_tokens(use_tokens, expected):
    rig = Rig("a0 a1", "load_balancing", {"use_tokens": use_tokens})
    rig.place(fresh(5000), avoid={"a1"})
    load(rig, "a1", 2)
    assert first(rig.place()) == expected


def test_a_prefill_worker_stops_counting_a_request_that_it_has_prefilled():
    rig = Rig("c0 g0", "load_balancing")
    rig.place().prefill.prefilled()
    assert (rig.rank("c0").active_requests, rig.router.workers["c0"].bookings) == (0, 1)


@pytest.mark.parametrize("policy", CACHE_POLICIES)
@pytest.mark.parametrize("workers", [3, 200])
def test_a_prompt_goes_to_the_longest_match(policy, workers):
    rig, tokens = Rig(" ".join(f"a{n}" for n in range(workers)), policy), fresh(200 * BLOCK)
    rig.store("a1", tokens[: 80 * BLOCK])
    rig.store("a2", tokens[: 190 * BLOCK])
    booking = rig.place(tokens).decode
    assert (booking.worker.id, booking.predicted_hit) == ("a2", 190 * BLOCK)


@pytest.mark.parametrize(
    ("rule", "stays_until"),
    [
        ({"max_batch_size": 9}, 4),  # Half matches, and 5 / 9 is more than a half.
        ({"load_weight": 0.6}, 6),  # Four blocks match.
        ({"max_batch_size": 100, "load_cap": 0.03}, 2),
    ],
)
def test_kv_cache_aware_weighs_the_match_against_active_requests(rule, stays_until):
    rig, shared = Rig("a0 a1", "kv_cache_aware", rule), fresh(4 * BLOCK)
    rig.store("a0", shared)
    load(rig, "a0", stays_until)
    assert [first(rig.place(shared + fresh(4 * BLOCK))) for _ in range(2)] == ["a0", "a1"]


def test_cache_aware_needs_a_good_match_and_gives_way_to_imbalance():
    rig, shared = Rig("a0 a1", "cache_aware", {"balance_abs_threshold": 4}), fresh(4 * BLOCK)
    rig.store("a0", shared)
    load(rig, "a0", 4)
    assert [first(rig.place(shared + fresh(BLOCK))) for _ in range(2)] == ["a0", "a1"]

    rig = Rig("a0 a1", "cache_aware")
    rig.store("a0", shared)
    assert first(rig.place(shared + fresh(16 * BLOCK))) == "a1"


def test_predictive_learns_which_worker_is_faster():
    rig = Rig("c0 c1 g0")
    rig.teach("c0", 0.004)
    rig.teach("c1", 0.001)
    assert {first(rig.serve(seconds=0.1)) for _ in range(6)} == {"c1"}


@pytest.mark.parametrize(("continued", "chosen"), [(True, "c0"), (False, "c1")])
def test_a_new_conversation_gives_up_a_small_hit_if_its_later_turns_would_queue(continued, chosen):
    rig, history, greeting = Rig("c0 c1 g0"), fresh(50 * BLOCK), fresh(BLOCK)
    rig.teach("c0")
    rig.teach("c1")
    rig.store("c1", greeting)
    for _ in range(10):
        history = history + fresh(100) if continued else fresh(100)
        rig.serve(history, seconds=100 * SECONDS_PER_TOKEN, avoid={"c0"})
    assert first(rig.send(greeting + fresh(100))) == chosen


def test_a_worker_that_has_had_only_short_prompts_is_not_taken_for_slow():
    rig = Rig("c0 c1 g0")
    for _ in range(3):
        rig.serve(fresh(10), seconds=0.2, avoid={"c1"})
        rig.serve(fresh(1000), seconds=0.25, avoid={"c0"})
    assert Counter(first(rig.serve(seconds=0.2)) for _ in range(8)) == {"c0": 4, "c1": 4}


def test_a_worker_is_not_taken_for_fast_because_its_short_prefills_overlapped():
    rig = Rig("c0 c1 g0")
    for name, width in [("c0", 8), ("c1", 1)] * 4:
        burst = [rig.send(avoid={"c0", "c1"} - {name}) for _ in range(width)]
        rig.advance(0.1)
        for placement in burst:
            rig.finish(placement)
    assert not rig.rank("c0").prefill.differs_from(rig.rank("c1").prefill)
    assert Counter(first(rig.place()) for _ in range(40)) == {"c0": 20, "c1": 20}


@pytest.mark.parametrize(("tokens", "chosen"), [(20, "c0"), (5000, "c1")])
def test_a_long_prompt_gives_up_a_hit_to_keep_out_of_the_way_of_a_conversation(tokens, chosen):
    rig, system = Rig("c0 c1 g0"), fresh(40 * BLOCK)
    rig.teach("c0")
    rig.teach("c1")
    history = system
    rig.serve(history, seconds=len(history) * SECONDS_PER_TOKEN, avoid={"c1"})
    for _ in range(30):
        history = history + fresh(2 * BLOCK)
        rig.serve(history, seconds=2 * BLOCK * SECONDS_PER_TOKEN)
        rig.advance(0.1)
    assert first(rig.send(system + fresh(tokens))) == chosen


def test_a_worker_once_measured_slow_is_tried_again():
    rig = Rig("c0 c1 g0")
    rig.teach("c0", 0.05)
    rig.teach("c1", 0.001)
    assert "c0" in {first(rig.serve(seconds=0.1)) for _ in range(60)}


def test_overdue_work_keeps_a_stuck_worker_from_being_buried():
    rig, shared = Rig("c0 c1 g0"), fresh(10 * BLOCK)
    rig.teach("c0")
    rig.teach("c1")
    rig.store("c0", shared)
    assert first(rig.send(shared + fresh(BLOCK))) == "c0"
    rig.advance(10)
    assert first(rig.send(shared + fresh(BLOCK))) == "c1"


def test_nor_is_a_stuck_worker_buried_before_any_has_been_timed():
    rig, shared = Rig("c0 c1 g0"), fresh(50 * BLOCK)
    stuck = first(rig.send(shared + fresh(BLOCK)))
    rig.advance(1)
    assert first(rig.send(shared + fresh(BLOCK))) == stuck
    rig.advance(10)
    assert first(rig.send(shared + fresh(BLOCK))) != stuck


@pytest.mark.parametrize("pause", [0.1, 1.0, 4.0])
@pytest.mark.parametrize("before", [1, 2, 3, 5])
def test_a_burst_on_untimed_workers_is_shared_evenly_despite_a_pause_in_it(before, pause):
    rig = Rig("a0 a1 a2 a3")
    placements = [rig.send() for _ in range(before)]
    rig.advance(pause)
    placements += [rig.send() for _ in range(40 - before)]
    assert set(Counter(map(first, placements)).values()) == {10}


def test_a_few_prompts_with_one_prefix_stay_together_but_a_hot_one_spreads():
    rig, system = Rig("c0 c1 c2 c3 g0 g1"), fresh(50 * BLOCK)
    placements = [rig.serve(system + fresh(2 * BLOCK)) for _ in range(200)]
    assert len({first(placement) for placement in placements[:15]}) == 1
    assert max(Counter(map(first, placements)).values()) < 1.2 * 50
    assert max(Counter(each.decode.worker.id for each in placements).values()) < 1.2 * 100


def test_a_hot_prefix_also_spreads_if_its_prompts_pass_through_the_queue():
    rig, system = Rig("c0 c1 c2 c3 g0"), fresh(50 * BLOCK)
    rig.router.ledger.replicas = 2  # Then each is delayed, so that the other can hear of it.
    for name in ("c0", "c1", "c2", "c3"):
        rig.teach(name)
    counts = Counter()
    for _ in range(200):
        placement = rig.send(system + fresh(2 * BLOCK))
        assert placement.queued > 0
        rig.advance((52 * BLOCK - placement.prefill.predicted_hit) * SECONDS_PER_TOKEN)
        rig.finish(placement)
        counts[first(placement)] += 1
    assert max(counts.values()) < 1.5 * 50


@pytest.mark.parametrize("latency", [0.005, 0.05, 0.5])
def test_a_hot_prefix_spreads_evenly_however_long_unstreamed_answers_take(latency):
    rig, system, random = Rig("a0 a1 a2 a3"), fresh(500 * BLOCK), Random(0)
    running, counts = [], Counter()
    for number in range(200):
        if number == 100:
            rig.join(worker("a4"))
        history = system
        for _ in range(2):
            history = history + fresh(2 * BLOCK)
            running.append(rig.send(history, streamed=False))
            counts[first(running[-1])] += 1
            rig.advance(random.expovariate(4 / latency))
            if len(running) == 4:
                rig.finish(running.pop(random.randrange(4)))
    assert max(counts.values()) < 1.3 * 400 / 5
    assert counts["a4"] > 0.75 * 200 / 5


def test_a_long_conversation_is_not_mistaken_for_a_hot_prefix():
    rig, history, used = Rig("c0 c1 g0 g1"), fresh(50 * BLOCK), set()
    for _ in range(100):
        history += fresh(2 * BLOCK)
        placement = rig.serve(history)
        used.add((first(placement), placement.decode.worker.id))
    assert len(used) == 1


@pytest.mark.parametrize(
    ("engine", "cached", "new", "alone"),
    [
        (Engine.TRTLLM, 4 * BLOCK, 20, True),
        (Engine.TRTLLM, 4 * BLOCK, 21, False),
        (Engine.TRTLLM, 0, 5, False),
        (Engine.SGLANG, 4 * BLOCK, 5, False),
    ],
)
def test_the_prefill_leg_is_skipped_when_decode_lacks_little(engine, cached, new, alone):
    rig, known = Rig(max_local_prefill_length=20), fresh(cached)
    rig.join(*(worker(name, engine=engine) for name in ("c0", "g0", "g1")))
    rig.store("g1", known)
    placement = rig.serve(known + fresh(new))
    assert first(placement) == ("g1" if alone else "c0")
    rig.assert_idle()


def test_a_request_that_skips_the_prefill_leg_is_demand_for_decoding_only():
    rig, known = Rig(max_local_prefill_length=20), fresh(128)
    rig.join(worker("c0"), worker("g0"))
    rig.router.set_targets({"m": Targets(2, 0.05)})
    rig.store("g0", known)
    assert first(rig.serve(known + fresh(5))) == "g0"
    traffic = rig.router.demand().models["m"].traffic
    assert (traffic.requests, traffic.prompt_tokens) == (1, 0)
