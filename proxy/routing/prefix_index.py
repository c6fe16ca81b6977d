"""What each rank has cached: what its feed says, plus what was routed there and is unconfirmed.

A rank without KV events confirms nothing, so the same structure is its routing history.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from typing import Generic, TypeVar

import numpy as np

from controlplane.feeds.cache import RankChanges, unpack_keys
from proxy.routing.keyset import KeySet
from proxy.routing.requests import Prompt

Owner = TypeVar("Owner")

ASSUMED_CACHE_TOKENS = 1 << 20  # When a record does not say: a mid-sized model on one large GPU.
MAX_HISTORY_BLOCKS = 2_000_000  # Over all ranks; about 200 MB.
BULK_KEYS = 1024  # From here on, one sort is cheaper than inserting key by key.

# One key in eight is a landmark. A match of 32 blocks has none 1% of the time, and is short anyway.
LANDMARK_MASK = 7
HOLDERS_PER_LANDMARK = 4  # A prefix with more holders is soon found among randomly drawn ranks.


class Directory(Generic[Owner]):
    """Suggests who may hold a prompt, so that a large pool need not be asked rank by rank."""

    def __init__(self) -> None:
        self.caches = 0
        self._holders: dict[int, tuple[Owner, ...]] = {}

    def suggest(self, keys: Sequence[int]) -> tuple[Owner, ...]:
        """Holders of the longest known prefix, and then of half of it, should those be busy."""
        depth, deepest = self._deepest(keys, len(keys))
        return deepest + self._deepest(keys, depth // 2)[1]

    def _deepest(self, keys: Sequence[int], limit: int) -> tuple[int, tuple[Owner, ...]]:
        for depth in range(limit - 1, -1, -1):
            key = keys[depth]
            if not key & LANDMARK_MASK and key in self._holders:
                return depth, self._holders[key]
        return 0, ()

    def enter(self, keys: Iterable[int], alone: tuple[Owner]) -> None:
        """`alone` holds just the owner. Sharing that tuple between landmarks saves memory."""
        for key in keys:
            if not key & LANDMARK_MASK:
                holders = self._holders.setdefault(key, alone)
                if alone[0] not in holders:
                    self._holders[key] = alone + holders[: HOLDERS_PER_LANDMARK - 1]

    def strike(self, keys: Iterable[int], owner: Owner) -> None:
        for key in keys:
            if not key & LANDMARK_MASK and owner in (holders := self._holders.get(key, ())):
                if len(holders) == 1:
                    del self._holders[key]
                else:
                    self._holders[key] = tuple(other for other in holders if other is not owner)


class Cache(Generic[Owner]):
    __slots__ = (
        "_alone",
        "_directory",
        "_older",
        "_recent",
        "_stored",
        "block_tokens",
        "capacity_tokens",
    )

    def __init__(self, owner: Owner, directory: Directory[Owner], block_tokens: int) -> None:
        self.block_tokens = block_tokens
        self.capacity_tokens: int | None = None
        self._alone = (owner,)
        self._directory = directory
        self._stored = KeySet()
        # Two generations of unconfirmed keys stand in for the engine's LRU order.
        self._recent: set[int] = set()
        self._older: set[int] = set()
        directory.caches += 1

    @property
    def stored_blocks(self) -> int:
        return len(self._stored)

    @property
    def unconfirmed_blocks(self) -> int:
        return len(self._recent) + len(self._older)

    def unconfirmed(self) -> set[int]:
        return self._recent | self._older

    def hit(self, prompt: Prompt) -> int:
        """Tokens of `prompt` that are cached. Engines evict from the end, so this can bisect."""
        keys, lacks = prompt.keys(self.block_tokens), self._lacks
        depth = min(prompt.last_depth, len(keys))
        if depth and lacks(keys[depth - 1]):
            depth = 0 if lacks(keys[0]) else bisect_left(keys, True, 1, depth - 1, key=lacks)
        elif depth < len(keys) and not lacks(keys[depth]):
            depth = bisect_left(keys, True, depth + 1, key=lacks)
        prompt.last_depth = depth
        return depth * self.block_tokens

    def _lacks(self, key: int) -> bool:
        return not (key in self._recent or key in self._older or self._stored.holds(key))

    def to_credit(self, prompt: Prompt, hit: int) -> tuple[list[int], int]:
        """`credit`'s arguments for a prompt routed here. A hit on history renews that history."""
        keys, depth = prompt.keys(self.block_tokens), hit // self.block_tokens
        return (keys[depth:], 0) if depth and self._stored.holds(keys[depth - 1]) else (keys, depth)

    def credit(self, keys: Sequence[int], renewed: int = 0) -> None:
        """Count on these blocks until the feed says otherwise, or newer ones push them out."""
        capacity = min(
            (self.capacity_tokens or ASSUMED_CACHE_TOKENS) // self.block_tokens,
            MAX_HISTORY_BLOCKS // self._directory.caches,
        )
        # Each generation grows to two thirds, so that the two average the whole capacity.
        if 3 * len(self._recent) > 2 * capacity:
            expired, self._older, self._recent = self._older, self._recent, set()
            self._unlist(expired)
            renewed = 0
        new = keys[renewed:]
        # A generation that has one block of a prompt has those before it too.
        self._recent.update(new if renewed and keys[renewed - 1] in self._recent else keys)
        self._directory.enter(new, self._alone)

    def withdraw(self, keys: Collection[int]) -> None:
        """Take back credit for blocks that may never have been computed."""
        self._drop_credit(keys)
        self._unlist(keys)

    def apply(self, changes: RankChanges, snapshot: bool = False) -> None:
        if changes.cleared and not snapshot:
            self.clear()
        removed = unpack_keys(changes.removed)
        for key in removed:
            self._stored.discard(key)
        self._drop_credit(removed)
        self._directory.strike(removed, self._alone[0])
        self._store(changes.stored)

    def forget_stored(self) -> None:
        """Make way for a snapshot. What was routed meanwhile keeps its credit."""
        stored, self._stored = self._stored.to_array(), KeySet()
        self._unlist(stored[stored & LANDMARK_MASK == 0].tolist())

    def clear(self) -> None:
        self.withdraw(self.unconfirmed())
        self.forget_stored()

    def close(self) -> None:
        self.clear()
        self._directory.caches -= 1

    def _store(self, packed: bytes) -> None:
        if len(packed) < BULK_KEYS * 8:
            keys = unpack_keys(packed)
            for key in keys:
                self._stored.add(key)
            self._drop_credit(keys)
            self._directory.enter(keys, self._alone)
            return
        bulk = np.frombuffer(packed, "<u8").astype(np.uint64)
        self._stored.add_many(bulk)
        if self.unconfirmed_blocks:
            self._drop_credit(bulk.tolist())
        self._directory.enter(bulk[bulk & LANDMARK_MASK == 0].tolist(), self._alone)

    def _drop_credit(self, keys: Collection[int]) -> None:
        self._recent.difference_update(keys)
        self._older.difference_update(keys)

    def _unlist(self, keys: Iterable[int]) -> None:
        gone = (key for key in keys if not key & LANDMARK_MASK and self._lacks(key))
        self._directory.strike(gone, self._alone[0])
