"""Damaged and hostile input to the readers of feeds and KV events."""

import asyncio
import json
import math
import random
from contextlib import suppress

import msgspec
import pytest

from controlplane.capabilities import Engine
from controlplane.feeds import Feed, follow, load, wire
from controlplane.feeds.cache import MAX_RANKS, CacheChanges, RankChanges, unpack_keys
from controlplane.feeds.load import Claim, LoadReport, Pace, RankLoad, Routed, WorkerLoad
from controlplane.kv_events import CacheRelay, batches
from controlplane.kv_events.events import MalformedEvent, Stored, Unreadable
from controlplane.kv_events.trtllm import EventDecoder
from controlplane.tasks import alongside
from controlplane.workers import Replica
from tests.controlplane.feeds.readers import CacheCopy, held, serving
from tests.harness import eventually

MUTANTS = 3000

CHANGES = CacheChanges(16, [RankChanges(0, True, bytes(8), bytes(16))])
REPORT = LoadReport(
    revision=3,
    workers={"w": WorkerLoad(1, 2, [RankLoad(1, 2, 3, 4, 5, 6, Pace(1, 1.5, 1.5, 1.5, 1.5))])},
    routed=[Routed("w", 0, bytes(16))],
    claims=[Claim("m", 1, 1.5, 1.5, "w@0", {"w@0": 3}, 4, 5)],
)


def mutants(original: bytes):
    """Copies with up to three bytes overwritten, inserted or removed."""
    dice = random.Random(1)
    for _ in range(MUTANTS):
        data = bytearray(original)
        for _ in range(dice.randint(1, 3)):
            start = dice.randrange(len(data))
            removed, added = dice.choice([(1, 1), (1, 1), (0, 1), (1, 0)])
            data[start : start + removed] = dice.randbytes(added)
        yield bytes(data)


def decode(kind, body: bytes):
    frame = wire.encode_frame(wire.Snapshot(wire.VERSION, 0, msgspec.Raw(body)))
    return next(wire.FeedDecoder(kind).decode(frame))


def survivors(body):
    found = []
    for mutant in mutants(msgspec.msgpack.encode(body)):
        with suppress(wire.FeedBroken):
            found.append(decode(type(body), mutant))
    assert 0 < len(found) < MUTANTS
    return found


def relay_and_copy():
    relay, copy = CacheRelay(), CacheCopy()
    relay.feed.publish = copy.apply
    return relay, copy


def test_a_damaged_cache_frame_breaks_the_feed_or_can_be_applied():
    for changes in survivors(CHANGES):
        assert changes.block_tokens >= 0
        for rank in changes.ranks:
            assert 8 * len(unpack_keys(rank.stored)) == len(rank.stored)


def test_a_damaged_load_report_breaks_the_feed_or_has_usable_figures():
    for report in survivors(REPORT):
        paces = (rank.pace for worker in report.workers.values() for rank in worker.ranks)
        figures = [x for pace in paces if pace for x in msgspec.structs.astuple(pace)]
        figures += [x for claim in report.claims for x in (claim.due_in, claim.age)]
        assert all(math.isfinite(figure * figure) for figure in figures)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (CacheChanges, {"block_tokens": -1}),
        (CacheChanges, {"ranks": [{"rank": 0, "stored": bytes(9)}]}),
        (CacheChanges, {"ranks": [{"rank": 0}] * (MAX_RANKS + 1)}),
        (LoadReport, {"revision": 0, "routed": [["w", 0, bytes(7)]]}),
        (LoadReport, {"revision": 0, "workers": {"w": [0, 0, [[]] * (MAX_RANKS + 1)]}}),
        (LoadReport, {"revision": 0, "workers": {"w": [0, 0, [[0] * 6 + [[1, math.nan]]]]}}),
        (LoadReport, {"revision": 0, "claims": [["m", 1, math.inf, 0, "w@0", {}, 0, 0]]}),
    ],
)
def test_a_body_that_would_harm_its_reader_breaks_the_feed(kind, body):
    with pytest.raises(wire.FeedBroken, match="malformed"):
        decode(kind, msgspec.msgpack.encode(body))


@pytest.mark.parametrize(
    ("limit", "complaint"),
    [("MAX_REPORT_BYTES", "over the limit of 50"), ("MAX_WORKERS", "more than 50 workers")],
)
async def test_a_replica_that_reports_too_much_is_not_held(monkeypatch, caplog, limit, complaint):
    monkeypatch.setattr(load, limit, 50)
    monkeypatch.setattr(load, "LOAD_FEED_PATH", "")
    caplog.set_level("DEBUG", "controlplane.feeds")
    feed = Feed(lambda: LoadReport(0, {str(number): WorkerLoad() for number in range(51)}))
    async with serving(feed) as url, load.ClusterLoad(None) as cluster:
        cluster.follow([Replica(id="p", url=url, admin_url=url)])
        await eventually(lambda: complaint in caplog.text and not cluster.reports)


async def test_headers_without_end_count_as_silence(monkeypatch, caplog):
    monkeypatch.setattr(wire, "SILENCE_LIMIT", 0.1)

    async def ramble(_reader, writer):
        writer.write(b"HTTP/1.1 200 OK\r\n")
        while not writer.is_closing():
            writer.write(b"more: headers\r\n")
            await asyncio.sleep(0.01)

    async with await asyncio.start_server(ramble, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
        async with alongside(follow(url, CacheChanges, CacheCopy(), secret=None)):
            await eventually(lambda: "silent for 0.1 s" in caplog.text)


async def test_damaged_batches_leave_a_reader_with_just_what_the_mirror_holds():
    stored = ["BlockStored", [1, 2], None, list(range(32)), 16, None, "GPU"]
    extended = ["BlockStored", [3], 2, list(range(16)), 16, None, "CPU"]
    payload = msgspec.msgpack.encode([0.0, [stored, extended, ["BlockRemoved", [1], "GPU"]]])
    relay, copy = relay_and_copy()
    for number, mutant in enumerate(mutants(payload)):
        with suppress(MalformedEvent):
            relay.receive(0, number, batches.decode_batch(mutant, Engine.VLLM))
        assert held(relay) == copy.ranks[0]
    assert relay.stats.events and not copy.broken_promises


async def test_damaged_trtllm_replies_leave_a_reader_with_just_what_the_mirror_holds():
    blocks = [{"block_hash": n, "tokens": [{"token_id": n}] * 8} for n in (1, 2)]
    events = [{"type": "stored", "blocks": blocks}, {"type": "removed", "block_hashes": [3]}]
    reply = json.dumps([{"event_id": n, "data": data} for n, data in enumerate(events)])
    relay, copy = relay_and_copy()
    for mutant in mutants(reply.encode()):
        with suppress(msgspec.DecodeError):  # Not JSON at all, which costs the whole reply.
            EventDecoder(relay).decode(mutant)
        assert held(relay) == copy.ranks[0]
    assert relay.stats.events and not copy.broken_promises


def test_a_batch_that_would_fill_memory_is_malformed():
    events = [[]] * (batches.MAX_EVENTS + 1)
    with pytest.raises(MalformedEvent):
        batches.decode_batch(msgspec.msgpack.encode([0.0, events]), Engine.VLLM)


def test_an_event_that_would_fill_memory_is_not_read():
    payload = msgspec.msgpack.encode([0.0, [[bytes(8 << 20)]]])
    [event] = batches.decode_batch(payload, Engine.VLLM)
    assert isinstance(event, Unreadable)


async def test_a_rank_with_another_block_size_than_the_feeds_claims_nothing():
    relay, copy = relay_and_copy()
    for rank, size in enumerate([32, 16]):
        relay.receive(rank, 0, [Stored(None, [1], bytes(4 * size), size)])
        relay.snapshot()
    assert (copy.block_tokens, len(copy.ranks[0]), copy.ranks[1]) == (32, 1, set())
    assert held(relay, 1) == set()
