"""Offers the tools of a Responses request as a chat's functions, and maps their calls back.

A chat has only functions, with plain names. So a custom tool, whose input is free text, becomes a
function with one string, and a tool in a namespace gets the namespace in front of its name.
"""

from functools import partial
from typing import Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct

from proxy.api.translation.request import ChatRequest, Function
from proxy.api.translation.values import Shape, for_each, joined, quoted, text, unsupported
from proxy.protocol.errors import bad_field
from proxy.protocol.fields import NULL, Fields, is_object, is_text, raw, read

_ONE_STRING = raw(
    {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
)


class _Format(Struct, gc=False):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: Raw = NULL


class _Tool(Struct, gc=False):
    """The fields of every type of tool."""

    type: str
    name: str = ""
    description: Raw = NULL
    parameters: Raw = NULL
    strict: bool | None = None
    format: _Format | None = None
    tools: Raw = NULL
    defer_loading: bool | None = None
    allowed_callers: tuple[Literal["direct"]] | None = None
    external_web_access: bool | None = None


class _Choice(Struct, gc=False):
    type: str
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: "list[_Choice]" = []


class Callee(NamedTuple):
    """A function, as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


_TOOLS = Shape(list[_Tool])


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def as_arguments(custom_input: Raw) -> Raw:
    return quoted(Raw(b'{"input": %b}' % bytes(custom_input)))


def as_input(arguments: str) -> str:
    """A custom tool's input. If the model has not wrapped it as asked, it is all that it wrote."""
    try:
        (only,) = msgspec.json.decode(arguments, type=dict[str, str]).values()
    except ValueError:
        return arguments
    return only


def read_tools(fields: Fields, chat: ChatRequest) -> dict[str, Callee]:
    """Returns the functions that the client knows as something else, by their names in the chat."""
    callees: dict[str, Callee] = {}
    if (tools := fields.get("tools", NULL)) != NULL:
        for_each(_TOOLS.read(tools, "tools"), "tools", partial(_offer, chat, callees, None))
    if is_text(fields.get("tool_choice", NULL)):
        chat.choose(read(fields, "tool_choice", Literal["auto", "none", "required"]))
    elif choice := read(fields, "tool_choice", _Choice):
        _choose(chat, choice)
    if read(fields, "parallel_tool_calls", bool) is False:
        chat.allow_one_call()
    return callees


def _offer(chat: ChatRequest, callees: dict[str, Callee], group: _Tool | None, tool: _Tool) -> None:
    if tool.type == "web_search" and tool.external_web_access is False:
        chat.ignore("tools.web_search")  # Codex's default: only OpenAI's own index of the web.
        return
    if tool.type not in ("function", "custom") and (group or tool.type != "namespace"):
        raise unsupported("type", tool.type, ": the client must run its tools itself")
    if not tool.name:
        raise bad_field("name", "is required")
    if tool.description != NULL:
        text(tool.description, "description")
    if tool.type == "namespace":
        for_each(_TOOLS.read(tool.tools, "tools"), "tools", partial(_offer, chat, callees, tool))
        return
    if tool.defer_loading:
        chat.ignore("tools.defer_loading")
    callee = Callee(tool.name, group.name if group else None, tool.type == "custom")
    function = _as_function(chat, tool, function_name(callee.name, callee.namespace))
    if group and group.description != NULL:  # It is said once, before its first tool's own.
        function.description = _paragraphs(group.description, function.description)
        group.description = NULL
    chat.offer(function)
    if callee.namespace or callee.is_custom:
        callees[function.name] = callee


def _as_function(chat: ChatRequest, tool: _Tool, name: str) -> Function:
    description = None if tool.description == NULL else tool.description
    function = Function(name, description, strict=bool(tool.strict))
    if tool.type == "custom":
        function.parameters = _ONE_STRING
        if tool.format and tool.format.type == "grammar":
            chat.ignore("tools.format")  # The model is told of it, but nothing enforces it.
            lead = rb"`input` must follow this %b grammar:\n" % tool.format.syntax.encode()
            grammar = joined(lead, text(tool.format.definition, "format.definition"))
            function.description = _paragraphs(description, grammar)
    elif is_object(tool.parameters):
        function.parameters = tool.parameters
    elif tool.parameters != NULL:
        raise bad_field("parameters", "must be an object")
    return function


def _paragraphs(first: Raw | None, second: Raw | None) -> Raw | None:
    return joined(first, rb"\n\n", second) if first and second else first or second


def _choose(chat: ChatRequest, choice: _Choice) -> None:
    if choice.type in ("function", "custom"):
        chat.choose_function(function_name(choice.name, choice.namespace))
    elif choice.type == "allowed_tools":  # A chat can only leave the others out.
        allowed = {function_name(each.name, each.namespace) for each in choice.tools}
        if not allowed <= chat.functions.keys():
            raise bad_field("tool_choice.tools", "has a tool that is not among `tools`")
        chat.functions = {name: each for name, each in chat.functions.items() if name in allowed}
        chat.choose(choice.mode)
    else:
        raise unsupported("tool_choice.type", choice.type)
