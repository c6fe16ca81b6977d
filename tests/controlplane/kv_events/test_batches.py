import json
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controlplane.capabilities import Engine
from controlplane.kv_events.batches import UnchainedHashes, decode_batch
from controlplane.kv_events.events import Cleared, Removed, Stored
from controlplane.kv_events.mirror import CacheMirror
from controlplane.tokens.blocks import pack_tokens, root_key
from tests.controlplane.feeds.readers import keys_of

# Recorded from vLLM 0.32.0.
CAPTURED = json.loads((Path(__file__).parent / "data/kv-events.json").read_text())
STORED = {
    "type": "BlockStored",
    "block_hashes": [-41, 77],
    "parent_block_hash": None,
    "token_ids": [5, 6, 7, 8],
    "block_size": 2,
    "lora_id": None,
    "medium": "GPU",
}


def captured(note):
    return [bytes.fromhex(entry["frames_hex"][2]) for entry in CAPTURED if note in entry["note"]]


def keys_after(*payloads):
    mirror = CacheMirror(cascade=False)
    for payload in payloads:
        for event in decode_batch(payload, Engine.VLLM):
            assert mirror.apply(event)
    return set(mirror.keys)


def decoded(*events, engine=Engine.SGLANG):
    return decode_batch(msgspec.msgpack.encode([1.5, events, 0]), engine)


def test_real_vllm_chains_have_the_keys_that_a_proxy_derives_from_the_prompt():
    assert keys_after(*captured("plain worker")) == keys_of(range(1000, 1096), 32)


def test_real_integer_and_byte_hashes_give_the_same_keys():
    by_bytes = captured("byte hashes")[1]
    assert keys_after(by_bytes) == keys_after(*captured("block 32, int hashes"))
    assert keys_after(by_bytes) == keys_of(range(1000, 1064), 32)


def test_real_prefill_and_decode_workers_agree():
    keys = keys_after(*captured("prefill, block 128"))
    assert len(keys) == 2
    assert keys == keys_after(*captured("after the pull"))


def test_a_real_salted_block_is_keyed_by_its_salt_until_the_cache_is_reset():
    payloads = captured("cache_salt") + captured("re-announced")
    tokens = msgspec.msgpack.decode(payloads[1])[1][0]["token_ids"]
    assert keys_after(*payloads) == keys_of(tokens, 128, root_key(salt="tenant-a"))
    assert not keys_after(*payloads, *captured("cache reset"))


@pytest.mark.parametrize("encode", [dict, lambda event: list(event.values())])
def test_maps_and_tagged_arrays_mean_the_same(encode):
    removed = {"type": "BlockRemoved", "block_hashes": [77], "medium": "GPU"}
    events = STORED, removed, {"type": "AllBlocksCleared"}, {"type": "SomethingNew"}
    assert decoded(*map(encode, events)) == [
        Stored(None, [-41, 77], pack_tokens([5, 6, 7, 8]), 2, medium="GPU", group=0),
        Removed([77], "GPU", group=0),
        Cleared(),
    ]


@pytest.mark.parametrize(
    ("fields", "root"),
    [
        ({"cache_salt": "s", "lora_name": "sql"}, root_key("sql", "s")),
        ({"lora_name": "sql", "lora_id": 3, "extra_keys": [["sql"], ["sql"]]}, root_key("sql")),
        ({"lora_name": "a", "extra_keys": [["a", "a"], ["a"]]}, root_key("a", "a")),
        ({"cache_salt": "", "lora_name": ""}, root_key()),
    ],
)
def test_adapters_and_salts_start_chains_of_their_own(fields, root):
    (event,) = decoded(STORED | fields)
    assert (event.root, event.tokens) == (root, pack_tokens(STORED["token_ids"]))


def test_a_salt_is_found_at_the_end_of_sglangs_array():
    assert decoded([*STORED.values(), {"cache_salt": "s"}])[0].root == root_key(salt="s")


@pytest.mark.parametrize(
    ("fields", "plain_pages"),
    [
        ({"lora_id": 1}, 0),
        ({"extra_keys": [[["image", 3]], None, None]}, 0),
        ({"extra_keys": [None, [["image", 3]], None]}, 1),
        ({"extra_keys": [None, ["an older release's image"], None]}, 1),
        ({"extra_keys": [None, None, [b"embeddings"]]}, 2),
        ({"extra_keys": [[["cache_salt", "tagged"]], None, None]}, 0),
        ({"token_ids": [*range(20), 2**62, *range(21, 48)]}, 1),  # SGLang's image.
    ],
)
def test_a_page_that_depends_on_more_than_its_text_never_passes_for_text(fields, plain_pages):
    pages = STORED | {"block_size": 16, "block_hashes": [1, 2, 3], "token_ids": [*range(48)]}
    child = pages | {"block_hashes": [4], "parent_block_hash": 3, "token_ids": [*range(48, 64)]}
    keys = keys_after(msgspec.msgpack.encode([0.0, [pages | fields, child]]))
    assert keys & keys_of(range(64)) == keys_of(range(16 * plain_pages))
    assert not keys & keys_of(range(64), root=root_key("1"))


def test_bigram_keys_spell_the_prompt():
    assert decoded(STORED | {"token_ids": [[5, 6], [6, 7], [7, 8], [8, 9]]}) == decoded(STORED)


def test_blocks_that_another_owns_are_skipped():
    assert decoded(STORED | {"ownership": "shared"}) == []


def test_arrays_without_a_medium_are_unusable_only_from_sglang():
    old = list(STORED.values())[:-1]
    assert decoded(old, engine=Engine.VLLM)[0].hashes == [-41, 77]
    with pytest.raises(UnchainedHashes):
        decoded(old)


scalars = st.none() | st.integers(-(2**63), 2**64 - 1) | st.integers(0, 4) | st.text(max_size=3)
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=4), max_leaves=6)
field_names = st.sampled_from([*STORED, "extra_keys", "group_idx", "lora_name", "cache_salt"])


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.dictionaries(field_names, values, max_size=2), st.booleans())
def test_any_event_is_either_mirrored_or_skipped_alone(damage, as_array):
    event, mirror = STORED | damage, CacheMirror(cascade=False)
    *events, last = decoded(list(event.values()) if as_array else event, STORED)
    assert [last] == decoded(STORED)
    for translated in events:
        mirror.apply(translated)
    assert len(mirror.keys) <= mirror.pages <= 4
