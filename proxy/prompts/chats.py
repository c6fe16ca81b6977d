"""Reads the next turn of a long chat without parsing or rendering all of the chat again.

Rendering costs more than everything else in such a request together. But what a template adds for
new messages shows just as well on an abridged chat, which lacks the middle, and has one small tool
in place of the real ones. So the abridged chat is rendered with and without the new messages, and
the difference is applied to the prompt that is remembered from the chat's previous request. Each
use checks that the abridged chat is the remembered one less a middle part, and that the difference
has nothing to do with the tools. If that fails even with the real tools, the chat is rendered in
full.

That check cannot see a template that counts: some of Cohere's number each tool call by the calls
before it. So some uses are also compared with a full rendering, and one difference ends the
shortcut for good.
"""

import logging
import operator
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import date
from functools import partial
from itertools import takewhile
from math import inf
from typing import NamedTuple, Self

import msgspec
from msgspec import Raw
from xxhash import xxh3_64_intdigest

from controlplane.tokens.chat_template import TEMPLATE_FIELDS, Fields, Untokenizable
from proxy.prompts.beginnings import Beginnings
from proxy.prompts.turns import SEED, ChatPrompt, Turn, TurnCache, digest
from proxy.protocol.fields import NULL, raw

log = logging.getLogger(__name__)

MIN_BYTES = 8 << 10  # A shorter chat renders faster than two abridged ones.
MIN_MESSAGES = 12  # With fewer, the first and last rounds are much of the chat.
MAX_FIRST_ROUND = 8  # Messages. A longer one is an agent's first task, and is left out.
MIN_TOOLS_BYTES = 1 << 10  # Fewer tools render about as fast as their stand-in.
MAX_TOKENS = 8 << 20  # Mostly the very tokens that `TurnCache` holds, and at worst 60 MB more.
MESSAGE_OVERHEAD_TOKENS = 2  # Its place in an outline, even if the template leaves it out.
FULL_BYTES = 128 << 20  # What the two caches take at their usual bounds.
FIRST_CHECKS = 32  # A template that counts is wrong on nearly every chat that has what it counts.
# Later checks cost 1% of rendering in full. A prime falls into no client's rhythm.
CHECK_EVERY = 101

_STAND_IN = "stand_in_for_tools"
_NO_PARAMETERS = {"type": "object", "properties": {}}
_FUNCTION = {"name": _STAND_IN, "description": _STAND_IN, "parameters": _NO_PARAMETERS}
_STAND_IN_TOOLS = raw([{"type": "function", "function": _FUNCTION}])

# The kinds of messages. A round begins with a user's, and a step is a call with its results.
_USER, _CALL, _RESULT, _OTHER = "ucro"
_STEPS = re.compile(f"(?:{_CALL}{_RESULT}+)+")


class _Message(msgspec.Struct, gc=False):
    role: str = ""
    tool_calls: Raw = NULL

    @property
    def kind(self) -> str:
        if self.role == "assistant" and self.tool_calls != NULL:
            return _CALL
        return _USER if self.role == "user" else _RESULT if self.role == "tool" else _OTHER


_split_messages = msgspec.json.Decoder(list[Raw]).decode
_read_message = msgspec.json.Decoder(_Message).decode
_digest_of = operator.attrgetter("digest")

_Render = Callable[[Fields], list[str]]  # The segments of a request, with these fields replaced.


class TooMuchWork(Exception):
    pass


class _Outline(NamedTuple):
    """Where a chat's messages are in its JSON."""

    kinds: str = ""  # A letter for each.
    starts: "array[int]" = array("Q")
    end: int = 0  # Of the last.

    def extended(self, text: memoryview) -> Self:
        """For a chat that begins with these messages. Raises `ValueError` if it is malformed."""
        rest = b"[0" + text[self.end :] if self.end else bytes(text)
        skipped = 2 if self.end else 0
        messages = _split_messages(rest)[bool(skipped) :]
        kinds = "".join([_read_message(each).kind for each in messages])
        starts, end = self.starts[:], skipped
        for message in messages:
            start = rest.index(b"{", end)
            starts.append(self.end - skipped + start)
            end = start + len(message)
        return type(self)(self.kinds + kinds, starts, self.end - skipped + end)

    def middle(self, new: str) -> tuple[int, int] | None:
        """The bytes to leave out before messages of these kinds, if that halves the messages.

        Templates treat the first round and the last specially. Many drop a round's reasoning once
        it is over, so the last is needed whole, unless it only gains further steps.
        """
        kinds = self.kinds
        first, last, step = kinds.find(_USER), kinds.rfind(_USER), kinds.rfind(_CALL)
        if step > last and _STEPS.fullmatch(kinds[step:] + new):
            head, tail = first + 1, step
        else:
            second = kinds.find(_USER, first + 1)
            head, tail = second if first < second <= first + MAX_FIRST_ROUND else first, last
        if first < 0 or 2 * (tail - head) < len(kinds):
            return None
        return self.starts[head], self.starts[tail]


class _Chat(NamedTuple):
    outline: _Outline
    prompt: ChatPrompt


class ChatCache:
    """Remembers the latest request of each long chat. It is safe to share with a thread."""

    def __init__(self, turns: TurnCache, render: Callable[[Fields], str]) -> None:
        self._turns = turns
        self._render = render
        self._latest: Beginnings[_Chat] | None = Beginnings()  # None once the shortcut has erred.
        self._uses: Counter[bool] = Counter()  # By whether the new messages have tool calls.

    def limit(self, size: int) -> None:
        self._turns.scale = min(1.0, size / FULL_BYTES)

    def prompt(self, fields: Fields, root: int, most_bytes: float = inf) -> ChatPrompt:
        """Raises `TooMuchWork` if it would have to render more than `most_bytes` of JSON."""
        text, latest = memoryview(fields["messages"]), self._latest
        render = partial(self._segments, fields, most_bytes)
        if latest is None or len(text) < MIN_BYTES:
            return self._turns.extended([], render({}), root)
        seed = _seed(fields, root)
        earlier = latest.find(text, seed)
        known = earlier.outline if earlier else _Outline()
        if len(text) - known.end > most_bytes:
            raise TooMuchWork
        try:
            outline = known.extended(text)
        except (ValueError, RecursionError):
            outline = _Outline()
        new = outline.kinds[len(known.kinds) :]
        prompt = (
            self._extend(earlier, new, fields, render, root) if earlier and outline.end else None
        )
        # Turns with tool calls are counted apart, lest plain ones use up their checks.
        has_calls, is_abridged = _CALL in new or _RESULT in new, prompt is not None
        if prompt is None or _is_check_due(self._uses[has_calls] + 1):
            whole = self._turns.extended([], render({}), root)
            if prompt and prompt.turns[-1].chat_hash != whole.turns[-1].chat_hash:
                log.info("This chat template depends on a chat's middle, so all of it is rendered")
                self._latest = None
            prompt = whole
        self._uses[has_calls] += is_abridged
        if earlier:
            latest.forget(text[: known.end], seed)
        if len(outline.kinds) >= MIN_MESSAGES:
            chat, limit = _Chat(outline, prompt), self._turns.scale * MAX_TOKENS
            size = prompt.known_tokens + MESSAGE_OVERHEAD_TOKENS * len(outline.kinds)
            latest.keep(text[: outline.end], seed, chat, size, limit)
        return prompt

    def _extend(
        self, earlier: _Chat, new: str, fields: Fields, render: _Render, root: int
    ) -> ChatPrompt | None:
        """Add the new messages to an earlier prompt. None means that it must be rendered anew."""
        if (middle := earlier.outline.middle(new)) is None:
            return None
        text, (start, end) = memoryview(fields["messages"]), middle
        before = b"".join((text[:start], text[end : earlier.outline.end], b"]"))
        after = b"".join((text[:start], text[end:]))
        if self._turns.separator.encode() in before:
            return None  # A message in several segments could pass the check by its end alone.
        has_many_tools = len(fields.get("tools", b"")) >= MIN_TOOLS_BYTES
        for tools in ({"tools": _STAND_IN_TOOLS}, {}) if has_many_tools else ({},):
            try:
                segments = [render(tools | {"messages": Raw(each)}) for each in (before, after)]
            except Untokenizable:
                continue
            if change := _change(earlier.prompt.turns, *segments):
                shared, added = change
                prompt = self._turns.extended(earlier.prompt.turns[:shared], added, root)
                prompt.inherit_keys(earlier.prompt, shared)
                return prompt
        return None

    def _segments(self, fields: Fields, most_bytes: float, changes: Fields) -> list[str]:
        fields = {**fields, **changes}
        if most_bytes < inf and sum(map(len, fields.values())) > most_bytes:
            raise TooMuchWork
        return self._render(fields).split(self._turns.separator)


def _change(turns: list[Turn], before: list[str], after: list[str]) -> tuple[int, list[str]] | None:
    """How many of the whole chat's turns stay, and what follows, going by the abridged one."""
    digests = [digest(segment) for segment in before]
    tail = _common_length(reversed(digests), map(_digest_of, reversed(turns)))
    # A segment that shows the stand-in is taken for the one that shows the tools.
    alike = (
        d == t.digest or _STAND_IN in s for d, t, s in zip(digests, turns, before, strict=False)
    )
    head = sum(takewhile(bool, alike))
    unchanged = _common_length(before, after)
    changed, added = len(before) - unchanged, after[unchanged:]
    # The abridged chat must be the whole one less a middle part, and must change after that.
    if head + tail < len(before) or changed >= tail or not unchanged:
        return None
    if any(_STAND_IN in segment for segment in added):
        return None
    return len(turns) - changed, added


def _is_check_due(uses: int) -> bool:
    return uses <= FIRST_CHECKS or uses % CHECK_EVERY == 0


def _seed(fields: Fields, root: int) -> int:
    """A hash of all that the prompt depends on, beside the messages.

    Some templates write the date beside the tools, where the stand-in keeps it from being compared.
    """
    seed = SEED ^ root ^ (date.today().toordinal() << 32 if "tools" in fields else 0)
    for field in TEMPLATE_FIELDS:
        if field in fields:
            seed = xxh3_64_intdigest(fields[field], xxh3_64_intdigest(field.encode(), seed))
    return seed


def _common_length(one: Iterable[object], other: Iterable[object]) -> int:
    """How many items the two begin with alike."""
    return sum(takewhile(bool, map(operator.eq, one, other)))
