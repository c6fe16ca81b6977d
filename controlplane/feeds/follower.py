"""The reading end of a feed.

It sits on httptools and not on httpx: a proxy holds a connection for each worker and reads a
delta for each request in the cluster. httpx is quadratic in the one and slow at the other.
"""

import asyncio
import logging
import time
from typing import Generic, NoReturn, Protocol, TypeVar

import httptools
import httpx

from controlplane.backoff import Backoff
from controlplane.feeds import wire
from controlplane.net.serving import tls_context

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
        connection = _Connection(wire.FeedDecoder(frame_type, max_frame_bytes), reader)
        reason = await connection.read(url, secret)
        if connection.synced:
            reader.lost()
            log.debug("Lost the feed at %s: %s", url, reason)
        elif reason != last_reason:
            # A refusal is routine while a worker leaves. Anything else needs an operator.
            level = logging.WARNING if connection.answered else logging.DEBUG
            log.log(level, "Cannot follow the feed at %s: %s", url, reason)
        last_reason = reason
        await asyncio.sleep(backoff.next_delay())


class _Connection(asyncio.Protocol, Generic[T]):
    """One response. Its frames reach the reader straight from the socket's callback."""

    def __init__(self, decoder: wire.FeedDecoder[T], reader: Reader[T]) -> None:
        self.answered = False
        self.synced = False
        self._decoder = decoder
        self._reader = reader
        self._parser = httptools.HttpResponseParser(self)
        self._heard = time.monotonic()
        self._ended: asyncio.Future[str] = asyncio.Future()

    async def read(self, url: str, secret: str | None) -> str:
        """Read until the feed ends, and say why it did."""
        try:
            transport = await self._request(httpx.URL(url), secret)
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
            transport.abort()

    async def _request(self, url: httpx.URL, secret: str | None) -> asyncio.Transport:
        secure = url.scheme == "https"
        async with asyncio.timeout(wire.SILENCE_LIMIT):
            transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: self,
                url.host,
                url.port or (443 if secure else 80),
                ssl=tls_context() if secure else None,
            )
        login = f"authorization: Bearer {secret}\r\n".encode() if secret else b""
        transport.write(
            b"GET %b HTTP/1.1\r\nhost: %b\r\n%b\r\n" % (url.raw_path, url.netloc, login)
        )
        return transport

    def data_received(self, data: bytes) -> None:
        if self._ended.done():
            return
        self.answered = True
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            cause = error.__context__
            if not isinstance(cause, wire.FeedBroken):
                log.error("A feed's reader failed", exc_info=cause)
            self._end(str(cause))
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._end(f"not an HTTP feed: {error}")

    def connection_lost(self, exc: Exception | None) -> None:
        self._end("the connection closed")

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status != 200:
            hint = "; check --cluster-secret" if status == 401 else ""
            raise wire.FeedBroken(f"status {status}{hint}")

    def on_body(self, data: bytes) -> None:
        self._heard = time.monotonic()  # Headers without end are as good as silence.
        for body in self._decoder.decode(data):
            if self.synced:
                self._reader.apply(body)
            else:
                self.synced = True
                self._reader.reset(body)

    def on_message_complete(self) -> None:
        self._end("the publisher ended it")

    def _end(self, reason: str) -> None:
        if not self._ended.done():
            self._ended.set_result(reason)
