"""The reading end of a feed.

A feed is one endless HTTP response: a snapshot, then numbered deltas, with heartbeats when nothing
changes. `follow` decodes it and hands each body to a `Reader`. Every failure has the same cure,
whether it is a gap, a silence or a closed connection: connect again and start from a new snapshot.
"""

import asyncio
import logging
import math
import time
from typing import Generic, NoReturn, Protocol, TypeVar

import httpx

from controlplane.backoff import Backoff
from controlplane.feeds import wire
from controlplane.net.connection import HttpConnection

log = logging.getLogger(__name__)

T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)

FIRST_RETRY = 0.1  # A gap or a restarted listener is put right at once.
LAST_RETRY = 5.0  # 1,000 dead feeds then cost a few hundred refused connections a second.


class Reader(Protocol[T_contra]):
    def reset(self, snapshot: T_contra, /) -> None:
        """Replace everything known from this feed."""

    def apply(self, delta: T_contra, /) -> None:
        """Take the next change."""

    def lost(self) -> None:
        """The connection that gave the last snapshot has ended. Not called on cancellation."""


async def follow(
    url: str,
    frame_type: type[T],
    reader: Reader[T],
    *,
    secret: str | None,
    max_frame_bytes: int = wire.MAX_FRAME_BYTES,
) -> NoReturn:
    """Keep `reader` in step with the feed at `url`, through any failure, until cancelled."""
    backoff = Backoff(FIRST_RETRY, LAST_RETRY)
    last_reason = None
    while True:
        connection = _FeedConnection(wire.FeedDecoder(frame_type, max_frame_bytes), reader)
        reason = await connection.read(url, secret)
        if connection.synced:
            reader.lost()
            log.debug("Lost the feed at %s: %s", url, reason)
        elif reason != last_reason:
            # A refusal is routine while a worker leaves. Anything else needs an operator.
            level = logging.WARNING if connection.received_bytes else logging.DEBUG
            log.log(level, "Cannot follow the feed at %s: %s", url, reason)
        last_reason = reason
        await asyncio.sleep(backoff.next_delay())


class _FeedConnection(HttpConnection, Generic[T]):
    """One response. Its frames reach the reader straight from the socket's callback."""

    max_head_bytes = math.inf  # The silence limit ends an endless head.

    def __init__(self, decoder: wire.FeedDecoder[T], reader: Reader[T]) -> None:
        super().__init__()
        self.synced = False  # The reader has had this connection's snapshot.
        self._decoder = decoder
        self._reader = reader
        self._heard = time.monotonic()
        self._ended: asyncio.Future[str] = asyncio.Future()

    async def read(self, url: str, secret: str | None) -> str:
        """Read until the feed ends, and say why it did."""
        try:
            await self._request(httpx.URL(url), secret)
        except (OSError, OverflowError, UnicodeError, ValueError, httpx.InvalidURL) as error:
            return f"cannot connect: {error!r}"
        try:
            while not self._ended.done():
                patience = self._heard + wire.SILENCE_LIMIT - time.monotonic()
                if patience <= 0:
                    return f"silent for {wire.SILENCE_LIMIT:g} s"
                await asyncio.wait([self._ended], timeout=patience)
            return self._ended.result()
        finally:
            self.close()

    async def _request(self, url: httpx.URL, secret: str | None) -> None:
        tls = url.scheme == "https"
        self.expect_response()
        async with asyncio.timeout(wire.SILENCE_LIMIT):
            await self.dial(url.host, url.port or (443 if tls else 80), tls=tls)
        login = f"authorization: Bearer {secret}\r\n".encode() if secret else b""
        self.transport.write(
            b"GET %b HTTP/1.1\r\nhost: %b\r\n%b\r\n" % (url.raw_path, url.netloc, login)
        )

    def head_received(self, status: int) -> None:
        if status != 200:
            hint = "; check --cluster-secret" if status == 401 else ""
            self._end(f"status {status}{hint}")

    def body_received(self, data: bytes) -> None:
        if self._ended.done():
            return
        self._heard = time.monotonic()  # Only the body counts, so endless headers are silence.
        try:
            for body in self._decoder.decode(data):
                if self.synced:
                    self._reader.apply(body)
                else:
                    self.synced = True
                    self._reader.reset(body)
        except Exception as error:
            if not isinstance(error, wire.FeedBroken):
                log.exception("A feed's reader failed")
            self._end(str(error))

    def response_ended(self) -> None:
        self._end("the publisher ended it")

    def response_malformed(self, problem: str) -> None:
        self._end(f"not an HTTP feed: {problem}")

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._end("the connection closed")

    def _end(self, reason: str) -> None:
        if not self._ended.done():
            self._ended.set_result(reason)
