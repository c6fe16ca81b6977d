import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from controlplane.kv_events import CacheRelay, read_trtllm_events, trtllm
from controlplane.net.serving import bind, control_client, http_url, serve
from controlplane.tasks import alongside
from tests.controlplane.feeds.readers import following_cache, held, keys_of
from tests.harness import eventually

TOKENS = list(range(96))
CREATED = {"type": "created", "num_blocks_per_cache_level": [2048, 0]}


def stored(tokens, first_hash=1, parent=None):
    blocks = [
        {
            "block_hash": first_hash + start // 32,
            "tokens": [{"token_id": token} for token in tokens[start : start + 32]],
        }
        for start in range(0, len(tokens), 32)
    ]
    return {"type": "stored", "parent_hash": parent, "blocks": blocks}


def numbered(*events, start=0, **fields):
    return [{"event_id": n, "data": data} | fields for n, data in enumerate(events, start)]


def relay_of(messages, block_tokens=None):
    relay = CacheRelay()
    trtllm.EventDecoder(relay, block_tokens).decode(json.dumps(messages).encode())
    return relay


@pytest.mark.parametrize("block_tokens", [32, None])
async def test_partial_blocks_count_for_nothing(block_tokens):
    events = CREATED, stored([7] * 16, 90), stored([8] * 21, 91), stored(TOKENS[:70])
    relay = relay_of(numbered(*events, stored([9] * 16, 92)), block_tokens)
    assert relay.snapshot().block_tokens == 32
    assert held(relay) == keys_of(TOKENS[:64], 32)


async def test_an_offloaded_block_stays_and_a_removed_one_takes_its_descendants():
    diff = {"type": "event_diff", "old_value": 0, "new_value": 1}
    updated = {"type": "updated", "block_hash": 1, "cache_level": diff, "priority": None}
    relay = relay_of(numbered(stored(TOKENS), updated, {"type": "removed", "block_hashes": [2]}))
    assert held(relay) == keys_of(TOKENS[:32], 32)
    assert relay.stats.gaps == 0


async def test_ranks_and_windows_are_kept_apart():
    removed = {"type": "removed", "block_hashes": [1]}
    relay = relay_of(
        numbered(stored(TOKENS), attention_dp_rank=0, window_size=4096)
        + numbered(stored(TOKENS), removed, attention_dp_rank=1, window_size=4096)
        + numbered(stored(TOKENS), removed, start=1, attention_dp_rank=0, window_size=128)
    )
    assert (held(relay, 0), held(relay, 1)) == (keys_of(TOKENS, 32), set())
    assert (relay.stats.gaps, relay.stats.restarts) == (0, 0)


async def test_a_restarted_worker_holds_nothing():
    relay = relay_of(numbered(CREATED, stored(TOKENS)) + numbered(CREATED))
    assert (held(relay), relay.stats.restarts) == (set(), 1)


async def test_a_malformed_event_is_a_gap_and_spares_its_neighbours():
    relay = relay_of(numbered(stored([5] * 32, 9), stored([-1] * 32), stored(TOKENS)))
    assert (held(relay), relay.stats.gaps) == (keys_of(TOKENS, 32), 1)


class OldWorker:
    """Has no /server_info, and stalls when it is polled with no events waiting."""

    def __init__(self):
        self.waiting = numbered(CREATED)
        self.stalls = 0
        self.finished = asyncio.Queue()
        self.asked_for_traffic = 0

    async def events(self, _):
        if not self.waiting:
            self.stalls += 1
            await asyncio.sleep(2 * trtllm.BLOCKED)
        reply, self.waiting = self.waiting, []
        return JSONResponse(reply)

    async def request_finished(self):
        self.asked_for_traffic += 1
        await self.finished.get()


@asynccontextmanager
async def polled(worker, *, followed=True):
    """`followed` is whether a proxy reads the feed, as one does whose policy reads caches."""
    sock, relay = bind("127.0.0.1", 0), CacheRelay()
    url = worker.url = http_url(*sock.getsockname())

    async def feed(_):
        return relay.feed.response()

    routes = [
        Route("/kv_cache_events", worker.events, methods=["POST"]),
        Route("/feed", feed),
    ]
    app = Starlette(routes=routes)
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(control_client(None))
        await stack.enter_async_context(alongside(serve(app, sock, secret=None)))
        if followed:
            await stack.enter_async_context(following_cache(url + "/feed"))
            await eventually(lambda: relay.feed.has_readers)
        reading = read_trtllm_events(client, url, relay, worker.request_finished)
        await stack.enter_async_context(alongside(reading))
        worker.finished.put_nowait(None)
        yield relay


async def test_an_older_worker_is_polled_when_a_request_ends_and_never_while_idle():
    worker = OldWorker()
    async with polled(worker) as relay:
        for turn in range(1, 4):
            await eventually(lambda turn=turn: worker.asked_for_traffic == turn + 1)
            worker.waiting = numbered(stored([turn] * 32, turn), start=turn)
            worker.finished.put_nowait(None)
            await eventually(lambda turn=turn: relay.blocks == turn)
        await eventually(lambda: worker.asked_for_traffic == 5)
    assert worker.stalls == 0


async def test_an_older_worker_is_not_polled_until_a_proxy_reads_its_cache():
    worker = OldWorker()
    async with polled(worker, followed=False) as relay:
        worker.finished.put_nowait(None)
        await eventually(lambda: worker.asked_for_traffic == 3)
        assert worker.waiting
        async with following_cache(worker.url + "/feed"):
            await eventually(lambda: relay.feed.has_readers)
            worker.finished.put_nowait(None)
            await eventually(lambda: not worker.waiting)


@pytest.mark.parametrize("ever_sent", [False, True])
async def test_a_stall_ends_the_polling_only_if_no_event_has_ever_come(
    monkeypatch, caplog, ever_sent
):
    monkeypatch.setattr(trtllm, "BLOCKED", 0.02)
    worker = OldWorker()
    worker.waiting = worker.waiting if ever_sent else []
    async with polled(worker):
        for _ in range(3):
            worker.finished.put_nowait(None)
        await eventually(lambda: worker.stalls > 1 or "event_buffer_max_size" in caplog.text)
    assert (worker.stalls > 1) is ever_sent


async def test_a_worker_without_events_is_asked_again_and_claims_nothing(monkeypatch):
    monkeypatch.setattr(trtllm, "IDLE_PAUSE", 0.01)
    worker = OldWorker()
    replies = [JSONResponse({"error": "off"}, 400), JSONResponse(None), JSONResponse([])]

    async def events(_):
        return replies.pop(0) if replies else JSONResponse([])

    worker.events = events
    async with polled(worker) as relay:
        await eventually(lambda: not replies)
        assert relay.snapshot().block_tokens == 0


async def test_a_reply_without_end_is_given_up_and_the_worker_is_asked_again(monkeypatch):
    monkeypatch.setattr(trtllm, "MAX_REPLY_BYTES", 10_000)
    monkeypatch.setattr(trtllm, "IDLE_PAUSE", 0.01)
    worker = OldWorker()

    async def endless():
        yield b" " * 10_001
        await asyncio.Future()

    replies = [StreamingResponse(endless()), JSONResponse(numbered(stored(TOKENS)))]

    async def events(_):
        return replies.pop(0) if replies else JSONResponse([])

    worker.events = events
    async with polled(worker) as relay:
        await eventually(lambda: relay.blocks == 3)
