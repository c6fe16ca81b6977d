"""What the simulated model is to write, read from a chat request."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from devengine.core.errors import Refused
from devengine.turns.values import WORD, value_for

USUAL_CALLS = 2  # Enough for a turn to be broken between calls.
ANY_OBJECT = {"answer": f"a{WORD}"}


@dataclass(frozen=True)
class Task:
    thinks: bool
    calls: Sequence[tuple[str, Any]] = ()  # Names and arguments.
    json: str | None = None  # The whole answer, if it is structured.
    has_grammar: bool = False  # Nothing may then come before the calls or the JSON.

    @property
    def needs_script(self) -> bool:
        """Otherwise a chat without tools gets the usual words, which a completion can continue."""
        return bool(self.thinks or self.json)


class _Function(msgspec.Struct):
    name: str
    parameters: dict[str, Any] | None = None


class _Tool(msgspec.Struct):
    function: _Function


class _Schema(msgspec.Struct):
    schema: dict[str, Any] | None = None


class _Format(msgspec.Struct):
    type: str
    json_schema: _Schema | None = None


class _Message(msgspec.Struct):
    role: str
    content: str | list[dict[str, Any]] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(str(part.get("text", "")) for part in self.content)
        return self.content or ""


class _Chat(msgspec.Struct):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    tools: list[_Tool] | None = None
    tool_choice: str | _Tool | None = None
    response_format: _Format | None = None


def read_task(fields: Mapping[str, Any], *, thinks: bool, calls_tools: bool) -> Task:
    """A forced call outranks a format, and a format outranks the model's own wish to call."""
    try:
        chat = msgspec.convert(fields, _Chat)
    except ValueError as error:
        raise Refused(f"Invalid request: {error}") from error
    # A last message from the assistant is one that it is to continue.
    last = next((m for m in reversed(chat.messages) if m.role != "assistant"), chat.messages[-1])
    choice = chat.tool_choice
    functions = [tool.function for tool in chat.tools or () if calls_tools and choice != "none"]
    if isinstance(choice, _Tool):
        functions = [each for each in functions if each.name == choice.function.name]
    if functions and choice not in (None, "auto"):
        return Task(thinks, _calls(functions, last.text), has_grammar=True)
    if (wanted := chat.response_format) and wanted.type in ("json_object", "json_schema"):
        schema = wanted.json_schema.schema if wanted.json_schema else None
        return Task(thinks, json=_json_for(schema), has_grammar=True)
    if last.role == "tool":
        return Task(thinks)
    if "JSON" in last.text:
        return Task(thinks, json=_json_for(_object_in(last.text.partition("JSON")[2])))
    return Task(thinks, _calls(functions, last.text))


def _calls(functions: list[_Function], request: str) -> list[tuple[str, Any]]:
    """Those that the request names, with any arguments that it gives. Otherwise the first two."""
    calls = []
    for function in functions:
        if found := re.search(rf"\b{re.escape(function.name)}\(", request):
            rest = request[found.end() :]
            given = _object_in(rest) if rest.startswith("{") else None
            calls.append((function.name, _arguments(function) if given is None else given))
    return calls or [(each.name, _arguments(each)) for each in functions[:USUAL_CALLS]]


def _arguments(function: _Function) -> Any:
    return value_for({"type": "object"} | (function.parameters or {}))


def _json_for(schema: dict[str, Any] | None) -> str:
    return json.dumps(value_for(schema) if schema else ANY_OBJECT, ensure_ascii=False)


def _object_in(text: str) -> dict[str, Any] | None:
    try:
        found: dict[str, Any] = json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    except (ValueError, RecursionError):
        return None
    return found
