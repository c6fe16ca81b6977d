"""Which of a client's headers go on to the workers, and which name its session.

The first is an allow-list, because engines obey headers that say where to connect, and because a
client's credentials are for us alone. It has what the servers that Muster replaces pass on or act
upon.
"""

from functools import lru_cache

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
_NAMES = frozenset(_TRACING + _SESSIONS)
_PREFIX = b"x-request-id-"  # SGLang's routers pass on every such header.
# The narrowest comes first: the sub-agents of Claude Code and Codex share their parent's session.
_HINTS = (
    *(b"x-claude-code-agent-id", b"thread-id"),
    *_SESSIONS,
    *(b"x-claude-code-session-id", b"session-id", b"session_id"),
)
_HINT_NAMES = frozenset(_HINTS)


def for_workers(http: HttpRequest) -> bytes:
    """The lines to add to each leg's head."""
    lines, headers = b"", http.headers
    for name in _forwarded(tuple(headers)):
        lines += b"%b: %b\r\n" % (name, headers[name])
    return lines


def session_of(http: HttpRequest) -> bytes:
    """The client's name for the conversation, or nothing."""
    headers = http.headers
    if _HINT_NAMES.isdisjoint(headers):
        return b""
    return next(filter(None, map(headers.get, _HINTS)), b"")


def is_repeat(http: HttpRequest) -> bool:
    """Whether OpenAI's or Anthropic's SDK is trying a request again, as they do after a 429."""
    return http.headers.get(b"x-stainless-retry-count", b"0") != b"0"


@lru_cache(maxsize=32)  # A kind of client always sends the same names. A head is at most 64 KiB.
def _forwarded(names: tuple[bytes, ...]) -> list[bytes]:
    return [name for name in names if name in _NAMES or name.startswith(_PREFIX)]
