"""OpenAI stream chunks that the proxy has to write itself."""

from typing import Any, TypeAlias

import msgspec

from proxy.protocol.fields import Fields, encode, given, read
from proxy.protocol.sse import DONE, frame
from proxy.request import CHAT, Job

Json: TypeAlias = dict[str, Any]


def wants_usage(fields: Fields) -> bool:
    return given(read(fields, "stream_options", Fields) or {}, "include_usage")


def envelope_of(chunk: Json) -> Json:
    """What all chunks of one stream have in common."""
    return {name: chunk[name] for name in ("id", "object", "created", "model") if name in chunk}


def as_event_stream(job: Job, body: bytes) -> bytes:
    """A whole reply, as the stream that the client asked for."""
    reply = msgspec.json.decode(body)
    envelope, choices = envelope_of(reply), reply["choices"]
    if job.path == CHAT:
        envelope["object"] = "chat.completion.chunk"
        for choice in choices:
            choice["delta"] = choice.pop("message", {})
            for index, call in enumerate(choice["delta"].get("tool_calls") or []):
                call.setdefault("index", index)
    chunks = [envelope | {"choices": choices}]
    if wants_usage(job.fields):
        chunks.append(envelope | {"choices": [], "usage": reply.get("usage")})
    return b"".join(frame(encode(chunk)) for chunk in chunks) + frame(DONE)
