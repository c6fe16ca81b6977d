"""Translates a request of Anthropic's Messages API into a chat."""

from typing import Literal

from msgspec import Raw, Struct

from proxy.api.anthropic.content import read_conversation
from proxy.api.anthropic.writer import MessageWriter
from proxy.api.front_end import ParsedRequest
from proxy.api.translation.histories import Histories
from proxy.api.translation.request import PASSED_FIELDS, ChatRequest, Effort, Function, TokenLimit
from proxy.api.translation.values import (
    Shape,
    check_known,
    for_each,
    missing,
    options,
    paragraphs,
    spelling,
    unsupported,
)
from proxy.protocol.errors import bad_field
from proxy.protocol.fields import NULL, TRUE, Fields, given, is_object, raw, read

_KNOWN_FIELDS = PASSED_FIELDS | {
    *("model", "stream", "max_tokens", "system", "messages", "stop_sequences"),
    *("tools", "tool_choice", "thinking", "output_config", "output_format", "context_management"),
    # These concern billing, caching and where Anthropic would serve it, and not the answer.
    *("metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"),
    *("billing_policy", "server_timeout_minutes"),
}
_CHOICES: dict[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
}


class _Tool(Struct, gc=False):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Raw = NULL
    input_examples: Raw = NULL
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: tuple[Literal["direct"]] | None = None


class _Edit(Struct, gc=False):
    type: str
    keep: object = None


class _Metadata(Struct, gc=False):
    user_id: str | None = None


_TOOLS = Shape[list[_Tool]](list[_Tool])


def translate_message(histories: Histories, fields: Fields, chat: ChatRequest) -> ParsedRequest:
    limit = read(fields, "max_tokens", TokenLimit) or missing("max_tokens")
    chat.limit_output(limit)
    if stops := read(fields, "stop_sequences", list[str]):
        if "stop" in chat.body:
            raise bad_field("stop", "cannot be given beside `stop_sequences`")
        chat.body["stop"] = fields["stop_sequences"]
    translate_prompt(histories, fields, chat)
    parsed = chat.parsed(MessageWriter(chat, limit, stops or []))
    if (metadata := read(fields, "metadata", _Metadata)) and metadata.user_id:
        parsed.cache_key = metadata.user_id.encode()  # Claude Code's names its session.
    return parsed


def translate_prompt(histories: Histories, fields: Fields, chat: ChatRequest) -> ChatRequest:
    """All that `count_tokens` has in common with a message."""
    if "thread" in fields and given(fields, "thread"):
        raise bad_field("thread", "is not supported, since no conversation is stored")
    check_known(fields, _KNOWN_FIELDS)
    read_conversation(fields, chat, histories)
    if (tools := fields.get("tools", NULL)) != NULL:
        for_each(_TOOLS.read(tools, "tools"), "tools", _offer, chat)
    if "tool_choice" in fields:
        _choose(fields, chat)
    if "thinking" in fields:
        _think(fields, chat)
    if "output_config" in fields or "output_format" in fields:
        _configure_output(fields, chat)
    if "context_management" in fields:
        management = options(fields, "context_management", {"edits"})
        edits = read(management, "context_management.edits", list[_Edit]) or []
        for_each(edits, "context_management.edits", _check_edit, chat)
    if chat.conversation.take_prefill("messages"):
        chat.continue_final_message()
    chat.finish("messages")
    return chat


def _offer(chat: ChatRequest, tool: _Tool) -> None:
    if tool.type not in (None, "custom"):
        raise unsupported("type", tool.type, ": a tool must bring its own `input_schema`")
    if not is_object(tool.input_schema):
        raise bad_field("input_schema", "must be an object")
    description = tool.description
    if tool.input_examples != NULL:
        examples = spelling(tool.input_examples, "input_examples")
        description = paragraphs(description, f"Examples of input: {examples}")
    if tool.defer_loading:
        chat.ignore("tools.defer_loading")
    name = tool.name or missing("name")
    chat.offer(Function(name, description, tool.input_schema, bool(tool.strict)))


def _choose(fields: Fields, chat: ChatRequest) -> None:
    choice = options(fields, "tool_choice", {"type", "name", "disable_parallel_tool_use"})
    if not choice:
        return
    kind = read(choice, "tool_choice.type", str)
    if kind == "tool":
        chat.choose_function(read(choice, "tool_choice.name", str))
    elif kind in _CHOICES:
        chat.choose(_CHOICES[kind])
    else:
        raise unsupported("tool_choice.type", kind)
    if given(choice, "tool_choice.disable_parallel_tool_use"):
        chat.allow_one_call()


def _think(fields: Fields, chat: ChatRequest) -> None:
    thinking = options(fields, "thinking", {"type", "budget_tokens", "display", "block_binding"})
    if not thinking:
        return
    kind = read(thinking, "thinking.type", str)
    if kind not in ("enabled", "adaptive", "disabled"):
        raise unsupported("thinking.type", kind)
    chat.think(enabled=kind != "disabled")
    if "thinking.budget_tokens" in thinking:
        chat.ignore("thinking.budget_tokens")
    if read(thinking, "thinking.display", str) == "omitted":
        # It is shown even so, since the client must have it to send it back in the next turn.
        chat.ignore("thinking.display")


def _configure_output(fields: Fields, chat: ChatRequest) -> None:
    config = options(fields, "output_config", {"effort", "format"})
    if effort := read(config, "output_config.effort", Effort):
        chat.set_effort(effort)
    # The second is its name from before it left beta.
    for place, name in ((config, "output_config.format"), (fields, "output_format")):
        if form := options(place, name, {"type", "schema"}):
            if (kind := read(form, f"{name}.type", str)) != "json_schema":
                raise unsupported(f"{name}.type", kind)
            if not is_object(schema := form.get(f"{name}.schema", NULL)):
                raise bad_field(f"{name}.schema", "must be an object")
            chat.require_schema({"name": raw("output"), "schema": schema, "strict": TRUE})


def _check_edit(_: ChatRequest, edit: _Edit) -> None:
    """Claude Code always asks to keep all thinking, which is to edit nothing."""
    if not (edit.type.startswith("clear_thinking") and edit.keep in ("all", {"type": "all"})):
        raise unsupported("type", edit.type, " unless it keeps everything")
