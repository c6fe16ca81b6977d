"""Asking a server for its health, over one connection that is kept open.

`Prober.ask` sends `GET /health` and turns the reply, or the lack of one, into a `Finding`. Between
probes, `Prober.rest` watches the idle connection. The kernel closes a killed server's connections
at once, so a hang-up brings the next probe forward, and that probe finds the port refused.
"""

import asyncio
import errno
from typing import Self
from urllib.parse import urlsplit

from controlplane.health.rules import NO_REPLY, Finding, ProbeResult
from controlplane.net.causes import root_cause
from controlplane.net.connection import HttpConnection
from controlplane.net.urls import host_and_port

# The pause between a hang-up and the next probe. It lets a dying process close its listener too,
# and limits the rate of probes to a server that always hangs up.
_AFTER_HANG_UP = 0.2

_MAX_REPLY_BYTES = 2**20  # A health reply is a few bytes. An endless one is cut here.

# These errors mean that this process is short of resources. They say nothing about the server.
OUR_FAULT = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Prober:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.finding = Finding(ProbeResult.UNASKED)  # What the latest probe found.
        parts = urlsplit(url)
        self._host, self._port = host_and_port(url)
        self._tls = parts.scheme == "https"
        login = f"authorization: Bearer {api_key}\r\n" if api_key else ""
        self._request = f"GET /health HTTP/1.1\r\nhost: {parts.netloc}\r\n{login}\r\n".encode()
        self._connection: _ProbeConnection | None = None

    async def ask(self, timeout: float) -> ProbeResult:
        try:
            async with asyncio.timeout(timeout):
                self.finding = _meaning_of_reply(await self._status())
        except (OSError, UnicodeError) as error:
            self.finding = (
                Finding(ProbeResult.SILENT) if self._connection else _meaning_of_error(error)
            )
            self.close()
        return self.finding.result

    async def rest(self, seconds: float) -> None:
        """Wait for the next probe, which is due early if the server hangs up."""
        if self._connection is None or not self._connection.keep_alive:
            await asyncio.sleep(seconds)
        elif await self._connection.closes_within(seconds):
            await asyncio.sleep(min(seconds, _AFTER_HANG_UP))

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _status(self) -> int | None:
        kept = self._connection
        # A server may close an idle connection just as we use it, so that is no sign of failure.
        if kept and kept.keep_alive and (status := await kept.probe(self._request)):
            return status
        self.close()
        connection = _ProbeConnection()
        await connection.dial(self._host, self._port, tls=self._tls)
        self._connection = connection
        return await connection.probe(self._request)


class _ProbeConnection(HttpConnection):
    def __init__(self) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._latest_status: int | None = None  # Unlike `status`, this may be a 1xx.
        self._waiter: asyncio.Future[None] | None = None

    async def probe(self, request: bytes) -> int | None:
        """The reply's status, or None if the connection ended without one."""
        self.expect_response()
        self._latest_status = None
        if self.is_open:
            self._waiter = self._loop.create_future()
            self.transport.write(request)
            await self._waiter
        return self._latest_status

    async def closes_within(self, seconds: float) -> bool:
        if self.is_open:
            self._waiter = self._loop.create_future()
            timer = self._loop.call_later(seconds, self._wake)
            await self._waiter
            timer.cancel()
        return not self.is_open

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.received_bytes > _MAX_REPLY_BYTES:
            self.close()

    def head_received(self, status: int) -> None:
        self._latest_status = status
        if status < 200:  # An interim response is enough to show that the server is alive.
            self._wake()

    def response_ended(self) -> None:
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


def _meaning_of_reply(status: int | None) -> Finding:
    if status is None:
        return NO_REPLY
    # A server that has no such route, or wants another key, has still shown that it is alive.
    return Finding(ProbeResult.WELL if status < 500 or status == 501 else ProbeResult.UNWELL)


def _meaning_of_error(error: Exception) -> Finding:
    """What a failure to connect says about the server."""
    # For a name with several addresses, asyncio joins the errors into one that has only their text.
    if isinstance(error, ConnectionRefusedError) or f"[Errno {errno.ECONNREFUSED}]" in str(error):
        return Finding(ProbeResult.REFUSED)
    ours = getattr(error, "errno", None) in OUR_FAULT
    return Finding(ProbeResult.UNASKED if ours else ProbeResult.UNREACHABLE, root_cause(error))
