"""Chat templates, rendered as engines render them, in a sandbox: they come with the model."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import msgspec
from jinja2 import TemplateError, Undefined, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

T = TypeVar("T")
Fields = Mapping[str, msgspec.Raw]  # The top level of a request. Any of it may be malformed.
Finder = Callable[[str], Path | None]  # Where one of a model's files is, if it has that file.

# All that a rendering reads, beside `messages`.
TEMPLATE_FIELDS = (
    "tools",
    "documents",
    "add_generation_prompt",
    "continue_final_message",
    "reasoning_effort",
    "chat_template_kwargs",
)

# These change the prompt in ways that differ between engines, or would run a client's template.
_UNRENDERABLE_FIELDS = ("chat_template", "prompt_token_ids", "truncate_prompt_tokens")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0"})
_MISSING = Undefined()


class Untokenizable(Exception):
    """We cannot know this prompt's tokens. The engine may still accept it."""


def option(fields: Fields, name: str, kind: type[T], default: T) -> T:
    raw = fields.get(name)
    if raw is None:
        return default
    value = parse(name, raw)
    if value is not None and not isinstance(value, kind):
        raise Untokenizable(f"`{name}` has the wrong type")
    return default if value is None else value


def parse(name: str, raw: msgspec.Raw) -> Any:
    try:
        return msgspec.json.decode(raw)
    except (ValueError, RecursionError) as error:
        raise Untokenizable(f"`{name}` is not valid JSON") from error


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Skips the sandbox's checks for `message.role` and `loop.first`: most of a rendering."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj.get(attribute, _MISSING)
        if type(obj) is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it as an instance attribute.)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML. The one that models expect does neither."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals["raise_exception"] = _raise_exception
_SANDBOX.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._template = _SANDBOX.from_string(source)
        self._variables = {**_SANDBOX.globals, **special_tokens}
        tree = _SANDBOX.parse(source)
        self._takes_parts = _loops_over_content(tree)
        self._takes_text = not self._takes_parts or any(
            test.name == "string" for test in tree.find_all(nodes.Test)
        )

    def render_request(self, fields: Fields, defaults: Mapping[str, Any]) -> str:
        for name in _UNRENDERABLE_FIELDS:
            if name in fields and option(fields, name, object, None) is not None:
                raise Untokenizable(f"the request sets `{name}`")
        messages = [self._normalize(each) for each in option(fields, "messages", list, [])]
        continuing = option(fields, "continue_final_message", bool, False)
        variables: dict[str, object] = {
            **defaults,
            "tools": option(fields, "tools", list, []) or None,
            "documents": option(fields, "documents", list, []) or None,
            "add_generation_prompt": option(fields, "add_generation_prompt", bool, not continuing),
        }
        if effort := option(fields, "reasoning_effort", str, ""):
            variables["reasoning_effort"] = effort
        text = self.render(messages, variables | option(fields, "chat_template_kwargs", dict, {}))
        return _cut_after_final_message(text, messages) if continuing else text

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, object]) -> str:
        everything = {**self._variables, **variables, "messages": messages}
        try:
            context = self._template.new_context(everything, shared=True)
            return "".join(self._template.root_render_func(context))
        except Exception as error:  # A template can fail in any way, and may quote the prompt.
            raise Untokenizable(f"the chat template raised {type(error).__name__}") from None

    def _normalize(self, message: object) -> dict[str, Any]:
        """Engines hand a template text or text parts, and tool arguments as objects."""
        if not isinstance(message, dict):
            raise Untokenizable("a message is not an object")
        content = message.get("content")
        if not (self._takes_text and isinstance(content, str)):
            texts = _texts(content)
            parts = [{"type": "text", "text": text} for text in texts]
            message["content"] = parts if self._takes_parts else "\n".join(texts)
        if "tool_calls" in message:
            _parse_arguments(message["tool_calls"])
        return message


def _read_config(find: Finder) -> dict[str, Any]:
    file = find("tokenizer_config.json")
    return json.loads(file.read_bytes()) if file else {}


def read_special_tokens(find: Finder) -> dict[str, str]:
    return {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in _read_config(find).items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }


def read_templates(find: Finder) -> dict[str, ChatTemplate]:
    """A model's templates by name: `default`, and for some models `tool_use`."""
    special_tokens = read_special_tokens(find)
    sources = _read_config(find).get("chat_template") or []
    if file := find("chat_template.jinja"):
        sources = file.read_text(encoding="utf-8")
    if isinstance(sources, str):
        sources = [{"name": "default", "template": sources}]
    return {each["name"]: ChatTemplate(each["template"], special_tokens) for each in sources}


def in_folder(folder: Path, file: str) -> Path | None:
    return folder / file if (folder / file).is_file() else None


def render_chat(
    templates: Mapping[str, ChatTemplate], fields: Fields, defaults: Mapping[str, Any] = {}
) -> str:
    template = ("tools" in fields and templates.get("tool_use")) or templates.get("default")
    if template is None:
        raise Untokenizable("the model has no chat template")
    return template.render_request(fields, defaults)


def _texts(content: object) -> list[str]:
    if content is None:
        return []
    texts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                raise Untokenizable("a message has a part that is not text")
    return texts


def _parse_arguments(tool_calls: object) -> None:
    for call in tool_calls if isinstance(tool_calls, list) else ():
        match call:
            case {"function": {"arguments": str(arguments)} as function}:
                try:
                    function["arguments"] = msgspec.json.decode(arguments or "{}")
                except (ValueError, RecursionError) as error:
                    raise Untokenizable("a tool call's arguments are not JSON") from error


def _cut_after_final_message(text: str, messages: list[dict[str, Any]]) -> str:
    final = "".join(_texts(messages[-1]["content"])[-1:]) if messages else ""
    start = text.rfind(final.strip())
    if not final.strip() or start < 0:
        raise Untokenizable("the template does not show the final message")
    kept = final.lstrip() if text.startswith(final.lstrip(), start) else final.strip()
    return text[: start + len(kept)]


def _loops_over_content(template: nodes.Template) -> bool:
    for loop in template.find_all(nodes.For):
        match loop.iter:
            case nodes.Getattr(attr="content") | nodes.Getitem(arg=nodes.Const(value="content")):
                return True
    return False
