"""Engines that offload blocks, have several cache groups, or send what we cannot read."""

import json
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controlplane.capabilities import Engine
from controlplane.kv_events import CacheRelay, mirror
from controlplane.kv_events.batches import decode_batch
from controlplane.kv_events.mirror import CacheMirror
from controlplane.tokens.blocks import root_key
from tests.controlplane.feeds.readers import held, keys_of

# Recorded from vLLM 0.32.0 and SGLang 1.0.1, whose own caches were too small for the prompts.
RECORDED = json.loads((Path(__file__).parent / "data/offload.json").read_text())
PAGE = 16
TOKENS = list(range(4 * PAGE))


def name(prefix):
    return repr(list(prefix))


def stored(tokens, start=0, page=PAGE, **fields):
    """vLLM's event for `tokens[start:]`."""
    return {
        "type": "BlockStored",
        "block_hashes": [name(tokens[:end]) for end in range(start + page, len(tokens) + 1, page)],
        "parent_block_hash": name(tokens[:start]) if start else None,
        "token_ids": tokens[start:],
        "block_size": page,
        "lora_id": None,
        "medium": "GPU",
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    } | fields


def offloaded(prefix, **fields):
    """What OffloadingConnector says of a prefix's last page."""
    bare = {"block_hashes": [name(prefix)], "block_size": 0, "kv_cache_spec_kind": None}
    return stored([], medium="CPU") | bare | fields


def removed(prefix, medium="GPU", **fields):
    return {"type": "BlockRemoved", "block_hashes": [name(prefix)], "medium": medium} | fields


def decoded(*events):
    return decode_batch(msgspec.msgpack.encode([0.0, events, 0]), Engine.VLLM)


def mirror_of(*events):
    cache = CacheMirror(cascade=False)
    for event in decoded(*events):
        cache.apply(event)
    return cache


LMCACHE_CHUNK = stored([7] * 256, page=256, medium="cpu", group_idx=None, kv_cache_spec_kind=None)
SLIDING = {"group_idx": 1, "kv_cache_spec_kind": "sliding_window"}
# None of these says anything about the pages that the engine can reuse.
NOISE = [
    LMCACHE_CHUNK,
    LMCACHE_CHUNK | {"medium": None},
    LMCACHE_CHUNK | {"medium": "CPU_PINNED"},
    stored([8] * PAGE, medium="cpu"),  # It may be an adapter's, or salted.
    stored([8] * PAGE, locality="REMOTE"),
    stored([8] * PAGE, medium="STORAGE", ownership="pool"),
    stored([8] * 128, page=128, **SLIDING, kv_cache_spec_sliding_window=512),
    stored([8] * 128, page=128, group_idx=2, kv_cache_spec_kind="mamba"),
    stored([8] * 4, page=4),  # A partial page.
    offloaded([9] * PAGE),
    removed(TOKENS[:PAGE], group_idx=1),
    removed(TOKENS[:PAGE], "DISK"),
    stored([8] * PAGE, token_ids="text"),
    stored([8] * PAGE, block_size=-1),
    stored([8] * PAGE, block_hashes=[1.5]),
    {"type": "BlockRemoved"},
    {"type": "BlockPinned", "block_hashes": [name(TOKENS[:PAGE])]},
    [],
    7,
]


@pytest.mark.parametrize("recording", RECORDED)
def test_real_offloaded_blocks_stay_known_under_their_own_adapter_and_salt(recording):
    cache = CacheMirror(cascade=False)
    for payload in RECORDED[recording]["batches"]:
        for event in decode_batch(bytes.fromhex(payload), Engine(RECORDED[recording]["engine"])):
            assert cache.apply(event)
    expected = (
        keys_of(range(first, first + length), RECORDED[recording]["page"], root_key(lora, salt))
        for first, length, lora, salt in RECORDED[recording]["prompts"]
    )
    assert set(cache.keys) == set().union(*expected)


@pytest.mark.parametrize("noise", NOISE)
async def test_an_unusable_event_costs_neither_its_batch_nor_the_index(noise):
    relay = CacheRelay()
    relay.receive(0, 0, decoded(stored(TOKENS[:32])))
    relay.receive(0, 1, decoded(stored(TOKENS[:48], 32), noise, stored(TOKENS, 48, unheard_of=1)))
    assert (relay.snapshot().block_tokens, held(relay)) == (PAGE, keys_of(TOKENS))
    assert relay.stats.gaps == relay.stats.orphans == 0


async def test_unreadable_events_are_logged_but_not_each_of_them(caplog):
    CacheRelay().receive(0, 0, decoded(*[{"type": "BlockRemoved"}] * 100))
    assert 0 < caplog.text.count("block_hashes") < 10


def test_only_the_gpus_events_give_the_page_size():
    assert mirror_of(LMCACHE_CHUNK, LMCACHE_CHUNK | {"medium": "CPU_PINNED"}).block_tokens == 0
    for chunk in (LMCACHE_CHUNK, LMCACHE_CHUNK | {"medium": None}):
        assert set(mirror_of(chunk, stored(TOKENS)).keys) == keys_of(TOKENS)


def test_an_offload_may_end_after_the_eviction_but_not_long_after(monkeypatch):
    monkeypatch.setattr(mirror, "MAX_EVICTED_PAGES", 2)
    pages = [[token] * PAGE for token in range(3)]
    cache = mirror_of(*map(stored, pages), *map(removed, pages), *map(offloaded, pages))
    assert set(cache.keys) == keys_of(pages[1]) | keys_of(pages[2])


def test_after_a_loss_an_offloaded_page_does_not_vouch_for_its_prefix():
    cache = mirror_of(stored(TOKENS[:32]))
    cache.doubt()
    cache.apply(*decoded(stored(TOKENS[:32], PAGE, medium="CPU_PINNED")))
    assert set(cache.keys) == keys_of(TOKENS[:32]) - keys_of(TOKENS[:PAGE])


async def test_other_groups_do_not_hide_that_little_can_be_keyed():
    relay = CacheRelay()
    for token in range(100):
        chain = [1] * PAGE + [token] * PAGE
        others = [stored(chain, PAGE, **SLIDING)] * 5
        relay.receive(0, token, decoded(stored(chain, PAGE), *others))
    assert relay.snapshot().block_tokens == 0


class TieredCache:
    """A GPU's pages and their offloaded copies. An offload ends at any later step."""

    def __init__(self, style):
        self.style, self.medium = style, "CPU_PINNED" if style == "hicache" else "CPU"
        self.gpu, self.cpu, self.leaving = set(), set(), set()

    def store(self, words):
        tokens = tuple(word for word in words for _ in range(PAGE))
        prefixes = [tokens[:end] for end in range(PAGE, len(tokens) + 1, PAGE)]
        fresh = [prefix for prefix in prefixes if prefix not in self.gpu]
        self.gpu.update(fresh)
        self.leaving.update(fresh)
        return [stored(prefix, len(prefix) - PAGE) for prefix in fresh]

    def evict(self, choice):
        return [removed(prefix) for prefix in self._take(self.gpu, choice)]

    def evict_copy(self, choice):
        return [removed(prefix, self.medium) for prefix in self._take(self.cpu, choice)]

    def offload(self, choice):
        copies = self._take(self.leaving, choice)
        self.cpu.update(copies)
        if self.style == "bare":
            return [offloaded(prefix) for prefix in copies]
        return [stored(prefix, len(prefix) - PAGE, medium=self.medium) for prefix in copies]

    def keys(self):
        return {key for p in self.gpu | self.cpu for key in keys_of(p) - keys_of(p[:-PAGE])}

    def _take(self, prefixes, choice):
        taken = sorted(prefixes)[choice % max(len(prefixes), 1) :][:1]
        prefixes.difference_update(taken)
        return taken


steps = st.tuples(
    st.tuples(st.just("store"), st.lists(st.integers(0, 1), min_size=1, max_size=3))
    | st.tuples(st.sampled_from(["evict", "offload", "evict_copy"]), st.integers(0, 20))
    | st.tuples(st.sampled_from(["evict", "offload"]), st.just(0)),
    st.sampled_from(NOISE),
)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.sampled_from(["bare", "described", "hicache"]), st.lists(steps, min_size=5, max_size=25))
def test_a_page_is_known_exactly_while_some_medium_holds_it_whatever_else_is_sent(style, steps):
    engine = TieredCache(style)
    cache = mirror_of(*engine.store([0]))
    cache.take_changes(0)
    for (action, argument), noise in steps:
        for event in decoded(noise, *getattr(engine, action)(argument)):
            cache.apply(event)
        assert set(cache.keys) == engine.keys()
        assert not ((changes := cache.take_changes(0)) and changes.cleared)
