import random
from itertools import pairwise

import pytest
from msgspec.structs import replace

from controlplane.workers import Role, State
from muster.autoscale.ledger import Phase
from muster.autoscale.phases import LEAST_PATIENCE, LONGEST_PAUSE, START_TIMEOUT, Job
from tests.muster.autoscale.world import World, worker

NEVER = 10**9


def advised(world, desired, seconds=1):
    world.desired = desired
    return world.run(seconds)


def test_one_step_closes_a_gap_and_starting_workers_count():
    world = advised(World(2), 6)
    assert len(world.started) == 4
    assert len(world.run(30).serving()) == 6
    assert len(world.started) == 4
    assert world.ledger.history.startup_seconds == (10,) * 4


def test_the_bounds_beat_the_advice():
    world = advised(World(1, least=2, most=4), 100, 30)
    assert len(world.serving()) == 4
    assert "--max" in world.decision.obstacle
    assert len(advised(world, 1, 30).running) == 2


def test_the_lower_bound_starts_a_pool_that_has_no_advice():
    assert len(advised(World(0, least=2), None, 30).serving()) == 2


def test_starts_are_cancelled_before_a_worker_is_drained():
    world = advised(advised(World(3), 5, 2), 3, 5)
    assert sorted(world.stopped) == ["w4", "w5"]
    assert not any("Draining" in line for line in world.log)


def test_without_advice_nothing_is_removed_and_a_drain_is_undone():
    world = advised(World(4, most=2), None, 100)
    assert len(world.serving()) == 4
    assert len(advised(world, 1).serving()) == 1
    assert len(advised(world, None, 100).serving()) == 4
    assert world.stopped == []


def test_a_drain_is_undone_when_demand_returns():
    world = World(3)
    world.drain_time = 100
    advised(advised(world, 1, 5), 2, 200)
    assert (len(world.serving()), len(world.stopped), world.started) == (2, 1, [])


def test_a_start_that_hangs_is_replaced_after_a_time_that_follows_the_others():
    world = World(1)
    world.startup = 50
    advised(world, 2, 60).startup = NEVER
    advised(world, 3, 150).startup = 50
    assert world.stopped == []
    assert world.run(60).stopped == ["w3"]
    assert world.serving() == ["w1", "w2", "w4"]


def test_starts_that_have_become_slower_succeed_in_the_end():
    world = advised(World(1), 2, 20)
    world.startup = 200
    assert len(advised(world, 3, 500).serving()) == 3


def test_failing_starts_back_off_even_if_their_stops_fail_too():
    world = World(1, most=2)
    world.failing = {Job.START, Job.STOP}
    pauses = [b - a for (a, _), (b, _) in pairwise(advised(world, 2, 1500).started)]
    assert pauses == sorted(pauses)
    assert pauses[0] < 30 < LONGEST_PAUSE <= pauses[-1] < LONGEST_PAUSE + 5
    world.failing = set()
    assert len(world.run(320).serving()) == 2


def test_an_instance_that_will_not_stop_is_remembered_and_counts_against_the_maximum():
    world = World(2, most=2)
    world.failing = {Job.STOP}
    assert advised(advised(world, 1, 10), 2, 1000).started == []
    world.failing = set()
    assert len(world.run(320).serving()) == len(world.running) == 2


def test_a_worker_that_an_operator_drained_is_replaced_and_never_touched():
    world = World(2, most=2).run()
    world.set_state("w1", State.PARKED)
    assert world.run(30).serving() == ["w2", "w3"]
    world.parked_urls = {world.workers.pop("w1").url}  # It is down for a repair.
    assert world.run(2 * int(START_TIMEOUT)).stopped == []


def test_only_the_drivers_own_workers_are_removed():
    world = World(1)
    world.workers |= {name: worker(name) for name in ("a", "b")}
    assert advised(world, 1, 30).serving() == ["a", "b"]
    assert "not this driver's" in world.decision.obstacle


def test_workers_that_another_driver_recorded_are_not_removed():
    world = World(3).run()
    world.recognises = False
    assert advised(world, 1, 30).serving() == ["w2", "w3"]


def test_a_start_that_may_have_joined_unrecognised_is_never_stopped():
    world = World(1)
    world.recognises = False
    assert advised(world, 2, 2 * int(START_TIMEOUT)).serving() == ["w1", "w2"]
    assert (len(world.started), world.stopped) == (1, [])


def test_a_start_that_comes_up_in_another_role_is_drained_and_stopped():
    world = World(1)
    world.new_worker = lambda name: worker(name, Role.DECODE)
    assert advised(world, 2, 20).stopped == ["w2"]
    assert world.ledger.history.failures == 1


def test_a_worker_that_blinks_is_not_replaced_and_one_that_is_gone_is():
    world = World(2, most=2).run()
    away = world.workers.pop("w1")
    world.run(5).workers["w1"] = away
    assert world.run(100).started == []
    del world.workers["w1"]
    assert world.run(int(LEAST_PATIENCE) + 20).serving() == ["w2", "w3"]
    assert world.stopped == ["w1"]


def test_an_instance_is_not_stopped_at_an_address_that_its_replacement_has_taken():
    world = World(2).run()
    url = world.workers.pop("w1").url
    world.new_worker = lambda name: worker(name, url=url)
    world.failing = {Job.STOP}  # As a command does that needs the address.
    while not stops(world):
        world.run()
    assert world.serving() == ["w2", "w3"]
    assert world.ledger.instances["w1"].location == ""
    assert "w1" not in world.run(60).ledger.instances


def test_a_start_whose_address_was_lost_in_a_restart_is_not_stopped_while_it_may_serve():
    world = advised(World(1), 2, 20)
    world.ledger.instances["w2"] = replace(world.ledger.instances["w2"], address="w2:1")
    advised(world, 3).restart_autoscaler()
    world.recognises = False
    assert world.run(3 * int(LEAST_PATIENCE)).serving() == ["w1", "w2", "w3"]
    assert not any("Giving up" in line for line in world.log)


def test_an_undrain_that_is_slow_to_show_starts_no_worker_beyond_the_maximum():
    world = World(2, most=2)
    world.drain_time = 100
    advised(advised(world, 1, 2), 2).set_state("w1", State.DRAINING)
    world.run(2).set_state("w1", State.SERVING)
    assert world.run(30).started == []


def test_a_drain_that_fails_is_taken_back_and_tried_again():
    world = World(3)
    world.failing = {Job.DRAIN}
    advised(world, 2).failing = set()
    world.set_state("w1", State.DRAINING)  # The order had arrived, and only its answer was lost.
    assert len(world.run(30).serving()) == len(world.running) == 2
    assert world.started == []


@pytest.mark.parametrize("seed", range(30))
def test_whatever_happens_it_keeps_its_bounds_and_settles_without_a_leak(seed):
    chance = random.Random(seed)
    least = chance.randint(1, 3)
    most = least + chance.randint(0, 5)
    world = World(chance.randint(0, most), least, most)
    world.workers["stranger"] = worker("stranger")
    world.step()
    for _ in range(600):
        match chance.randrange(40):
            case 0 | 1 | 2:
                world.desired = chance.choice([None, *range(1, 10)])
            case 3:
                world.failing = set(chance.sample(list(Job), chance.choice([0, 0, 1, 2])))
            case 4:
                world.startup = chance.choice([1, 5, 20, NEVER])
                world.drain_time = chance.choice([1, 30])
            case 5:
                world.restart_autoscaler()
            case 6 if ours := sorted(world.running & world.workers.keys()):
                crashed = world.workers.pop(chance.choice(ours))
                world.due.pop(crashed.id, None)
        serving, running, stopping = set(world.serving()), len(world.running), stops(world)
        world.step()  # It fails by itself if a worker is stopped undrained.
        assert len(world.running) <= max(running, most - 1)
        assert world.running <= world.ledger.instances.keys()
        if serving - set(world.serving()):
            assert len(world.serving()) >= max(least, min(world.desired, most))
        if world.desired is None:
            assert not (stops(world) - stopping) & (serving | world.workers.keys())

    world.failing, world.startup, world.desired = set(), 5, chance.randint(1, 9)
    goal = max(least, min(world.desired, most))
    while world.ledger.instances.keys() | {"stranger"} != set(world.serving()) or (
        len(world.serving()) != goal
    ):
        world.now += 20
        assert world.run(2).now < 3 * START_TIMEOUT
    assert world.running | {"stranger"} == set(world.serving())


def stops(world):
    return {instance.name for instance in world.ledger.in_phase(Phase.STOPPING)}
