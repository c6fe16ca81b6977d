"""Asking a server for its health, over one connection that is kept open.

This is not httpx because a monitor asks a thousand servers: httpx's pool takes time quadratic in
its connections, and cannot tell us that an idle one has closed, which is how a kill first shows.
"""

import asyncio
import errno
from typing import Self, cast
from urllib.parse import urlsplit

import httptools

from controlplane.health.rules import NO_REPLY, Finding, ProbeResult
from controlplane.net.causes import root_cause
from controlplane.net.serving import tls_context
from controlplane.net.urls import host_and_port

# Lets a dying process close its listener too, and bounds the rate for servers that always hang up.
_AFTER_HANG_UP = 0.2

_MAX_REPLY_BYTES = 2**20  # A health reply is a few bytes. An endless one is cut here.

# These say that we have run short, and nothing about the server.
OUR_FAULT = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Prober:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.finding = Finding(ProbeResult.UNASKED)  # Of the latest probe.
        parts = urlsplit(url)
        self._host, self._port = host_and_port(url)
        self._tls = tls_context() if parts.scheme == "https" else None
        login = f"authorization: Bearer {api_key}\r\n" if api_key else ""
        self._request = f"GET /health HTTP/1.1\r\nhost: {parts.netloc}\r\n{login}\r\n".encode()
        self._connection: _Connection | None = None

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
        if self._connection is None or not self._connection.reusable:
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
        # A server may close an idle connection just as we use it, so only a new one's word counts.
        if kept and kept.reusable and (status := await kept.exchange(self._request)):
            return status
        self.close()
        _, self._connection = await asyncio.get_running_loop().create_connection(
            _Connection, self._host, self._port, ssl=self._tls
        )
        return await self._connection.exchange(self._request)


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.reusable = False
        self._closed = False
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._status: int | None = None
        self._received = 0
        self._waiter: asyncio.Future[None] | None = None

    async def exchange(self, request: bytes) -> int | None:
        """The reply's status, or None if the connection ended without one."""
        self._status, self._received, self.reusable = None, 0, False
        if not self._closed:
            self._waiter = self._loop.create_future()
            self._transport.write(request)
            await self._waiter
        return self._status

    async def closes_within(self, seconds: float) -> bool:
        if not self._closed:
            self._waiter = self._loop.create_future()
            timer = self._loop.call_later(seconds, self._wake)
            await self._waiter
            timer.cancel()
        return self._closed

    def close(self) -> None:
        self._closed = True
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close()
        if self._received > _MAX_REPLY_BYTES:
            self.close()

    def connection_lost(self, _: Exception | None) -> None:
        self._closed = True
        self._wake()

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_message_complete(self) -> None:
        self.reusable = self._parser.should_keep_alive()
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
    """Of one that came before there was a connection."""
    # For a name with several addresses, asyncio joins the errors into one that has only their text.
    if isinstance(error, ConnectionRefusedError) or f"[Errno {errno.ECONNREFUSED}]" in str(error):
        return Finding(ProbeResult.REFUSED)
    ours = getattr(error, "errno", None) in OUR_FAULT
    return Finding(ProbeResult.UNASKED if ours else ProbeResult.UNREACHABLE, root_cause(error))
