"""A pooled connection to a worker, which carries one `Exchange` at a time.

`send` writes a request and returns its exchange, to which the response is passed as it arrives.
When the response ends, the connection goes back to its pool if it can be used again. If it breaks
first, the exchange fails with a `WorkerFault` whose cause tells the caller how to retry.
"""

import math
from time import monotonic
from typing import Protocol

from controlplane.net.connection import HttpConnection
from controlplane.workers import Worker
from proxy.budget import Account
from proxy.http.send_queue import Piece, SendQueue
from proxy.upstream.exchange import Exchange, Progress
from proxy.upstream.faults import Cause, WorkerFault, in_words

# Docker's port forwarder accepts for an engine that is not listening, and hangs up within this.
HANG_UP_SECONDS = 0.1

_REQUEST_HEAD = b"POST %b HTTP/1.1\r\n%b%bcontent-length: %d\r\n\r\n"


class ConnectionOwner(Protocol):
    """What a connection needs of its `ConnectionPool`, whose module imports this one."""

    worker: Worker
    headers: bytes
    progress: Progress

    def keep(self, connection: "Connection") -> None: ...
    def forget(self, connection: "Connection") -> None: ...
    def drop_idle(self) -> None: ...


class Connection(HttpConnection):
    def __init__(self, pool: ConnectionOwner) -> None:
        super().__init__()
        self._pool = pool
        self._reused = False
        self._send_queue: SendQueue | None = None  # What has yet to be sent of a large request.
        self.exchange: Exchange | None = None
        self.expires = math.inf  # When to close the connection, if it has no exchange by then.

    def send(
        self,
        path: bytes,
        body: bytes | list[Piece],
        headers: bytes = b"",
        account: Account | None = None,
    ) -> Exchange:
        pool = self._pool
        exchange = self.exchange = Exchange(pool.worker, self, pool.progress, account)
        self.expect_response()
        if self.transport.is_closing():
            self._report_loss(None)
        elif isinstance(body, bytes):
            head = _REQUEST_HEAD % (path, pool.headers, headers, len(body))
            self.transport.writelines((head, body))
        else:
            head = _REQUEST_HEAD % (path, pool.headers, headers, sum(map(len, body)))
            self._send_queue = SendQueue()
            self._send_queue.add((head, *body))
            self._send_queue.send(self.transport)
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
        self._send_queue = None
        super().close()

    # Called by the exchange

    def hang_up(self, within: float) -> None:
        """Drop the exchange, and close unless its response ends `within` this many seconds."""
        self.exchange = None
        if within and not self._send_queue:
            self.expires = monotonic() + within
            self.resume_reading()
        else:
            self.close()

    def pause_reading(self) -> None:
        if self.is_open:
            self.transport.pause_reading()

    def resume_reading(self) -> None:
        if self.is_open:
            self.transport.resume_reading()

    # Called as the socket and the response progress

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._send_queue = None
        self._pool.forget(self)
        if self.exchange is not None and self.status and self.ends_at_close and exc is None:
            self.exchange.progress.made |= self.status == 200
            self.exchange.end()
        else:
            self._report_loss(exc)

    def resume_writing(self) -> None:
        if self._send_queue is not None:
            self._send_queue.send(self.transport)

    def head_received(self, status: int) -> None:
        exchange = self.exchange
        if exchange is not None and self.status:
            exchange.status, exchange.retry_after = status, self.retry_after
            exchange.is_event_stream = self.is_event_stream and status == 200

    def body_received(self, data: bytes) -> None:
        if self.exchange is not None:
            self.exchange.receive(data)

    def response_malformed(self, problem: str) -> None:
        if self.exchange is not None:
            self.exchange.fault(Cause.CUT, "sent something that is not HTTP")

    def response_ended(self) -> None:
        exchange, self.exchange = self.exchange, None
        self._reused = True
        # If the worker answered early, the rest of this request would precede the next one.
        transport = self.transport
        unsent = self._send_queue or transport.get_write_buffer_size()
        if self.keep_alive and not unsent and not transport.is_closing():
            if exchange is not None and exchange.paused:
                transport.resume_reading()
            self._pool.keep(self)
        else:
            self.close()
        if exchange is not None:
            if self.status == 200:
                exchange.progress.made = True
            exchange.end()

    def _report_loss(self, error: Exception | None) -> None:
        if self.exchange is None:
            return
        cause = Cause.CUT
        if self._reused and not self.received_bytes:
            cause = Cause.STALE
            self._pool.drop_idle()  # The other idle connections are at least as old.
        detail = f"lost its connection: {in_words(error)}" if error else "closed the connection"
        fault = WorkerFault(self._pool.worker, cause, detail)
        at_once = monotonic() - self.exchange.sent_at < HANG_UP_SECONDS
        fault.worker_is_away = at_once and not self.received_bytes
        self.exchange.fail(fault)
