"""What a turn needs of a chat's chunks or its whole reply, under every engine's names for it."""

from typing import Any

import msgspec
from msgspec import Struct

from proxy.protocol.fields import parse_answer


class CallFunction(Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class CallPiece(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: CallFunction | None = None


class Delta(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[CallPiece] | None = None
    refusal: str | None = None  # Its words are given as text.


class Choice(Struct, gc=False):
    delta: Delta | None = None
    message: Delta | None = None
    finish_reason: str | None = None
    stop_reason: Any = None  # The stop string or token, as vLLM and TensorRT-LLM call it.
    matched_stop: Any = None  # And SGLang.


class _Details(Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    reasoning_tokens: int | None = None  # SGLang has it here.

    @property
    def output(self) -> int:
        return self.completion_tokens or 0

    @property
    def cached(self) -> int:
        details = self.prompt_tokens_details
        return min((details and details.cached_tokens) or 0, self.prompt_tokens or 0)

    @property
    def reasoning(self) -> int:
        details = self.completion_tokens_details
        return (details and details.reasoning_tokens) or self.reasoning_tokens or 0


class Chunk(Struct, gc=False):
    choices: list[Choice] | None = None
    usage: Usage | None = None


_decode_chunk = msgspec.json.Decoder(Chunk).decode


def read_chunk(data: bytes) -> Chunk:
    """Reads a stream's chunk, or a whole reply."""
    try:
        return _decode_chunk(data)
    except ValueError:  # It may only have a logprob of `-Infinity`.
        return msgspec.convert(parse_answer(data), Chunk)
