"""How a worker turns a chat into text: its engine's rules, and what it was started with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from jinja2 import TemplateError

from controlplane.capabilities import Engine
from controlplane.tokens.chat_template import ChatTemplate, Fields, Untokenizable, render_chat
from controlplane.workers import Worker


@dataclass(frozen=True, slots=True)
class ChatStyle:
    """Workers of one model whose styles are equal make the same prompt of the same chat."""

    engine: Engine
    template: str | None = None  # Jinja text that replaces the model's template.
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)  # Template arguments.

    @classmethod
    def of(cls, worker: Worker) -> Self:
        return cls(worker.engine, worker.chat_template, worker.template_defaults)


PLAIN_STYLE = ChatStyle(Engine.OPENAI)  # The model's own template, as transformers renders it.


class ChatRenderer:
    """Renders a model's chats in one style."""

    def __init__(
        self,
        templates: Mapping[str, ChatTemplate],
        special_tokens: Mapping[str, str],
        style: ChatStyle,
    ) -> None:
        self._templates, self._defaults = templates, style.defaults
        self.error: str | None = None  # Why no chat can be rendered.
        if style.template is None and not templates:
            self.error = "the model has no chat template"
        elif style.template is not None:
            try:
                self._templates = {"default": ChatTemplate(style.template, special_tokens)}
            except (TemplateError, SyntaxError, RecursionError) as error:
                self.error = f"the engine's chat template does not compile: {error}"

    def render(self, fields: Fields) -> str:
        if self.error:
            raise Untokenizable(self.error)
        return render_chat(self._templates, fields, self._defaults)
