"""Reads the next turn of a long chat without rendering all of the chat again.

Rendering costs more than everything else in such a request together. But what a template adds for
new messages shows just as well on an abridged chat, which has only the first round and the last.
So the abridged chat is rendered with and without the new messages, and the difference is applied to
the prompt that is remembered from the chat's previous request. Each use checks that the abridged
chat is the remembered one less a middle part. If it is not, the chat is rendered in full.

That check cannot see a template that counts: some of Cohere's number each tool call by the calls
before it. So some uses are also compared with a full rendering, and one difference ends the
shortcut for good.
"""

import logging
import operator
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile

import msgspec
from msgspec import Raw
from xxhash import xxh3_64_intdigest

from controlplane.tokens.chat_template import TEMPLATE_FIELDS, Fields, Untokenizable
from proxy.prompts.turns import SEED, ChatPrompt, TurnCache, digest

log = logging.getLogger(__name__)

MIN_BYTES = 8 << 10  # A shorter chat renders faster than two abridged ones.
MIN_MESSAGES = 12  # With fewer, the first and last rounds are much of the chat.
MAX_TOKENS = 8 << 20  # Mostly the very tokens that `TurnCache` holds, and at worst 60 MB more.
FULL_BYTES = 128 << 20  # What the two caches take at their usual bounds.
FIRST_CHECKS = 32  # A template that counts is wrong on nearly every chat that has what it counts.
CHECK_EVERY = (
    101  # Later checks cost 1% of rendering in full. A prime falls into no client's rhythm.
)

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
        self._uses: Counter[bool] = Counter()  # By whether the new messages have tool calls.
        self._trusted = True

    def limit(self, size: int) -> None:
        self._turns.scale = min(1.0, size / FULL_BYTES)

    def prompt(self, fields: Fields, root: int) -> ChatPrompt:
        messages = _messages_if_long(fields) if self._trusted else []
        if not messages:
            return self._turns.prompt(self._render(fields), root)
        hashes = _chat_hashes(messages, fields, root)
        earlier = self._take(hashes)
        prompt = earlier and self._extend(earlier, messages, fields, root)
        if not (earlier and prompt) or self._is_check_due(messages[earlier.messages :]):
            whole = self._turns.prompt(self._render(fields), root)
            if prompt and prompt.turns[-1].chat_hash != whole.turns[-1].chat_hash:
                self._give_up()
            prompt = whole
        self._keep(hashes[-1], prompt)
        return prompt

    def _is_check_due(self, new: list[Raw]) -> bool:
        """Turns with tool calls are counted apart, lest plain ones use up their checks."""
        has_calls = any(b'"tool_call' in bytes(message) for message in new)
        uses = self._uses[has_calls] = self._uses[has_calls] + 1
        return uses <= FIRST_CHECKS or uses % CHECK_EVERY == 0

    def _give_up(self) -> None:
        log.info(
            "This chat template depends on the middle of a chat, so chats are rendered in full"
        )
        with self._lock:
            self._trusted, self._tokens = False, 0
            self._latest.clear()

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
            if self._trusted and self._latest.setdefault(chat_hash, prompt) is prompt:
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
