"""What a sequence has produced so far, as text and, where that can be known, as token ids."""

from array import array
from functools import lru_cache

from proxy.engines.transcript import OpenAiTranscript
from proxy.lifecycle.resume.safety import CannotResume
from proxy.prompts import ChatTokenizer

# Some tokenizers spell a token differently at the start of a text, so decoding gets a run-up.
RUN_UP_TOKENS = 8
MAX_CHARACTER_TOKENS = 4  # One for each byte of UTF-8.
MAX_REMEMBERED_CHARACTERS = 32


class Output:
    def __init__(self, prompt_ids: "array[int] | None", tokenizer: ChatTokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._prompt_ids = prompt_ids
        self._ids: list[int] | None = []
        self.text = ""
        self.tokens = 0  # A count of events, if there are neither ids nor a tokenizer.

    @property
    def context_ids(self) -> list[int] | None:
        """The prompt and the output together."""
        if self._prompt_ids is None or self._ids is None:
            return None
        return self._prompt_ids.tolist() + self._ids

    def add(
        self, transcript: OpenAiTranscript, *, finished: bool, text_may_lag: bool = False
    ) -> str:
        """Add an attempt's output. Returns the text that its worker made but never sent."""
        pieces = transcript.pieces
        text, unsent = "".join(pieces), ""
        ids: list[int] | None
        if not transcript.token_ids:
            ids = self._tokenize(pieces)
        elif finished:
            ids = transcript.token_ids.tolist()
        elif text_may_lag:
            ids, unsent = self._catch_up(transcript.token_ids.tolist(), text)
        else:
            ids = transcript.token_ids[: transcript.spelled_ids].tolist()
        self._ids = None if ids is None or self._ids is None else self._ids + ids
        self.text += text + unsent
        self.tokens += len(pieces if ids is None else ids)
        return unsent

    def _tokenize(self, pieces: list[str]) -> list[int] | None:
        """An event is usually one token, so its edges show how the model itself cut the text."""
        if (tokenizer := self._tokenizer) is None:
            return None
        text = "".join(pieces)
        ids = [token for piece in pieces for token in _encode_piece(tokenizer, piece)]
        if self._spell(tokenizer, ids) == text:
            return ids
        # This tokenizer marks the start of a text, so let it start somewhere else.
        run_up = tokenizer.encode("\n")
        ids = tokenizer.encode("\n" + text)
        return ids[len(run_up) :] if ids[: len(run_up)] == run_up else tokenizer.encode(text)

    def _catch_up(self, ids: list[int], text: str) -> tuple[list[int], str]:
        """An engine that watches for stop strings sends ids ahead of their text."""
        if (tokenizer := self._tokenizer) is None:
            raise CannotResume("it has stop strings, and the model's tokenizer is not loaded")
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
