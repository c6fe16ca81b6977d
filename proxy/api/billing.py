"""Takes Claude Code's billing line out of a chat, where a gateway has left it.

The line opens the system prompt and differs in every request, so nothing after it would ever be
found in a cache. It says nothing to a model. Only the chat's first bytes are searched, and only its
first message is decoded, so other chats pay next to nothing.
"""

import re
from typing import Any

import msgspec
from msgspec import Raw

from proxy.protocol.fields import MAX_READ_BYTES, encode

SEARCHED_BYTES = 256  # Room for a role, a part's type and its `cache_control`, however indented.

_find_name = re.compile(rb'"x-anthropic-billing-header').search
# A gateway may join blocks with nothing between them, so the line ends where its pairs do.
# They are counted, since the matcher keeps some state for each.
_PAIR = r"[\w-]+=[^;\s]*"
_LINE = re.compile(
    rf"x-anthropic-billing-header(?::(?: ?{_PAIR};){{1,16}}(?: {_PAIR}(?=\r?\n|$))?|.*)\s*"
)
_OPENING = re.compile(rb"\[\s*")
_COMMA = re.compile(rb"\s*,?")


class _Chat(msgspec.Struct, array_like=True):
    first: Raw


def without_billing_line(messages: Raw) -> Raw | None:
    """A copy of a chat's `messages` without the line, or None if they do not begin with one."""
    if not _find_name(messages, 0, SEARCHED_BYTES) or not (opening := _OPENING.match(messages)):
        return None
    try:
        first = msgspec.json.decode(messages, type=_Chat).first
        if len(first) > MAX_READ_BYTES:
            return None
        message = msgspec.json.decode(first, type=dict[str, Any])
    except ValueError:
        return None  # The engine will say what is wrong with it.
    if message.get("role") not in ("system", "developer"):
        return None
    if (content := _without_line(message.get("content"))) is None:
        return None
    rest = memoryview(messages)[opening.end() + len(first) :]
    if content:
        return Raw(b"".join((b"[", encode(message | {"content": content}), rest)))
    comma = _COMMA.match(rest)
    assert comma
    return Raw(b"".join((b"[", rest[comma.end() :])))


def text_without_billing_line(text: str) -> str:
    """The same for the first text of a system prompt. It may be left empty."""
    return text[line.end() :] if (line := _LINE.match(text)) else text


def _without_line(content: Any) -> Any:
    """What remains of a text or of a list of parts. None if the line is not at its start."""
    match content:
        case str() if line := _LINE.match(content):
            return content[line.end() :]
        case [{"text": str(text)} as part, *others] if (rest := _without_line(text)) is not None:
            return [part | {"text": rest}, *others] if rest else others
    return None
