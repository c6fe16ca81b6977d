from contextlib import AsyncExitStack

import pytest

from controlplane.feeds.cache import unpack_keys
from controlplane.kv_events import CacheRelay, delta_timer
from controlplane.kv_events.events import Cleared, Removed, Stored
from controlplane.tokens.blocks import pack_tokens
from tests.controlplane.feeds.readers import following_cache, held, keys_of, serving
from tests.harness import eventually


def page(number):
    return Stored(None, [number], pack_tokens([number] * 16), 16)


async def followed(stack, readers):
    relay = CacheRelay()
    url = await stack.enter_async_context(serving(relay.feed))
    copies = [await stack.enter_async_context(following_cache(url)) for _ in range(readers)]
    await eventually(lambda: relay.feed.readers == readers)
    return relay, copies[0]


URGENT = {
    "gap": (9, [page(99)]),
    "restart": (0, [page(99)]),
    "cleared": (3, [Cleared(), page(99)]),
    "evicted": (3, [Removed(range(10)), page(99)]),
    "filled": (3, list(map(page, range(80, 100)))),
}


@pytest.mark.parametrize("message", URGENT.values(), ids=URGENT)
async def test_several_readers_wait_for_changes_unless_they_are_misled(monkeypatch, message):
    monkeypatch.setattr(delta_timer, "PERIOD_PER_PEER", 3600)
    monkeypatch.setattr(delta_timer, "MAX_PERIOD", 3600)
    async with AsyncExitStack() as stack:
        (shared, theirs), (lone, its) = await followed(stack, 2), await followed(stack, 1)
        for number, pages in enumerate([range(10), [10], [11]]):
            for relay in (shared, lone):
                relay.receive(0, number, map(page, pages))
            await eventually(lambda number=number: len(its.ranks[0]) == 10 + number)
        assert len(theirs.ranks[0]) == 10
        shared.receive(0, *message)
        await eventually(lambda: keys_of([99] * 16) <= theirs.ranks[0])
        assert theirs.ranks[0] == held(shared)


async def test_changes_that_have_waited_come_without_another_event(monkeypatch):
    monkeypatch.setattr(delta_timer, "PERIOD_PER_PEER", 0.06)
    async with AsyncExitStack() as stack:
        relay, copy = await followed(stack, 2)
        for number in range(4):
            relay.receive(0, number, [page(number)])
            await eventually(lambda number=number: len(copy.ranks[0]) == number + 1)


async def test_a_block_that_comes_and_goes_between_two_deltas_is_still_named(monkeypatch):
    """Or proxies, which credited it when they routed its prompt, would go on counting on it."""
    relay, deltas = CacheRelay(), []
    relay.receive(0, 0, map(page, range(10)))
    before = held(relay)
    monkeypatch.setattr(relay.feed, "publish", deltas.append)
    relay.receive(0, 1, [page(99), Removed([99])])
    assert held(relay) == before
    told = [
        (set(unpack_keys(each.stored)), set(unpack_keys(each.removed)))
        for delta in deltas
        for each in delta.ranks
    ]
    assert told == [(keys_of([99] * 16), set()), (set(), keys_of([99] * 16))]
