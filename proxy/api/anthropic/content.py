"""Reads the `system` and `messages` of Anthropic's API into a conversation."""

from typing import Literal

from msgspec import Raw, Struct

from proxy.api.translation.conversation import Content, Image
from proxy.api.translation.histories import UNSETTLED_MESSAGES, Histories, History, cut_before
from proxy.api.translation.request import ChatRequest
from proxy.api.translation.values import Shape, for_each, missing, spelling, unsupported
from proxy.protocol.errors import BadField, bad_field
from proxy.protocol.fields import NULL, Fields


class _Citations(Struct, gc=False):
    enabled: bool | None = None


class _Source(Struct, gc=False):
    type: str
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    content: "str | list[_Block] | None" = None


class _Block(Struct, gc=False):
    """The fields of every type of block. A field that may only be `None` is there to be refused."""

    type: str
    text: str | None = None
    thinking: str | None = None
    id: str = ""
    name: str = ""
    input: Raw = NULL
    tool_use_id: str = ""
    content: "str | list[_Block] | None" = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None
    source: str | _Source | None = None
    title: str | None = None
    context: str | None = None
    citations: Raw = NULL
    tool_name: str | None = None
    toolset_name: None = None
    transformations: None = None


class _Message(Struct, gc=False):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]
    clear_at: Literal["never"] | None = None
    output_config: None = None


_MESSAGES = Shape[list[_Message]](list[_Message])
_CITATIONS = Shape[_Citations](_Citations)
_SYSTEM = Shape[str | list[_Block]](str | list[_Block])


def read_conversation(fields: Fields, chat: ChatRequest, histories: Histories) -> None:
    if (system := fields.get("system", NULL)) != NULL:
        chat.conversation.system(_texts(_SYSTEM.read(system, "system"), "system"))
    if "messages" not in fields:
        missing("messages")
    if histories.is_for(source := fields["messages"]):
        _read_long(source, chat, histories)
    else:
        for_each(_messages(source), "messages", _take_message, chat)


def _messages(source: Raw) -> list[_Message]:
    if not (messages := _MESSAGES.read(source, "messages")):
        raise bad_field("messages", "must have at least one message")
    return messages


def _read_long(source: Raw, chat: ChatRequest, histories: Histories) -> None:
    """Go on from an earlier request's translation, and leave this one's for the next."""
    conversation = chat.conversation
    variant = conversation.shows_late_system
    earlier, rest = histories.find(source, variant) or (None, source)
    try:
        messages = _messages(rest)
    except BadField:
        if earlier is not None:
            _messages(source)  # Its refusal has the message's place in the whole.
        raise
    first = earlier.length if earlier else 0
    if earlier is not None:
        conversation.begin_with(earlier.messages, earlier.has_images)
        chat.ignored |= earlier.ignored
    users = (n for n, m in enumerate(messages[:-UNSETTLED_MESSAGES], 1) if m.role == "user")
    kept, systems = max(users, default=0), conversation.opening_systems
    for_each(messages[:kept], "messages", _take_message, chat, first)
    # A system message at the start has joined the instructions, which no history holds.
    if kept and conversation.opening_systems == systems and (translated := conversation.settled()):
        beginning, ignored = cut_before(source, rest, kept), frozenset(chat.ignored)
        history = History(beginning, first + kept, translated, conversation.has_images, ignored)
        histories.keep(history, earlier, variant)
    for_each(messages[kept:], "messages", _take_message, chat, first + kept)


def _take_message(chat: ChatRequest, message: _Message) -> None:
    conversation, content = chat.conversation, message.content
    if message.role == "assistant":
        conversation.next_message()
        if isinstance(content, str):
            conversation.assistant(content)
        else:
            for_each(content, "content", _take_output, chat)
    elif message.role == "system":
        conversation.system(_texts(content, "content"))
    elif isinstance(content, str):
        conversation.user([content])
    else:
        said: Content = []
        for_each(content, "content", _take_input, (chat, said))
        if said or not content:
            conversation.user(said)


def _take_output(chat: ChatRequest, block: _Block) -> None:
    """A block of the assistant's."""
    if block.type == "text":
        chat.conversation.assistant(missing("text") if block.text is None else block.text)
    elif block.type == "tool_use":
        call_id, name = block.id or missing("id"), block.name or missing("name")
        if (arguments := spelling(block.input, "input"))[0] != "{":
            raise bad_field("input", "must be an object")
        chat.conversation.call(call_id, name, arguments)
    elif block.type == "thinking":
        if block.thinking:
            chat.conversation.reasoning(block.thinking)
    elif block.type == "redacted_thinking":  # Only Anthropic's own models can read it.
        chat.ignore("redacted_thinking")
    else:
        raise unsupported("type", block.type, " in the assistant's message")


def _take_input(message: tuple[ChatRequest, Content], block: _Block) -> None:
    """A block of the user's. Results must follow their calls, so they go ahead of what is said."""
    chat, said = message
    if block.type != "tool_result":
        _take_content(said, block)
        return
    result: str | Content
    if isinstance(block.content, list):
        result = []
        for_each(block.content, "content", _take_content, result)
    else:
        result = block.content or ""
    if block.is_error or block.status == "failed":
        result = _as_error(result)
    chat.conversation.result(block.tool_use_id or missing("tool_use_id"), result)


def _as_error(result: str | Content) -> Content:
    """A chat has no flag for it, so the model is told in words."""
    parts: Content = [result] if isinstance(result, str) else result
    if parts and isinstance(parts[0], str):
        return [f"Error: {parts[0]}", *parts[1:]]
    return ["Error", *parts]


def _texts(content: str | list[_Block] | None, name: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    texts: list[str] = []
    for_each(missing(name) if content is None else content, name, _take_text, texts)
    return texts


def _take_text(texts: list[str], block: _Block) -> None:
    if block.type != "text":
        raise unsupported("type", block.type, " here")
    texts.append(missing("text") if block.text is None else block.text)


def _take_content(content: Content, block: _Block) -> None:
    if block.type == "text":
        content.append(missing("text") if block.text is None else block.text)
    elif block.type == "image":
        content.append(_image(_source_of(block)))
    elif block.type in ("document", "search_result"):
        content += _document(block)
    elif block.type == "tool_reference":  # The tool itself is in the prompt, deferred or not.
        content.append(block.tool_name or missing("tool_name"))
    else:
        raise unsupported("type", block.type)


def _source_of(block: _Block) -> _Source:
    if not isinstance(block.source, _Source):
        raise bad_field("source", "must be an object")
    return block.source


def _image(source: _Source) -> Image:
    if source.type == "url":
        return Image(source.url or missing("source.url"))
    if source.type != "base64":
        raise unsupported("source.type", source.type)
    media_type = source.media_type or missing("source.media_type")
    return Image(f"data:{media_type};base64,{source.data or missing('source.data')}")


def _document(block: _Block) -> list[str]:
    """Its text, after whatever the client says about it."""
    if block.citations != NULL and _CITATIONS.read(block.citations, "citations").enabled:
        raise bad_field("citations", "is not supported")
    about = [block.title, block.context]
    if block.type == "search_result":
        about.append(block.source if isinstance(block.source, str) else missing("source"))
        body = _texts(block.content, "content")
    elif (source := _source_of(block)).type == "text":
        body = _texts(source.data, "source.data")
    elif source.type == "content":
        body = _texts(source.content, "source.content")
    else:
        raise unsupported("source.type", source.type, " for a document: send its text")
    return [*filter(None, about), *body]
