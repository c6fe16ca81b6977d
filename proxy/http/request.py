"""A client's request."""

from msgspec import Struct


class Request(Struct):
    method: str
    path: str  # Without percent escapes.
    query: bytes
    headers: dict[bytes, bytes]  # Names in lower case. Of a repeated header, see the parser.
    arrived: float  # On the monotonic clock.
    keep_alive: bool = True
    is_http_1_0: bool = False
    body: bytes = b""
