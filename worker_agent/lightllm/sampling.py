"""OpenAI's sampling fields, checked and turned into LightLLM's.

The worker checks none of what its master sends: a number out of range reaches the GPU, and a string
that overflows its field drops the websocket, with every request on it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Self

import msgspec
from msgspec import Meta

from worker_agent.lightllm.failures import bad_field

# The sizes of the struct's arrays, unless LIGHTLLM_* variables change them for the worker.
MAX_STOPS = 10
MAX_STOP_BYTES = 255

DEFAULT_MAX_TOKENS = 65_536  # That of LightLLM's own OpenAI routes.
GREEDY_BELOW = 1e-5  # LightLLM's threshold for a temperature.

_INT32 = 2**31 - 1
_FLOAT32 = 1e38
TokenId = Annotated[int, Meta(ge=0, le=_INT32)]
_Penalty = Annotated[float, Meta(ge=0, le=_FLOAT32)]


@dataclass(frozen=True, slots=True)
class Sampling:
    scalars: Mapping[str, float] = field(default_factory=dict)  # By their names in the struct.
    stop: Sequence[str] = ()
    stop_ids: Sequence[int] = ()

    def with_scalars(self, **scalars: float) -> Self:
        return replace(self, scalars={**self.scalars, **scalars})


class SamplingFields(msgspec.Struct, kw_only=True):
    """Whatever is None is left to the worker, which takes it from the model's own defaults."""

    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    min_tokens: Annotated[int, Meta(ge=0, le=_INT32)] | None = None

    do_sample: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=_FLOAT32)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=_INT32)] | None = None
    seed: Annotated[int, Meta(ge=-1, le=2**63 - 1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=1, le=_FLOAT32)] | None = None

    stop: str | list[str] | None = None
    stop_token_ids: list[TokenId] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None

    @property
    def token_limit(self) -> int:
        default = max(DEFAULT_MAX_TOKENS, self.min_tokens or 0)
        return self.max_completion_tokens or self.max_tokens or default

    def sampling(self) -> Sampling:
        """Raises `BridgeError`, naming a field that the worker could not take."""
        if (self.min_tokens or 0) > self.token_limit:
            raise bad_field("min_tokens", "must not exceed `max_tokens`")
        scalars = {
            "min_new_tokens": self.min_tokens or None,
            "seed": self.seed,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": self.repetition_penalty,
            "ignore_eos": self.ignore_eos,
            "skip_special_tokens": self.skip_special_tokens is not False,
        }
        given = {name: value for name, value in scalars.items() if value is not None}
        return Sampling(given | self._randomness(), *self._stops())

    def _randomness(self) -> dict[str, float]:
        """All four fields or none, since the worker's default for one depends on the others."""
        if self.top_k == 0:
            raise bad_field("top_k", "must be -1 or at least 1")
        if all(v is None for v in (self.do_sample, self.temperature, self.top_p, self.top_k)):
            return {}
        temperature = 1.0 if self.temperature is None else self.temperature
        if self.do_sample is False or temperature < GREEDY_BELOW:
            return {"do_sample": False, "temperature": 1.0, "top_p": 1.0, "top_k": 1}
        top_p = max(self.top_p or 1.0, 1 / _FLOAT32)  # Anything smaller would round to zero.
        top_k = self.top_k or -1
        return {"do_sample": True, "temperature": temperature, "top_p": top_p, "top_k": top_k}

    def _stops(self) -> tuple[list[str], list[int]]:
        texts = list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))
        ids = self.stop_token_ids or []
        if len(texts) + len(ids) > MAX_STOPS:
            raise bad_field("stop", f"may have {MAX_STOPS} entries, with `stop_token_ids`")
        if any(len(text.encode()) > MAX_STOP_BYTES or "\0" in text for text in texts):
            raise bad_field("stop", f"must be at most {MAX_STOP_BYTES} bytes long, with no NUL")
        return texts, ids
