"""Block keys: Muster's own names for the prefixes that an engine has cached.

A key stands for every token up to the end of its block, because each hash is seeded with the one
before it. Agents and proxies both derive keys from token ids, so no proxy knows an engine's hash
and no token leaves a worker's host. Changing this recipe changes the feeds' version.
"""

import sys
from array import array
from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

TOKEN_BYTES = 4


def pack_tokens(tokens: Iterable[int]) -> bytes:
    """Token ids as little-endian 32-bit words, the form in which they are hashed."""
    words = array("I", tokens)
    if sys.byteorder == "big":
        words.byteswap()
    return words.tobytes()


def root_key(lora: str | None = None, salt: str | None = None) -> int:
    """The parent of a prompt's first block. Adapters and salts do not share a cache."""
    if lora is None and salt is None:
        return 0
    return xxh3_64_intdigest(ascii((lora, salt)).encode())


def block_keys(packed: bytes, block_tokens: int, parent: int = 0) -> list[int]:
    """The key of each whole block of `packed`. A partial block at the end has none."""
    size = block_tokens * TOKEN_BYTES
    return [
        parent := xxh3_64_intdigest(packed[start : start + size], parent)
        for start in range(0, len(packed) - size + 1, size)
    ]
