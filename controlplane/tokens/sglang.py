"""How SGLang 1.0 turns a chat request into text.

It keeps the fields of a message that it knows, shows only the tools that `tool_choice` allows, and
always adds the generation prompt. So an assistant's message at the end is either the start of the
answer, which it appends to that prompt, or is passed off as the user's.
"""

from collections.abc import Mapping
from typing import Any

from jinja2 import nodes

from controlplane.tokens.chat_template import (
    ChatTemplate,
    Fields,
    Json,
    Rendering,
    Untokenizable,
    name_of,
    option,
    owner_of_content,
    parse_arguments,
    rebuilt,
    refuse,
    unfiltered,
)
from controlplane.tokens.sglang_schemas import repair_schema

_MEDIA_WORDS = ("image", "audio", "video", "vision")
_MESSAGE_FIELDS = (
    *("tool_call_id", "name", "phase", "reasoning_content"),
    *("tool_calls", "tools", "prefix"),
)
_THOUGHTS = ("thinking", "reasoning")  # The types of parts that hold an assistant's reasoning.


def as_loaded(source: str) -> str:
    """What SGLang makes of the text of the file that `--chat-template` names."""
    return source.strip("\n").replace("\\n", "\n")


class Renderer:
    def __init__(self, templates: Mapping[str, ChatTemplate], defaults: Mapping[str, Any]) -> None:
        self._defaults = defaults
        self._template = template = next(iter(templates.values()))  # Even for a chat with tools.
        self._takes_parts = any(word in template.source for word in _MEDIA_WORDS) or any(
            name_of(owner_of_content(unfiltered(loop.iter))) in ("message", "msg", "m")
            for loop in template.tree.find_all(nodes.For)
        )
        # Nemotron 3 Super has a switch of its own for low effort.
        self._has_low_effort = all(
            word in template.source for word in ("low_effort", "truncate_history_thinking")
        )

    def render(self, fields: Fields) -> Rendering:
        refuse(fields, "input_ids")
        messages = rebuilt(fields, "messages", _message, self._takes_parts)
        answer_start = ""
        match messages:
            case [*_, {"role": "assistant", "content": str(text)} as last]:
                if option(fields, "continue_final_message", bool, False):
                    messages, answer_start = messages[:-1], text
                elif "reasoning_content" not in last:
                    messages[-1] = {"role": "user", "content": text}
        tools = _allowed_tools(fields)
        arguments = self._arguments(fields) | {"add_generation_prompt": True, "tools": tools}
        try:
            text = self._template.render(messages, arguments)
        except Untokenizable:
            if not tools:
                raise
            # Some templates want the functions without their wrappers.
            arguments["tools"] = [tool["function"] for tool in tools]
            text = self._template.render(messages, arguments)
        return Rendering(text, answer_start=answer_start)

    def _arguments(self, fields: Fields) -> Json:
        """`chat_template_kwargs` outrank the defaults, and those outrank `reasoning_effort`."""
        given = option(fields, "chat_template_kwargs", dict, {})
        effort, thinking = _reasoning(fields)
        if thinking is not None:
            given = {"thinking": thinking, "enable_thinking": thinking} | given
        if given.get("reasoning_effort") is None:
            given.pop("reasoning_effort", None)
        arguments = {**self._defaults, **given}
        if effort is not None:
            arguments.setdefault("reasoning_effort", effort)
        asked = given.get("reasoning_effort", effort) or arguments.get("reasoning_effort")
        if self._has_low_effort and asked == "low":
            arguments.setdefault("low_effort", True)
        return arguments


def _reasoning(fields: Fields) -> tuple[object, bool | None]:
    """The effort, and whether to think, from OpenAI's, OpenRouter's and Anthropic's fields."""
    effort, thinking = option(fields, "reasoning_effort", object, None), None
    if isinstance(reasoning := option(fields, "reasoning", object, None), dict):
        effort = _first(reasoning.get("effort"), reasoning.get("reasoning_effort"), effort)
        enabled = _first(reasoning.get("enabled"), reasoning.get("enable"))
        if isinstance(enabled, str):
            enabled = enabled.strip().lower() in ("1", "true", "yes", "y", "on")
        thinking = True if enabled else None
    kind = None
    if isinstance(config := option(fields, "thinking", object, None), dict):
        effort, kind, thinking = _first(config.get("effort"), effort), config.get("type"), True
    if effort is not None:
        effort = _effort(effort)
        thinking = effort != "none"
    return effort, thinking if kind is None else kind != "disabled"


def _effort(effort: Any) -> str | float:
    if isinstance(effort, str) and effort.isalpha():
        return "none" if effort == "off" else effort
    return float(effort)


def _first(*values: object) -> object:
    return next((value for value in values if value is not None), None)


def _allowed_tools(fields: Fields) -> list[Json] | None:
    choice = option(fields, "tool_choice", object, None)
    if choice == "none":
        return None
    tools = rebuilt(fields, "tools", _tool)
    if isinstance(choice, dict):
        tools = [tool for tool in tools if tool["function"]["name"] == choice["function"]["name"]]
    return tools or None


def _tool(tool: Json) -> Json:
    """A function keeps the order of the keys that were sent, and gets the missing ones last."""
    function = {
        key: value
        for key, value in tool["function"].items()
        if key in ("name", "description", "parameters", "defer_loading")
        or (key == "strict" and value is not None)
    }
    function.setdefault("description", None)
    repair_schema(function.setdefault("parameters", None))
    shown = {"type": tool.get("type", "function"), "function": function}
    if tool.get("defer_loading") is not None:
        shown["defer_loading"] = tool["defer_loading"]
    deferred = _first(function.get("defer_loading"), tool.get("defer_loading"))
    if deferred is None:
        function.pop("defer_loading", None)
    else:
        function["defer_loading"] = deferred
    return shown


def _message(given: Json, takes_parts: bool) -> Json:
    role, content = given["role"].lower(), given.get("content")
    message = {"role": role, "content": content or ""}
    if isinstance(content, list):
        given = _with_thoughts(given)
    if role != "user" and (len(given) > 2 or "content" not in given):
        message |= _other_fields(given, role)
    if isinstance(content, list):
        if takes_parts:
            del message["content"]  # It comes last then, which shows if a template prints it all.
        message["content"] = _content(content, role, takes_parts)
    return message


def _with_thoughts(given: Json) -> Json:
    """Parts that hold reasoning stand in for the message's own, if it has none."""
    thoughts = [
        part.get("thinking") or part.get("text") or ""
        for part in given["content"]
        if part["type"] in _THOUGHTS
    ]
    if thoughts and not isinstance(given.get("reasoning"), str):
        return given | {"reasoning": "".join(thoughts)}
    return given


def _other_fields(given: Json, role: str) -> Json:
    is_assistant = role == "assistant"
    if is_assistant and isinstance(given.get("reasoning"), str):
        given["reasoning_content"] = _first(given.get("reasoning_content"), given["reasoning"])
    kept = {name: given[name] for name in _MESSAGE_FIELDS if given.get(name) is not None}
    if "tool_calls" in kept:
        kept["tool_calls"] = [_call(each, is_assistant) for each in kept["tool_calls"]]
    if "tools" in kept:
        kept["tools"] = [_tool(each) for each in kept["tools"]]
    return kept


def _call(call: Json, parse: bool) -> Json:
    name, arguments = call["function"].get("name"), call["function"].get("arguments")
    if parse and isinstance(arguments, str):
        arguments = _within_64_bits(parse_arguments(arguments))
    function = {"name": name, "arguments": arguments}
    return {
        "id": call.get("id"),
        "index": call.get("index"),
        "type": "function",
        "function": function,
    }


def _within_64_bits(value: object) -> object:
    """SGLang's parser of arguments makes a float of any wider integer."""
    if type(value) is dict:
        return {key: _within_64_bits(each) for key, each in value.items()}
    if type(value) is list:
        return [_within_64_bits(each) for each in value]
    return float(value) if type(value) is int and not -(2**63) <= value < 2**64 else value


def _content(given: list[Json], role: str, takes_parts: bool) -> str | list[Json]:
    parts = []
    for part in given:
        if part["type"] == "text":
            parts.append({"type": "text", "text": part["text"]})
        elif part["type"] == "tool_reference":
            parts.append({"type": "tool_reference", "name": part["name"]})
        elif part["type"] not in _THOUGHTS:
            raise Untokenizable("a message has a part that is not text")
    texts = [part["text"] for part in parts if part["type"] == "text"]
    if not takes_parts or (role == "tool" and len(texts) == len(parts)):
        return " ".join(texts)
    return parts
