"""Offers the tools of a Responses request as a chat's functions, and maps their calls back.

A chat has only functions, with plain names. So a custom tool, whose input is free text, becomes a
function with one string, and a tool in a namespace gets the namespace in front of its name.
"""

from typing import Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct, field

from proxy.api.translation.request import ChatRequest, Function
from proxy.api.translation.values import Shape, for_each, missing, paragraphs, unsupported
from proxy.protocol.errors import bad_field
from proxy.protocol.fields import NULL, Fields, encode, is_object, is_text, raw, read

MAX_NAMESPACE = 128  # Characters, which each of its tools repeats. OpenAI allows half as many.

_ONE_STRING = raw(
    {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
)


class _Format(Struct, gc=False):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str | None = None


class _Tool(Struct, gc=False):
    """The fields of every type of tool."""

    type: str
    name: str = ""
    description: str | None = None
    parameters: Raw = NULL
    strict: bool | None = None
    format: _Format | None = None
    tools: "list[_Tool] | None" = None
    is_async: Literal[False] | None = field(default=None, name="async")
    output_schema: Raw = NULL
    defer_loading: bool | None = None
    allowed_callers: tuple[Literal["direct"]] | None = None
    external_web_access: bool | None = None
    input_schema: None = None  # Anthropic's name, which is refused lest the schema be lost.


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


class _Scope(Struct, gc=False):
    """The request's list of tools, or a namespace's."""

    chat: ChatRequest
    callees: dict[str, Callee]
    namespace: str | None = None
    description: str | None = None  # It is said once, before its first tool's own.


_TOOLS = Shape[list[_Tool]](list[_Tool])


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def as_arguments(custom_input: str) -> str:
    return f'{{"input": {encode(custom_input).decode()}}}'


def as_input(arguments: str) -> str:
    """A custom tool's input. If the model has not wrapped it as asked, it is all that it wrote."""
    try:
        (only,) = msgspec.json.decode(arguments, type=dict[str, str]).values()
    except ValueError:
        return arguments
    return only


def read_tools(fields: Fields, chat: ChatRequest) -> dict[str, Callee]:
    """Returns the functions that the client knows as something else, by their names in the chat."""
    scope = _Scope(chat, {})
    if (tools := fields.get("tools", NULL)) != NULL:
        for_each(_TOOLS.read(tools, "tools"), "tools", _offer, scope)
    if is_text(fields.get("tool_choice", NULL)):
        chat.choose(read(fields, "tool_choice", Literal["auto", "none", "required"]))
    elif choice := read(fields, "tool_choice", _Choice):
        _choose(chat, choice)
    if read(fields, "parallel_tool_calls", bool) is False:
        chat.allow_one_call()
    return scope.callees


def _offer(scope: _Scope, tool: _Tool) -> None:
    if tool.type == "function" or tool.type == "custom":
        _offer_function(scope, tool)
    elif tool.type == "namespace" and scope.namespace is None:
        if len(tool.name) > MAX_NAMESPACE:
            raise bad_field("name", f"is longer than {MAX_NAMESPACE} characters")
        inner = _Scope(scope.chat, scope.callees, tool.name or missing("name"), tool.description)
        for_each(tool.tools or (), "tools", _offer, inner)
    elif tool.type == "web_search" and tool.external_web_access is False:
        scope.chat.ignore("tools.web_search")  # Codex's default: only OpenAI's own index.
    else:
        raise unsupported("type", tool.type, ": the client must run its tools itself")


def _offer_function(scope: _Scope, tool: _Tool) -> None:
    chat, is_custom = scope.chat, tool.type == "custom"
    name = function_name(tool.name or missing("name"), scope.namespace)
    function = Function(name, tool.description, None, bool(tool.strict))
    if is_custom:
        function.parameters = _ONE_STRING
        if (form := tool.format) and form.type == "grammar":
            chat.ignore("tools.format")  # The model is told of it, but nothing enforces it.
            grammar = form.definition or missing("format.definition")
            rule = f"`input` must follow this {form.syntax} grammar:\n{grammar}"
            function.description = paragraphs(function.description, rule)
    elif is_object(tool.parameters):
        function.parameters = tool.parameters
    elif tool.parameters != NULL:
        raise bad_field("parameters", "must be an object")
    if tool.defer_loading:
        chat.ignore("tools.defer_loading")
    if tool.output_schema != NULL:
        chat.ignore("tools.output_schema")
    if scope.namespace or is_custom:
        function.description = paragraphs(scope.description, function.description)
        scope.callees[name], scope.description = Callee(tool.name, scope.namespace, is_custom), None
    chat.offer(function)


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
