"""Requests to workers, over connections that are kept open."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from urllib.parse import urlsplit

from controlplane.net.connection import HttpConnection
from devengine.server import IDLE_SECONDS

REUSE_SECONDS = IDLE_SECONDS - 1  # A worker must not be closing a connection as it is reused.


class WorkerFailed(Exception):
    pass


class _Connection(HttpConnection):
    idle_since = 0.0

    def send(self, wire: bytes, receive: Callable[[bytes], None]) -> asyncio.Future[None]:
        self._receive, self._ended = receive, asyncio.get_running_loop().create_future()
        self.expect_response()
        self.transport.write(wire)
        return self._ended

    def body_received(self, data: bytes):
        if self.status == 200:
            self._receive(data)
        else:
            self._fail(f"{self.status} {data[:300]!r}")

    def response_ended(self):
        if self.status != 200:
            self._fail(str(self.status))
        elif not self._ended.done():
            self._ended.set_result(None)

    def connection_lost(self, exc: Exception | None):
        super().connection_lost(exc)
        self._fail("the connection closed")

    def _fail(self, problem: str):
        if (ended := getattr(self, "_ended", None)) and not ended.done():
            ended.set_exception(WorkerFailed(problem))


class Legs:
    """It holds as many connections to a worker as it has ever had requests there at once."""

    def __init__(self):
        self._idle: defaultdict[str, list[_Connection]] = defaultdict(list)

    async def post(self, url: str, path: str, body: bytes, receive: Callable[[bytes], None]):
        """Returns when `receive` has had the whole answer. Cancelling it hangs up."""
        connection = await self._connection(url)
        wire = (
            b"POST %b HTTP/1.1\r\nhost: %b\r\ncontent-type: application/json\r\n"
            b"content-length: %d\r\n\r\n%b"
            % (path.encode(), urlsplit(url).netloc.encode(), len(body), body)
        )
        try:
            await connection.send(wire, receive)
        except BaseException:
            connection.close()
            raise
        connection.idle_since = time.monotonic()
        self._idle[url].append(connection)

    async def _connection(self, url: str) -> _Connection:
        while self._idle[url]:
            connection = self._idle[url].pop()
            if connection.is_open and time.monotonic() - connection.idle_since < REUSE_SECONDS:
                return connection
            connection.close()
        connection, address = _Connection(), urlsplit(url)
        await connection.dial(address.hostname, address.port, tls=False)
        return connection
