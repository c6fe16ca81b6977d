"""Reads the `instructions` and `input` of a Responses request into a conversation."""

from typing import Literal

from msgspec import Raw, Struct, field

from proxy.api.openai.responses.tools import as_arguments, function_name
from proxy.api.translation.conversation import Content, Image
from proxy.api.translation.request import ChatRequest
from proxy.api.translation.values import Shape, for_each, missing, unsupported
from proxy.protocol.errors import bad_field
from proxy.protocol.fields import NULL, Fields

_TEXT_TYPES = frozenset({"input_text", "output_text", "text", "reasoning_text", "summary_text"})
_DETAILS = {"low": "low", "high": "high", "original": "high"}  # A chat knows only two.


class _Part(Struct, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None


class _Caller(Struct, gc=False):
    type: Literal["direct"]


class _Item(Struct, gc=False):
    """The fields of every type of item."""

    type: str | None = None
    role: str = ""
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: Raw = NULL
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | list[_Part] | None = None
    status: str | None = None
    phase: str | None = None
    # These are declared only to refuse any other value.
    tool_calls: tuple[()] | None = None
    is_async: Literal[False] | None = field(default=None, name="async")
    caller: _Caller | None = None


_INPUT = Shape[str | list[_Item]](str | list[_Item])
_INSTRUCTIONS = Shape[str](str)


def read_conversation(fields: Fields, chat: ChatRequest) -> bool:
    """True if it ends with a part of the answer, which is to be continued."""
    if (instructions := fields.get("instructions", NULL)) != NULL:
        chat.conversation.system([_INSTRUCTIONS.read(instructions, "instructions")])
    if "input" not in fields:
        missing("input")
    if isinstance(items := _INPUT.read(fields["input"], "input"), str):
        chat.conversation.user([items])
        return False
    for_each(items, "input", _take_item, chat)
    is_unfinished = bool(items) and items[-1].status in ("in_progress", "incomplete")
    return is_unfinished and chat.conversation.take_prefill("input")


def _take_item(chat: ChatRequest, item: _Item) -> None:
    kind = item.type
    if kind == "message" or kind is None:
        _take_message(chat, item)
    elif kind == "function_call" or kind == "custom_tool_call":
        name = function_name(item.name or missing("name"), item.namespace)
        arguments = item.arguments if kind == "function_call" else as_arguments(item.input or "")
        chat.conversation.call(item.call_id or missing("call_id"), name, arguments or "{}")
    elif kind == "function_call_output" or kind == "custom_tool_call_output":
        output = item.output if isinstance(item.output, str) else _content(item.output, "output")
        chat.conversation.result(item.call_id or missing("call_id"), output)
    elif kind == "reasoning":
        _take_reasoning(chat, item)
    else:
        raise unsupported("type", kind)


def _take_message(chat: ChatRequest, item: _Item) -> None:
    conversation = chat.conversation
    if item.role == "assistant":
        conversation.next_message()
        conversation.assistant(_text(item.content, "content"))
        if item.phase:
            chat.ignore("input.phase")
    elif item.role == "user":
        conversation.user(_content(item.content, "content"))
    elif item.role in ("system", "developer"):  # Few templates know the second.
        conversation.system(_texts(item.content, "content"))
    else:
        raise unsupported("role", item.role or missing("role"))


def _take_reasoning(chat: ChatRequest, item: _Item) -> None:
    """Its own text, or else its summary."""
    thought = _text(item.content or "", "content")
    if thought := thought or "\n\n".join(_texts(item.summary or [], "summary")):
        chat.conversation.next_message()
        chat.conversation.reasoning(thought)
    elif item.encrypted_content != NULL:  # Only OpenAI's own models can read it.
        chat.ignore("input.encrypted_content")


def _content(value: str | list[_Part] | None, name: str) -> Content:
    if isinstance(value, str):
        return [value]
    content: Content = []
    for_each(missing(name) if value is None else value, name, _take_text_or_image, content)
    return content


def _text(value: str | list[_Part] | None, name: str) -> str:
    """A model's own words, which nearly always come back as one part."""
    if isinstance(value, list) and len(value) == 1:
        (part,) = value
        if part.text and part.type in _TEXT_TYPES:
            return part.text
    return "".join(_texts(value, name))


def _texts(value: str | list[_Part] | None, name: str) -> list[str]:
    if isinstance(value, str):
        return [value]
    texts: list[str] = []
    for_each(missing(name) if value is None else value, name, _take_text, texts)
    return texts


def _take_text_or_image(content: Content, part: _Part) -> None:
    if part.type != "input_image":
        _take_text(content, part)
    elif part.image_url:
        content.append(Image(part.image_url, _DETAILS.get(part.detail or "")))
    else:
        raise bad_field("image_url", "is required, since no `file_id` is stored")


def _take_text(content: Content | list[str], part: _Part) -> None:
    if part.type in _TEXT_TYPES:
        content.append(missing("text") if part.text is None else part.text)
    elif part.type == "refusal":
        content.append(part.refusal or missing("refusal"))
    else:
        raise unsupported("type", part.type, " here")
