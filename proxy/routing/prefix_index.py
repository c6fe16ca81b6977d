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

Every replica hears of every prompt that its peers route, and hardly ever needs to know before the
feed confirms it. So a peer's prompt is not indexed at first. It is only filed under its first new
key, as a pending chain. If another prompt's hit ends just before that key, the chain becomes
unconfirmed keys and the search goes on. Nearly always the feed comes first, and it is dropped.

A client may name its session. A rank remembers the keys of the latest names, and replicas share
them like blocks. A session is credited for every prompt, but consulted only for one that could not
be tokenized, such as the turn that brings a chat its first image.

In a large cluster it costs too much to ask every rank's cache. So each lists some of its keys in
the `PrefixIndex` of `landmarks`, which suggests ranks that are worth asking.
"""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from itertools import filterfalse
from typing import Generic

import numpy as np
from xxhash import xxh3_64_intdigest

from controlplane.feeds.cache import KEY_BYTES, RankChanges, key_array, unpack_keys
from controlplane.feeds.load import Routed
from proxy.routing.key_set import Keys, KeySet
from proxy.routing.landmarks import LANDMARK_MASK, Owner, PrefixIndex
from proxy.routing.requests import Prompt
from proxy.routing.tuning import SESSION_HIT_SHARE

ASSUMED_CACHE_TOKENS = 1 << 20  # When a record does not say: a mid-sized model on one large GPU.
MAX_HISTORY_BLOCKS = 2_000_000  # Over all ranks; about 200 MB.
# For each rank. It is several times what a busy worker prefills between two deltas of its feed.
MAX_PENDING_CHAINS = 256
# Few sessions are shorter, so a rank remembers a name at least as long as it caches its blocks.
BLOCKS_PER_SESSION = 16
_KEYS_PER_SEARCH = 6  # A set can be tested for this many keys in the time of one bisection.

# The `PrefixIndex` suggests the holders of a prompt's deepest key, so a pending chain is also
# listed near its end. Not at the very end, which a chat's next turn may render in another way.
_LISTED_FROM_END = 3


def _key_from_end(packed: bytes, place: int) -> int:
    """The last key has place 1. A chain that is too short gives its first."""
    return int.from_bytes(packed[-place * KEY_BYTES :][:KEY_BYTES], "little")


def session_key(name: bytes) -> int:
    """It is always a landmark, so that a large cluster finds its holders."""
    return xxh3_64_intdigest(name) & ~LANDMARK_MASK


class RankCache(Generic[Owner]):
    """The blocks that one rank is believed to have in its KV cache."""

    __slots__ = (
        "_alone",
        "_index",
        "_older",
        "_older_sessions",
        "_pending",
        "_pending_blocks",
        "_recent",
        "_sessions",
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
        self._sessions: set[int] = set()  # These two take turns in the same way.
        self._older_sessions: set[int] = set()
        self._pending: dict[int, bytes] = {}  # Packed chains, by their first keys.
        self._pending_blocks = 0
        index.join(owner)

    @property
    def stored_blocks(self) -> int:
        return len(self._stored)

    @property
    def unconfirmed_blocks(self) -> int:
        return len(self._recent) + len(self._older) + self._pending_blocks

    def unconfirmed(self) -> set[int]:
        return self._recent.union(self._older, *map(unpack_keys, self._pending.values()))

    def sessions(self) -> set[int]:
        return self._sessions | self._older_sessions

    def hit(self, prompt: Prompt) -> int:
        """How many tokens of the prompt are cached. The search starts at its last match."""
        keys, lacks = prompt.keys(self.block_tokens), self._lacks
        depth = min(prompt.last_depth, len(keys))
        if depth and lacks(keys[depth - 1]):
            depth = 0 if lacks(keys[0]) else bisect_left(keys, True, 1, depth - 1, key=lacks)
        elif depth < len(keys) and not lacks(keys[depth]):
            depth = bisect_left(keys, True, depth + 1, key=lacks)
        prompt.last_depth = depth
        if self._pending and depth < len(keys) and keys[depth] in self._pending:
            self._index_pending(keys[depth])
            return self.hit(prompt)
        return depth * self.block_tokens

    def likely_hit(self, prompt: Prompt) -> int:
        """`hit`, and a share of the rest of the prompt if its session has been here."""
        hit = self.hit(prompt)
        session = prompt.session
        if session and (session in self._sessions or session in self._older_sessions):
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
        if depth and self._stored.holds(keys[depth - 1]):  # As nearly always.
            return keys[depth:], 0
        confirmed = self._confirmed_depth(keys, depth)
        return keys[confirmed:], depth - confirmed

    def _confirmed_depth(self, keys: Sequence[int], limit: int) -> int:
        holds = self._stored.holds
        if not limit or not holds(keys[0]):
            return 0
        if holds(keys[limit - 1]):
            return limit
        return bisect_left(keys, True, 1, limit - 1, key=lambda key: not holds(key))

    def credit(self, keys: Sequence[int], renewed: int = 0) -> None:
        """Count these blocks as cached until the feed removes them, or newer ones push them out.

        The first `renewed` of them are counted already.
        """
        # Each set grows to two thirds of the capacity, so that together they average all of it.
        if 3 * len(self._recent) > 2 * self._history_blocks():
            expired, self._older, self._recent = self._older, self._recent, set()
            self._index.remove_credited(expired - self._older, self._alone[0])
            renewed = 0
        new = keys[renewed:]
        # A set that has one block of a prompt has those before it too.
        self._recent.update(new if renewed and keys[renewed - 1] in self._recent else keys)
        self._index.add_credited(new, self._alone)
        # No search would end before a chain that starts among these blocks.
        while self._pending and (covered := self._pending.keys() & new):
            self._index_pending(covered.pop())

    def credit_session(self, session: int) -> None:
        if BLOCKS_PER_SESSION * len(self._sessions) > self._history_blocks():
            self._index.remove_credited(self._older_sessions - self._sessions, self._alone[0])
            self._older_sessions, self._sessions = self._sessions, set()
        self._sessions.add(session)
        self._index.add_key(session, self._alone)

    def credit_from_peer(self, routed: Routed) -> None:
        if routed.in_order:
            self._credit_chain(routed.keys)
        else:
            keys = unpack_keys(routed.keys)
            self.credit(list(filterfalse(self._stored.holds, keys)) if self._stored else keys)
        for session in unpack_keys(routed.sessions) if routed.sessions else ():
            self.credit_session(session)

    def _credit_chain(self, packed: bytes) -> None:
        chain = key_array(packed)
        if confirmed := self._confirmed_depth(chain, len(chain)):
            chain, packed = chain[confirmed:], packed[confirmed * KEY_BYTES :]
        if not chain:
            return
        first = chain[0]
        if first in self._pending:
            self._index_pending(first)
        if first in self._recent or first in self._older:
            self.credit(chain, renewed=bisect_left(chain, True, 1, key=self._lacks))
        elif not self._stored:  # No feed will confirm it.
            self.credit(chain)
        else:
            self._pending[first] = packed
            self._pending_blocks += len(chain)
            self._index.add_key(first, self._alone)
            self._index.add_key(_key_from_end(packed, _LISTED_FROM_END), self._alone)
            most_blocks = self._capacity_blocks()  # Packed, they take no more than stored ones.
            while len(self._pending) > MAX_PENDING_CHAINS or self._pending_blocks > most_blocks:
                self._index_pending(next(iter(self._pending)))

    def _take_pending(self, first: int) -> bytes:
        packed = self._pending.pop(first)
        self._pending_blocks -= len(packed) // KEY_BYTES
        self._index.remove_key(first, self._alone[0])
        self._index.remove_key(_key_from_end(packed, _LISTED_FROM_END), self._alone[0])
        return packed

    def _index_pending(self, first: int) -> None:
        self.credit(unpack_keys(self._take_pending(first)))

    def _capacity_blocks(self) -> int:
        return (self.capacity_tokens or ASSUMED_CACHE_TOKENS) // self.block_tokens

    def _history_blocks(self) -> int:
        return min(self._capacity_blocks(), MAX_HISTORY_BLOCKS // self._index.caches)

    def withdraw(self, keys: Collection[int]) -> None:
        """Take back credit for blocks that may never have been computed, and for their session."""
        for credited in (self._recent, self._older, self._sessions, self._older_sessions):
            credited.difference_update(keys)
        self._index.remove_credited(keys, self._alone[0])

    def apply(self, changes: RankChanges, snapshot: bool = False) -> None:
        if changes.cleared and not snapshot:
            self.clear()
        removed = np.frombuffer(changes.removed, "<u8")
        stored = np.frombuffer(changes.stored, "<u8")
        self._drop_credit(removed)  # A prompt that fills a hole is credited with what follows too.
        self._stored.change(removed, stored)
        self._index.remove_stored(removed, self._alone[0])
        self._index.add_stored(stored, self._alone[0])
        self._drop_credit(stored)
        if self._pending:
            self._drop_confirmed_chains()

    def _drop_credit(self, confirmed: Keys) -> None:
        """They must all be in `_stored`, so that it can be searched instead if they are many."""
        credited = len(self._recent) + len(self._older)
        if _KEYS_PER_SEARCH * credited < len(confirmed):
            self.withdraw(list(filter(self._stored.holds, self._recent | self._older)))
        elif credited:
            keys = confirmed.tolist()
            self.withdraw(self._recent.intersection(keys) | self._older.intersection(keys))

    def _drop_confirmed_chains(self) -> None:
        """Those that will never be confirmed pile up, so each must cost only one search."""
        holds = self._stored.holds
        taken = [self._take_pending(first) for first in list(filter(holds, self._pending))]
        begun = [each for each in taken if not holds(_key_from_end(each, 1))]
        for packed in begun:
            self._credit_chain(packed)

    def forget_stored(self) -> None:
        """Drop the confirmed blocks, to make way for a snapshot. The unconfirmed ones stay."""
        if self._stored:
            self._index.remove_stored(self._stored.to_array(), self._alone[0])
            self._stored = KeySet()

    def clear(self) -> None:
        for first in list(self._pending):
            self._take_pending(first)
        self.withdraw(self.unconfirmed() | self.sessions())
        self.forget_stored()

    def close(self) -> None:
        self.clear()
        self._index.leave(self._alone[0])
