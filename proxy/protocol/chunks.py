"""OpenAI's completions and chats: their paths, and the chunks that the proxy has to write."""

from typing import Any, TypeAlias

import msgspec

from proxy.protocol.fields import Fields, encode, given, read
from proxy.protocol.sse import DONE, frame

COMPLETIONS = b"/v1/completions"
CHAT = b"/v1/chat/completions"

Json: TypeAlias = dict[str, Any]

# What editing a worker's JSON raises if that has another shape than its API prescribes.
MALFORMED = (ValueError, TypeError, AttributeError, RecursionError)


def wants_usage(fields: Fields) -> bool:
    return given(read(fields, "stream_options", Fields) or {}, "include_usage")


def wants_running_usage(fields: Fields) -> bool:
    return given(read(fields, "stream_options", Fields) or {}, "continuous_usage_stats")


def envelope_of(chunk: Json) -> Json:
    """What all chunks of one stream have in common."""
    return {name: chunk[name] for name in ("id", "object", "created", "model") if name in chunk}


def as_event_stream(path: bytes, fields: Fields, body: bytes) -> bytes:
    """A whole reply, as the stream that a request to `path` with these `fields` asked for."""
    reply = msgspec.json.decode(body)
    envelope, choices = envelope_of(reply), reply["choices"]
    if path == CHAT:
        envelope["object"] = "chat.completion.chunk"
        for choice in choices:
            choice["delta"] = choice.pop("message", {})
            for index, call in enumerate(choice["delta"].get("tool_calls") or []):
                call.setdefault("index", index)
    chunks = [envelope | {"choices": choices}]
    if wants_usage(fields):
        chunks.append(envelope | {"choices": [], "usage": reply.get("usage")})
    return b"".join(frame(encode(chunk)) for chunk in chunks) + frame(DONE)
