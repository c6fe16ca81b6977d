"""A Jinja chat template: messages in, the prompt's text out."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jinja2.sandbox
from jinja2 import nodes

from devengine.core.errors import Refused

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, source: str, default_arguments: Mapping[str, Any] | None = None) -> None:
        self._source = source
        self._default_arguments = default_arguments or {}

    def render(
        self,
        messages: Sequence[Message],
        arguments: Mapping[str, Any],
        *,
        continue_final_message: bool = False,
        separator: str = "\n",
    ) -> str:
        """`separator` joins a message's parts, unless the template does that itself."""
        try:
            flat = [{**m, "content": self._content(m, separator)} for m in messages]
            text = self._compiled.render(
                {"add_generation_prompt": True, **self._default_arguments, **arguments},
                messages=flat,
            )
            if continue_final_message:
                content = flat[-1]["content"]
                final = content if isinstance(content, str) else content[-1]["text"]
                text = text[: text.rindex(final) + len(final)]
        except (jinja2.TemplateError, LookupError, TypeError, ValueError) as error:
            raise Refused(f"The messages do not fit the chat template: {error!r}") from error
        return text

    def quotes(self, word: str) -> bool:
        return f'"{word}"' in self._source or f"'{word}'" in self._source

    def _content(self, message: Message, separator: str) -> Any:
        content = message.get("content") or ""
        if isinstance(content, str) or self._loops_over_parts:
            return content
        return separator.join(p["text"] if p["type"] == "text" else "<image>" for p in content)

    @cached_property
    def _loops_over_parts(self) -> bool:
        loops = _environment().parse(self._source).find_all(nodes.For)
        return any(_is_content(loop.iter) for loop in loops)

    @cached_property
    def _compiled(self) -> jinja2.Template:
        return _environment().from_string(self._source)


def _is_content(node: nodes.Node) -> bool:
    match node:
        case nodes.Getattr(attr="content") | nodes.Getitem(arg=nodes.Const(value="content")):
            return True
    return False


def _environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    # As in `transformers`: Jinja's own filter would sort keys and escape HTML.
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    return environment
