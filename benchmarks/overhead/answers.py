"""Reads what the model said out of an answer of any API: reasoning, text and arguments, joined."""

from typing import Any

import msgspec

_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")


def said_in(body: bytes) -> str | None:
    """None if a stream was cut short."""
    if body.startswith(b"{"):
        return _said(msgspec.json.decode(body))
    *data, end = (line[6:] for line in body.split(b"\n") if line.startswith(b"data: "))
    if end != b"[DONE]" and msgspec.json.decode(end).get("type") not in _LAST_EVENTS:
        return None
    events = map(msgspec.json.decode, data)
    return "".join(_said(event.get("choices") or event.get("delta")) for event in events)


def _said(value: Any) -> str:
    match value:
        case str():
            return value
        case list():
            return "".join(map(_said, value))
        case {"type": "tool_use", "input": arguments}:
            return msgspec.json.encode(arguments).decode()
        case {"output": items}:
            return _said(items)
        case dict():
            return "".join(_said(value[name]) for name in _HOLDERS if name in value)
    return ""


# The fields that hold what was said, or hold others that do, in the order of its saying.
_HOLDERS = (
    *("choices", "message", "delta", "reasoning_content", "thinking", "content", "text"),
    *("tool_calls", "function", "arguments", "partial_json"),
)
