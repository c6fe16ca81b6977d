"""The answer to one request: sent whole, or as a stream with backpressure and pings."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus

from msgspec import Struct

from proxy.budget import Account
from proxy.http.limits import WRITE_BUFFER_BYTES
from proxy.http.send_queue import SLICE_BYTES, SendQueue
from proxy.protocol.errors import ApiError, NoRoom, detach

JSON = b"content-type: application/json\r\n"
EVENT_STREAM = b"content-type: text/event-stream; charset=utf-8\r\ncache-control: no-cache\r\n"

_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}
_ANY_ANSWERS_START = b"HTTP/1.1 "


class StreamFormat(Struct):
    """What the server may add to a stream by itself, in the words of that stream's API."""

    ping: Callable[[bytes], bytes]  # From the comment that would do for most.
    failure: Callable[[ApiError], bytes]


class Reply:
    """Headers are passed around as finished lines, each with its CRLF."""

    __slots__ = (
        "_charged",
        "_chunked",
        "_drain_callbacks",
        "_early_pings",
        "_error_body",
        "_head_only",
        "_on_end",
        "_send_queue",
        "_sent_ahead",
        "_transport",
        "_unsent_head",
        "account",
        "congested",
        "ended",
        "headers",
        "keep_alive",
        "quiet_sweeps",
        "shortage",
        "status",
        "stream_format",
    )

    def __init__(
        self,
        transport: asyncio.Transport,
        on_end: Callable[[], None],
        account: Account,
        headers: bytes,
        error_body: Callable[[ApiError], bytes],
        *,
        keep_alive: bool,
        chunked: bool = True,
        head_only: bool = False,
        early_pings: bool = False,
    ) -> None:
        """`on_end` is called once all of the answer has left for the client."""
        self._error_body = error_body
        self._transport = transport
        self._on_end = on_end
        self._chunked = chunked
        self._head_only = head_only
        self._early_pings = early_pings
        self._unsent_head = b""
        self._sent_ahead = 0  # Bytes of the status line. See `probe`.
        self._send_queue: SendQueue | None = None
        self._charged = 0  # For what a congested client has yet to read.
        self._drain_callbacks: list[Callable[[], None]] = []
        self.account = account
        self.keep_alive = keep_alive
        self.headers = headers  # Sent with whatever the answer turns out to be.
        self.stream_format: StreamFormat | None = None  # Set if the client asked for a stream.
        self.quiet_sweeps = 0
        self.status = 0  # Until the answer has begun.
        self.shortage: str | None = None  # The replica's limit, if that is why it was refused.
        self.congested = False
        self.ended = False

    def send(self, status: int, body: bytes = b"", headers: bytes = JSON) -> None:
        head = self._head(status, b"%bcontent-length: %d\r\n" % (headers, len(body)))
        self._put(head, b"" if self._head_only else body, b"")
        self._finish()

    def refuse(self, error: ApiError) -> None:
        """End with this error: as the status, or as the last event of a stream that has begun."""
        detach(error)
        if isinstance(error, NoRoom) and not error.final:
            self.shortage = error.limit
        if not self.status:
            lines = "".join(f"{name}: {value}\r\n" for name, value in error.headers.items())
            self.send(error.status, self._error_body(error), JSON + lines.encode())
        elif self.stream_format is not None and not self.ended:
            self.end(self.stream_format.failure(error))

    def begin(self, headers: bytes = b"") -> None:
        """Begin a stream, unless it has begun. Its head leaves with the first write."""
        if self.status:
            return
        if self._chunked:
            headers += b"transfer-encoding: chunked\r\n"
        else:
            self.keep_alive = False  # Closing is how an HTTP/1.0 body ends.
        self._unsent_head = self._head(200, EVENT_STREAM + headers)

    def write(self, data: bytes) -> None:
        head, self._unsent_head, self.quiet_sweeps = self._unsent_head, b"", 0
        if not (data and self._chunked):
            self._put(head, data, b"")
        elif self.congested or self.ended or len(data) > WRITE_BUFFER_BYTES:
            self._put(b"%b%x\r\n" % (head, len(data)), data, b"\r\n")
        elif not self._transport.is_closing():  # Nearly every token goes this way.
            self._transport.write(b"%b%x\r\n%b\r\n" % (head, len(data), data))

    def end(self, data: bytes = b"") -> None:
        if not self._chunked:
            self._put(self._unsent_head, data, b"")
        elif data:
            self._put(b"%b%x\r\n" % (self._unsent_head, len(data)), data, b"\r\n0\r\n\r\n")
        else:
            self._put(self._unsent_head, b"", b"0\r\n\r\n")
        self._finish()

    def ping(self, comment: bytes = b": ping\n\n") -> bool:
        """Show a waiting client that its stream is alive. False if it is too early to say so."""
        if self.stream_format is None or self.ended or not (self.status or self._early_pings):
            return False
        if not self.congested:
            self.begin()
            self.write(self.stream_format.ping(comment))
        return True

    def probe(self) -> None:
        """Write something harmless, to which a client that has gone answers with a reset.

        Before the status is known, that is the next byte of what every answer starts with.
        """
        if self.status:
            self.ping()
        elif byte := _ANY_ANSWERS_START[self._sent_ahead : self._sent_ahead + 1]:
            self._sent_ahead += 1
            self._put(byte, b"", b"")

    def when_drained(self, callback: Callable[[], None]) -> None:
        """Call back once, when a congested client has caught up."""
        self._drain_callbacks.append(callback)

    def drained(self) -> None:
        self.congested = False
        if self._send_queue is not None:
            self._send_queue.send(self._transport)
        if self.congested:
            return
        self.account.free(self._charged)
        self._send_queue, self._charged = None, 0
        callbacks, self._drain_callbacks = self._drain_callbacks, []
        for callback in callbacks:
            callback()

    def close(self) -> None:
        """Let go of whatever refers to the request, and write no more."""
        self.ended, self.stream_format, self._send_queue = True, None, None
        self._drain_callbacks.clear()

    def _head(self, status: int, headers: bytes) -> bytes:
        self.status = status
        line = _STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status
        if not self.keep_alive:
            headers += b"connection: close\r\n"
        elif not self._chunked:
            headers += b"connection: keep-alive\r\n"
        return b"%b%b%b\r\n" % (line[self._sent_ahead :], self.headers, headers)

    def _put(self, before: bytes, data: bytes, after: bytes) -> None:
        if self.ended or self._transport.is_closing():
            return
        if not self._send_queue and len(data) <= SLICE_BYTES:
            self._transport.write(b"".join((before, data, after)))
        else:
            self._send_queue = self._send_queue or SendQueue()
            self._send_queue.add((before, data, after))
            self._send_queue.send(self._transport)
        if self.congested:
            self._charge(len(data))

    def _charge(self, unsent: int) -> None:
        try:
            self.account.hold(unsent)
            self._charged += unsent
        except NoRoom as error:
            self.shortage = error.limit
            self._transport.abort()  # It reads nothing, so it would not read the reason either.

    def _finish(self) -> None:
        if not self.ended:
            self.ended = True
            if self.congested:
                self.when_drained(self._on_end)
            else:
                self._on_end()
