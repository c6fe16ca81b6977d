"""A Hugging Face tokenizer folder: text to ids and back."""

import json
from array import array
from collections.abc import Sequence
from pathlib import Path

import tokenizers

# A character is at most four bytes, so this many tokens of the prompt settle how output decodes.
_DECODING_CONTEXT = 4

# A byte-level vocabulary spells printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._compiled = tokenizers.Tokenizer.from_file(folder / "tokenizer.json").compile()
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        self._size = self._compiled.get_vocab_size()
        [self.end_id] = self.encode(config["eos_token"])
        self.chat_template: str = config.get("chat_template", "")
        self.max_length: int | None = config.get("model_max_length")

    def encode(self, text: str) -> "array[int]":
        return array("I", self._compiled.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int], *, skip_special: bool = False) -> str:
        return self._compiled.decode(self._known(ids), skip_special_tokens=skip_special)

    def bytes_of(self, token: int) -> bytes:
        """Even of a token that is only part of a character."""
        text, spelling = self.decode([token]), self._compiled.id_to_token(token) or ""
        if "\ufffd" in text and _BYTES.keys() >= set(spelling):
            return bytes(_BYTES[character] for character in spelling)
        return text.encode()

    def decoder_after(self, prompt: Sequence[int]) -> tokenizers.DecodeStream:
        tail = self._known(prompt[-_DECODING_CONTEXT:])
        return self._compiled.decode_stream(tail, skip_special_tokens=True)

    def _known(self, ids: Sequence[int]) -> list[int]:
        """The simulated model takes ids that have no text, so that traces can be replayed."""
        return [token for token in ids if token < self._size]
