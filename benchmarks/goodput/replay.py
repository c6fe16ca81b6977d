"""Replays a workload over HTTP, on its own schedule whatever the router does.

A request's `max_tokens` is that of the workload's longest answer, so it tells a router nothing.
The answer ends at its own length all the same: after `min_tokens`, any word stops it.
"""

import asyncio
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from random import Random
from urllib.parse import urlsplit

import httptools
import msgspec

from benchmarks.goodput.outcomes import Result
from benchmarks.goodput.workloads import BLOCK_TOKENS, Request, Workload
from devengine.simulated import WORDS, prompt_ids
from proxy.routing.requests import Tier

_ANY_WORD = msgspec.Raw(msgspec.json.encode(prompt_ids("".join(f" {word}" for word in WORDS))))
_CONTEXT_MARGIN = 64  # For a chat's template, and for what engines keep free.
_LATER_TURN = [{"role": "assistant", "content": "A"}, {"role": "user", "content": "B"}]
_COMPLETION_TOKENS = re.compile(rb'"completion_tokens": ?(\d+)')
_CACHED_TOKENS = re.compile(rb'"cached_tokens": ?(\d+)')
_TAIL_BYTES = 1000  # Enough for a stream's usage, or for an error's message.


@dataclass(slots=True)
class _Reply:
    status: int = 0  # It stays 0 if the connection breaks.
    first_token: float = 0
    ended: float = 0
    body: list[bytes] = field(default_factory=list)


class _Connection(asyncio.Protocol):
    """It does next to nothing for a token, and looks at the answer once that is whole."""

    def __init__(self):
        self._parser = httptools.HttpResponseParser(self)
        self.data_received = self._parser.feed_data
        self._done: asyncio.Future | None = None

    def connection_made(self, transport):
        self.transport = transport

    def send(self, wire: bytes, reply: _Reply) -> asyncio.Future:
        self._reply, self._done = reply, asyncio.get_running_loop().create_future()
        self.transport.write(wire)
        return self._done

    def on_body(self, body: bytes):
        reply = self._reply
        reply.body.append(body)
        if not reply.first_token and b'"choices"' in body:
            reply.first_token = time.monotonic()

    def on_message_complete(self):
        self._reply.status, self._reply.ended = self._parser.get_status_code(), time.monotonic()
        if not self._parser.should_keep_alive():
            self.transport.close()
        self._finish()

    def connection_lost(self, error):
        self._finish()

    def _finish(self):
        if self._done and not self._done.done():
            self._done.set_result(None)


class Replay:
    """One run. Those with another `salt` have other prompts, and so miss what this one cached."""

    def __init__(
        self, workload: Workload, urls: list[str], salt: int = 0, keys: Mapping[str, str] = {}
    ):
        """`keys` has each tenant's."""
        self._keys = keys
        self.results: list[Result] = []
        self.lateness: list[float] = []  # Of each request's start, in seconds.
        self.failures: list[str] = []  # Neither answered in full, nor refused, nor given up on.
        self._workload = workload
        self._salt = salt
        self._random = Random(salt)
        self._idle: dict[str, list[_Connection]] = {url: [] for url in urls}
        turns = [turn for request in workload.requests for turn in _turns(request)]
        self._longest = max(turn.output for turn in turns)

    async def run(self):
        workload, targets = self._workload, self._workload.hardware.targets
        self._start = time.monotonic()
        tasks = []
        for request in workload.requests:
            await asyncio.sleep(self._start + request.at - time.monotonic())
            tasks.append(asyncio.create_task(self._converse(request)))
        # No answer that is unfinished by then can be good.
        end = self._start + workload.seconds + targets.ttft + targets.itl * self._longest
        # Batch work has no targets. It gets the time that it would take on one worker.
        batch = (each for each in workload.requests if each.share.tier is Tier.FLEX)
        end += sum(workload.hardware.work(each.tokens, each.output) for each in batch)
        await asyncio.wait(tasks, timeout=end - time.monotonic())
        for task in tasks:
            task.cancel()
        for error in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(error, Exception):
                raise error
        for connections in self._idle.values():
            for connection in connections:
                connection.transport.close()

    async def _converse(self, first: Request):
        due = self._start
        for request in _turns(first):
            due += request.at
            if due - self._start >= self._workload.seconds:
                return
            if request is not first:
                await asyncio.sleep(due - time.monotonic())
            self.results.append(result := Result(request, due - self._start, request is not first))
            if not await self._ask(result, due):
                return
            due = time.monotonic()

    async def _ask(self, result: Result, due: float) -> bool:
        """Whether the request was answered."""
        url = self._random.choice(list(self._idle))
        wire, reply = self._wire(result, url), _Reply()
        sent = time.monotonic()
        self.lateness.append(max(0, sent - due))
        connection = await self._connection(url)
        try:
            await connection.send(wire, reply)
        except asyncio.CancelledError:
            connection.transport.close()
            raise
        finally:
            if reply.first_token:
                result.ttft = reply.first_token - sent
        self._idle[url].append(connection)
        if reply.status == 429:
            result.refused_after = reply.ended - sent
            return False
        tail, output = b"".join(reply.body)[-_TAIL_BYTES:], result.request.output
        if reply.status != 200 or _last(_COMPLETION_TOKENS, tail) != output:
            self.failures.append(f"{reply.status} {tail[-300:]!r}")
            return False
        result.itl = (reply.ended - reply.first_token) / (output - 1) if output > 1 else 0
        result.cached = _last(_CACHED_TOKENS, tail)
        return True

    async def _connection(self, url: str) -> _Connection:
        idle, address = self._idle[url], urlsplit(url)
        while idle:
            if not (connection := idle.pop()).transport.is_closing():
                return connection
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(_Connection, address.hostname, address.port))[1]

    def _wire(self, result: Result, url: str) -> bytes:
        request = result.request
        if not request.stream:
            raise ValueError("Only a stream tells the time of its first token")
        room = self._workload.hardware.kv_tokens - request.tokens - _CONTEXT_MARGIN
        fields = {
            "model": "simulated",
            "max_tokens": max(request.output, min(self._longest, room)),
            "min_tokens": request.output - 1,
            "stop_token_ids": _ANY_WORD,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if request.share.tier is not Tier.DEFAULT:
            fields["service_tier"] = request.share.tier.name.lower()
        shared = "".join(_block(self._salt, block) for block in request.blocks)
        text = shared + _words(self._random, request.tokens - BLOCK_TOKENS * len(request.blocks))
        if is_chat := bool(request.then or result.is_later_turn):
            # A router knows a running conversation by the assistant's message in it.
            rest = _LATER_TURN if result.is_later_turn else []
            fields["messages"] = [{"role": "user", "content": text}, *rest]
        else:
            fields["prompt"] = text
        body, host = msgspec.json.encode(fields), urlsplit(url).netloc.encode()
        key = self._keys.get(request.share.tenant, "").encode()
        return (
            b"POST /v1/%bcompletions HTTP/1.1\r\nhost: %b\r\ncontent-type: application/json\r\n"
            b"authorization: Bearer %b\r\ncontent-length: %d\r\n\r\n%b"
            % (b"chat/" * is_chat, host, key, len(body), body)
        )


def _turns(request: Request | None) -> Iterator[Request]:
    while request:
        yield request
        request = request.then


def _last(pattern: re.Pattern, text: bytes) -> int:
    return int([0, *pattern.findall(text)][-1])


@cache
def _block(salt: int, block: int) -> str:
    return _words(Random(f"{salt} {block}"), BLOCK_TOKENS)


def _words(random: Random, count: int) -> str:
    """Each is one token to the simulated model, which has one for each value of a byte."""
    return " ".join(["", *map(WORDS.__getitem__, random.randbytes(count))])
