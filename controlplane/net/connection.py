"""The client's end of one HTTP/1.1 connection, for requests to workers, health probes and feeds.

A subclass dials, calls `expect_response` and writes its request to `transport`. Each read from the
socket then goes through httptools' parser, and what it held reaches the subclass through four
hooks: `head_received`, `body_received`, and then `response_ended` or `response_malformed`. The
hooks run in the socket's own callback, so no task wakes for a token or a delta. Nothing here keeps
time or retries, and only one response is under way at a time.

This is not httpx because these three callers run for every token, or for each of a thousand
workers, and httpx takes several times the CPU for the same work (see docs/performance.md). Calls
that are rare use httpx, through `serving.control_client`.
"""

import asyncio
from typing import cast

import httptools

from controlplane.net.serving import tls_context


class HttpConnection(asyncio.Protocol):
    # The parser buffers headers out of our sight, so their size is judged by what it was fed.
    max_head_bytes: float = 1024 * 1024

    transport: asyncio.Transport

    def __init__(self) -> None:
        # These describe the latest response.
        self.received_bytes = 0
        self.status = 0  # Zero until the final head has come. A 1xx head is not final.
        self.is_event_stream = False
        self.retry_after: bytes | None = None
        self.ends_at_close = True  # No header gives the body's length, so a close completes it.
        self.keep_alive = False  # It has ended, and the server allows another request.

        self._parser: httptools.HttpResponseParser | None = None
        self._expecting = False  # A response is under way, whether or not anyone still wants it.
        self._complete = False  # The read that is being parsed has ended the response.
        self._pieces: list[bytes] = []
        # As the parser's callback, the list's own method saves a Python call for every token.
        self.on_body = self._pieces.append

    @property
    def is_open(self) -> bool:
        return not self.transport.is_closing()

    async def dial(self, host: str, port: int, *, tls: bool) -> None:
        """Connect, or raise what asyncio raises. The caller sets the timeout."""
        await asyncio.get_running_loop().create_connection(
            lambda: self, host, port, ssl=tls_context() if tls else None
        )

    def expect_response(self) -> None:
        """Call this before writing each request. A response that is not expected is malformed."""
        self._expecting, self.received_bytes, self.status = True, 0, 0
        self.is_event_stream, self.retry_after = False, None
        self.ends_at_close, self.keep_alive = True, False

    def close(self) -> None:
        self.transport.abort()

    # Hooks for subclasses, which also extend `connection_lost`

    def head_received(self, status: int) -> None:
        """A status line and its headers have come. After a 1xx status, another head follows."""

    def body_received(self, data: bytes) -> None:
        """One read has brought this much of the body, here without its chunk framing."""

    def response_ended(self) -> None:
        """The response is whole. A body that `ends_at_close` gets only `connection_lost`."""

    def response_malformed(self, problem: str) -> None:
        """The server has sent something that is not HTTP, and the connection has been closed."""

    # Called by asyncio

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._parser = httptools.HttpResponseParser(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._parser = None  # It refers back to us, and a cycle would wait for the collector.

    def data_received(self, data: bytes) -> None:
        assert self._parser is not None
        self.received_bytes += len(data)
        problem = None
        try:
            self._parser.feed_data(data)
            if not self.status and self.received_bytes > self.max_head_bytes:
                problem = "the head is too large"
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            problem = str(error)
        if self._pieces:
            body = b"".join(self._pieces)
            self._pieces.clear()
            self.body_received(body)
        if problem is not None:
            self.close()
        if self._complete:  # A whole response counts, even if something malformed follows it.
            self._complete = False
            self.response_ended()
        elif problem is not None:
            self.response_malformed(problem)

    # Called by the parser

    def on_message_begin(self) -> None:
        if not self._expecting:
            raise ValueError("a response that nobody asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-type":
            self.is_event_stream = value.startswith(b"text/event-stream")
        elif name in (b"content-length", b"transfer-encoding"):
            self.ends_at_close = False
        elif name == b"retry-after":
            self.retry_after = value

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        status = self._parser.get_status_code()
        if status >= 200:
            self.status = status
        self.head_received(status)

    def on_message_complete(self) -> None:
        assert self._parser is not None
        if self.status:
            self._expecting, self._complete = False, True
            self.keep_alive = self._parser.should_keep_alive()
