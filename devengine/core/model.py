"""What the engine needs from a model."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from devengine.core.tokenizer import Tokenizer


class ModelUnavailable(Exception):
    """The model cannot be loaded."""


class Token(NamedTuple):
    id: int
    logprob: float


class Script(Protocol):
    """Gives the simulated model's answer a form."""

    start: int  # Where the answer begins in the context, which may be inside the prompt.

    def choose(self, written: Sequence[int]) -> int | None:
        """The token that follows these, or None for any word."""


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 0
    seed: int = 0
    open_ended: bool = False  # Nothing but the model, or the context length, ends this answer.
    adapter_path: str | None = None
    script: Script | None = None


class Context(Protocol):
    """The KV cache of one sequence."""

    async def feed(self, tokens: "array[int]") -> None:
        """Compute the KV of more tokens."""

    def sample(self, sampling: Sampling, *, may_end: bool) -> Token:
        """Choose the token that follows what was last fed."""

    def kv(self, start: int, end: int) -> bytes:
        """The KV of these positions. Neighbouring ranges can be joined."""


class Model(Protocol):
    path: str  # Where others can load the tokenizer from: a folder, or a name on the hub.
    tokenizer: Tokenizer
    vocabulary_size: int
    max_length: int
    cache_blocks: int  # The default, which depends on how much memory a block takes.
    kv_bytes_per_token: int

    def context(self, kv: bytes) -> Context:
        """A sequence that starts with this KV, which may be empty."""
