"""Lets pages of chosen origins call the public port from a browser, by the Fetch standard's CORS.

A browser first asks with a preflight, which carries no key, and then lets the page read an answer
only if that names its origin. Cookies are never allowed, since Muster has no use for them.
"""

import re
from collections.abc import Collection

import httpx

from proxy.http.parser import HttpRequest
from proxy.http.reply import Reply
from proxy.protocol.errors import ApiError

ANY_ORIGIN = "*"

_SCHEME_AND_HOST = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]+)?")
_VARY = b"vary: origin\r\n"
_ALLOWED = (
    b"access-control-allow-origin: %b\r\n"
    b"access-control-expose-headers: "
    b"x-muster-route, x-muster-replica, x-muster-ignored, x-request-id, request-id, retry-after, "
    b"x-should-retry, x-ratelimit-limit-tokens, x-ratelimit-remaining-tokens, "
    b"x-ratelimit-reset-tokens\r\n"
)
# Each SDK has headers of its own, and workers see only those that `api.headers` lists. So whatever
# is asked for is allowed. Two hours is the longest that Chromium remembers the answer.
_PREFLIGHT = (
    b"access-control-allow-methods: GET, HEAD, POST\r\n"
    b"access-control-allow-headers: %b\r\n"
    b"access-control-max-age: 7200\r\n"
    b"vary: access-control-request-headers\r\n"
)


def parse_origins(text: str) -> list[str]:
    """Origins apart by commas or spaces, each as a browser spells it. Raises `ValueError`."""
    return [_origin(word) for word in text.replace(",", " ").split()]


def _origin(text: str) -> str:
    if text == ANY_ORIGIN:
        return text
    if ANY_ORIGIN in text:
        raise ValueError(f"{text!r} has a wildcard: list each origin, or give `*` alone for all")
    try:
        url = httpx.URL(text.lower())  # It drops a default port, and encodes a name as DNS does.
    except httpx.InvalidURL as error:
        raise ValueError(f"{text!r} is not an origin: {error}") from None
    origin = f"{url.scheme}://{url.netloc.decode()}"
    if not _SCHEME_AND_HOST.fullmatch(origin) or (url.port or 0) > 65535:
        raise ValueError(f"{text!r} is not an origin, such as https://app.example.com:8443")
    if url.userinfo or url.raw_path != b"/" or url.fragment:
        raise ValueError(f"an origin has only a scheme, a host and a port: write {origin}")
    return origin


def is_preflight(request: HttpRequest) -> bool:
    return request.method == "OPTIONS" and b"access-control-request-method" in request.headers


class Cors:
    def __init__(self, origins: Collection[str]) -> None:
        self._lines = {each.encode(): _VARY + _ALLOWED % each.encode() for each in origins}
        self._otherwise = self._lines.get(ANY_ORIGIN.encode(), _VARY)

    def headers_for(self, request: HttpRequest | None) -> bytes:
        """For any answer. The request is None if it was refused before its head had come."""
        origin = request.headers.get(b"origin", b"") if request else b""
        return self._lines.get(origin, self._otherwise)

    def answer_preflight(self, request: HttpRequest, reply: Reply) -> None:
        if self.headers_for(request) == _VARY:
            message = "This origin is not among the proxy's --cors-origins."
            reply.refuse(ApiError(403, message, code="origin_not_allowed"))
        else:
            asked = request.headers.get(b"access-control-request-headers", b"")
            reply.send(200, headers=_PREFLIGHT % asked)
