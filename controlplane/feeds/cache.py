"""The cache feed: which block keys a worker holds."""

import struct
import sys
from array import array
from collections.abc import Collection
from typing import Annotated

import msgspec

CACHE_FEED_PATH = "/feeds/cache"
MIN_BLOCK_TOKENS = 16  # Smaller pages are regrouped: finer keys cost memory and predict no better.
MAX_BLOCK_TOKENS = 1 << 20  # Engines' pages have up to a few thousand.
MAX_RANKS = 1024  # As in a worker's record. Unchecked, a frame's ranks take 11 times its size.

KEY_BYTES = 8


class RankChanges(msgspec.Struct, frozen=True):
    """What changed in one data-parallel rank. Apply the fields in this order."""

    rank: int
    cleared: bool = False
    removed: bytes = b""  # Only keys that the reader holds.
    stored: bytes = b""  # Only keys that it then lacks.

    def __post_init__(self) -> None:
        check_keys(self.removed)
        check_keys(self.stored)


class CacheChanges(msgspec.Struct, frozen=True):
    """A snapshot or a delta. When `block_tokens` changes, no rank keeps an earlier block."""

    # 0 while it is unknown, or the engine has no usable events.
    block_tokens: Annotated[int, msgspec.Meta(ge=0, le=MAX_BLOCK_TOKENS)] = 0
    ranks: Annotated[list[RankChanges], msgspec.Meta(max_length=MAX_RANKS)] = []


def pack_keys(keys: Collection[int]) -> bytes:
    """Block keys as little-endian 64-bit words."""
    return struct.pack(f"<{len(keys)}Q", *keys)


def unpack_keys(packed: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(packed) // KEY_BYTES}Q", packed)


def key_array(packed: bytes) -> "array[int]":
    """Cheaper than `unpack_keys` where only a few of the keys will be read."""
    keys = array("Q", packed)
    if sys.byteorder == "big":
        keys.byteswap()
    return keys


def check_keys(packed: bytes) -> None:
    if len(packed) % KEY_BYTES:
        raise ValueError(f"{len(packed)} bytes are not a whole number of block keys")
