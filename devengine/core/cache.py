"""The paged prefix cache, and the events that tell of its changes."""

import math
from array import array
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from xxhash import xxh3_64_intdigest

from devengine.core.adapters import Adapter
from devengine.core.model import Context


@dataclass(frozen=True, slots=True)
class Started:
    """The cache is new, as after a restart."""


@dataclass(frozen=True, slots=True)
class Stored:
    parent: int | None
    keys: list[int]
    tokens: "array[int]"
    salt: str | None
    adapter: Adapter | None


@dataclass(frozen=True, slots=True)
class Removed:
    keys: list[int]


@dataclass(frozen=True, slots=True)
class Cleared:
    """The cache was flushed."""


CacheEvent = Started | Stored | Removed | Cleared


class PrefixCache:
    """KV blocks under chained keys, least recently used first.

    A block always counts as more recent than its descendants, so chains shrink from their ends.
    """

    def __init__(self, block_size: int, capacity: int) -> None:
        self.block_size = block_size
        self.capacity = capacity
        self.keeps_partial_blocks = False  # They take room and are announced, but never match.
        self.listener: Callable[[CacheEvent], None] = lambda event: None
        self._blocks: OrderedDict[int, bytes] = OrderedDict()

    def __len__(self) -> int:
        return len(self._blocks)

    def lookup(
        self, prompt: "array[int]", salt: str | None, adapter: Adapter | None = None
    ) -> list[bytes]:
        """The KV of the leading blocks. The last token is left out: it gives the next one."""
        keys = self._keys(prompt[: self._whole(len(prompt) - 1)], salt, adapter)
        hits = keys[: self._count_held(keys)]
        self._touch(hits)
        return [self._blocks[key] for key in hits]

    def store(
        self,
        tokens: "array[int]",
        salt: str | None,
        context: Context,
        *,
        finished: bool,
        adapter: Adapter | None = None,
    ) -> None:
        size = self.block_size
        length = len(tokens) if finished and self.keeps_partial_blocks else self._whole(len(tokens))
        tokens = tokens[: min(length, self.capacity * size)]
        keys = self._keys(tokens, salt, adapter)
        held = self._count_held(keys)
        for index in range(held, len(keys)):
            end = min((index + 1) * size, len(tokens))
            self._blocks[keys[index]] = context.kv(index * size, end)
        self._touch(keys)
        self._evict()
        if held < len(keys):
            parent = keys[held - 1] if held else None
            self.listener(Stored(parent, keys[held:], tokens[held * size :], salt, adapter))

    def empty(self, reason: Started | Cleared) -> None:
        self._blocks.clear()
        self.listener(reason)

    def _evict(self) -> None:
        if (excess := len(self._blocks) - self.capacity) > 0:
            self.listener(Removed([self._blocks.popitem(last=False)[0] for _ in range(excess)]))

    def _whole(self, length: int) -> int:
        return length - length % self.block_size

    def _keys(self, tokens: "array[int]", salt: str | None, adapter: Adapter | None) -> list[int]:
        packed, step = tokens.tobytes(), self.block_size * tokens.itemsize
        key = xxh3_64_intdigest(adapter.cache_key.encode()) if adapter else 0
        key = xxh3_64_intdigest((salt or "").encode(), key)
        return [
            key := xxh3_64_intdigest(packed[start : start + step], key)
            for start in range(0, len(packed), step)
        ]

    def _count_held(self, keys: list[int]) -> int:
        return next((i for i, key in enumerate(keys) if key not in self._blocks), len(keys))

    def _touch(self, keys: list[int]) -> None:
        for key in reversed(keys):
            self._blocks.move_to_end(key)


class PooledCache(PrefixCache):
    """A cache that lives in the same pool as the running requests.

    The blocks of their prompts can be hit and cannot be evicted. The other blocks are idle, and
    stay only while the pool has room that no request needs.
    """

    def __init__(self, block_size: int, capacity: int) -> None:
        super().__init__(block_size, capacity)
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    def hold(self, prompt: "array[int]", salt: str | None, adapter: Adapter | None) -> list[int]:
        """Keep a prompt's blocks, also those yet to be stored. Returns what `release` takes."""
        keys = self._keys(prompt[: self._whole(len(prompt))], salt, adapter)
        for key in keys:
            self._holders[key] = self._holders.get(key, 0) + 1
            self._idle.pop(key, None)
        return keys

    def release(self, keys: list[int]) -> None:
        for key in keys:
            if others := self._holders.pop(key) - 1:
                self._holders[key] = others
        self._touch(keys[: self._count_held(keys)])

    def make_room(self, tokens_in_use: int) -> None:
        free = max(0, self.capacity - math.ceil(tokens_in_use / self.block_size))
        if (excess := len(self._idle) - free) > 0:
            evicted = [self._idle.popitem(last=False)[0] for _ in range(excess)]
            for key in evicted:
                del self._blocks[key]
            self.listener(Removed(evicted))

    def empty(self, reason: Started | Cleared) -> None:
        self._idle.clear()
        super().empty(reason)

    def _evict(self) -> None:
        """Only the engine knows what is in use, and it calls `make_room` before each step."""

    def _touch(self, keys: list[int]) -> None:
        for key in reversed(keys):
            if key not in self._holders:
                self._idle[key] = None
                self._idle.move_to_end(key)
