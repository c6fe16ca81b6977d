"""Reads the next turn of a long chat without rendering all of the chat again.

Rendering costs more than everything else in such a request together. But what a template adds for
new messages shows just as well on an abridged chat, which has only the first round and the last.
So the abridged chat is rendered with and without the new messages, and the difference is applied to
the prompt that is remembered from the chat's previous request. Each use checks that the abridged
chat is the remembered one less a middle part. If it is not, the chat is rendered in full.
"""

import operator
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile

import msgspec
from msgspec import Raw
from xxhash import xxh3_64_intdigest

from controlplane.tokens.chat_template import TEMPLATE_FIELDS, Fields, Untokenizable
from proxy.prompts.turns import SEED, ChatPrompt, TurnCache, digest

MIN_BYTES = 8 << 10  # A shorter chat renders faster than two abridged ones.
MIN_MESSAGES = 12  # With fewer, the first and last rounds are much of the chat.
MAX_TOKENS = 8 << 20  # Mostly the very tokens that `TurnCache` holds, and at worst 60 MB more.
FULL_BYTES = 128 << 20  # What the two caches take at their usual bounds.

_split_messages = msgspec.json.Decoder(list[Raw]).decode


class _Message(msgspec.Struct):
    role: str = ""


@dataclass(frozen=True, slots=True)
class _Earlier:
    """An earlier request of the same chat, and how many messages it had."""

    prompt: ChatPrompt
    messages: int


class ChatCache:
    """Remembers the latest request of each long chat. It is safe to share with a thread."""

    def __init__(self, turns: TurnCache, render: Callable[[Fields], str]) -> None:
        self._turns = turns
        self._render = render
        self._latest: OrderedDict[int, ChatPrompt] = OrderedDict()  # By the hash of their messages.
        self._tokens = 0
        self._lock = threading.Lock()

    def limit(self, size: int) -> None:
        self._turns.scale = min(1.0, size / FULL_BYTES)

    def prompt(self, fields: Fields, root: int) -> ChatPrompt:
        messages = _messages_if_long(fields)
        if not messages:
            return self._turns.prompt(self._render(fields), root)
        hashes = _chat_hashes(messages, fields, root)
        earlier = self._take(hashes)
        prompt = earlier and self._extend(earlier, messages, fields, root)
        prompt = prompt or self._turns.prompt(self._render(fields), root)
        self._keep(hashes[-1], prompt)
        return prompt

    def _extend(
        self, earlier: _Earlier, messages: list[Raw], fields: Fields, root: int
    ) -> ChatPrompt | None:
        """Add the new messages to an earlier prompt. None means that it must be rendered anew."""
        old, new = messages[: earlier.messages], messages[earlier.messages :]
        try:
            abridged = _first_and_last_round(old)
            before, after = (
                self._segments(abridged, fields),
                self._segments(abridged + new, fields),
            )
        except (ValueError, Untokenizable):
            return None
        if any(self._turns.separator.encode() in bytes(message) for message in abridged):
            return None  # A message in several segments could pass the check by its end alone.
        turns, digests = earlier.prompt.turns, [digest(segment) for segment in before]
        tail = _common_length(reversed(digests), (turn.digest for turn in reversed(turns)))
        head = _common_length(digests, (turn.digest for turn in turns))
        unchanged = _common_length(before, after)
        changed = len(before) - unchanged
        # The abridged chat must be the whole one less a middle part, and must change after that.
        if head + tail < len(before) or changed >= tail or not unchanged:
            return None
        return self._turns.extended(turns[: len(turns) - changed], after[unchanged:], root)

    def _segments(self, messages: list[Raw], fields: Fields) -> list[str]:
        text = self._render({**fields, "messages": Raw(b"[%b]" % b",".join(messages))})
        return text.split(self._turns.separator)

    def _take(self, hashes: list[int]) -> _Earlier | None:
        """Remove and return the latest request of which this one is a continuation."""
        with self._lock:
            for count in range(len(hashes), 0, -1):
                if prompt := self._latest.pop(hashes[count - 1], None):
                    self._tokens -= prompt.known_tokens
                    return _Earlier(prompt, count)
        return None

    def _keep(self, chat_hash: int, prompt: ChatPrompt) -> None:
        with self._lock:
            if self._latest.setdefault(chat_hash, prompt) is prompt:
                self._tokens += prompt.known_tokens
            while self._tokens > self._turns.scale * MAX_TOKENS:
                self._tokens -= self._latest.popitem(last=False)[1].known_tokens


def _messages_if_long(fields: Fields) -> list[Raw]:
    if len(fields["messages"]) < MIN_BYTES:
        return []
    try:
        messages = _split_messages(fields["messages"])
    except (ValueError, RecursionError):
        return []
    return messages if len(messages) >= MIN_MESSAGES else []


def _chat_hashes(messages: list[Raw], fields: Fields, root: int) -> list[int]:
    """For each message, a hash of the request as it would be had the chat ended there."""
    chat_hash = SEED ^ root
    for field in TEMPLATE_FIELDS:
        chat_hash = xxh3_64_intdigest(fields.get(field, b""), chat_hash)
    return [chat_hash := xxh3_64_intdigest(message, chat_hash) for message in messages]


def _first_and_last_round(messages: list[Raw]) -> list[Raw]:
    """A round begins with a user's message. Templates treat these two rounds specially."""

    def starts(indexes: Iterable[int]) -> Iterator[int]:
        return (
            i for i in indexes if msgspec.json.decode(messages[i], type=_Message).role == "user"
        )

    _, second = islice(starts(range(len(messages))), 2)
    last = next(starts(reversed(range(len(messages)))))
    return messages[:second] + messages[last:]


def _common_length(one: Iterable[object], other: Iterable[object]) -> int:
    """How many items the two begin with alike."""
    return sum(takewhile(bool, map(operator.eq, one, other)))
