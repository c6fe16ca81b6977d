"""Which of a client's headers go on to the workers.

It is an allow-list, because engines obey headers that say where to connect, and because a client's
credentials are for us alone. It has what the servers that Muster replaces pass on or act upon.
"""

from proxy.http.parser import HttpRequest

_TRACING = (b"x-request-id", b"x-correlation-id", b"traceparent", b"tracestate")
# Engines keep a conversation on one rank by these, or log them. TensorRT-LLM reads the first three,
# vLLM and LightLLM the first, and SGLang the last two, by its new name and its old.
_SESSIONS = (
    b"x-session-id",
    b"x-session-affinity",
    b"x-multi-turn-session-id",
    b"x-sgl-routing-key",
    b"x-smg-routing-key",
)
FORWARDED_HEADERS = frozenset(_TRACING + _SESSIONS)
FORWARDED_PREFIX = b"x-request-id-"  # SGLang's routers pass on every such header.


def for_workers(http: HttpRequest) -> bytes:
    """The lines to add to each leg's head."""
    lines, headers = b"", http.headers
    for name in FORWARDED_HEADERS.intersection(headers):
        lines += b"%b: %b\r\n" % (name, headers[name])
    if FORWARDED_PREFIX in b" ".join(headers):  # Far cheaper than a test of each name.
        for name in headers:
            if name.startswith(FORWARDED_PREFIX):
                lines += b"%b: %b\r\n" % (name, headers[name])
    return lines
