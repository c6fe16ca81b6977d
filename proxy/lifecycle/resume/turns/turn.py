"""What the client has of a turn, and where that ends in the model's raw output."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple, TypeAlias

from proxy.protocol.chunks import Json

# Where a piece of output goes: one of these two, or the arguments of the call with that index.
Channel: TypeAlias = str | int
REASONING, TEXT = "reasoning", "text"

# What models' tags look like, as `</think>`, `<|end|>`, `[TOOL_CALLS]` and `◁think▷` do. This only
# checks a parser's work: nothing is ever taken for reasoning or for a call because of it.
TAG = r"(?:<[^\s<>]{1,60}>|\[/?[A-Z_]{2,60}\]|◁[^\s▷]{1,60}▷)"
_ENDS_IN_TAG = re.compile(rf"{TAG}$")
tag_at = re.compile(TAG).match
_LONGEST_TAG = 64


class Piece(NamedTuple):
    """A part of a chunk's output. Some releases give reasoning under both of its `names`."""

    channel: Channel
    text: str
    holder: Json
    names: tuple[str, ...]

    def replace_with(self, text: str) -> None:
        self.holder.update(dict.fromkeys(self.names, text))

    def rename(self, names: tuple[str, ...]) -> None:
        for name in self.names:
            del self.holder[name]
        self.holder.update(dict.fromkeys(names, self.text))


def pieces_of(choice: Json) -> Iterator[Piece]:
    """In the order in which a model writes them. A call's may be empty."""
    delta = choice.get("delta") or {}
    places = (
        (REASONING, delta, ("reasoning", "reasoning_content")),
        (TEXT, delta, ("content",)),
        (TEXT, choice, ("text",)),
    )
    for channel, holder, names in places:
        if filled := tuple(name for name in names if holder.get(name)):
            yield Piece(channel, holder[filled[0]], holder, filled)
    for call in delta.get("tool_calls") or ():
        function = call.get("function") or {}
        arguments = function.get("arguments") or ""
        yield Piece(call.get("index") or 0, arguments, function, ("arguments",))


class Turn:
    def __init__(self, marked_pieces: list[tuple[bool, str]]) -> None:
        self.pieces = 0
        self.call_names: dict[Channel, str] = {}
        self._runs: list[tuple[Channel, bytearray]] = []  # Neighbours differ in their channel.
        self._last_piece = 0  # Its length, in characters.
        for is_reasoning, text in marked_pieces:
            self._append(REASONING if is_reasoning else TEXT, text)

    def add(self, choice: Json) -> None:
        for piece in pieces_of(choice):
            self._append(piece.channel, piece.text)
            if isinstance(piece.channel, int) and not self.call_names.get(piece.channel):
                self.call_names[piece.channel] = piece.holder.get("name") or ""

    def _append(self, channel: Channel, text: str) -> None:
        if not self._runs or self.last_channel != channel:
            self._runs.append((channel, bytearray()))
        self._runs[-1][1].extend(text.encode())
        self.pieces, self._last_piece = self.pieces + 1, len(text)

    def texts(self) -> dict[Channel, str]:
        channels = dict.fromkeys(channel for channel, _ in self._runs)
        return {channel: self.text_of(channel) for channel in channels}

    def text_of(self, channel: Channel) -> str:
        return b"".join(text for each, text in self._runs if each == channel).decode()

    @property
    def text_before_calls(self) -> str:
        runs = takewhile(lambda run: run[0] not in self.call_names, self._runs)
        return b"".join(text for channel, text in runs if channel == TEXT).decode()

    @property
    def last_channel(self) -> Channel:
        return self._runs[-1][0]

    def cut(self, raw_output: str, *, lags: bool = False) -> str | None:
        """The raw output, with its tags, up to the client's last character, if that is in it.

        The raw output may run further, since a parser keeps back what may begin a tag, and an
        engine what may begin a stop string. If it `lags`, it may instead lack some of the last
        piece. The client has runs of reasoning and of text, and a tag stands between any two.
        """
        *earlier, last = (run.decode() for each, run in self._runs if each not in self.call_names)
        start = 0
        for run in [*map(_without_first_space, earlier[:1]), *earlier[1:]]:
            if (found := raw_output.find(run, start)) < 0:
                return None
            start = found + len(run)
        rest, follows_tag = raw_output[start:], bool(earlier)
        matched = last if earlier else _without_first_space(last)
        if end := _end_of(matched, rest, follows_tag=follows_tag, may_be_absent=lags):
            return raw_output[: start + end]
        if not lags:
            return None
        missing = _missing_end(rest, last, self._last_piece, follows_tag=follows_tag)
        return None if missing is None else raw_output + missing

    def tagged(self, opening: str, closing: str) -> str:
        """A raw output with these tags, and with their line breaks if the parser trims those."""
        reasoning, text = self.text_of(REASONING), self.text_of(TEXT)
        if reasoning != reasoning.strip() or text[:1].isspace():
            opening, closing = opening.rstrip(), closing.strip()
        return opening + reasoning + (closing + text if text else "")

    def reasoning_in(self, cut: str, *, with_tags: bool) -> str:
        """The part of that cut whose tokens an engine counts as reasoning."""
        if with_tags:
            text = self.text_of(TEXT)
            return cut.removesuffix(text).rstrip() if text else cut
        reasoning = self.text_of(REASONING)
        if not (words := reasoning.strip()):
            return reasoning
        opening, _, closing = cut.partition(words)
        return cut[len(opening.rstrip()) : len(cut) - len(closing.lstrip())]


def _without_first_space(text: str) -> str:
    """Some tokenizers drop the space with which a text begins."""
    return text.lstrip() or text


def _end_of(run: str, raw: str, *, follows_tag: bool, may_be_absent: bool) -> int | None:
    """Where a run ends. A short one, such as a line break, may also occur in a tag or in a call."""
    starts, found = [], raw.find(run)
    while found >= 0:
        opens_tag = (tag := tag_at(raw, found)) is not None and len(tag[0]) > len(run)
        if (raw[:found].strip() or not follows_tag) and not opens_tag:
            starts.append(found)
        found = raw.find(run, found + 1)
    if len(starts) > 1 or may_be_absent:  # A run begins the output, or comes right after a tag.
        gaps = {start: raw[:start].rstrip()[-_LONGEST_TAG:] for start in starts}
        starts = [start for start, gap in gaps.items() if not gap or _ENDS_IN_TAG.search(gap)]
    is_clear = len(starts) == 1 or (starts and run.isspace())
    return starts[0] + len(run) if is_clear else None


def _missing_end(raw: str, run: str, at_most: int, *, follows_tag: bool) -> str | None:
    """The characters that `raw` lacks at its end, for it to end with the run."""
    for known in range(len(run), len(run) - at_most - 1, -1):
        spelled = run[:known] if follows_tag else _without_first_space(run[:known])
        if raw.endswith(spelled) and (raw.removesuffix(spelled).strip() or not follows_tag):
            return run[known:]
    return None
