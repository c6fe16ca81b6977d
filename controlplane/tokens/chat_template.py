"""Chat templates, rendered as transformers renders them, in a sandbox: they come with the model.

Every engine ends in that rendering, but first rewrites the request's messages, tools and options in
its own way. The modules beside this one do so for one engine each. `render_chat` rewrites as little
as it can, for the engines that have no such module.
"""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

import msgspec
from jinja2 import TemplateError, Undefined, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

T = TypeVar("T")
Fields = Mapping[str, msgspec.Raw]  # The top level of a request. Any of it may be malformed.
Finder = Callable[[str], Path | None]  # Where one of a model's files is, if it has that file.
Json = dict[str, Any]

# All that any engine's rendering reads, beside `messages`.
TEMPLATE_FIELDS = (
    "tools",
    "tool_choice",
    "documents",
    "add_generation_prompt",
    "continue_final_message",
    "reasoning_effort",
    "reasoning",
    "thinking",
    "chat_template_kwargs",
)
COMPILE_ERRORS = (TemplateError, SyntaxError, RecursionError)

# What transformers appends to a message that is to be continued, to find where the message ends.
_END_MARK = "CONTINUE_FINAL_MESSAGE_TAG "
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0"})
_TEXT_METHODS = frozenset({"startswith", "endswith", "split", "strip", "lstrip", "rstrip"})
_MISSING = Undefined()


class Untokenizable(Exception):
    """We cannot know this prompt's tokens. The engine may still accept it."""


class Rendering(NamedTuple):
    """A chat's text, and how the engine tokenizes it."""

    text: str
    add_special_tokens: bool = False  # Seldom wanted, since a template writes its own.
    answer_start: str = ""  # It follows the text, and is tokenized apart from it.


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


def rebuilt(fields: Fields, name: str, rebuild: Callable[..., Json], *more: object) -> list[Json]:
    """A list in the request, with each item replaced in turn, so that memory never holds both."""
    items = option(fields, name, list, [])
    for index, item in enumerate(items):
        items[index] = rebuild(item, *more)
    return items


def refuse(fields: Fields, *names: str) -> None:
    """These fields would run a client's template, or replace or cut the prompt."""
    for name in names:
        if name in fields and parse(name, fields[name]) is not None:
            raise Untokenizable(f"the request sets `{name}`")


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Skips the sandbox's checks for `message.role` and the like: most of a rendering."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj.get(attribute, _MISSING)
        if type(obj) is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        if type(obj) is Namespace and not attribute.startswith("_"):
            return getattr(obj, attribute, _MISSING)
        if type(obj) is str and attribute in _TEXT_METHODS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it as an instance attribute.)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: int | None = None, **layout: Any
) -> str:
    """Jinja's own filter sorts keys and escapes HTML. The one that models expect does neither."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals["raise_exception"] = _raise_exception
_SANDBOX.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        """Raises one of `COMPILE_ERRORS`."""
        self.source = source
        self._template = _SANDBOX.from_string(source)
        self._variables = {**_SANDBOX.globals, **special_tokens}
        self.tree = _SANDBOX.parse(source)
        self.takes_parts = any(
            owner_of_content(loop.iter) for loop in self.tree.find_all(nodes.For)
        )
        self.takes_text = not self.takes_parts or any(
            test.name == "string" for test in self.tree.find_all(nodes.Test)
        )

    def render(self, messages: list[Json], arguments: Mapping[str, object]) -> str:
        """`arguments` are those of transformers' `apply_chat_template`."""
        if arguments.get("chat_template") is not None:
            raise Untokenizable("the template's arguments set `chat_template`")
        variables = {**self._variables, "documents": None, **arguments, "messages": messages}
        if not variables.pop("continue_final_message", False):
            return self._run(variables)
        if variables.get("add_generation_prompt"):
            raise Untokenizable("`continue_final_message` and `add_generation_prompt` are both set")
        text = self._run(variables | {"messages": _with_end_mark(messages)})
        start, mark, rest = text.rpartition(_END_MARK.strip())
        if not mark:
            raise Untokenizable("the template does not show the final message")
        # A template that has trimmed the mark would have trimmed the message.
        return start if rest.startswith(" ") else start.rstrip()

    def _run(self, variables: Json) -> str:
        try:
            context = self._template.new_context(variables, shared=True)
            return "".join(self._template.root_render_func(context))
        except Exception as error:  # A template can fail in any way, and may quote the prompt.
            raise Untokenizable(f"the chat template raised {type(error).__name__}") from None


def _with_end_mark(messages: list[Json]) -> list[Json]:
    match messages:
        case [*earlier, {"content": str(text)} as last]:
            return [*earlier, last | {"content": text + _END_MARK}]
        case [*earlier, {"content": [*parts, {"text": str(text)} as part]} as last]:
            return [*earlier, last | {"content": [*parts, part | {"text": text + _END_MARK}]}]
    raise Untokenizable("the final message does not end in text that could be continued")


def owner_of_content(node: nodes.Node) -> nodes.Node | None:
    """The `x` of an expression `x.content` or `x["content"]`."""
    match node:
        case nodes.Getattr(attr="content") | nodes.Getitem(arg=nodes.Const(value="content")):
            return node.node
    return None


def unfiltered(node: nodes.Node) -> nodes.Node:
    """An expression without its filters, tests and slices: the `x` of `x[1:] | reverse`."""
    match node:
        case (
            nodes.Filter(node=nodes.Node() as inner)
            | nodes.Test(node=inner)
            | nodes.Getitem(node=inner, arg=nodes.Slice())
        ):
            return unfiltered(inner)
    return node


def name_of(node: nodes.Node | None) -> str | None:
    return node.name if isinstance(node, nodes.Name) else None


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
        files = {"default": file, "tool_use": find("additional_chat_templates/tool_use.jinja")}
        return {
            name: ChatTemplate(file.read_text(encoding="utf-8"), special_tokens)
            for name, file in files.items()
            if file
        }
    if isinstance(sources, str):
        sources = [{"name": "default", "template": sources}]
    return {each["name"]: ChatTemplate(each["template"], special_tokens) for each in sources}


def in_folder(folder: Path, file: str) -> Path | None:
    return folder / file if (folder / file).is_file() else None


def choose(templates: Mapping[str, T], tools: object) -> T:
    """The one of a model's named templates that transformers takes."""
    template = (tools is not None and templates.get("tool_use")) or templates.get("default")
    if template is None:
        raise Untokenizable("the model has no chat template")
    return template


def render_chat(
    templates: Mapping[str, ChatTemplate], fields: Fields, defaults: Mapping[str, Any] = {}
) -> str:
    refuse(fields, "chat_template", "prompt_token_ids", "truncate_prompt_tokens")
    tools = option(fields, "tools", list, []) or None
    template = choose(templates, tools)
    continuing = option(fields, "continue_final_message", bool, False)
    arguments = {
        **defaults,
        "tools": tools,
        "documents": option(fields, "documents", list, []) or None,
        "add_generation_prompt": option(fields, "add_generation_prompt", bool, not continuing),
        "continue_final_message": continuing,
    }
    if effort := option(fields, "reasoning_effort", str, ""):
        arguments["reasoning_effort"] = effort
    messages = rebuilt(fields, "messages", _message, template)
    return template.render(messages, arguments | option(fields, "chat_template_kwargs", dict, {}))


def _message(message: object, template: ChatTemplate) -> Json:
    """A template expects text or text parts, and tool arguments as objects."""
    if not isinstance(message, dict):
        raise Untokenizable("a message is not an object")
    content = message.get("content")
    if not (template.takes_text and isinstance(content, str)):
        texts = texts_of(content)
        parts = [{"type": "text", "text": text} for text in texts]
        message["content"] = parts if template.takes_parts else "\n".join(texts)
    if isinstance(calls := message.get("tool_calls"), list):
        for call in calls:
            match call:
                case {"function": {"arguments": str(arguments)} as function}:
                    function["arguments"] = parse_arguments(arguments or "{}")
    return message


def texts_of(content: object) -> list[str]:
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


def parse_arguments(arguments: str) -> Any:
    try:
        return msgspec.json.decode(arguments)
    except (ValueError, RecursionError) as error:
        raise Untokenizable("a tool call's arguments are not JSON") from error
