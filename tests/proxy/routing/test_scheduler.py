from contextlib import suppress
from dataclasses import replace
from random import Random

import pytest

from benchmarks.routing import workloads
from benchmarks.routing.simulation import EngineModel, Simulation
from proxy.routing.bookings import Placement
from proxy.routing.errors import NotReady, QueueFull, Refusal
from proxy.routing.request_queue import QueuedRequest
from proxy.routing.settings import PolicyName
from tests.proxy.routing.rig import BLOCK, SECONDS_PER_TOKEN, Rig, first, fresh, replicas, worker


def busy(names="c0 g0", **settings) -> tuple[Rig, list[Placement]]:
    """Each prefill worker is known to queue, and has ten seconds of work."""
    rig = Rig(names, **settings)
    prefill = [name for name in names.split() if name[0] == "c"]
    for name in prefill:
        rig.teach(name)
    running = [rig.send(fresh(10_000)) for _ in prefill]
    rig.advance(0.5)
    return rig, running


def test_a_waiting_request_books_neither_leg_and_short_ones_go_first():
    rig, [running] = busy()
    long, short = rig.place(fresh(1000)), rig.place(fresh(100))
    assert rig.router.workers["g0"].bookings == 1
    rig.advance(9)
    rig.finish(running)
    assert long.outcome is None
    assert short.outcome.queued == pytest.approx(9)


def test_a_long_request_is_not_overtaken_for_ever():
    rig, [running] = busy()
    long = rig.place(fresh(500))
    rig.advance(9)
    short = rig.place(fresh(100))
    rig.finish(running)
    assert (bool(long.outcome), bool(short.outcome)) == (True, False)


def test_a_waiting_request_takes_whichever_worker_comes_free():
    rig, running = busy("c0 c1 g0")
    queued = rig.place()
    [other] = [each for each in running if each.prefill.target is not queued.preferred]
    other.release()
    rig.advance(0.1)
    assert first(queued.outcome) == first(other)


def test_a_request_waits_for_the_worker_that_holds_its_prompt():
    rig, history = Rig("c0 c1 g0"), fresh(100 * BLOCK)
    rig.teach("c0")
    rig.teach("c1")
    rig.store("c0", history)
    rig.place(fresh(500), avoid={"c1"})
    queued = rig.place(history + fresh(BLOCK))
    assert isinstance(queued, QueuedRequest)
    rig.advance(0.6)
    assert first(queued.outcome) == "c0"


def test_those_who_wait_for_a_worker_count_against_it():
    rig, system = Rig("c0 c1 g0"), fresh(10 * BLOCK)
    rig.teach("c0")
    rig.teach("c1")
    rig.store("c0", system)
    for _ in range(15):
        rig.place(system + fresh(200))
    assert rig.rank("c1").active_requests + rig.rank("c1").waiting_tokens > 0


def test_requests_leave_at_the_learned_speed_even_if_nothing_is_answered():
    rig, _ = busy()
    queued_requests = [rig.place(fresh(100)) for _ in range(50)]
    rig.advance(15)
    assert all(queued.outcome for queued in queued_requests)


def test_nothing_is_held_back_from_a_worker_that_answers_in_parallel():
    rig = Rig("c0 g0")
    for width in (1, 1, 1, 8, 200):
        placements = [rig.place() for _ in range(width)]
        assert rig.router.queued == 0
        rig.advance(1)
        for placement in placements:
            rig.finish(placement)


def test_an_answer_that_is_not_streamed_holds_no_budget_and_teaches_no_speed():
    rig = Rig("a0")
    rig.teach("a0")
    speed = rig.rank("a0").prefill.per_token
    decoding = rig.place(streamed=False)
    rig.advance(0.2)
    assert isinstance(rig.place(), Placement)
    decoding.release()
    assert rig.rank("a0").prefill.per_token == speed


def test_an_unstreamed_answer_that_ends_early_frees_its_worker():
    rig = Rig("a0")
    rig.teach("a0")
    rig.serve(fresh(10_000), seconds=0.5, streamed=False)
    assert rig.rank("a0").prefill.wait(rig.time) == pytest.approx(0)


def test_a_full_queue_refuses_new_requests_but_not_retries():
    rig, _ = busy(max_queue=5)
    queued_requests = [rig.place() for _ in range(5)]
    with pytest.raises(QueueFull) as refusal:
        rig.place()
    assert refusal.value.retry_after in (10, 11)
    queued_requests.append(rig.place(first_asked=rig.time - 1))
    for queued in queued_requests:
        queued.cancel()
    assert rig.place().outcome is None


def test_queued_requests_move_to_a_newcomer_and_fail_when_a_role_empties():
    rig, _ = busy()
    queued_requests = [rig.place(fresh(5000)) for _ in range(30)]
    rig.join(worker("c1"))
    rig.advance(0.2)
    assert [first(queued.outcome) for queued in queued_requests if queued.outcome] == ["c1"]
    rig.leave("g0")
    assert all(isinstance(queued.outcome, NotReady) for queued in queued_requests[1:])


@pytest.mark.parametrize("seed", range(12))
def test_whatever_happens_every_request_gets_an_outcome_and_counts_return_to_zero(seed):
    random, names = Random(seed), ["c0", "c1", "c2", "a0", "g0", "g1"]
    rigs, prompts, live = replicas(" ".join(names)), [[]], []
    for name in names[:4]:
        rigs[0].teach(name)
    rigs[1].time = rigs[0].time
    for _ in range(300):
        rig, name, dice = random.choice(rigs), random.choice(names), random.random()
        if dice < 0.4:
            prompts.append(random.choice(prompts)[:2000] + fresh(random.choice([20, 90, 900])))
            with suppress(Refusal):
                live.append(rig.place(prompts[-1], avoid={name}, streamed=dice < 0.3))
        elif dice < 0.7 and live:
            _end(rig, live.pop(random.randrange(len(live))), random)
        elif dice < 0.75:
            rig.leave(name)
        elif dice < 0.85:
            rig.join(worker(name, dp_ranks=random.choice([1, 2])))
        _pass_time(rigs, dice / 10)
    _drain(rigs, live, random)
    for rig in rigs:
        rig.assert_idle()


def _drain(rigs, live, random):
    while live:
        settled = [placed for placed in live if getattr(placed, "outcome", placed)]
        assert settled, "requests wait for idle workers"
        live = [placed for placed in live if placed not in settled]
        for placed in settled:
            _end(rigs[0], placed, random)
        for _ in range(3):
            _pass_time(rigs, 0.2)


def _pass_time(rigs, seconds):
    for each, other in (rigs, rigs[::-1]):
        each.advance(seconds)
        each.report_to(other)


def _end(rig, placed, random):
    if isinstance(placed, QueuedRequest):
        placed.cancel()
    elif random.random() < 0.2:
        placed.decode.failed(certain=random.random() < 0.5)
        placed.release()
    else:
        rig.finish(placed)


@pytest.mark.parametrize("generate", [workloads.agents, workloads.mixed])
def test_in_simulation_it_beats_early_binding_with_one_replica_or_four(generate):
    workload = replace(generate(seconds=120).sped_up(10), busy=0.7)
    early = Simulation(workload, PolicyName.KV_CACHE_AWARE).run()
    for count in (1, 4):
        outcome = Simulation(workload, replicas=count).run()
        assert outcome.mean < 0.8 * early.mean
        assert outcome.hit_rate > 0.95 * workload.pooled_hit_rate


def test_in_simulation_it_keeps_the_batches_of_an_overloaded_engine_full():
    requests = [workloads.Request(n / 500, (), 15) for n in range(1, 2000)]
    workload = replace(workloads.Workload("short", requests, 10), busy=1.0)
    batching = EngineModel(batch_tokens=1000, step_tokens=30)
    held, unheld = (
        Simulation(workload, policy, engine_model=batching).run()
        for policy in (PolicyName.PREDICTIVE, PolicyName.LOAD_BALANCING)
    )
    assert held.mean < 1.25 * unheld.mean


def test_a_long_prompt_is_not_refused_for_keeping_out_of_the_way_of_a_conversation():
    rig, history = Rig("c0 c1 g0", first_token_timeout=10), fresh(40 * BLOCK)
    rig.teach("c0")
    rig.teach("c1")
    rig.send(fresh(20_000), avoid={"c0"})
    for _ in range(100):
        history = history + fresh(BLOCK)
        rig.serve(history, seconds=BLOCK * SECONDS_PER_TOKEN, avoid={"c1"})
    assert first(rig.send(fresh(6000))) == "c0"
