"""Reads the `system` and `messages` of Anthropic's API into a conversation."""

from functools import partial
from typing import Literal

from msgspec import Raw, Struct

from proxy.api.translation.conversation import Content, Image
from proxy.api.translation.request import ChatRequest
from proxy.api.translation.values import EMPTY, Shape, for_each, joined, quoted, text, unsupported
from proxy.protocol.errors import bad_field
from proxy.protocol.fields import NULL, Fields, is_object, is_text


class _Message(Struct, gc=False):
    role: Literal["user", "assistant", "system"]
    content: Raw


class _Block(Struct, gc=False):
    """The fields of every type of block."""

    type: str
    text: Raw = NULL
    thinking: Raw = NULL
    id: str = ""
    name: str = ""
    input: Raw = NULL
    tool_use_id: str = ""
    content: Raw = NULL
    is_error: bool | None = None
    source: Raw = NULL
    title: Raw = NULL
    context: Raw = NULL
    citations: Raw = NULL
    tool_name: Raw = NULL


class _Source(Struct, gc=False):
    type: str
    media_type: Raw = NULL
    data: Raw = NULL
    url: Raw = NULL
    content: Raw = NULL


class _Citations(Struct, gc=False):
    enabled: bool | None = None


_MESSAGES = Shape(list[_Message])
_BLOCKS = Shape(list[_Block])
_SOURCE = Shape(_Source)
_CITATIONS = Shape(_Citations)


def read_conversation(fields: Fields, chat: ChatRequest) -> None:
    if (system := fields.get("system", NULL)) != NULL:
        chat.conversation.system(_texts(system, "system"))
    messages = _MESSAGES.read(fields.get("messages", NULL), "messages")
    if not messages:
        raise bad_field("messages", "must have at least one message")
    for_each(messages, "messages", partial(_take_message, chat))
    if chat.conversation.take_prefill("messages"):
        chat.continue_final_message()


def _take_message(chat: ChatRequest, message: _Message) -> None:
    conversation, content = chat.conversation, message.content
    if message.role == "assistant":
        conversation.next_message()
        if is_text(content):
            conversation.assistant(content)
        else:
            for_each(_BLOCKS.read(content, "content"), "content", partial(_take_output, chat))
    elif message.role == "system":
        conversation.system(_texts(content, "content"))
    elif is_text(content):
        conversation.user([content])
    else:
        said: Content = []
        blocks = _BLOCKS.read(content, "content")
        for_each(blocks, "content", partial(_take_input, chat, said))
        if said or not blocks:
            conversation.user(said)


def _take_output(chat: ChatRequest, block: _Block) -> None:
    """A block of the assistant's."""
    if block.type == "text":
        chat.conversation.assistant(text(block.text, "text"))
    elif block.type == "tool_use":
        if not (block.id and block.name):
            raise bad_field("name" if block.id else "id", "is required")
        if not is_object(block.input):
            raise bad_field("input", "must be an object")
        chat.conversation.call(block.id, block.name, quoted(block.input))
    elif block.type == "thinking":
        if block.thinking != EMPTY:
            chat.conversation.reasoning(text(block.thinking, "thinking"))
    elif block.type == "redacted_thinking":  # Only Anthropic's own models can read it.
        chat.ignore("redacted_thinking")
    else:
        raise unsupported("type", block.type, " in the assistant's message")


def _take_input(chat: ChatRequest, said: Content, block: _Block) -> None:
    """A block of the user's. Results must follow their calls, so they go ahead of what is said."""
    if block.type != "tool_result":
        _take_content(said, block)
        return
    if not block.tool_use_id:
        raise bad_field("tool_use_id", "is required")
    content = [] if block.content == NULL else _content(block.content, "content")
    if block.is_error:  # A chat has no such flag, so the model is told in words.
        if content and isinstance(content[0], Raw):
            content[0] = joined(b"Error: ", content[0])
        else:
            content.insert(0, joined(b"Error"))
    chat.conversation.result(block.tool_use_id, content)


def _content(value: Raw, name: str) -> Content:
    if is_text(value):
        return [value]
    content: Content = []
    for_each(_BLOCKS.read(value, name), name, partial(_take_content, content))
    return content


def _texts(value: Raw, name: str) -> list[Raw]:
    if is_text(value):
        return [value]
    texts: list[Raw] = []

    def take(block: _Block) -> None:
        if block.type != "text":
            raise unsupported("type", block.type, " here")
        texts.append(text(block.text, "text"))

    for_each(_BLOCKS.read(value, name), name, take)
    return texts


def _take_content(content: Content, block: _Block) -> None:
    if block.type == "text":
        content.append(text(block.text, "text"))
    elif block.type == "image":
        content.append(_image(_SOURCE.read(block.source, "source")))
    elif block.type in ("document", "search_result"):
        content += _document(block)
    elif block.type == "tool_reference":  # The tool itself is in the prompt, deferred or not.
        content.append(text(block.tool_name, "tool_name"))
    else:
        raise unsupported("type", block.type)


def _image(source: _Source) -> Image:
    if source.type == "url":
        return Image(text(source.url, "source.url"))
    if source.type != "base64":
        raise unsupported("source.type", source.type)
    media_type = text(source.media_type, "source.media_type")
    return Image(joined(b"data:", media_type, b";base64,", text(source.data, "source.data")))


def _document(block: _Block) -> list[Raw]:
    """Its text, after whatever the client says about it."""
    if block.citations != NULL and _CITATIONS.read(block.citations, "citations").enabled:
        raise bad_field("citations", "is not supported")
    about = {"title": block.title, "context": block.context}
    if block.type == "search_result":
        about["source"], body = block.source, _texts(block.content, "content")
    elif (source := _SOURCE.read(block.source, "source")).type == "text":
        body = [text(source.data, "source.data")]
    elif source.type == "content":
        body = _texts(source.content, "source.content")
    else:
        raise unsupported("source.type", source.type, " for a document: send its text")
    return [text(value, name) for name, value in about.items() if value != NULL] + body
