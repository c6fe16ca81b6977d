"""The prefix cache, as usage and KV events tell of it."""

import msgspec
import pytest
import zmq

from tests.contract.engines import (
    ADAPTER,
    ADMIN,
    BLOCK,
    SGLANG_POOL,
    VLLM_CACHE,
    cached_tokens,
    fresh_ids,
    reply,
)
from tests.contract.shapes import FLOAT, IDS, INT, STR, including, list_of
from tests.harness import wait_until
from tests.harness.waiting import TIMEOUT

END_OF_REPLAY = [b"", b"", b"\xff" * 8, b""]


class Feed:
    """An engine's KV events, found as an agent finds them and read by replay."""

    def __init__(self, engine, context: zmq.Context):
        self._context = context
        if engine.name == "vllm":
            config = reply(engine.get("/kv_event_sources"))["0"]
        else:
            config = msgspec.json.decode(reply(engine.get("/server_info"))["kv_events_config"])
        self.endpoint = config["endpoint"]
        self._dealer = self.socket(zmq.DEALER)
        self._dealer.connect(config["replay_endpoint"])
        self.first = len(self.replay(0))  # The number of the next batch.

    def socket(self, kind):
        socket = self._context.socket(kind)
        socket.rcvtimeo = int(TIMEOUT * 1000)
        return socket

    def replay(self, start: int) -> list[list[bytes]]:
        self._dealer.send_multipart([b"", start.to_bytes(8)])
        return list(iter(self._dealer.recv_multipart, END_OF_REPLAY))

    def events(self, kind: str) -> list[dict]:
        """Those of this type since the feed was opened."""
        batches = [msgspec.msgpack.decode(frames[-1]) for frames in self.replay(self.first)]
        return [event for batch in batches for event in batch[1] if event["type"] == kind]

    def stored(self, tokens: list[int]) -> dict:
        """Waits for the event that announces exactly these."""

        def found():
            return [event for event in self.events("BlockStored") if event["token_ids"] == tokens]

        [event] = wait_until(found)
        return event


@pytest.fixture
def feed(engine):
    context = zmq.Context()
    yield Feed(engine, context)
    context.destroy(linger=0)


@pytest.fixture
def prompt():
    """Two blocks and a bit."""
    return fresh_ids(2 * BLOCK + 5)


def flush(engine):
    path = engine.pick(vllm="/reset_prefix_cache", sglang="/flush_cache")
    wait_until(lambda: engine.post(path, headers=ADMIN).is_success)  # It waits for no request.


def test_a_repeated_prompt_hits_its_whole_blocks(engine, prompt):
    assert [cached_tokens(engine.ask(prompt=prompt)) for _ in range(2)] == [0, 2 * BLOCK]


def test_a_hit_leaves_a_token_to_compute(engine, prompt):
    engine.ask(prompt=prompt)
    assert cached_tokens(engine.ask(prompt=prompt[: 2 * BLOCK])) == BLOCK


def test_an_answers_tokens_are_cached_too(engine):
    prompt = fresh_ids(BLOCK - 2)
    answer = engine.output_ids(prompt=prompt)
    assert cached_tokens(engine.ask(prompt=prompt + answer)) == BLOCK


def test_salts_and_adapters_have_caches_of_their_own(engine, prompt):
    kinds = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"model": engine.adapter_name}]
    for hit in (0, 2 * BLOCK):
        assert [cached_tokens(engine.ask(prompt=prompt, **kind)) for kind in kinds] == [hit] * 4


def test_a_store_names_its_tokens_and_its_parent(engine, feed, prompt):
    engine.ask(prompt=prompt)
    first = feed.stored(prompt[: 2 * BLOCK])
    own = engine.pick(
        vllm={
            "lora_name": None,
            "extra_keys": [None, None],
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
        },
        sglang={},
    )
    assert first == own | {
        "type": "BlockStored",
        "block_hashes": [INT, INT],
        "parent_block_hash": None,
        "token_ids": IDS,
        "block_size": BLOCK,
        "lora_id": None,
        "medium": "GPU",
    }
    lowest = engine.pick(vllm=0, sglang=-(2**63))
    assert all(lowest <= key < lowest + 2**64 for key in first["block_hashes"])
    longer = prompt + fresh_ids(BLOCK)
    engine.ask(prompt=longer)
    assert (
        feed.stored(longer[2 * BLOCK : 3 * BLOCK])["parent_block_hash"] == first["block_hashes"][1]
    )


def test_a_store_names_its_salt_and_its_adapter(engine, feed, prompt):
    engine.ask(prompt=prompt, cache_salt="pepper", model=engine.adapter_name)
    event = feed.stored(prompt[: 2 * BLOCK])
    expected = {"lora_name": ADAPTER} | engine.pick(
        vllm={"lora_id": 1, "extra_keys": [[ADAPTER, "pepper"], [ADAPTER]]},
        sglang={"lora_id": None, "cache_salt": "pepper"},
    )
    usual = {"type", "block_hashes", "parent_block_hash", "token_ids", "block_size", "medium"}
    usual |= {"group_idx", "kv_cache_spec_kind"}
    assert {key: value for key, value in event.items() if key not in usual} == expected


def test_an_adapters_blocks_have_other_hashes(engine, feed, prompt):
    engine.ask(prompt=prompt)
    base = feed.stored(prompt[: 2 * BLOCK])["block_hashes"]
    feed.first = len(feed.replay(0))
    engine.ask(prompt=prompt, model=engine.adapter_name)
    assert not set(base) & set(feed.stored(prompt[: 2 * BLOCK])["block_hashes"])


def test_evicted_blocks_are_removed_by_their_hashes(engine, feed, prompt):
    engine.ask(prompt=prompt)
    keys = set(feed.stored(prompt[: 2 * BLOCK])["block_hashes"])
    size = 16 * BLOCK
    for _ in range(engine.pick(vllm=VLLM_CACHE, sglang=SGLANG_POOL) // size + 1):
        engine.ask(prompt=fresh_ids(size), max_tokens=1)
    wait_until(
        lambda: keys <= {key for e in feed.events("BlockRemoved") for key in e["block_hashes"]}
    )
    own = engine.pick(vllm={"block_hashes": [INT], "group_idx": 0}, sglang={"block_hashes": IDS})
    assert feed.events("BlockRemoved") == list_of({"type": "BlockRemoved", "medium": "GPU"} | own)
    assert cached_tokens(engine.ask(prompt=prompt)) == 0


def test_a_flush_is_announced_by_the_next_request(engine, feed, prompt):
    engine.ask(prompt=prompt)
    flush(engine)
    assert cached_tokens(engine.ask(prompt=prompt)) == 0
    assert wait_until(lambda: feed.events("AllBlocksCleared")) == [{"type": "AllBlocksCleared"}]


def test_batches_are_numbered_from_0_and_replayed_as_they_were_published(engine, feed):
    subscriber = feed.socket(zmq.SUB)
    subscriber.subscribe(b"")
    subscriber.bind(feed.endpoint)  # An engine connects to any address that has no `*`.
    wait_until(lambda: engine.ask(prompt=fresh_ids(BLOCK + 1)) and subscriber.poll(100))
    topic, number, payload = published = subscriber.recv_multipart()
    assert (topic, len(number)) == (b"", 8)
    assert msgspec.msgpack.decode(payload) == [FLOAT, list_of(including({"type": STR})), 0]
    assert feed.replay(int.from_bytes(number))[0] == [b"", *published]
    numbers = [int.from_bytes(frames[2]) for frames in feed.replay(0)]
    assert numbers == list(range(len(numbers)))
    assert feed.replay(len(numbers) + 100) == []
