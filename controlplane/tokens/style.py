"""How a worker turns a chat into text: its engine's rules, and what it was started with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from controlplane.capabilities import Engine
from controlplane.tokens import sglang, trtllm, vllm
from controlplane.tokens.chat_template import (
    COMPILE_ERRORS,
    ChatTemplate,
    Fields,
    Rendering,
    Untokenizable,
    option,
    render_chat,
)
from controlplane.workers import Worker

# An engine validates a request first. Our rules do not, so a wrong shape raises one of these.
_MALFORMED = (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError)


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


class _Rules(Protocol):
    def render(self, fields: Fields) -> Rendering: ...


@dataclass(frozen=True, slots=True)
class _Plain:
    templates: Mapping[str, ChatTemplate]
    defaults: Mapping[str, Any]

    def render(self, fields: Fields) -> Rendering:
        text = render_chat(self.templates, fields, self.defaults)
        return Rendering(text, option(fields, "add_special_tokens", bool, False))


# LightLLM is not here, because its bridge renders with `render_chat`.
_RULES: dict[Engine, Callable[[Mapping[str, ChatTemplate], Mapping[str, Any]], _Rules]] = {
    Engine.SGLANG: sglang.Renderer,
    Engine.TRTLLM: trtllm.Renderer,
    Engine.VLLM: vllm.Renderer,
}
# The engines that alter a template as they read it from a file.
_AS_LOADED: dict[Engine, Callable[[str], str]] = {Engine.SGLANG: sglang.as_loaded}


class ChatRenderer:
    """Renders a model's chats in one style."""

    def __init__(
        self,
        templates: Mapping[str, ChatTemplate],
        special_tokens: Mapping[str, str],
        style: ChatStyle,
    ) -> None:
        problem = "the model has no chat template"
        if style.template is not None:
            source = _AS_LOADED.get(style.engine, str)(style.template)
            try:
                templates = {"default": ChatTemplate(source, special_tokens)}
            except COMPILE_ERRORS as error:
                templates, problem = {}, f"the engine's chat template does not compile: {error}"
        rules = _RULES.get(style.engine, _Plain)
        self._rules = rules(templates, style.defaults) if templates else None
        self.error = None if templates else problem  # Why no chat can be rendered.

    def render(self, fields: Fields) -> Rendering:
        """Raises `Untokenizable`."""
        if self._rules is None:
            raise Untokenizable(self.error)
        try:
            return self._rules.render(fields)
        except _MALFORMED:
            raise Untokenizable("the chat is malformed") from None
