"""What several engines demand of a chat, and do to it before their template sees it."""

import json
from contextlib import suppress
from typing import Literal

import msgspec

from devengine.contracts.call import Body
from devengine.contracts.contract import Json, convert
from devengine.core.errors import Refused

FUNCTION_FIELDS = ("name", "description", "parameters", "strict")


class _Function(msgspec.Struct):
    name: str
    arguments: str | Json | None = None


class _Tool(msgspec.Struct):
    """Also a call of a tool, and the choice of one."""

    function: _Function
    type: Literal["function"] = "function"


class _Message(msgspec.Struct):
    role: str
    content: str | list[Json] | None = None
    tool_calls: list[_Tool] | None = None


def check(body: Body) -> None:
    if not convert(body.messages, list[_Message]):
        raise Refused("`messages` cannot be empty")
    if "chat_template" in (body.chat_template_kwargs or {}):
        raise Refused("A request may not bring its own chat template")
    names = [tool.function.name for tool in convert(body.tools or [], list[_Tool])]
    if body.tool_choice == "required" and not names:
        raise Refused("`tool_choice` needs `tools`")
    if (chosen := chosen_tool(body)) and chosen not in names:
        raise Refused(f"`tool_choice` names {chosen}, which is not among the `tools`")


def chosen_tool(body: Body) -> str | None:
    choice = body.tool_choice
    return convert(choice, _Tool).function.name if isinstance(choice, dict) else None


def as_tool(function: Json) -> Json:
    """Unknown fields are lost, and a missing description or schema is added as null."""
    known = {key: value for key, value in function.items() if key in FUNCTION_FIELDS}
    if known.get("strict") is None:
        known.pop("strict", None)
    missing = {key: None for key in ("description", "parameters") if key not in known}
    return {"type": "function", "function": known | missing}


def as_declared(tools: list[Json]) -> list[Json]:
    """Each function's fields take the order of the engine's own class, whatever the client's."""
    convert(tools, list[_Tool])
    return [as_tool({key: tool["function"].get(key) for key in FUNCTION_FIELDS}) for tool in tools]


def with_parsed_calls(message: Json, *, forgiving: bool = False) -> Json:
    """Templates expect a call's arguments as an object, and clients send them as text.

    A `forgiving` engine takes any that are no object for an empty one.
    """
    calls = [
        call | {"function": _parsed(call["function"], forgiving=forgiving)}
        for call in message.get("tool_calls") or ()
    ]
    return message | {"tool_calls": calls} if calls else message


def _parsed(function: Json, *, forgiving: bool) -> Json:
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        if not forgiving:
            raise Refused("The arguments of a tool call must be a JSON object")
        arguments = {}
    return function | {"arguments": arguments}


def template_arguments(body: Body, tools: list[Json], *, opens_turn: bool) -> Json:
    arguments: Json = {"tools": tools or None, "add_generation_prompt": opens_turn}
    if effort := body.reasoning_effort:
        arguments |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return arguments | (body.chat_template_kwargs or {})
