"""How vLLM 0.32 turns a chat request into text.

It builds each message anew from the few fields that it knows, and each tool in a fixed order of
keys. It gives a template either text or lists of parts, whichever its reading of the template's
loops suggests. Where that reading is wrong we must be wrong in the same way.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from jinja2 import nodes

from controlplane.tokens.chat_template import (
    ChatTemplate,
    Fields,
    Json,
    Rendering,
    Untokenizable,
    choose,
    name_of,
    option,
    owner_of_content,
    parse_arguments,
    rebuilt,
    refuse,
    unfiltered,
)

_UNSET = (None, "auto")  # A template argument with such a value counts as not given.
_BILLING_HEADER = "x-anthropic-billing-header"  # A line that differs in each Claude Code request.
# The field that holds the text, for each type of part that is text.
_TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_reference": "name",
}
# A template sees a part's text, and those of its fields that vLLM does not know.
_KNOWN_PART_FIELDS = {
    *_TEXT_FIELDS.values(),
    *("type", "closed", "prompt_cache_breakpoint", "uuid", "data", "file", "input_audio"),
    *("image_url", "audio_url", "video_url"),
    *("image_pil", "image_embeds", "audio_embeds", "video_embeds"),
}


@dataclass(frozen=True, slots=True)
class _Template:
    jinja: ChatTemplate
    takes_parts: bool
    knows_developer: bool


class Renderer:
    def __init__(self, templates: Mapping[str, ChatTemplate], defaults: Mapping[str, Any]) -> None:
        self._defaults = defaults
        self._templates = {
            name: _Template(
                template,
                _takes_parts(template.tree),
                "'developer'" in template.source or '"developer"' in template.source,
            )
            for name, template in templates.items()
        }

    def render(self, fields: Fields) -> Rendering:
        refuse(fields, "chat_template", "truncate_prompt_tokens")
        arguments = {"tools": None, **self._defaults, **_arguments(fields)}
        template = choose(self._templates, arguments["tools"])
        messages = rebuilt(fields, "messages", _message, template.takes_parts)
        if not template.knows_developer and "developer" in [each["role"] for each in messages]:
            messages = _without_developer(messages)
        text = template.jinja.render(messages, arguments)
        return Rendering(text, option(fields, "add_special_tokens", bool, False))


def _arguments(fields: Fields) -> Json:
    """The template's arguments. A field of the request outranks `chat_template_kwargs`."""
    given = option(fields, "chat_template_kwargs", dict, {})
    arguments = {name: value for name, value in given.items() if value not in _UNSET}
    arguments["add_generation_prompt"] = option(fields, "add_generation_prompt", bool, True)
    arguments["continue_final_message"] = option(fields, "continue_final_message", bool, False)
    if tools := rebuilt(fields, "tools", _tool):
        arguments.setdefault("tools", tools)
    if (documents := option(fields, "documents", object, None)) is not None:
        arguments["documents"] = documents
    if effort := option(fields, "reasoning_effort", str, ""):
        arguments["reasoning_effort"] = effort
        if "enable_thinking" not in given:
            arguments["enable_thinking"] = effort != "none"
    return arguments


def _tool(tool: Json) -> Json:
    given = tool["function"]
    function = {key: given.get(key) for key in ("name", "description", "parameters")}
    shown = {"type": "function", "function": function}
    if given.get("strict") is not None:
        function["strict"] = given["strict"]
    if tool.get("defer_loading") is not None:
        function["defer_loading"] = shown["defer_loading"] = tool["defer_loading"]
    if given.get("defer_loading") is not None:
        function["defer_loading"] = given["defer_loading"]
    return shown


def _message(given: Json, takes_parts: bool) -> Json:
    role, content = given["role"], given.get("content")
    if type(content) is not str or role == "system":
        content = _content(content, role, takes_parts)
    elif takes_parts and role != "tool":
        content = [{"type": "text", "text": content}]
    message = {"role": role, "content": content}
    if len(given) > 2 or "content" not in given:
        message |= _other_fields(given)
    if role == "developer":
        tools = given.get("tools")
        message["tools"] = tools and [_developers_tool(each) for each in tools]
    return message


def _other_fields(given: Json) -> Json:
    kept: Json = {}
    if given["role"] == "assistant":
        if calls := given.get("tool_calls"):
            kept["tool_calls"] = [_call(each) for each in calls]
        for name in ("reasoning_content", "reasoning"):
            if given.get(name) is not None:
                kept["reasoning"] = kept["reasoning_content"] = given[name]
    elif given["role"] == "tool" and "tool_call_id" in given:
        kept["tool_call_id"] = given["tool_call_id"]
    for name in ("name", "task"):
        if isinstance(given.get(name), str):
            kept[name] = given[name]
    return kept


def _content(content: Any, role: str, takes_parts: bool) -> str | list[Json]:
    given = [content] if isinstance(content, str) else content or []
    parts = [{"type": "text", "text": each} if isinstance(each, str) else each for each in given]
    parts = [each for each in parts if not _lacks_its_text(each)]
    if role == "system":
        parts = _without_billing_header(parts)
    parts = [_part(each) for each in parts]
    if not takes_parts:
        return "\n".join(filter(None, (part.get("text", part.get("name")) for part in parts)))
    if role == "tool" and all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _lacks_its_text(part: Json) -> bool:
    return part.get("type") in ("text", "refusal") and part.get(part["type"]) is None


def _without_billing_header(parts: list[Json]) -> list[Json]:
    kept = []
    for part in parts:
        if part["type"] != "text" or not part["text"].startswith(_BILLING_HEADER):
            kept.append(part)
        elif rest := part["text"].partition("\n")[2]:
            kept.append(part | {"text": rest})
    return kept


def _part(part: Json) -> Json:
    if part.get("type") not in _TEXT_FIELDS or part.get("uuid") is not None:
        raise Untokenizable("a message has a part that is not text")
    text = part[_TEXT_FIELDS[part["type"]]]
    if part["type"] == "tool_reference":
        return {"type": "tool_reference", "name": text}
    unknown = {key: value for key, value in part.items() if key not in _KNOWN_PART_FIELDS}
    return {"type": "text", "text": text, **unknown}


def _call(call: Json) -> Json:
    function = _ordered(call["function"], "arguments", "name")
    function["arguments"] = _call_arguments(function["arguments"])
    return _ordered(call | {"function": function}, "id", "function", "type")


def _developers_tool(tool: Json) -> Json:
    function = _ordered(tool["function"], "name", "description", "parameters", "strict")
    return _ordered(tool | {"function": function}, "function", "type")


def _ordered(given: Json, *first: str) -> Json:
    """Validation puts the keys that OpenAI defines first, in the order of its client's types."""
    return {key: given[key] for key in first if key in given} | given


def _call_arguments(arguments: str) -> Json:
    """Whatever is not a JSON object becomes an empty one."""
    try:
        parsed = parse_arguments(arguments)
    except Untokenizable:
        try:
            parsed = json.loads(arguments)  # It is slower, but takes NaN as it does in vLLM.
        except json.JSONDecodeError:
            return {}
        msgspec.json.encode(parsed)  # This raises on half an emoji, which no tokenizer can read.
    return parsed if isinstance(parsed, dict) else {}


def _without_developer(messages: list[Json]) -> list[Json]:
    """Developers' messages become system messages, and those are merged into one at the start."""
    for message in messages:
        if message["role"] == "developer":
            message["role"] = "system"
            del message["tools"]
    if all(message["role"] != "system" for message in messages[1:]):
        return messages
    contents = [message["content"] for message in messages if message["role"] == "system"]
    texts = [
        content if isinstance(content, str) else "\n".join(part["text"] for part in content)
        for content in contents
    ]
    merged = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [merged, *(message for message in messages if message["role"] != "system")]


def _takes_parts(tree: nodes.Template) -> bool:
    """Whether the template loops over a message's content, directly or in a macro."""
    loops = list(tree.find_all(nodes.For))
    chats = _names_of_the_chat(tree)
    messages = {name_of(each.target) for each in loops if name_of(unfiltered(each.iter)) in chats}
    if None in chats | messages:  # vLLM gives up where it finds anything but a plain name.
        return False

    def is_content(node: nodes.Node) -> bool:
        return name_of(owner_of_content(unfiltered(node))) in messages

    # Outside macros the name `content` is enough. Inside, a call must have passed the content.
    passed: dict[int, set[str]] = {}
    for macro in tree.find_all(nodes.Macro):
        names = {name for name, value in _passed_to(macro, tree) if is_content(value)}
        passed |= {id(loop): names for loop in macro.find_all(nodes.For)}
    for loop in loops:
        if is_content(loop.iter) or name_of(loop.iter) in passed.get(id(loop), {"content"}):
            return isinstance(loop.target, nodes.Name)
    return False


def _names_of_the_chat(tree: nodes.Template) -> set[str | None]:
    """`messages`, and whatever is set from it. None stands for a target that is no plain name."""
    assignments = [
        (name_of(each.target), name_of(unfiltered(each.node)))
        for each in tree.find_all(nodes.Assign)
    ]
    names: set[str | None] = {"messages"}
    while new := {target for target, source in assignments if source in names} - names:
        names |= new
    return names


def _passed_to(macro: nodes.Macro, tree: nodes.Template) -> list[tuple[str, nodes.Node]]:
    """The parameter's name and the expression, for each argument in each call of the macro."""
    parameters = [parameter.name for parameter in macro.args]
    passed: list[tuple[str, nodes.Node]] = []
    for call in tree.find_all(nodes.Call):
        if name_of(call.node) == macro.name:
            passed += zip(parameters, call.args, strict=False)
            passed += [(each.key, each.value) for each in call.kwargs if each.key in parameters]
    return passed
