"""A load generator that costs less than the routers do. It checks the answers afterwards."""

import asyncio
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import httptools

from benchmarks.overhead.answers import said_in
from benchmarks.overhead.requests import Request

RUN_TIMEOUT = 120.0  # Runs take seconds, so a router that needs longer has hung.
MAX_CONNECTIONS = 500  # Of an open loop, whose router might otherwise fall behind without bound.


class WrongAnswer(Exception):
    pass


@dataclass(slots=True)
class Exchange:
    request: Request
    sent: float
    first_byte: float = 0.0  # Of the body.
    status: int = 0
    body: list[bytes] = field(default_factory=list)

    def check(self) -> None:
        body = b"".join(self.body)
        if self.status != 200 or said_in(body) != self.request.expected:
            raise WrongAnswer(f"expected {self.request.expected!r}, got {self.status} {body!r}")


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._done: asyncio.Future[Exchange] | None = None

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def send(self, request: Request) -> asyncio.Future[Exchange]:
        self._exchange = Exchange(request, time.perf_counter())
        self._done = asyncio.get_running_loop().create_future()
        self.transport.write(request.wire)
        return self._done

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        if not self._exchange.body:
            self._exchange.first_byte = time.perf_counter()
        self._exchange.body.append(body)

    def on_message_complete(self) -> None:
        assert self._done
        self._exchange.status = self._parser.get_status_code()
        self._done.set_result(self._exchange)

    def connection_lost(self, error: Exception | None) -> None:
        if self._done and not self._done.done():
            self._done.set_exception(WrongAnswer(f"the connection closed mid-answer: {error}"))


class Client:
    """Keep-alive connections to one server, for the length of a `with` block."""

    def __init__(self, url: str) -> None:
        self._address = urlsplit(url)
        self._idle: list[_Connection] = []
        self._slots = asyncio.Semaphore(MAX_CONNECTIONS)
        self.exchanges: list[Exchange] = []

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        for connection in self._idle:
            connection.transport.close()
        for exchange in self.exchanges:
            exchange.check()

    async def closed_loop(self, requests: Sequence[Request], concurrency: int) -> None:
        """Keep `concurrency` requests open until all are answered."""
        waiting = iter(requests)

        async def user() -> None:
            for request in waiting:
                await self._send(request)

        async with asyncio.timeout(RUN_TIMEOUT):
            await asyncio.gather(*(user() for _ in range(concurrency)))

    async def open_loop(self, requests: Sequence[Request], rate: float) -> list[Exchange]:
        """Send at random moments, `rate` a second, whether or not answers keep up."""
        arrivals = random.Random(0)
        due = time.perf_counter()
        sending = []
        async with asyncio.timeout(RUN_TIMEOUT):
            for request in requests:
                due += arrivals.expovariate(rate)
                await asyncio.sleep(due - time.perf_counter())
                sending.append(asyncio.create_task(self._send(request)))
            return await asyncio.gather(*sending)

    async def _send(self, request: Request) -> Exchange:
        async with self._slots:
            connection = await self._connection()
            exchange = await connection.send(request)
        self._idle.append(connection)
        self.exchanges.append(exchange)
        return exchange

    async def _connection(self) -> _Connection:
        while self._idle:
            if not (connection := self._idle.pop()).transport.is_closing():
                return connection
        loop = asyncio.get_running_loop()
        host, port = self._address.hostname, self._address.port
        return (await loop.create_connection(_Connection, host, port))[1]
