"""A request, as far as routing cares."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from controlplane.capabilities import Engine
from controlplane.tokens.blocks import TOKEN_BYTES, block_keys


class Prompt:
    """A prompt's length, and the keys of its blocks at whatever size a worker uses."""

    __slots__ = ("_keys", "_packed", "_root", "last_depth", "tokens")

    def __init__(self, tokens: int, packed: bytes = b"", root: int = 0) -> None:
        """Without `packed` tokens, a prompt has a length but matches no cache."""
        self.tokens = tokens
        self.last_depth = 0  # Most caches match as deep as the one before, so try that first.
        self._packed = packed
        self._root = root
        self._keys: dict[int, list[int]] = {}

    @property
    def known_tokens(self) -> int:
        """How many it holds, which may be fewer than it has."""
        return len(self._packed) // TOKEN_BYTES

    def keys(self, block_tokens: int) -> list[int]:
        """The blocks that an engine could reuse. It always computes the last token itself."""
        keys = self._keys.get(block_tokens)
        if keys is None:
            keys = self._keys[block_tokens] = self._all_keys(block_tokens)
            del keys[(self.tokens - 1) // block_tokens :]
        return keys

    def _all_keys(self, block_tokens: int) -> list[int]:
        return block_keys(self._packed, block_tokens, self._root)


UNREAD = Prompt(0)
_TRUE = msgspec.Raw(b"true")


@dataclass(slots=True, eq=False)
class RoutingRequest:
    """One sequence in need of workers. Keep it across retries, so that it is tokenized once."""

    fields: Mapping[str, msgspec.Raw]  # The top level of a body with one prompt.
    max_tokens: int | None = None
    engines: frozenset[Engine] | None = None
    aggregated_only: bool = False
    avoid: set[str] = field(default_factory=set)  # Used only when no other worker is left.

    prompt: Prompt = UNREAD
    first_asked: float | None = None  # A retry keeps its place in the queue.

    @property
    def streamed(self) -> bool:
        """If not, a worker that serves it alone shows no first token."""
        return self.fields.get("stream") == _TRUE
