"""KV events in one vocabulary, whichever engine sent them."""

import math
from collections.abc import Hashable, Sequence

import msgspec

EngineHash = int | str | bytes  # An opaque handle. Only the engine knows how it was made.


class Stored(msgspec.Struct, frozen=True):
    """A chain of whole pages, each the parent of the next."""

    parent: EngineHash | None
    hashes: Sequence[EngineHash]
    tokens: bytes  # Packed, `page_tokens` for each hash.
    page_tokens: int
    root: int = 0  # The key from which a chain without a parent starts.
    medium: str | None = None
    group: Hashable = None  # Models that mix kinds of attention have a KV cache group for each.
    window: float = math.inf  # How far back that group's attention reaches.


class Removed(msgspec.Struct, frozen=True):
    hashes: Sequence[EngineHash]
    medium: str | None = None
    group: Hashable = None


class Cleared(msgspec.Struct, frozen=True):
    pass


Event = Stored | Removed | Cleared


class MalformedEvent(Exception):
    """It is skipped, and so counts as lost."""
