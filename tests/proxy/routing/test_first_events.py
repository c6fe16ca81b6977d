"""When KV events make a proxy forget the prompts that it has routed and not yet seen confirmed."""

import pytest

from controlplane.kv_events import CacheRelay
from controlplane.kv_events.events import Cleared, Stored
from controlplane.tokens.blocks import pack_tokens
from tests.proxy.routing.rig import Rig, fresh, keys_of, routing_request, worker

BLOCK = 32


def stored(parent=None):
    tokens = fresh(BLOCK)
    return Stored(parent, keys_of(tokens)[:1], pack_tokens(tokens), BLOCK)


class Pair:
    """An agent's relay, feeding a router that has just sent a prompt to each of two ranks."""

    def __init__(self):
        self.rig, self.relay, self._prompt = Rig(), CacheRelay(), routing_request(fresh(100)).prompt
        self.rig.join(worker("a0", dp_ranks=2))
        self.relay.feed.publish = lambda delta: self.rig.router.apply_cache_changes(
            "a0", delta, snapshot=False
        )
        self._caches = [self.rig.rank("a0", rank).cache for rank in range(2)]
        for cache in self._caches:
            cache.block_tokens = BLOCK
            cache.credit(self._prompt.keys(BLOCK))

    def hits(self):
        self.relay.snapshot()  # Publishes what is pending.
        return [cache.hit(self._prompt) for cache in self._caches]


async def test_the_first_blocks_of_each_rank_outdate_nothing_but_a_later_clear_does():
    pair = Pair()
    for rank in range(2):
        pair.relay.receive(rank, 0, [Cleared()])
    for rank in range(2):
        pair.relay.receive(rank, 1, [stored()])
        assert pair.hits() == [96, 96]
    pair.relay.receive(1, 2, [Cleared()])
    assert pair.hits() == [96, 0]


@pytest.mark.parametrize(
    "messages",
    [
        pytest.param([(0, Cleared()), (1, Cleared()), (2, stored())], id="flush"),
        pytest.param([(0, Cleared()), (0, Cleared()), (1, stored())], id="restart"),
        pytest.param([(0, Cleared()), (5, stored())], id="gap"),
        pytest.param([(0, stored(parent=1)), (1, stored())], id="unknown parent"),
    ],
)
async def test_a_loss_before_the_first_blocks_outdates_what_was_routed(messages):
    pair = Pair()
    for number, event in messages:
        pair.relay.receive(0, number, [event])
    assert pair.hits() == [0, 96]


async def test_so_does_the_end_of_an_engine_that_had_stored_nothing():
    pair = Pair()
    pair.relay.receive(0, 0, [Cleared()])
    pair.relay.reset()
    pair.relay.receive(0, 0, [stored()])
    assert pair.hits() == [0, 96]
