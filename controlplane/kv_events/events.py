"""KV events in one vocabulary, whichever engine sent them."""

import math
from collections.abc import Hashable, Sequence

import msgspec

EngineHash = int | str | bytes  # An opaque handle. Only the engine knows how it was made.

GPU = "GPU"  # The medium of an engine's own cache, whatever its device. Old releases name none.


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


class Copied(msgspec.Struct, frozen=True):
    """Pages that were stored before are now in this medium too, as when they are offloaded."""

    hashes: Sequence[EngineHash]
    medium: str | None = None
    group: Hashable = None


class Removed(msgspec.Struct, frozen=True):
    hashes: Sequence[EngineHash]
    medium: str | None = None
    group: Hashable = None


class Cleared(msgspec.Struct, frozen=True):
    pass


class Unreadable(msgspec.Struct, frozen=True):
    """It changes nothing, and the events around it still count."""

    reason: str


Event = Stored | Copied | Removed | Cleared | Unreadable


class MalformedEvent(Exception):
    """A whole message cannot be read. It is skipped, and so counts as lost."""
