from hypothesis import given, settings
from hypothesis import strategies as st

from controlplane.feeds.cache import CacheChanges
from controlplane.kv_events.events import Cleared, Removed, Stored
from controlplane.kv_events.mirror import CacheMirror
from controlplane.kv_events.relay import CacheRelay
from controlplane.tokens.blocks import pack_tokens
from tests.controlplane.feeds.readers import CacheCopy, following_cache, held, keys_of, serving
from tests.harness import eventually

TOKENS = list(range(64))


def name(prefix):
    return repr(list(prefix))


def stored(tokens, start=0, page=16, **fields):
    """The event for `tokens[start:]`, from an engine that names a page by its whole prefix."""
    hashes = [name(tokens[:end]) for end in range(start + page, len(tokens) + 1, page)]
    parent = name(tokens[:start]) if start else None
    return Stored(parent, hashes, pack_tokens(tokens[start:]), page, **fields)


def mirror_of(*events, cascade=False, **options):
    mirror = CacheMirror(cascade=cascade, **options)
    for event in events:
        mirror.apply(event)
    return mirror


def test_pages_of_one_token_are_regrouped_across_events_and_branches():
    branch = [*TOKENS[:20], *range(100, 112)]
    mirror = mirror_of(
        stored(TOKENS[:7], page=1), stored(TOKENS[:40], 7, page=1), stored(branch, 20, page=1)
    )
    assert mirror.block_tokens == 16
    assert set(mirror.keys) == keys_of(TOKENS[:40]) | keys_of(branch)
    mirror.apply(Removed([name(branch)]))
    assert set(mirror.keys) == keys_of(TOKENS[:40])


def test_a_block_stays_until_it_has_left_every_medium():
    block = TOKENS[:16]
    mirror = mirror_of(stored(block, medium="GPU"), stored(block, medium="CPU_PINNED"))
    mirror.apply(Removed([name(block)], "GPU"))
    assert set(mirror.keys) == keys_of(block)
    mirror.apply(Removed([name(block)], "CPU_PINNED"))
    assert not mirror.keys


def test_only_the_pool_with_the_widest_window_counts():
    mirror = mirror_of(
        stored(TOKENS, group="sliding", window=128),
        stored(TOKENS[:32], group="full", window=4096),
        stored(TOKENS, group="sliding", window=128),
        Removed([name(TOKENS[:16])], group="sliding"),
    )
    assert set(mirror.keys) == keys_of(TOKENS[:32])


def test_descendants_go_with_their_ancestor_only_where_the_engine_drops_them():
    events = stored(TOKENS), Removed([name(TOKENS[:32])]), stored(TOKENS[:32], 16)
    assert set(mirror_of(*events, cascade=True).keys) == keys_of(TOKENS[:32])
    assert set(mirror_of(*events, cascade=False).keys) == keys_of(TOKENS)


def test_a_key_that_two_hashes_share_outlives_one_of_them():
    tokens = pack_tokens(TOKENS[:16])
    mirror = mirror_of(Stored(None, [1], tokens, 16), Stored(None, [2], tokens, 16), Removed([1]))
    assert set(mirror.keys) == keys_of(TOKENS[:16])


def test_after_a_loss_a_prefix_is_claimed_again_once_it_is_extended():
    mirror = mirror_of(stored(TOKENS[:48]), stored([9] * 16))
    mirror.doubt()
    assert not mirror.keys
    mirror.apply(stored(TOKENS, 48))
    assert set(mirror.keys) == keys_of(TOKENS)


def test_an_engine_that_never_removes_cannot_fill_the_mirror():
    mirror = mirror_of(*(stored([token] * 32) for token in range(500)), max_pages=64)
    assert mirror.pages <= 64
    assert keys_of([499] * 32) <= set(mirror.keys)


class TreeCache:
    """An engine's cache at its simplest: the set of prefixes that it holds."""

    def __init__(self, page, cascade):
        self.page, self.cascade, self.prefixes = page, cascade, set()

    def store(self, words):
        tokens = tuple(word for word in words for _ in range(16))
        prefixes = [tokens[:end] for end in range(self.page, len(tokens) + 1, self.page)]
        start = self.page * sum(prefix in self.prefixes for prefix in prefixes)
        self.prefixes.update(prefixes)
        return stored(tokens, start, self.page) if start < len(tokens) else Removed([])

    def evict(self, choice):
        if not self.prefixes:
            return Removed([])
        top = sorted(self.prefixes)[choice % len(self.prefixes)]
        doomed = sorted(prefix for prefix in self.prefixes if prefix[: len(top)] == top)
        self.prefixes.difference_update(doomed)
        return Removed([name(prefix) for prefix in ([top] if self.cascade else doomed)])

    def clear(self, _):
        self.prefixes.clear()
        return Cleared()

    def keys(self):
        return set().union(*map(keys_of, self.prefixes))


actions = st.one_of(
    st.tuples(st.just("store"), st.lists(st.integers(0, 1), min_size=1, max_size=4)),
    st.tuples(st.just("store"), st.lists(st.integers(0, 2), min_size=1, max_size=3)),
    st.tuples(st.just("evict"), st.integers(0, 1000)),
    st.tuples(st.sampled_from(["evict", "evict", "clear"]), st.just(0)),
)
fates = st.sampled_from(["batched", "published", "published", "lost"])


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.sampled_from([1, 4, 16]), st.booleans(), st.lists(st.tuples(actions, fates), max_size=25))
def test_readers_know_the_cache_exactly_and_after_a_loss_never_too_much(page, cascade, steps):
    engine, mirror, copy = TreeCache(page, cascade), CacheMirror(cascade=cascade), CacheCopy()
    complete = True
    for (action, argument), fate in steps:
        event = getattr(engine, action)(argument)
        if fate == "lost":
            complete = False
            mirror.doubt()
            continue
        mirror.apply(event)
        complete |= action == "clear"
        if fate == "published":
            while changes := mirror.take_changes(0):
                copy.apply(CacheChanges(16, [changes]))
            assert copy.ranks[0] == engine.keys() if complete else copy.ranks[0] <= engine.keys()
    assert not copy.broken_promises


async def test_gaps_and_restarts_are_counted_for_each_rank():
    relay = CacheRelay()
    for rank in range(3):
        relay.receive(rank, 0, [stored(TOKENS)])
    for rank, number in enumerate([1, 2, 0]):
        relay.receive(rank, number, [stored([7] * 16)])
    assert held(relay, 0) == keys_of(TOKENS) | keys_of([7] * 16)
    assert held(relay, 1) == held(relay, 2) == keys_of([7] * 16)
    assert (relay.stats.gaps, relay.stats.restarts) == (1, 1)


async def test_a_relay_that_can_key_little_says_so_until_it_can_again():
    relay = CacheRelay()

    def send(event):
        relay.receive(0, relay.expected(0), [event])

    async with serving(relay.feed) as url, following_cache(url) as copy:
        send(stored(TOKENS))
        await eventually(lambda: copy.ranks[0] == keys_of(TOKENS))
        for token in range(100):
            send(stored([1] * 16 + [token] * 16, 16))
        await eventually(lambda: copy.block_tokens == 0 and not copy.ranks[0])
        for token in range(100):
            send(stored([token] * 16))
        await eventually(lambda: copy.block_tokens == 16 and len(copy.ranks[0]) == 104)
        relay.reset()
        await eventually(lambda: copy.block_tokens == 0 and not copy.ranks[0])
