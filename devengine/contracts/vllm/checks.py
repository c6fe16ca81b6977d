"""What vLLM refuses of a request's fields."""

from typing import Annotated

import msgspec
from msgspec import Meta

from devengine.contracts import chats
from devengine.contracts.call import Call, SamplingRanges
from devengine.contracts.contract import convert
from devengine.core.errors import Refused

MAX_LOGPROBS = 20  # The default of `--max-logprobs`.

_Logprobs = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
_Text = Annotated[str, Meta(min_length=1)]


class _Ranges(SamplingRanges):
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    logprobs: bool | _Logprobs | None = None
    top_logprobs: _Logprobs | None = None
    stop: _Text | list[_Text] | None = None
    cache_salt: _Text | None = None


class _Completion(msgspec.Struct):
    n: int = 1  # A chat's may be null.


class _Chat(msgspec.Struct):
    chat_template: None = None


def check(call: Call) -> None:
    body = call.body
    convert(call.fields, _Ranges, strict=False)
    if body.stream_options and not body.stream:
        raise Refused("Stream options can only be defined when `stream` is true")
    if body.max_tokens == 0 and (call.chat or not body.echo):
        raise Refused("max_tokens must be at least 1", param="max_tokens")
    convert(call.fields, _Chat if call.chat else _Completion, strict=False)
    if not call.chat:
        return
    chats.check(body)
    if body.top_logprobs and not body.logprobs:
        raise Refused("`top_logprobs` needs `logprobs`", param="top_logprobs")
    if body.tools == []:
        raise Refused("`tools` must not be empty", param="tools")
    if body.tool_choice == "auto" and not body.tools:
        raise Refused("`tool_choice` needs `tools`", param="tool_choice")
