"""What a sequence has produced so far, as text and, where that can be known, as token ids."""

from array import array
from functools import lru_cache

from proxy.prompts import ChatTokenizer

# Some tokenizers spell a token differently at the start of a text, so decoding gets a run-up.
RUN_UP_TOKENS = 8
MAX_CHARACTER_TOKENS = 4  # One for each byte of UTF-8.
MAX_REMEMBERED_CHARACTERS = 32


class Output:
    def __init__(self, prompt_ids: "array[int] | None") -> None:
        self.prompt_ids = prompt_ids
        self._ids: list[int] | None = []
        self.text = ""
        self.tokens = 0  # A count of events, if there are neither ids nor a tokenizer.

    @property
    def context_ids(self) -> list[int] | None:
        """The prompt and the output together."""
        if self.prompt_ids is None or self._ids is None:
            return None
        return self.prompt_ids.tolist() + self._ids

    def add(self, pieces: list[str], ids: list[int] | None) -> None:
        """Add an attempt's output, as its events cut it."""
        self._ids = None if ids is None or self._ids is None else self._ids + ids
        self.text += "".join(pieces)
        self.tokens += len(pieces if ids is None else ids)

    def tokenize(self, tokenizer: ChatTokenizer, pieces: list[str]) -> list[int]:
        """An event is usually one token, so its edges show how the model itself cut the text."""
        text = "".join(pieces)
        ids = [token for piece in pieces for token in _encode_piece(tokenizer, piece)]
        if self._spell(tokenizer, ids) == text:
            return ids
        # This tokenizer marks the start of a text, so let it start somewhere else.
        run_up = tokenizer.encode("\n")
        ids = tokenizer.encode("\n" + text)
        return ids[len(run_up) :] if ids[: len(run_up)] == run_up else tokenizer.encode(text)

    def catch_up(
        self, tokenizer: ChatTokenizer, ids: list[int], text: str
    ) -> tuple[list[int], str]:
        """An engine that watches for stop strings sends ids ahead of their text.

        This gives the ids that make whole characters, and the text of theirs that was never sent.
        """
        for end in range(len(ids), max(-1, len(ids) - MAX_CHARACTER_TOKENS), -1):
            spelled = self._spell(tokenizer, ids[:end])
            if spelled.startswith(text) and not spelled.endswith("\N{REPLACEMENT CHARACTER}"):
                return ids[:end], spelled[len(text) :]
        return tokenizer.encode(text), ""

    def _spell(self, tokenizer: ChatTokenizer, ids: list[int]) -> str:
        run_up = (self.context_ids or [])[-RUN_UP_TOKENS:]
        return tokenizer.decode(run_up + ids)[len(tokenizer.decode(run_up)) :]


def _encode_piece(tokenizer: ChatTokenizer, piece: str) -> list[int]:
    is_short = len(piece) <= MAX_REMEMBERED_CHARACTERS
    return _encode_short_piece(tokenizer, piece) if is_short else tokenizer.encode(piece)


@lru_cache(maxsize=16_384)  # A worker's streams all break at once, and they share most pieces.
def _encode_short_piece(tokenizer: ChatTokenizer, piece: str) -> list[int]:
    return tokenizer.encode(piece)
