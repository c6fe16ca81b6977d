import asyncio
import itertools
import json
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec
import pytest
import zmq
import zmq.asyncio

from controlplane.capabilities import Engine
from controlplane.detection import EventSource
from controlplane.kv_events import CacheRelay, subscriber
from controlplane.net.urls import authority
from controlplane.tasks import alongside
from tests.controlplane.feeds.readers import held, keys_of
from tests.harness import eventually, free_port


class Publisher:
    """An engine's two sockets. Batch n stores one block that is filled with a given token."""

    def __init__(self, context, *, topic_in_replay):
        self.stream, self.replay = context.socket(zmq.XPUB), context.socket(zmq.ROUTER)
        self.history = {}
        self._topic = [b"kv"] * topic_in_replay

    async def send(self, number, token, *, lost=False):
        event = ["BlockStored", [token], None, [token] * 16, 16, None, "GPU"]
        self.history[number] = msgspec.msgpack.encode([0.0, [event], 0])
        if not lost:
            await self.stream.send_multipart([b"kv", number.to_bytes(8), self.history[number]])

    async def answer_replays(self):
        while True:
            peer, _, start = await self.replay.recv_multipart()
            for reply in self.replies(int.from_bytes(start)):
                await self.replay.send_multipart([peer, *reply])

    def replies(self, start, history=None):
        kept = (history or self.history).items()
        wanted = [(n.to_bytes(8), batch) for n, batch in kept if n >= start]
        return [[b"", *self._topic, *batch] for batch in [*wanted, (b"\xff" * 8, b"")]]


@asynccontextmanager
async def subscribed(*, replay=True, host="127.0.0.1", dials=False, old=False, before=None):
    port, replay_port, relay = free_port(), free_port(), CacheRelay()
    with zmq.asyncio.Context() as prefill:
        prefill.linger, prefill.ipv6 = 0, ":" in host
        engine = Publisher(prefill, topic_in_replay=not old)
        (engine.stream.connect if dials else engine.stream.bind)(f"tcp://{authority(host, port)}")
        engine.replay.bind(f"tcp://{authority(host, replay_port)}")
        if before:
            await before(engine)
        endpoint = f"tcp://{authority(host if dials else '*', port)}"
        source = EventSource(0, endpoint, f"tcp://*:{replay_port}" if replay else None)
        reading = subscriber.read_zmq_events((source,), Engine.VLLM, host, relay)
        async with alongside(reading, engine.answer_replays()):
            await engine.stream.recv()  # The subscription.
            yield engine, relay


async def comes_to_hold(relay, *tokens):
    await eventually(lambda: held(relay) == set().union(*(keys_of([t] * 16) for t in tokens)))


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
@pytest.mark.parametrize("dials", [False, True])
async def test_events_arrive_whether_the_engine_binds_or_dials(host, dials):
    async with subscribed(host=host, dials=dials, replay=False) as (engine, relay):
        await engine.send(0, 10)
        await comes_to_hold(relay, 10)


@pytest.mark.parametrize("old", [False, True])
async def test_replay_fills_in_a_late_start_and_a_gap(old):
    async with subscribed(old=old, before=lambda engine: engine.send(0, 10)) as (engine, relay):
        await comes_to_hold(relay, 10)
        await engine.send(1, 11, lost=True)
        await engine.send(2, 12)
        await engine.send(3, 13)
        await comes_to_hold(relay, 10, 11, 12, 13)
        assert (relay.stats.events, relay.stats.gaps, relay.stats.restarts) == (4, 0, 0)


async def test_a_lost_last_batch_is_found_while_the_engine_is_idle(monkeypatch):
    monkeypatch.setattr(subscriber, "IDLE_REPLAY", 0.05)
    async with subscribed() as (engine, relay):
        await engine.send(0, 10)
        await comes_to_hold(relay, 10)
        await engine.send(1, 11, lost=True)
        await comes_to_hold(relay, 10, 11)


async def test_a_gap_that_replay_cannot_fill_is_counted():
    async with subscribed() as (engine, relay):
        await engine.send(0, 10)
        await engine.stream.send_multipart([b"kv", (1).to_bytes(8), b"not msgpack"])
        await engine.stream.send(b"one frame")
        await engine.send(2, 12)
        await comes_to_hold(relay, 12)
        assert relay.stats.gaps == 1


async def test_numbering_that_restarts_empties_the_cache():
    async with subscribed() as (engine, relay):
        for number in range(3):
            await engine.send(number, 10 + number)
        await comes_to_hold(relay, 10, 11, 12)
        engine.history.clear()
        await engine.send(0, 20, lost=True)
        await engine.send(1, 21)
        await comes_to_hold(relay, 20, 21)
        assert (relay.stats.gaps, relay.stats.restarts) == (0, 1)


async def replay_three(engine):
    for number in range(3):
        await engine.send(number, 10 + number, lost=True)


@pytest.mark.parametrize("lost", [0, 2, 3, 4])
async def test_a_restart_before_the_first_live_batch_leaves_nothing_stale(monkeypatch, lost):
    monkeypatch.setattr(subscriber, "IDLE_REPLAY", 600)
    async with subscribed(before=replay_three) as (engine, relay):
        await comes_to_hold(relay, 10, 11, 12)
        engine.history.clear()
        for number in range(6):
            await engine.send(number, 20 + number, lost=number < lost)
        await comes_to_hold(relay, *range(20, 26))
        assert (relay.stats.gaps, relay.stats.restarts) == (0, 1)


async def test_batches_that_were_queued_before_a_restart_are_not_taken_for_the_new_runs(
    monkeypatch,
):
    monkeypatch.setattr(subscriber, "IDLE_REPLAY", 600)
    async with subscribed(before=replay_three) as (engine, relay):
        await comes_to_hold(relay, 10, 11, 12)
        engine.history.clear()
        for number in range(4):
            await engine.send(number, 20 + number, lost=True)
        new_run = dict(engine.history)
        engine.history = {}
        replies = engine.replies
        engine.replies = lambda start: replies(start, new_run)

        for number in (3, 4, 5):  # Still on their way when replay shows the restart.
            await engine.send(number, 10 + number)
            await comes_to_hold(relay, 20, 21, 22, 23)
        engine.history = new_run
        await engine.send(4, 24)

        await comes_to_hold(relay, 20, 21, 22, 23, 24)
        assert (relay.stats.gaps, relay.stats.restarts) == (0, 1)


async def test_where_replay_has_gone_silent_a_restart_shows_in_the_batches(monkeypatch):
    monkeypatch.setattr(subscriber, "REPLAY_SILENCE", 0.3)
    monkeypatch.setattr(subscriber, "IDLE_REPLAY", 0.3)
    async with subscribed(before=replay_three) as (engine, relay):
        await comes_to_hold(relay, 10, 11, 12)
        engine.replies = lambda _start: []
        await engine.send(0, 20)
        await comes_to_hold(relay, 20)


async def test_a_reply_recorded_from_vllm_is_read():
    recorded = json.loads((Path(__file__).parent / "data/kv-replay.json").read_text())
    messages = recorded["exchanges"][0]["reply_messages_hex"]

    async def use_recording(engine):
        engine.replies = lambda _: [list(map(bytes.fromhex, message)) for message in messages]

    async with subscribed(before=use_recording) as (_, relay):
        await eventually(lambda: relay.expected(0) == 8)
        assert relay.stats.events == 1


@pytest.mark.parametrize("dials", [False, True])
async def test_events_go_on_after_a_batch_that_is_too_large(monkeypatch, dials):
    monkeypatch.setattr(subscriber, "MAX_BATCH_BYTES", 1000)
    monkeypatch.setattr(subscriber, "IDLE_REPLAY", 0.05)
    async with subscribed(replay=False, dials=dials) as (engine, relay):
        await engine.send(0, 10)
        await comes_to_hold(relay, 10)
        await engine.stream.send_multipart([b"kv", (1).to_bytes(8), bytes(1001)])
        numbers = itertools.count(2)
        async with asyncio.timeout(10):
            while not relay.stats.gaps:
                await engine.send(next(numbers), 12)
                await asyncio.sleep(0.02)
        await comes_to_hold(relay, 12)
