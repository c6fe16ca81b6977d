"""A model that needs no weights: each token is a hash of all the tokens before it.

Its "KV cache" is the token ids themselves, so an answer is right only if the right blocks were
cached and transferred. It writes the tokenizer's whole words, which tokenize back to the same ids.
"""

from array import array
from collections.abc import Sequence
from typing import Any, cast

from xxhash import xxh3_64, xxh3_64_intdigest

from devengine import SIMULATED_TOKENIZER
from devengine.core.chat_template import ChatTemplate, Message
from devengine.core.detokenizer import Detokenizer
from devengine.core.model import Sampling, Script, Token
from devengine.core.tokenizer import Tokenizer

TOKENIZER = Tokenizer(SIMULATED_TOKENIZER)
_TEMPLATE = ChatTemplate(TOKENIZER.chat_template)

_WORD_IDS = range(259, 515)  # They follow three special tokens and the 256 bytes.
WORDS = tuple(TOKENIZER.decode([word]).strip() for word in _WORD_IDS)
"""Each is one token when it follows a space."""

# Once the context holds this word, every third choice is a character of several tokens.
_WIDE_TRIGGER = TOKENIZER.encode(" emoji").tobytes()
_WIDE_ODDS = 3
_WIDE = [TOKENIZER.encode(character) for character in "é世界語あ🙂"]  # No two begin alike.
_WIDE_CONTINUATIONS = {
    ids[:length].tobytes(): ids[length] for ids in _WIDE for length in range(1, len(ids))
}
_OUTPUT_IDS = frozenset(_WORD_IDS).union(*_WIDE)

# An open-ended answer has at least 16 tokens, and about twice that on average.
_SHORTEST_ANSWER = 16
_END_ODDS = 16

_ID_BYTES = array("I").itemsize


class SimulatedContext:
    def __init__(self, kv: bytes) -> None:
        self._packed = bytearray()
        self._hash = xxh3_64()
        self._wide = False
        self.extend(kv)

    def extend(self, packed: bytes) -> None:
        self._packed += packed
        self._hash.update(packed)
        self._wide = self._wide or _holds(packed, _WIDE_TRIGGER)

    async def feed(self, tokens: "array[int]") -> None:
        self.extend(tokens.tobytes())

    def kv(self, start: int, end: int) -> bytes:
        return bytes(self._packed[start * _ID_BYTES : end * _ID_BYTES])

    def sample(self, sampling: Sampling, *, may_end: bool) -> Token:
        seed = sampling.seed + 1 if sampling.temperature > 0 else 0
        weights = (sampling.adapter_path or "").encode()
        dice = xxh3_64_intdigest(self._hash.digest() + weights, seed % 2**64)
        dice, thousandths = divmod(dice, 1000)
        if sampling.script:
            token = self._follow(sampling.script, dice, may_end=may_end)
        else:
            token = self._choose(dice, may_end=may_end and sampling.open_ended)
        return Token(token, -(thousandths + 1) / 1000)

    def _follow(self, script: Script, dice: int, *, may_end: bool) -> int:
        token = script.choose(array("I", self._packed[script.start * _ID_BYTES :]))
        if token is None or (token == TOKENIZER.end_id and not may_end):
            return _WORD_IDS[dice % len(_WORD_IDS)]
        return token

    def _choose(self, dice: int, *, may_end: bool) -> int:
        if self._wide and (continuation := self._rest_of_character()):
            return continuation
        dice, ending = divmod(dice, _END_ODDS)
        if may_end and ending == 0 and self._has_said_enough():
            return TOKENIZER.end_id
        dice, narrow = divmod(dice, _WIDE_ODDS)
        if self._wide and not narrow:
            return _WIDE[dice % len(_WIDE)][0]
        return _WORD_IDS[dice % len(_WORD_IDS)]

    def _rest_of_character(self) -> int | None:
        tails = (self._tail(length) for length in (1, 2, 3))
        return next((_WIDE_CONTINUATIONS[t] for t in tails if t in _WIDE_CONTINUATIONS), None)

    def _has_said_enough(self) -> bool:
        tail = array("I", self._tail(_SHORTEST_ANSWER))
        return len(tail) == _SHORTEST_ANSWER and _OUTPUT_IDS.issuperset(tail)

    def _tail(self, tokens: int) -> bytes:
        return bytes(self._packed[-tokens * _ID_BYTES :])


def _holds(packed: bytes, token: bytes) -> bool:
    """Like `token in ids`, at the speed of a byte search."""
    position = packed.find(token)
    while position > 0 and position % _ID_BYTES:
        position = packed.find(token, position + 1)
    return position >= 0


class SimulatedModel:
    path = str(SIMULATED_TOKENIZER)
    tokenizer = TOKENIZER
    vocabulary_size = 2**31  # Any id will do, so that traces can be replayed.
    max_length = 131_072
    cache_blocks = 4096
    kv_bytes_per_token = _ID_BYTES

    def context(self, kv: bytes) -> SimulatedContext:
        return SimulatedContext(kv)


Prompt = str | Sequence[int] | Sequence[Message]


def prompt_ids(prompt: Prompt, **template_arguments: Any) -> list[int]:
    """The tokens of a text, or of messages with `tools` and the like."""
    if isinstance(prompt, str):
        return TOKENIZER.encode(prompt).tolist()
    if isinstance(prompt[0], int):
        return list(cast(Sequence[int], prompt))
    messages = cast(Sequence[Message], prompt)
    return TOKENIZER.encode(_TEMPLATE.render(messages, template_arguments)).tolist()


def expected_ids(
    prompt: Prompt,
    max_tokens: int | None = None,
    *,
    seed: int | None = None,
    adapter: str | None = None,
    script: Script | None = None,
    **template_arguments: Any,
) -> list[int]:
    """The tokens that a worker answers with.

    A `seed` stands for any temperature above 0, and `adapter` is a LoRA adapter's path.
    """
    context = SimulatedContext(array("I", prompt_ids(prompt, **template_arguments)).tobytes())
    sampling = Sampling(seed is not None, seed or 0, max_tokens is None, adapter, script)
    output: list[int] = []
    while len(output) != max_tokens and TOKENIZER.end_id not in output[-1:]:
        output.append(context.sample(sampling, may_end=True).id)
        context.extend(array("I", output[-1:]).tobytes())
    return output


def expected_text(
    prompt: Prompt, max_tokens: int | None = None, *, stop: Sequence[str] = (), **options: Any
) -> str:
    """The text that a worker answers with. `options` are those of `expected_ids`."""
    transcript = Detokenizer(TOKENIZER, [], [stop] if isinstance(stop, str) else stop)
    text = ""
    for token in expected_ids(prompt, max_tokens, **options):
        text += transcript.add(token)
        if transcript.matched_stop:
            break
    return text + transcript.rest()
