"""The prefix index: which ranks have which parts of a prompt in their KV caches.

A prompt is cut into blocks, and each block's key is a hash of its tokens and of all those before
it. One key thus stands for a whole prefix, and a plain set of keys does the work of a radix tree.
Engines evict a prompt from its end, so a rank that has a block also has the earlier ones, and the
length of a cache hit is found by bisection.

Each rank has a `RankCache` with two kinds of keys. The confirmed ones come from the worker's cache
feed. The unconfirmed ones are credited as soon as a prompt is routed there, so that a second prompt
with the same prefix can follow it before any KV event arrives. They are kept in two sets, of which
the older is dropped from time to time, and that stands in for the engine's LRU order. A worker
without KV events confirms nothing, so there the unconfirmed keys are simply its routing history.

A client may name its session. The name becomes one more unconfirmed key, and so is shared between
replicas and forgotten like the others. It is credited for every prompt, but consulted only for one
that could not be tokenized, such as the turn that brings a chat its first image.

In a large cluster it costs too much to ask every rank's cache. So the `PrefixIndex` lists a few
holders for one key in eight, which is called a landmark. It suggests ranks that are worth asking.
"""

from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from controlplane.feeds.cache import RankChanges, unpack_keys
from proxy.routing.requests import Prompt
from proxy.routing.tuning import SESSION_HIT_SHARE

Owner = TypeVar("Owner")  # A rank. The module that defines ranks imports this one.

ASSUMED_CACHE_TOKENS = 1 << 20  # When a record does not say: a mid-sized model on one large GPU.
MAX_HISTORY_BLOCKS = 2_000_000  # Over all ranks; about 200 MB.
BULK_KEYS = 1024  # From here on, one sort is cheaper than inserting key by key.

# One key in eight is a landmark. A match of 32 blocks has none 1% of the time, and is short anyway.
LANDMARK_MASK = 7
HOLDERS_PER_LANDMARK = 4  # A prefix with more holders is soon found among the sampled ranks.

_BUCKET_BITS = 4  # Sixteen sorted runs keep an insertion's memmove short in the largest caches.
_SHIFT = 64 - _BUCKET_BITS
_BOUNDS = np.arange(1, 1 << _BUCKET_BITS, dtype=np.uint64) << np.uint64(_SHIFT)


def session_key(name: bytes) -> int:
    """It is always a landmark, so that a large cluster finds its holders."""
    return xxh3_64_intdigest(name) & ~LANDMARK_MASK


class KeySet:
    """A set of block keys in about ten bytes each. Python's own sets take ten times that."""

    __slots__ = ("_buckets",)

    def __init__(self) -> None:
        self._buckets = [array("Q") for _ in range(1 << _BUCKET_BITS)]

    def __len__(self) -> int:
        return sum(map(len, self._buckets))

    def holds(self, key: int) -> bool:
        bucket = self._buckets[key >> _SHIFT]
        at = bisect_left(bucket, key)
        return at < len(bucket) and bucket[at] == key

    def add(self, key: int) -> None:
        bucket = self._buckets[key >> _SHIFT]
        at = bisect_left(bucket, key)
        if at == len(bucket) or bucket[at] != key:
            bucket.insert(at, key)

    def discard(self, key: int) -> None:
        bucket = self._buckets[key >> _SHIFT]
        at = bisect_left(bucket, key)
        if at < len(bucket) and bucket[at] == key:
            del bucket[at]

    def to_array(self) -> NDArray[np.uint64]:
        return np.frombuffer(b"".join(self._buckets), np.uint64)

    def add_many(self, keys: NDArray[np.uint64]) -> None:
        """Add keys by sorting everything again, which is faster than `add` for a snapshot."""
        merged = np.sort(np.concatenate([self.to_array(), keys]))
        merged = np.delete(merged, np.flatnonzero(merged[1:] == merged[:-1]))
        runs = np.split(merged, np.searchsorted(merged, _BOUNDS))
        self._buckets = [array("Q", run.tobytes()) for run in runs]


class PrefixIndex(Generic[Owner]):
    """Maps each landmark to a few of the ranks that hold it. It only gives hints."""

    def __init__(self) -> None:
        self.caches = 0  # How many share `MAX_HISTORY_BLOCKS`.
        self._holders: dict[int, tuple[Owner, ...]] = {}

    def likely_holders(self, keys: Sequence[int]) -> tuple[Owner, ...]:
        """The holders of the longest known prefix, and of half of it in case those are busy."""
        depth, deepest = self._deepest(keys, len(keys))
        return deepest + self._deepest(keys, depth // 2)[1]

    def _deepest(self, keys: Sequence[int], limit: int) -> tuple[int, tuple[Owner, ...]]:
        for depth in range(limit - 1, -1, -1):
            key = keys[depth]
            if not key & LANDMARK_MASK and key in self._holders:
                return depth, self._holders[key]
        return 0, ()

    def add(self, keys: Iterable[int], alone: tuple[Owner]) -> None:
        """List an owner for the landmarks among `keys`. Sharing the tuple `alone` saves memory."""
        for key in keys:
            if not key & LANDMARK_MASK:
                holders = self._holders.setdefault(key, alone)
                if alone[0] not in holders:
                    self._holders[key] = alone + holders[: HOLDERS_PER_LANDMARK - 1]

    def remove(self, keys: Iterable[int], owner: Owner) -> None:
        for key in keys:
            if not key & LANDMARK_MASK and owner in (holders := self._holders.get(key, ())):
                if len(holders) == 1:
                    del self._holders[key]
                else:
                    self._holders[key] = tuple(other for other in holders if other is not owner)


class RankCache(Generic[Owner]):
    """The blocks that one rank is believed to have in its KV cache."""

    __slots__ = (
        "_alone",
        "_index",
        "_older",
        "_recent",
        "_stored",
        "block_tokens",
        "capacity_tokens",
    )

    def __init__(self, owner: Owner, index: PrefixIndex[Owner], block_tokens: int) -> None:
        self.block_tokens = block_tokens
        self.capacity_tokens: int | None = None
        self._alone = (owner,)
        self._index = index
        self._stored = KeySet()  # Confirmed by the cache feed.
        # The unconfirmed keys. When `_recent` is full, it replaces `_older`.
        self._recent: set[int] = set()
        self._older: set[int] = set()
        index.caches += 1

    @property
    def stored_blocks(self) -> int:
        return len(self._stored)

    @property
    def unconfirmed_blocks(self) -> int:
        return len(self._recent) + len(self._older)

    def unconfirmed(self) -> set[int]:
        return self._recent | self._older

    def hit(self, prompt: Prompt) -> int:
        """How many tokens of the prompt are cached. The search starts at its last match."""
        keys, lacks = prompt.keys(self.block_tokens), self._lacks
        depth = min(prompt.last_depth, len(keys))
        if depth and lacks(keys[depth - 1]):
            depth = 0 if lacks(keys[0]) else bisect_left(keys, True, 1, depth - 1, key=lacks)
        elif depth < len(keys) and not lacks(keys[depth]):
            depth = bisect_left(keys, True, depth + 1, key=lacks)
        prompt.last_depth = depth
        return depth * self.block_tokens

    def likely_hit(self, prompt: Prompt) -> int:
        """`hit`, and a share of the rest of the prompt if its session has been here."""
        hit = self.hit(prompt)
        if prompt.session and not self._lacks(prompt.session):
            hit += int(SESSION_HIT_SHARE * (prompt.tokens - hit))
        return hit

    def _lacks(self, key: int) -> bool:
        return not (key in self._recent or key in self._older or self._stored.holds(key))

    def keys_to_credit(self, prompt: Prompt, hit: int) -> tuple[list[int], int]:
        """The arguments of `credit` for a prompt that is routed here.

        Blocks that the feed has confirmed are left out. A hit on unconfirmed blocks is included, so
        that history which is in use does not expire.
        """
        keys, depth = prompt.keys(self.block_tokens), hit // self.block_tokens
        return (keys[depth:], 0) if depth and self._stored.holds(keys[depth - 1]) else (keys, depth)

    def credit(self, keys: Sequence[int], renewed: int = 0) -> None:
        """Count these blocks as cached until the feed removes them, or newer ones push them out.

        The first `renewed` of them are counted already.
        """
        capacity = min(
            (self.capacity_tokens or ASSUMED_CACHE_TOKENS) // self.block_tokens,
            MAX_HISTORY_BLOCKS // self._index.caches,
        )
        # Each set grows to two thirds of the capacity, so that together they average all of it.
        if 3 * len(self._recent) > 2 * capacity:
            expired, self._older, self._recent = self._older, self._recent, set()
            self._unlist(expired)
            renewed = 0
        new = keys[renewed:]
        # A set that has one block of a prompt has those before it too.
        self._recent.update(new if renewed and keys[renewed - 1] in self._recent else keys)
        self._index.add(new, self._alone)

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
        self._index.remove(removed, self._alone[0])
        self._store(changes.stored)

    def forget_stored(self) -> None:
        """Drop the confirmed blocks, to make way for a snapshot. The unconfirmed ones stay."""
        stored, self._stored = self._stored.to_array(), KeySet()
        self._unlist(stored[stored & LANDMARK_MASK == 0].tolist())

    def clear(self) -> None:
        self.withdraw(self.unconfirmed())
        self.forget_stored()

    def close(self) -> None:
        self.clear()
        self._index.caches -= 1

    def _store(self, packed: bytes) -> None:
        if len(packed) < BULK_KEYS * 8:
            keys = unpack_keys(packed)
            for key in keys:
                self._stored.add(key)
            self._drop_credit(keys)
            self._index.add(keys, self._alone)
            return
        bulk = np.frombuffer(packed, "<u8").astype(np.uint64)
        self._stored.add_many(bulk)
        if self.unconfirmed_blocks:
            self._drop_credit(bulk.tolist())
        self._index.add(bulk[bulk & LANDMARK_MASK == 0].tolist(), self._alone)

    def _drop_credit(self, keys: Collection[int]) -> None:
        self._recent.difference_update(keys)
        self._older.difference_update(keys)

    def _unlist(self, keys: Iterable[int]) -> None:
        """Take out of the index those of the keys that this cache no longer has."""
        gone = (key for key in keys if not key & LANDMARK_MASK and self._lacks(key))
        self._index.remove(gone, self._alone[0])
