"""HTTP/1.1 requests out of bytes, by RFC 9112. httptools frames them, and this adds the rest.

Two departures are deliberate. `Host` may be missing, since nothing here depends on it. And of
pipelined requests only the first is answered, as section 9.3.2 allows a server that then closes.
"""

from time import monotonic
from typing import Any, Protocol
from urllib.parse import unquote

import httptools
from msgspec import Struct

from proxy.http.limits import MAX_HEAD_BYTES, MAX_HEADERS
from proxy.protocol.errors import ApiError

# Lists that we read or pass on, whose lines are joined. Of any other header the last line counts.
_LISTS = frozenset({b"connection", b"content-encoding", b"tracestate", b"transfer-encoding"})
_LINE_FRAMING_BYTES = len(b": \r\n")
_HEADER_OVERHEAD_BYTES = 128  # What Python adds to a header's own bytes.


class HttpRequest(Struct):
    method: str
    path: str  # Without percent escapes.
    query: bytes
    headers: dict[bytes, bytes]  # Names in lower case. See `_LISTS` for those that are repeated.
    arrived: float  # On the monotonic clock.
    keep_alive: bool = True
    is_http_1_0: bool = False
    body: bytes = b""
    caller: Any = None  # The application's own note of who is asking, from when it saw the head.


class Receiver(Protocol):
    """Any of these refuses the request by raising `ApiError`."""

    def request_began(self) -> None: ...
    def head_received(self, request: HttpRequest) -> None: ...
    def body_received(self, piece: bytes) -> None: ...
    def request_received(self) -> None: ...


class RequestParser:
    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._parser = httptools.HttpRequestParser(self)
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._in_head = False
        self._in_body = False
        self._advanced = False  # Whether the latest read held the end of a head, or any body.
        self._head_bytes = 0
        self.head_size = 0  # What the latest whole head takes in memory.
        self.pending_bytes = 0  # Read since the last advance. httptools holds them in private.

    @property
    def held_bytes(self) -> int:
        """What a request that is still arriving takes in memory, apart from its body."""
        lines = _HEADER_OVERHEAD_BYTES * len(self._headers)  # A head's, or trailers.
        return self.pending_bytes + lines + (self.head_size if self._in_body else 0)

    @property
    def method(self) -> bytes:
        return self._parser.get_method()

    def feed(self, data: bytes) -> None:
        """Raises `ApiError`, after which nothing more may be fed."""
        self._advanced, upgraded_at = False, None
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            upgraded_at = upgrade.args[0]
        except httptools.HttpParserError as error:
            raise _explained(error) from None
        if upgraded_at is not None:
            self._decline_upgrade(data[upgraded_at:])
        elif self._advanced or not (self._in_head or self._in_body):
            self.pending_bytes = 0
        else:
            self.pending_bytes += len(data)
            if self.pending_bytes > MAX_HEAD_BYTES or len(self._headers) > MAX_HEADERS:
                raise self._too_large()

    def close(self) -> None:
        del self._parser, self._receiver  # Both refer back to us.

    # httptools' side

    def on_message_begin(self) -> None:
        if not self._in_head:  # Or this is the same head, parsed again.
            self._receiver.request_began()
        self._target, self._headers, self._head_bytes, self._in_head = b"", {}, 0, True

    def on_url(self, piece: bytes) -> None:
        self._target += piece
        self._head_bytes += len(piece)
        if self._head_bytes > MAX_HEAD_BYTES:
            raise ApiError(414, f"The URL exceeds {MAX_HEAD_BYTES} bytes.")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value) + _LINE_FRAMING_BYTES
        name = name.lower()
        if name in self._headers:
            value = self._repeated(name, value)
        self._headers[name] = value.rstrip(b" \t")

    def on_headers_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade():
            return
        headers, self._headers = self._headers, {}  # Trailers go into the new one, and no further.
        size = self._head_bytes
        if size > MAX_HEAD_BYTES or len(headers) > MAX_HEADERS:
            raise self._too_large()
        self.head_size = size + _HEADER_OVERHEAD_BYTES * len(headers)
        self._in_head, self._in_body, self._advanced = False, True, True
        version = parser.get_http_version()
        if version != "1.1" or b"transfer-encoding" in headers:
            _check_framing(version, headers)
        path, _, query = self._target.partition(b"?")
        text = path.decode("latin-1")
        if not text.startswith("/") or "%" in text:
            text = _plain_path(path)
        method, keep_alive = parser.get_method().decode(), parser.should_keep_alive()
        request = HttpRequest(
            method, text, query, headers, monotonic(), keep_alive, version == "1.0"
        )
        self._receiver.head_received(request)

    def on_body(self, piece: bytes) -> None:
        self._advanced = True
        self._receiver.body_received(piece)

    def on_message_complete(self) -> None:
        if self._in_body:
            self._in_body = False
            self._receiver.request_received()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Serve a request that offers HTTP/2, as Java's client does, as if it had not.

        httptools takes its body for the new protocol, so the head is parsed again without the
        offer.
        """
        headers, self._headers = self._headers, {}
        if headers.pop(b"upgrade", None) is None or self.method == b"CONNECT":
            raise ApiError(405, "This server is not a tunnel.", headers={"allow": ""})
        version = self._parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.method, self._target, version)]
        lines += [b"%b:%b" % header for header in headers.items()]
        self._parser = httptools.HttpRequestParser(self)
        self.feed(b"\r\n".join([*lines, b"", rest]))

    def _repeated(self, name: bytes, value: bytes) -> bytes:
        earlier = self._headers[name]
        if self._head_bytes > MAX_HEAD_BYTES:
            raise self._too_large()
        if name == b"host":
            raise ApiError(400, "The request has more than one Host header.")
        return b"%b, %b" % (earlier, value) if name in _LISTS else value

    def _too_large(self) -> ApiError:
        return ApiError(431, f"Headers exceed {MAX_HEAD_BYTES} bytes or {MAX_HEADERS} lines.")


def _check_framing(version: str, headers: dict[bytes, bytes]) -> None:
    if version not in ("1.0", "1.1"):
        raise ApiError(505, "This server speaks HTTP/1.1 and HTTP/1.0 only.")
    if (coding := headers.get(b"transfer-encoding")) is None:
        return
    if version == "1.0":
        raise ApiError(400, "HTTP/1.0 has no Transfer-Encoding: send Content-Length.")
    if coding.lower() != b"chunked":
        raise ApiError(501, "The only Transfer-Encoding that this server reads is `chunked`.")


def _plain_path(path: bytes) -> str:
    """Clients that were told to use a proxy send the whole URL, and `OPTIONS` may send `*`."""
    if not path.startswith((b"/", b"*")):
        try:
            path = httptools.parse_url(path).path or b"/"
        except httptools.HttpParserInvalidURLError:
            raise ApiError(400, "The request's target is not a valid URL.") from None
    return unquote(path)


def _explained(error: httptools.HttpParserError) -> BaseException:
    if isinstance(error, httptools.HttpParserCallbackError) and error.__context__:
        return error.__context__
    if "PRI" in str(error):
        return ApiError(505, "This server speaks HTTP/1.1 and HTTP/1.0 only.")
    return ApiError(400, f"The request is not valid HTTP: {error}.")
