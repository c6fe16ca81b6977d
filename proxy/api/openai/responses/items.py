"""Reads the `instructions` and `input` of a Responses request into a conversation."""

from functools import partial

from msgspec import Raw, Struct

from proxy.api.openai.responses.tools import as_arguments, function_name
from proxy.api.translation.conversation import Content, Image
from proxy.api.translation.request import ChatRequest
from proxy.api.translation.values import EMPTY, Shape, for_each, joined, text, unsupported
from proxy.protocol.errors import bad_field
from proxy.protocol.fields import NULL, Fields, is_text, raw

_NO_ARGUMENTS = raw("{}")
_TEXT_TYPES = frozenset({"input_text", "output_text", "text", "reasoning_text", "summary_text"})
_CALLS_AND_OUTPUTS = frozenset(
    {"function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"}
)


class _Item(Struct, gc=False):
    """The fields of every type of item."""

    type: str | None = None
    role: str = ""
    content: Raw = NULL
    summary: Raw = NULL
    encrypted_content: Raw = NULL
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Raw = NULL
    input: Raw = NULL
    output: Raw = NULL


class _Part(Struct, gc=False):
    type: str
    text: Raw = NULL
    refusal: Raw = NULL
    image_url: Raw = NULL
    detail: str | None = None


_ITEMS = Shape(list[_Item])
_PARTS = Shape(list[_Part])


def read_conversation(fields: Fields, chat: ChatRequest) -> None:
    if (instructions := fields.get("instructions", NULL)) != NULL:
        chat.conversation.system([text(instructions, "instructions")])
    if (items := fields.get("input", NULL)) == NULL:
        raise bad_field("input", "is required")
    if is_text(items):
        chat.conversation.user([items])
    else:
        for_each(_ITEMS.read(items, "input"), "input", partial(_take_item, chat))


def _take_item(chat: ChatRequest, item: _Item) -> None:
    kind, conversation = item.type, chat.conversation
    if kind == "message" or kind is None:
        _take_message(chat, item)
    elif kind == "reasoning":
        _take_reasoning(chat, item)
    elif kind not in _CALLS_AND_OUTPUTS:
        raise unsupported("type", kind)
    elif not item.call_id:
        raise bad_field("call_id", "is required")
    elif kind.endswith("_output"):
        conversation.result(item.call_id, _content(item.output, "output"))
    elif not item.name:
        raise bad_field("name", "is required")
    else:
        if kind == "custom_tool_call":
            arguments = as_arguments(text(item.input, "input"))
        else:
            arguments = _NO_ARGUMENTS if item.arguments == EMPTY else item.arguments
        name = function_name(item.name, item.namespace)
        conversation.call(item.call_id, name, text(arguments, "arguments"))


def _take_message(chat: ChatRequest, item: _Item) -> None:
    conversation = chat.conversation
    if item.role == "user":
        conversation.user(_content(item.content, "content"))
    elif item.role == "assistant":
        conversation.next_message()
        for each in _texts(item.content, "content"):
            conversation.assistant(each)
    elif item.role in ("system", "developer"):  # Few templates know the second.
        conversation.system(_texts(item.content, "content"))
    else:
        raise unsupported("role", item.role) if item.role else bad_field("role", "is required")


def _take_reasoning(chat: ChatRequest, item: _Item) -> None:
    """Its own text, or else its summary."""
    thoughts = [] if item.content == NULL else _texts(item.content, "content")
    if not thoughts and item.summary != NULL:
        summary = _texts(item.summary, "summary")
        thoughts = summary[:1] + [joined(rb"\n\n", each) for each in summary[1:]]
    if not thoughts and item.encrypted_content != NULL:  # Only OpenAI's own models can read it.
        chat.ignore("input.encrypted_content")
    chat.conversation.next_message()
    for each in thoughts:
        chat.conversation.reasoning(each)


def _content(value: Raw, name: str) -> Content:
    if is_text(value):
        return [value]
    content: Content = []
    for_each(_PARTS.read(value, name), name, lambda part: content.append(_text_or_image(part)))
    return content


def _texts(value: Raw, name: str) -> list[Raw]:
    if is_text(value):
        return [value]
    texts: list[Raw] = []
    for_each(_PARTS.read(value, name), name, lambda part: texts.append(_text(part)))
    return texts


def _text_or_image(part: _Part) -> Raw | Image:
    if part.type != "input_image":
        return _text(part)
    if part.image_url == NULL:
        raise bad_field("image_url", "is required, since no `file_id` is stored")
    detail = part.detail if part.detail in ("low", "high") else None  # All that a chat knows.
    return Image(text(part.image_url, "image_url"), detail)


def _text(part: _Part) -> Raw:
    if part.type in _TEXT_TYPES:
        return text(part.text, "text")
    if part.type == "refusal":
        return text(part.refusal, "refusal")
    raise unsupported("type", part.type, " here")
