"""One HTTP/1.1 connection to a worker."""

import asyncio
import math
from time import monotonic
from typing import Protocol, cast

import httptools

from controlplane.workers import Worker
from proxy.budget import Account
from proxy.http.send_queue import Piece, SendQueue
from proxy.upstream.exchange import Exchange
from proxy.upstream.faults import Cause, WorkerFault, in_words
from proxy.upstream.progress import Progress

# The parser gathers headers in private, so their size is judged by what it was fed.
MAX_HEAD_BYTES = 1024 * 1024
# Docker's port forwarder accepts for an engine that is not listening, and hangs up within this.
HANG_UP_SECONDS = 0.1

_REQUEST_HEAD = b"POST %b HTTP/1.1\r\n%b%bcontent-length: %d\r\n\r\n"


class Pool(Protocol):
    worker: Worker
    headers: bytes
    progress: Progress

    def keep(self, connection: "Connection") -> None: ...
    def forget(self, connection: "Connection") -> None: ...
    def drop_idle(self) -> None: ...


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._expecting = False  # A response is under way, whether or not anyone still wants it.
        self._reused = False
        self._received_bytes = 0
        self._status = 0
        self._is_event_stream = False
        self._ends_at_close = True
        self._complete = False
        self._reusable = False
        self._pieces: list[bytes] = []
        self._backlog: SendQueue | None = None  # What has yet to be sent of a large request.
        self.exchange: Exchange | None = None
        self.expires = math.inf  # While there is no exchange.

    @property
    def is_open(self) -> bool:
        return not self._transport.is_closing()

    def send(
        self,
        path: bytes,
        body: bytes | list[Piece],
        headers: bytes = b"",
        account: Account | None = None,
    ) -> Exchange:
        pool = self._pool
        exchange = self.exchange = Exchange(pool.worker, self, pool.progress, account)
        self._expecting, self._received_bytes, self._status = True, 0, 0
        self._is_event_stream, self._ends_at_close = False, True
        if self._transport.is_closing():
            self._report_loss(None)
        elif isinstance(body, bytes):
            head = _REQUEST_HEAD % (path, pool.headers, headers, len(body))
            self._transport.writelines((head, body))
        else:
            head = _REQUEST_HEAD % (path, pool.headers, headers, sum(map(len, body)))
            self._backlog = SendQueue()
            self._backlog.add((head, *body))
            self._backlog.send(self._transport)
        return exchange

    def give_back(self) -> None:
        """Return a connection that was taken and not used."""
        self._pool.keep(self)

    def enforce_deadline(self, now: float) -> None:
        if self.exchange is not None:
            self.exchange.enforce_deadline(now)
        elif now > self.expires:
            self.close()

    def close(self) -> None:
        self._backlog = None
        self._transport.abort()

    # The exchange's side

    def hang_up(self, within: float) -> None:
        self.exchange = None
        if within and not self._backlog:
            self.expires = monotonic() + within
            self.resume()
        else:
            self.close()

    def pause(self) -> None:
        if self.is_open:
            self._transport.pause_reading()

    def resume(self) -> None:
        if self.is_open:
            self._transport.resume_reading()

    # asyncio's side

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._parser = None  # It refers back to us.
        self._backlog = None
        self._pool.forget(self)
        if self.exchange is not None and self._status and self._ends_at_close and exc is None:
            self._pool.progress.made |= self._status == 200
            self.exchange.end()
        else:
            self._report_loss(exc)

    def resume_writing(self) -> None:
        if self._backlog is not None:
            self._backlog.send(self._transport)

    def data_received(self, data: bytes) -> None:
        assert self._parser is not None
        self._received_bytes += len(data)
        try:
            self._parser.feed_data(data)
            valid = self._status != 0 or self._received_bytes <= MAX_HEAD_BYTES
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            valid = self._reusable = False
        if self._pieces:  # All that one read brought goes on as one piece.
            body = b"".join(self._pieces)
            self._pieces.clear()
            if self.exchange is not None:
                self.exchange.receive(body)
        if self._complete:
            self._conclude()
        elif not valid:
            self.close()
            if self.exchange is not None:
                self.exchange.fault(Cause.CUT, "sent something that is not HTTP")

    # The parser's side

    def on_message_begin(self) -> None:
        if not self._expecting:
            raise ValueError("a response that nobody asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-type":
            self._is_event_stream = value.startswith(b"text/event-stream")
        elif name in (b"content-length", b"transfer-encoding"):
            self._ends_at_close = False
        elif name == b"retry-after" and self.exchange is not None:
            self.exchange.retry_after = value

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        status = self._parser.get_status_code()
        if status < 200:
            return
        self._status = status
        if self.exchange is not None:
            self.exchange.status = status
            self.exchange.is_event_stream = self._is_event_stream and status == 200

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        assert self._parser is not None
        if self._status:
            self._expecting, self._complete = False, True
            self._reusable = self._parser.should_keep_alive()

    def _conclude(self) -> None:
        exchange, self.exchange = self.exchange, None
        self._complete, self._reused = False, True
        # An answer that came before the request was all written leaves the rest in the way.
        transport = self._transport
        unsent = self._backlog or transport.get_write_buffer_size()
        if self._reusable and not unsent and not transport.is_closing():
            if exchange is not None and exchange.paused:
                transport.resume_reading()
            self._pool.keep(self)
        else:
            self.close()
        if exchange is not None:
            if self._status == 200:
                self._pool.progress.made = True
            exchange.end()

    def _report_loss(self, error: Exception | None) -> None:
        if self.exchange is None:
            return
        cause = Cause.CUT
        if self._reused and not self._received_bytes:
            cause = Cause.STALE
            self._pool.drop_idle()  # They are at least as old.
        detail = f"lost its connection: {in_words(error)}" if error else "closed the connection"
        fault = WorkerFault(self._pool.worker, cause, detail)
        at_once = monotonic() - self.exchange.sent_at < HANG_UP_SECONDS
        fault.worker_is_away = at_once and not self._received_bytes
        self.exchange.fail(fault)
