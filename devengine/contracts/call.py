"""A request to one of OpenAI's two completion routes, read into jobs."""

import random
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from devengine.contracts.contract import Json
from devengine.core.adapters import Adapter
from devengine.core.errors import Refused
from devengine.core.faults import Faults
from devengine.core.model import Model, Sampling
from devengine.core.sequence import SequenceState
from devengine.core.worker import Worker
from devengine.server import Exchange

MAX_CHOICES = 128  # OpenAI's limit on `n`.

Positive = Annotated[int, msgspec.Meta(ge=1)]
Count = Annotated[int, msgspec.Meta(ge=0)]
_Penalty = Annotated[float, msgspec.Meta(ge=-2, le=2)]


class SamplingRanges(msgspec.Struct):
    """Fields that change nothing here, and that vLLM and SGLang refuse out of these ranges."""

    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] | None = None


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Options(msgspec.Struct, kw_only=True):
    """How to generate. Other sampling fields are accepted, and change nothing."""

    max_tokens: Count | None = None
    min_tokens: Count | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    seed: int | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHOICES)] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None

    def jobs(
        self,
        worker: Worker,
        prompts: list["array[int]"],
        faults: Faults,
        adapter: Adapter | None = None,
    ) -> list[SequenceState]:
        """One for each choice of each prompt, in the order of their indexes."""
        if self.max_tokens and (self.min_tokens or 0) > self.max_tokens:
            raise Refused(f"min_tokens must be at most max_tokens={self.max_tokens}")
        choices = range(self.n or 1)
        return [
            self._job(worker, prompt, i, faults, adapter) for prompt in prompts for i in choices
        ]

    def _job(
        self,
        worker: Worker,
        prompt: "array[int]",
        choice: int,
        faults: Faults,
        adapter: Adapter | None,
    ) -> SequenceState:
        limit = worker.output_limit(prompt, self.max_tokens)
        seed = random.getrandbits(63) if self.seed is None else self.seed + choice
        # Some callers leave one token spare.
        open_ended = len(prompt) + limit >= worker.lengths.request - 1
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return SequenceState(
            prompt=prompt,
            max_tokens=worker.lengths.within_pool(len(prompt), limit),
            sampling=Sampling(
                self.temperature or 0, seed, open_ended, adapter.path if adapter else None
            ),
            min_tokens=self.min_tokens or 0,
            ignore_eos=bool(self.ignore_eos),
            stop=[stop for stop in stops if stop],
            stop_token_ids=self.stop_token_ids or (),
            cache_salt=self.cache_salt,
            adapter=adapter,
            faults=faults,
        )


class Body(Options, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    logprobs: bool | int | None = None

    prompt: str | list[Any] | None = None
    echo: bool | None = None

    messages: list[Json] | None = None
    max_completion_tokens: Count | None = None
    top_logprobs: int | None = None
    reasoning_effort: str | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def prompts(self, worker: Worker, *, chat: bool) -> list["array[int]"]:
        return [self._chat_prompt(worker)] if chat else read_prompts(worker.model, self.prompt)

    def _chat_prompt(self, worker: Worker) -> "array[int]":
        if not self.messages:
            raise Refused("`messages` is required")
        if self.continue_final_message and self.add_generation_prompt:
            raise Refused("Cannot set both `continue_final_message` and `add_generation_prompt`")
        arguments = {"tools": self.tools, "add_generation_prompt": self.add_generation_prompt}
        arguments |= self.chat_template_kwargs or {}  # `transformers` takes its own from these too.
        continues = self.continue_final_message or bool(arguments.get("continue_final_message"))
        text = worker.chat_template.render(
            self.messages, arguments, continue_final_message=continues
        )
        return worker.model.tokenizer.encode(text)


@dataclass(slots=True)
class Call:
    exchange: Exchange
    fields: Mapping[str, Any]  # The whole body, for the fields that only one engine has.
    body: Body
    chat: bool
    id: str
    model_name: str  # For the reply.
    adapter: Adapter | None = None
    jobs: list[SequenceState] = field(default_factory=list)

    # What an engine's contract adds to a reply that is not streamed, and to each of its choices.
    reply_extras: Json = field(default_factory=dict)
    choice_extras: Json = field(default_factory=dict)


def is_batch(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and not isinstance(prompt[0], int)


def read_prompts(model: Model, prompt: Any) -> list["array[int]"]:
    """A text, a list of token ids, or a batch of either."""
    return [
        model.tokenizer.encode(item) if isinstance(item, str) else read_ids(model, item)
        for item in (prompt if is_batch(prompt) else [prompt])
    ]


def read_ids(model: Model, ids: Any) -> "array[int]":
    try:
        tokens = array("I", ids)
    except (TypeError, OverflowError) as error:
        raise Refused("A prompt must be a text or a list of token ids") from error
    if (largest := max(ids, default=0)) >= model.vocabulary_size:
        raise Refused(f"Token id {largest} is out of vocabulary")
    return tokens
