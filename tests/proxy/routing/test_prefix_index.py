import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controlplane.feeds.cache import CacheChanges, RankChanges, pack_keys
from proxy.routing.key_set import BULK_KEYS
from tests.proxy.routing.rig import BLOCK, Rig, fresh, keys_of, routing_request, worker


def hit(rig, tokens, name="a0"):
    return rig.rank(name).cache.hit(routing_request(tokens).prompt)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(st.integers(0, 200), st.lists(st.integers(0, 200), min_size=1, max_size=4))
def test_a_hit_is_whole_blocks_and_never_the_last_token(length, stored_lengths):
    rig, tokens = Rig("a0 a1 a2 a3"), fresh(200)
    prompt = routing_request(tokens[:length]).prompt
    for number, stored in enumerate(stored_lengths):
        rig.store(f"a{number}", tokens[:stored])
        expected = max(0, min(stored, length - 1)) // BLOCK * BLOCK
        assert rig.rank(f"a{number}").cache.hit(prompt) == expected


@pytest.mark.parametrize("blocks", [10, 2 * BULK_KEYS])
def test_a_routed_prompt_counts_at_once_and_until_its_blocks_are_removed(blocks):
    rig, tokens = Rig("a0"), fresh(blocks * BLOCK + 1)
    rig.serve(tokens)
    assert hit(rig, tokens) == blocks * BLOCK
    rig.store("a0", tokens)
    assert rig.rank("a0").cache.unconfirmed_blocks == 0
    rig.tell("a0", RankChanges(0, removed=pack_keys(keys_of(tokens)[4:])))
    assert hit(rig, tokens) == 4 * BLOCK
    rig.tell("a0", RankChanges(0, cleared=True))
    assert hit(rig, tokens) == 0


@pytest.mark.parametrize("others", [0, 100], ids=["small delta", "large delta"])
def test_credit_for_blocks_that_were_cached_already_goes_when_they_do(others):
    rig, tokens, other = Rig("a0"), fresh(10 * BLOCK + 1), fresh(others * BLOCK)
    keys = keys_of(tokens)
    rig.tell("a0", RankChanges(0, stored=pack_keys(keys[2:] + keys_of(other))))  # With a hole.
    rig.serve(tokens)
    rig.tell("a0", RankChanges(0, stored=pack_keys(keys[:2])))
    rig.tell("a0", RankChanges(0, removed=pack_keys(keys[2:] + keys_of(other))))
    assert hit(rig, tokens) == 2 * BLOCK


def test_an_abandoned_prompt_loses_its_credit_where_events_would_confirm_it():
    rig, tokens = Rig("a0"), fresh(100)
    rig.store("a0", fresh(100))
    rig.place(tokens).release()
    assert hit(rig, tokens) == 0


def test_a_snapshot_replaces_what_the_feed_said_before():
    rig, old, new = Rig("a0"), fresh(100), fresh(100)
    rig.store("a0", old)
    rig.tell("a0", RankChanges(0, stored=pack_keys(keys_of(new))), snapshot=True)
    assert (hit(rig, old), hit(rig, new)) == (0, 96)


def test_history_is_as_large_as_the_cache_and_keeps_what_is_in_use():
    rig, idle, busy = Rig(), fresh(100), fresh(100)
    rig.join(worker("a0", cache_tokens=100 * BLOCK))
    rig.serve(idle)
    for _ in range(50):
        rig.serve(fresh(100))
        rig.serve(busy)
    assert (hit(rig, idle), hit(rig, busy)) == (0, 96)
    assert rig.rank("a0").cache.unconfirmed_blocks < 160


def test_the_feed_sets_the_block_size_and_unknown_ranks_are_ignored():
    rig, tokens = Rig("a0"), fresh(200)
    rig.router.apply_cache_changes("a0", CacheChanges(64, [RankChanges(5, True)]), snapshot=True)
    rig.serve(tokens[:150])
    assert hit(rig, tokens) == 128


def test_a_worker_that_leaves_takes_its_blocks_out_of_the_index():
    rig, tokens = Rig("a0 a1"), fresh(100 * BLOCK)
    rig.store("a0", tokens[: 50 * BLOCK])
    rig.serve(tokens)
    index = rig.router._prefixes
    assert index.likely_holders(keys_of(tokens))
    rig.leave("a0")
    assert not index.likely_holders(keys_of(tokens))
