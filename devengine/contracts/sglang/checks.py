"""What SGLang refuses of a request's fields."""

from typing import Annotated

import msgspec
from msgspec import Meta

from devengine.contracts.call import Call, Positive, SamplingRanges
from devengine.contracts.contract import convert


class _Either(msgspec.Struct):
    """Fields that may be left out, and may not be null."""

    model: str = ""
    stream: bool = False
    n: int = 1
    min_tokens: int = 0
    ignore_eos: bool = False
    frequency_penalty: float = 0
    presence_penalty: float = 0


class _Chat(_Either):
    logprobs: bool = False


class _Completion(_Either):
    max_tokens: Positive = 1
    echo: bool = False
    logprobs: bool | Annotated[int, Meta(ge=0)] | None = None
    temperature: float = 1
    top_p: float = 1
    top_k: int = -1
    min_p: float = 0
    repetition_penalty: float = 1


def check(call: Call) -> None:
    convert(call.fields, _Chat if call.chat else _Completion, strict=False)
    convert(call.fields, SamplingRanges, strict=False)
