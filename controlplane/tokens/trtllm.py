"""How TensorRT-LLM turns a chat request into text, by its source: it does not run without a GPU.

A template always gets text, and only those fields of a message that the server knows.
"""

from collections.abc import Mapping
from typing import Any

from controlplane.tokens.chat_template import (
    ChatTemplate,
    Fields,
    Json,
    Rendering,
    choose,
    option,
    parse_arguments,
    rebuilt,
    refuse,
    texts_of,
)


class Renderer:
    def __init__(self, templates: Mapping[str, ChatTemplate], defaults: Mapping[str, Any]) -> None:
        self._templates = templates
        self._defaults = defaults

    def render(self, fields: Fields) -> Rendering:
        refuse(fields, "chat_template", "prompt_token_ids", "truncate_prompt_tokens")
        tools = rebuilt(fields, "tools", _tool) or None
        arguments = {
            **self._defaults,
            "tools": tools,
            "documents": option(fields, "documents", object, None),
            "add_generation_prompt": option(fields, "add_generation_prompt", bool, True),
            **option(fields, "chat_template_kwargs", dict, {}),
        }
        messages = rebuilt(fields, "messages", _message)
        text = choose(self._templates, tools).render(messages, arguments)
        return Rendering(text, option(fields, "add_special_tokens", bool, False))


def _tool(tool: Json) -> Json:
    function = dict.fromkeys(("name", "description", "parameters")) | tool["function"]
    return {"type": "function", "function": function}


def _message(given: Json) -> Json:
    role, content = given["role"], given.get("content")
    if not isinstance(content, str):
        content = "\n".join(filter(None, texts_of(content)))
    message = {"role": role, "content": content, "media": []}
    if role == "assistant":
        for name in ("reasoning_content", "reasoning"):
            if given.get(name) is not None:
                message["reasoning_content"] = given[name]
        if given.get("tool_calls") is not None:
            message["tool_calls"] = [_call(each) for each in given["tool_calls"]]
    elif role == "tool" and "tool_call_id" in given:
        message["tool_call_id"] = given["tool_call_id"]
    return message


def _call(call: Json) -> Json:
    arguments = call["function"].get("arguments")
    if isinstance(arguments, str):
        arguments = parse_arguments(arguments)
    return call | {"function": call["function"] | {"arguments": arguments or {}}}
