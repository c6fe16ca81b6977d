"""The paged prefix cache, and the events that tell of its changes."""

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
        if (excess := len(self._blocks) - self.capacity) > 0:
            self.listener(Removed([self._blocks.popitem(last=False)[0] for _ in range(excess)]))
        if held < len(keys):
            parent = keys[held - 1] if held else None
            self.listener(Stored(parent, keys[held:], tokens[held * size :], salt, adapter))

    def empty(self, reason: Started | Cleared) -> None:
        self._blocks.clear()
        self.listener(reason)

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
