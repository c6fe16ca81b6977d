"""One conversation, written as a request to each of the three APIs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec

from benchmarks.overhead.requests import Request, Writer, post
from benchmarks.overhead.workers import THINK, TOOL, answer, turn

Json = dict[str, Any]

# With 20 rounds an agent's request has 60 KB. Codex's first has 41.
SYSTEM_CHARACTERS = 12_000
TOOLS = 12
RESULT_CHARACTERS = 1200

# The small model's own template shows no tools and no calls. This one does, as agents' models do.
TEMPLATE = """\
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}
{% if loop.first and tools %}
{% for tool in tools %}
{{ tool | tojson }}
{% endfor %}
{% endif %}
{% for call in message.tool_calls or [] %}
<tool_call>{{ call.function | tojson }}</tool_call>
{% endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}"""


@dataclass(frozen=True)
class Round:
    """The assistant's text and call, and the tool's result."""

    id: str
    text: str
    arguments: Json
    result: str


@dataclass(frozen=True)
class Conversation:
    question: str
    system: str = ""
    tools: tuple[Json, ...] = ()  # Each has a `name`, a `description` and `parameters`.
    rounds: tuple[Round, ...] = ()

    @classmethod
    def of_agent(cls, writer: Writer, *, thinks: bool = False, tools: int = TOOLS) -> Self:
        def tool(number: int) -> Json:
            names = ("cmd", "path", "reason", "pattern")
            fields = {name: {"type": "string", "description": writer.text(80)} for name in names}
            schema = {"type": "object", "properties": fields, "required": ["cmd"]}
            return {"name": f"tool_{number}", "description": writer.text(400), "parameters": schema}

        system = THINK * thinks + writer.text(SYSTEM_CHARACTERS)
        return cls(writer.text(200), system, tuple(map(tool, range(tools))))

    def after(self, rounds: int, writer: Writer) -> Self:
        text, first = writer.text, len(self.rounds)
        more = (
            Round(f"call_{number}", text(150), {"cmd": text(100)}, text(RESULT_CHARACTERS))
            for number in range(first, first + rounds)
        )
        return replace(self, rounds=(*self.rounds, *more))

    def request(self, api: str, tokens: int, *, stream: bool = False) -> Request:
        path, write = APIS[api]
        fields = {name: value for name, value in write(self, tokens, stream).items() if value}
        texts = [message["content"] for message in _history(self)]
        said = [token for _, token in turn(texts, tokens)] if self.tools else answer(texts, tokens)
        return Request(post(path, fields | {"stream": stream}), "".join(said))


def _history(chat: Conversation) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": chat.system}] if chat.system else []
    messages.append({"role": "user", "content": chat.question})
    for each in chat.rounds:
        call = {"id": each.id, "type": "function", "function": _function(each)}
        messages.append({"role": "assistant", "content": each.text, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": each.id, "content": each.result})
    return messages


def _function(call: Round) -> Json:
    return {"name": TOOL, "arguments": msgspec.json.encode(call.arguments).decode()}


def _chat(chat: Conversation, tokens: int, stream: bool) -> Json:
    return {
        "messages": _history(chat),
        "tools": [{"type": "function", "function": tool} for tool in chat.tools],
        "max_tokens": tokens,
        "stream_options": stream and {"include_usage": True},  # The other two always report it.
    }


def _messages(chat: Conversation, tokens: int, stream: bool) -> Json:
    messages: list[Json] = [{"role": "user", "content": chat.question}]
    for each in chat.rounds:
        call = {"type": "tool_use", "id": each.id, "name": TOOL, "input": each.arguments}
        result = {"type": "tool_result", "tool_use_id": each.id, "content": each.result}
        messages.append(
            {"role": "assistant", "content": [{"type": "text", "text": each.text}, call]}
        )
        messages.append({"role": "user", "content": [result]})
    cached = {"cache_control": {"type": "ephemeral"}}
    return {
        "system": chat.system and [{"type": "text", "text": chat.system} | cached],
        "messages": messages,
        "tools": [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
            for t in chat.tools
        ],
        "thinking": chat.system.startswith(THINK) and {"type": "adaptive"},
        "max_tokens": tokens,
    }


def _responses(chat: Conversation, tokens: int, stream: bool) -> Json:
    def message(role: str, kind: str, text: str) -> Json:
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}

    items = [message("user", "input_text", chat.question)]
    for each in chat.rounds:
        items.append(message("assistant", "output_text", each.text))
        items.append({"type": "function_call", "call_id": each.id} | _function(each))
        items.append({"type": "function_call_output", "call_id": each.id, "output": each.result})
    return {
        "instructions": chat.system,
        "input": items,
        "tools": [{"type": "function"} | tool for tool in chat.tools],
        "max_output_tokens": tokens,
    }


APIS: dict[str, tuple[str, Callable[[Conversation, int, bool], Json]]] = {
    "chat": ("/v1/chat/completions", _chat),
    "messages": ("/v1/messages", _messages),
    "responses": ("/v1/responses", _responses),
}
