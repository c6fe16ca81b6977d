"""Remembers how long conversations were translated, so that a next turn costs only its new part.

A message's translation depends only on what came before it. So a request that begins with the very
bytes of an earlier one takes over that much of its translation. What is kept ends a few messages
early, since clients move their cache marks from the last messages to the new ones.
"""

import secrets
from typing import NamedTuple

import msgspec
from msgspec import Raw

from proxy.prompts.beginnings import Beginnings

MIN_BYTES = 32 << 10  # A shorter conversation is translated about as fast as it is kept.
UNSETTLED_MESSAGES = 3  # Claude Code marks the user's last two.
MAX_SHARE = 1 / 8  # Of the cache, for one conversation.

_SEED = secrets.randbits(64)
_split = msgspec.json.Decoder(list[Raw]).decode


class History(NamedTuple):
    """The translation of a conversation's first messages."""

    source: bytes  # The client's JSON list, up to the end of the last of them.
    length: int  # How many they are.
    messages: Raw  # The chat's, with commas between them and no brackets around.
    has_images: bool
    ignored: frozenset[str]


class Histories:
    """It is safe to share with a thread. Each `variant` of translating has histories of its own."""

    def __init__(self, most_bytes: float) -> None:
        self._most_bytes = most_bytes
        self._known: Beginnings[History] = Beginnings()

    def is_for(self, source: Raw) -> bool:
        """A history takes about twice the size of its source."""
        return MIN_BYTES <= len(source) <= MAX_SHARE * self._most_bytes / 2

    def find(self, source: Raw, variant: int) -> tuple[History, Raw] | None:
        """The history that a list begins with, and a list of its other messages."""
        text = memoryview(source)
        history = self._known.find(text, _SEED ^ variant)
        # The workers get this text, so a matching hash is not enough.
        if history is None or not history.source.startswith(text[: len(history.source)]):
            return None
        rest = bytes(text[len(history.source) :]).lstrip()
        return (history, Raw(b"[" + rest[1:])) if rest.startswith(b",") else None

    def keep(self, history: History, earlier: History | None, variant: int) -> None:
        seed, size = _SEED ^ variant, len(history.source) + len(history.messages)
        if earlier is not None:
            self._known.forget(memoryview(earlier.source), seed)
        self._known.keep(memoryview(history.source), seed, history, size, self._most_bytes)


def cut_before(source: Raw, ending: Raw, kept: int) -> bytes:
    """A list of objects, up to the end of the first `kept` of those in `ending`, its last ones."""
    text = bytes(ending)
    end = len(text)
    for message in reversed(_split(text)[kept:]):
        end = text.rindex(b"}", 0, end) + 1 - len(message)
    dropped = len(text) - text.rindex(b"}", 0, end) - 1
    return bytes(memoryview(source)[:-dropped])
