"""A request, as far as routing cares."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from controlplane.capabilities import Engine
from controlplane.tokens.blocks import TOKEN_BYTES, block_keys


class Prompt:
    """A prompt's length, and the keys of its blocks at whatever size a worker uses."""

    __slots__ = ("_keys", "_packed", "_root", "exact", "last_depth", "tokens")

    def __init__(self, tokens: int, packed: bytes = b"", root: int = 0, exact: bool = True) -> None:
        """Without `packed` tokens, a prompt has a length but matches no cache."""
        self.tokens = tokens
        self.exact = exact  # False if it was not tokenized, so that its length is a guess.
        self.last_depth = 0  # The blocks matched in the last cache. Most others match as many.
        self._packed = packed
        self._root = root
        self._keys: dict[int, list[int]] = {}

    @property
    def known_tokens(self) -> int:
        """How many tokens it keeps in memory, which may be fewer than its length."""
        return len(self._packed) // TOKEN_BYTES

    def keys(self, block_tokens: int) -> list[int]:
        """The keys of the blocks that an engine could reuse, which never hold the last token."""
        keys = self._keys.get(block_tokens)
        if keys is None:
            keys = self._keys[block_tokens] = self._all_keys(block_tokens)
            del keys[(self.tokens - 1) // block_tokens :]
        return keys

    def _all_keys(self, block_tokens: int) -> list[int]:
        return block_keys(self._packed, block_tokens, self._root)


UNREAD = Prompt(0)  # Stands for a prompt that has yet to be read from the body.
_TRUE = msgspec.Raw(b"true")


@dataclass(slots=True, eq=False)
class RoutingRequest:
    """One sequence in need of workers. Keep it across retries, so that it is tokenized once."""

    fields: Mapping[str, msgspec.Raw]  # The top level of a body with one prompt.
    max_tokens: int | None = None
    engines: frozenset[Engine] | None = None  # If set, only these may serve it.
    aggregated_only: bool = False
    avoid: set[str] = field(default_factory=set)  # Ids of workers to use only as a last resort.

    prompt: Prompt = UNREAD
    own_tokens: int = 0  # The prompt's length by our tokenizer, if that has read it.
    first_asked: float | None = None  # When it first reached routing. A retry is queued by this.

    @property
    def streamed(self) -> bool:
        """Whether the answer is streamed. If not, the time of its first token cannot be seen."""
        return self.fields.get("stream") == _TRUE
