"""The prefix cache that shares a pool with running requests."""

import random
from array import array
from functools import partial

import pytest

from devengine.core.cache import Cleared, PooledCache, Removed, Stored
from devengine.simulated import SimulatedContext


def follow(parents, running, event):
    match event:
        case Stored():
            assert event.parent is None or event.parent in parents
            parents.update(zip(event.keys, [event.parent, *event.keys], strict=False))
        case Removed():
            assert not {key for keys in running for key in keys} & set(event.keys)
            for key in event.keys:
                del parents[key]
        case Cleared():
            parents.clear()


@pytest.mark.parametrize("seed", range(20))
def test_its_events_tell_what_it_holds_and_only_idle_ends_of_chains_are_evicted(seed):
    dice, cache, parents, running = random.Random(seed), PooledCache(2, 12), {}, []

    cache.listener = partial(follow, parents, running)
    for _ in range(300):
        prompt = array("I", dice.choices([1, 2], k=dice.randint(1, 11)))
        if dice.random() < 0.4:
            running.append(cache.hold(prompt, None, None))
        if dice.random() < 0.7:
            cache.store(prompt, None, SimulatedContext(prompt.tobytes()), finished=False)
        if running and dice.random() < 0.5:
            cache.release(running.pop(dice.randrange(len(running))))
        if dice.random() < 0.01:
            cache.empty(Cleared())
        cache.make_room(in_use := 2 * sum(map(len, running)))
        idle = parents.keys() - {key for keys in running for key in keys}
        assert len(cache) == len(parents)
        assert len(idle) <= max(0, 12 - in_use // 2)
        assert set(parents.values()) <= {None, *parents}
