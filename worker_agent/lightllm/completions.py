"""One leg of a proxy's dual dispatch: an OpenAI request, with the fields that pair it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
from jinja2 import TemplateError
from msgspec import Meta

from controlplane.tokens.chat_template import (
    ChatTemplate,
    Fields,
    Untokenizable,
    in_folder,
    read_templates,
    render_chat,
)
from worker_agent.lightllm.failures import BridgeError, bad_field, too_long
from worker_agent.lightllm.handshake import StartArguments
from worker_agent.lightllm.messages import GROUP_SIZE
from worker_agent.lightllm.sampling import Sampling, SamplingFields, TokenId

log = logging.getLogger(__name__)

# Ignoring one of these would change the answer, and LightLLM's workers have nothing like them.
_UNSUPPORTED = (
    "echo",
    "logit_bias",
    "min_p",
    "multimodal_params",
    "prompt_embeds",
    "suffix",
    "top_logprobs",
)
# A prefill or decode worker accepts a constraint, whatever its --output_constraint_mode, and then
# applies none. These ask for one in LightLLM's words, in vLLM's and in SGLang's.
_CONSTRAINTS = (
    *("allowed_token_ids", "guided_grammar", "guided_json", "regular_constraint"),
    *("guided_choice", "guided_regex", "structural_tag", "structured_outputs"),
    *("ebnf", "grammar", "json_schema", "regex"),
)


@dataclass(frozen=True)
class ModelInfo:
    """What the bridge knows of its worker's model, to render chats and check token ids."""

    name: str
    max_len: int
    vocabulary_size: int | None
    templates: Mapping[str, ChatTemplate]


class _Config(msgspec.Struct):
    vocab_size: int | None = None


def read_model(name: str, max_len: int, arguments: StartArguments, elsewhere: Path) -> ModelInfo:
    """`elsewhere` has the files if `model_dir` is a path that only the worker's container has.

    Without its files a model still serves completions.
    """
    folder = Path(arguments.model_dir) if Path(arguments.model_dir).is_dir() else elsewhere
    vocabulary_size, templates = None, {}
    try:
        templates = read_templates(partial(_find, folder, arguments))
        if config := in_folder(folder, "config.json"):
            vocabulary_size = msgspec.json.decode(config.read_bytes(), type=_Config).vocab_size
    except (OSError, ValueError, LookupError, TemplateError) as error:
        log.warning("Cannot read the model's files in %s: %r", folder, error)
    if not templates:
        log.warning("No chat template in %s, so chats will be refused: see --tokenizer", folder)
    return ModelInfo(name, max_len, vocabulary_size, templates)


def _find(folder: Path, arguments: StartArguments, file: str) -> Path | None:
    if file == "chat_template.jinja" and arguments.chat_template:
        return Path(arguments.chat_template)
    return in_folder(folder, file)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _ResponseFormat(msgspec.Struct):
    type: str


class Body(SamplingFields, kw_only=True):
    rid: str | None = None
    bootstrap_host: str
    bootstrap_port: int
    bootstrap_room: Annotated[int, Meta(ge=GROUP_SIZE, le=2**63 - 1)]

    prompt: str | list[TokenId] | None = None
    add_special_tokens: bool | None = None
    tool_choice: Any = None
    function_call: Any = None
    response_format: _ResponseFormat | None = None
    n: Annotated[int, Meta(ge=1, le=1)] | None = None  # The proxy splits batches and samples.

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    logprobs: bool | int | None = None
    return_token_ids: bool | None = None


@dataclass(frozen=True, slots=True)
class Completion:
    body: Body
    fields: Fields  # The same body, as a chat template reads it.
    chat: bool
    sampling: Sampling

    def prompt(self, model: ModelInfo) -> str | list[int]:
        """What the prefill worker is to tokenize, or its tokens."""
        prompt = self._render(model) if self.chat else self.body.prompt
        if not prompt:
            raise bad_field("prompt", "must not be empty")
        if isinstance(prompt, list):
            if (size := model.vocabulary_size) and max(prompt) >= size:
                raise bad_field("prompt", f"has a token id beyond the model's {size}")
            self.output_limit(len(prompt), model)
        return prompt

    def output_limit(self, prompt_tokens: int, model: ModelInfo) -> int:
        """As on LightLLM's own routes, a limit that does not fit the context is cut to it."""
        room = model.max_len - prompt_tokens
        if room < 1:
            raise too_long(prompt_tokens, model.max_len)
        if room < (self.body.min_tokens or 0):
            raise bad_field("min_tokens", f"must not exceed the {room} tokens left in the context")
        return min(room, self.body.token_limit)

    def _render(self, model: ModelInfo) -> str:
        try:
            return render_chat(model.templates, self.fields)
        except Untokenizable as error:
            raise bad_field("messages", f"cannot be sent to a LightLLM pair: {error}") from None


def read_completion(data: bytes, *, chat: bool) -> Completion:
    """Raises `BridgeError`."""
    try:
        fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
        body = msgspec.json.decode(data, type=Body, strict=False)
        unsupported, constraints = _given(fields, _UNSUPPORTED), _given(fields, _CONSTRAINTS)
    except (ValueError, RecursionError) as error:
        raise BridgeError(400, f"The request is not valid: {error}") from None
    if body.response_format and body.response_format.type != "text":
        constraints.append("response_format")
    if constraints:
        problem = "needs an aggregated worker: LightLLM's prefill and decode workers apply"
        raise bad_field(constraints[0], f"{problem} no schema or grammar")
    if unsupported:
        raise bad_field(unsupported[0], "is not supported by LightLLM's prefill and decode workers")
    for name in ("tool_choice", "function_call"):
        if getattr(body, name) not in (None, "none", "auto"):
            raise bad_field(name, "cannot force a call: the bridge parses none")

    sampling = body.sampling()
    # A chat template writes its own special tokens.
    special = not chat if body.add_special_tokens is None else body.add_special_tokens
    return Completion(body, fields, chat, sampling.with_scalars(add_special_tokens=special))


def _given(fields: Fields, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name in fields and msgspec.json.decode(fields[name])]
