"""What the client has of a turn, and where that ends in the model's raw output."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple, TypeAlias

from proxy.protocol.chunks import Json

# Where a piece of output goes: one of these two, or the arguments of the call with that index.
Channel: TypeAlias = str | int
REASONING, TEXT = "reasoning", "text"


class Piece(NamedTuple):
    """A part of a chunk's output. Some releases give reasoning under both of its `names`."""

    channel: Channel
    text: str
    holder: Json
    names: tuple[str, ...]

    def replace_with(self, text: str) -> None:
        self.holder.update(dict.fromkeys(self.names, text))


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
        self.pieces: list[tuple[Channel, str]] = [
            (REASONING if is_reasoning else TEXT, text) for is_reasoning, text in marked_pieces
        ]
        self.call_names: dict[Channel, str] = {}

    def add(self, choice: Json) -> None:
        for piece in pieces_of(choice):
            self.pieces.append((piece.channel, piece.text))
            if isinstance(piece.channel, int) and not self.call_names.get(piece.channel):
                self.call_names[piece.channel] = piece.holder.get("name") or ""

    def texts(self) -> dict[Channel, str]:
        channels = dict.fromkeys(channel for channel, _ in self.pieces)
        return {channel: self.text_of(channel) for channel in channels}

    def text_of(self, channel: Channel) -> str:
        return "".join(text for each, text in self.pieces if each == channel)

    @property
    def last_channel(self) -> Channel:
        return self.pieces[-1][0]

    def cut(self, raw_output: str, *, lags: bool = False, leads: bool = False) -> str | None:
        """The raw output, with its tags, up to the client's last character, if that is in it.

        A parser keeps back what may begin a tag, so the raw output may run a little further. If it
        `leads`, it may run much further. If it `lags`, it may instead lack some of the last piece.
        """
        pieces = [piece for piece in self.pieces if piece[0] not in self.call_names]
        runs = ["".join(text for _, text in run) for _, run in groupby(pieces, lambda p: p[0])]
        runs[0] = runs[0].lstrip() or runs[0]  # Some tokenizers drop a text's first space.
        *earlier, last = runs
        start = 0
        for run in earlier:
            if (found := raw_output.find(run, start)) < 0:
                return None
            start = found + len(run)
        rest = raw_output[start:]
        if not lags:
            found = rest.rfind(last)
            is_unclear = leads and found != rest.find(last)
            return None if found < 0 or is_unclear else raw_output[: start + found + len(last)]
        for known in range(len(last), max(0, len(last) - len(pieces[-1][1])) - 1, -1):
            lacks_tag = earlier and not rest[: len(rest) - known].strip()
            if rest.endswith(last[:known]) and not lacks_tag:
                return raw_output + last[known:]
        return None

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
