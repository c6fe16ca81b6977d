"""Forwards streamed requests to the workers that Dynamo chooses, and decides nothing itself.

Dynamo's frontend cannot call plain HTTP workers, so this does what it would. A prefill worker is
booked until its leg ends. A decode worker is booked once the hand-off is known: at once for SGLang,
and after the prefill for vLLM. The first token marks the prefill as complete, and the end of the
stream, or the client's leaving, releases the worker.

The time that the shim takes to parse and tokenize is counted, so that a benchmark can take it off
Dynamo's times.
"""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any
from urllib.parse import urlsplit

import msgspec

from benchmarks.dynamo.legs import Legs
from benchmarks.dynamo.plan import Member
from benchmarks.dynamo.pool import Booking, Pool, QueueFull
from devengine.server import Exchange, Response, json_response
from devengine.simulated import prompt_ids

PROBE_PERIOD = 0.05  # ZeroMQ drops what is published before a subscriber has joined.
_STREAM_ONLY = ("stream", "stream_options", "min_tokens")

Json = dict[str, Any]


class Counts(msgspec.Struct):
    requests: int = 0
    own_seconds: float = 0
    predicted_hits: int = 0  # In tokens.
    active: dict[str, int] = {}  # Each pool's requests, those of other replicas included.


class Shim:
    def __init__(self, pools: dict[str, Pool]):
        self._pools = pools
        self._first = pools.get("prefill") or pools["aggregated"]
        self._legs = Legs()
        self._counts = Counts()
        self._held = AsyncExitStack()

    async def handle(self, exchange: Exchange) -> Response | None:
        match exchange.path:
            case "/counts":
                self._counts.active = {n: pool.active_requests for n, pool in self._pools.items()}
                return json_response(self._counts)
            case "/hold":  # A booking with no request behind it, for other replicas to hear of.
                await self._held.aclose()
                for pool in self._pools.values():
                    await self._held.enter_async_context(pool.book(self._unseen_prompt()))
                return Response()
            case "/release":
                await self._held.aclose()
                return Response()
        try:
            return await self._forward(exchange)
        except QueueFull as error:
            return json_response({"error": {"message": str(error)}}, 429)

    async def hear_every_worker(self):
        """Returns once Dynamo has learned of a prompt from each worker's own KV events."""

        async def hear(member: Member):
            while True:
                tokens = self._unseen_prompt()
                body = {"prompt": tokens, "max_tokens": 1, "stream": True}
                await self._serve("/v1/completions", body, tokens, member, lambda _: None)
                await asyncio.sleep(PROBE_PERIOD)
                if await self._first.cached_on(member, tokens):
                    return

        await asyncio.gather(*map(hear, self._first.members))

    def _unseen_prompt(self) -> list[int]:
        return random.choices(range(3, 259), k=self._first.limits.block_size + 1)

    async def _forward(self, exchange: Exchange):
        started = time.perf_counter()
        body = msgspec.json.decode(exchange.body)
        tokens = prompt_ids(body.get("messages") or body["prompt"])
        self._counts.own_seconds += time.perf_counter() - started
        self._counts.requests += 1

        def relay(data: bytes):
            if not exchange.streaming:
                exchange.start_stream("text/event-stream")
            exchange.connection.write(b"%x\r\n%b\r\n" % (len(data), data))

        async with AsyncExitStack() as booked:
            booking = await booked.enter_async_context(self._first.book(tokens))
            self._counts.predicted_hits += booking.predicted_hits
            if "decode" in self._pools:
                await self._hand_off(exchange.path, body, tokens, booking.member, relay, booked)
            else:
                await self._stream(self._first, booking, exchange.path, body, relay)

    async def _serve(self, path: str, body: Json, tokens: list[int], member: Member, relay):
        """Has `member` prefill a prompt of which Dynamo's first pool is told nothing."""
        if "decode" in self._pools:
            await self._hand_off(path, body, tokens, member, relay, AsyncExitStack())
        else:
            await self._legs.post(member.url, path, msgspec.json.encode(body), relay)

    async def _hand_off(
        self,
        path: str,
        body: Json,
        tokens: list[int],
        member: Member,
        relay: Callable[[bytes], None],
        booked: AsyncExitStack,
    ):
        """`booked` holds the prefill worker's booking, and is closed when that leg ends."""

        async def prefill(fields: Json) -> bytes:
            leg = {name: value for name, value in body.items() if name not in _STREAM_ONLY}
            wire, pieces = msgspec.json.encode(leg | fields | {"max_tokens": 1}), []
            await self._legs.post(member.url, path, wire, pieces.append)
            return b"".join(pieces)

        async def decode(fields: Json):
            pool = self._pools["decode"]
            async with pool.book(tokens) as booking:
                await self._stream(pool, booking, path, body | fields, relay)

        async with asyncio.TaskGroup() as tasks:
            if member.bootstrap_port:
                room = {
                    "bootstrap_host": urlsplit(member.url).hostname,
                    "bootstrap_port": member.bootstrap_port,
                    "bootstrap_room": random.getrandbits(63),
                }
                tasks.create_task(decode(room))
                await prefill(room)
            else:
                reply = await prefill({"kv_transfer_params": {"do_remote_decode": True}})
                ticket = msgspec.json.decode(reply)["kv_transfer_params"]
                tasks.create_task(decode({"kv_transfer_params": ticket}))
            await booked.aclose()

    async def _stream(
        self, pool: Pool, booking: Booking, path: str, body: Json, relay: Callable[[bytes], None]
    ):
        begun, events, block = asyncio.Event(), 0, pool.limits.block_size

        def receive(data: bytes):
            nonlocal events
            relay(data)
            before, events = events, events + data.count(b'"choices"')
            if events:
                begun.set()
            for _ in range(events // block - before // block if pool.counts_output else 0):
                pool.service.add_output_block(booking.id)

        async def report_first_token():
            await begun.wait()
            await pool.service.prefill_complete(booking.id)

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(report_first_token())
            await self._legs.post(booking.member.url, path, msgspec.json.encode(body), receive)
            begun.set()  # An answer may end without a token.
