"""Suggests which ranks hold a prompt, in a cluster that is too large to ask every rank's cache.

One block key in eight is a landmark, and the `PrefixIndex` lists a few holders for each. It only
gives hints, so it may leave a holder out.

The landmarks that feeds have confirmed are many, and arrive hundreds at a time. In a dict each
would cost several cache misses, one after another. So they are in a table that numpy changes a
whole delta at a time. A key belongs in one row, and takes any free place there. If there is none,
it pushes another out. The unconfirmed landmarks are few and come one by one, so they are in a dict.
That also has two keys of each pending chain, whether or not they are landmarks.
"""

from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from proxy.routing.key_set import Keys

Owner = TypeVar("Owner")  # A rank. The module that defines ranks imports this one.

# A match of 32 blocks has no landmark 1% of the time, and is short anyway.
LANDMARK_MASK = 7
HOLDERS_PER_LANDMARK = 4  # A prefix with more holders is soon found among the sampled ranks.

# A row is as long as a CPU's cache line. The bits that make a key a landmark are zero, so its own
# low bits are the place where its row starts.
_ROW = LANDMARK_MASK + 1
MAX_LOAD = 1 / 3  # Then under 2% of the landmarks find their row full, though they come in pairs.
MIN_PLACES = 1 << 12


class PrefixIndex(Generic[Owner]):
    def __init__(self) -> None:
        self._numbers: dict[Owner, int] = {}
        self._owners: dict[int, Owner] = {}
        self._next_number = 1  # In the table, 0 marks a free place.
        self._credited: dict[int, tuple[Owner, ...]] = {}
        self._used = 0
        self._allocate(MIN_PLACES)

    @property
    def caches(self) -> int:
        return len(self._owners)

    def join(self, owner: Owner) -> None:
        self._numbers[owner], self._owners[self._next_number] = self._next_number, owner
        self._next_number += 1

    def leave(self, owner: Owner) -> None:
        """It must no longer be listed for anything."""
        del self._owners[self._numbers.pop(owner)]

    def likely_holders(self, keys: Sequence[int]) -> tuple[Owner, ...]:
        """The holders of the longest known prefix, and of half of it in case those are busy."""
        depth, deepest = self._deepest(keys, len(keys))
        return deepest + self._deepest(keys, depth // 2)[1]

    def _deepest(self, keys: Sequence[int], limit: int) -> tuple[int, tuple[Owner, ...]]:
        credited = self._credited
        for depth in range(limit - 1, -1, -1):
            key = keys[depth]
            if key & LANDMARK_MASK and key not in credited:
                continue
            if holders := credited.get(key, ()) + self._stored_holders(key):
                return depth, holders[:HOLDERS_PER_LANDMARK]
        return 0, ()

    def _stored_holders(self, key: int) -> tuple[Owner, ...]:
        start = key & self._mask
        if not self._used or key not in (row := self._key_words[start : start + _ROW].tolist()):
            return ()
        places = zip(row, self._holder_words[start : start + _ROW], strict=True)
        return tuple([self._owners[number] for other, number in places if number and other == key])

    def add_credited(self, keys: Iterable[int], alone: tuple[Owner]) -> None:
        """List an owner for the landmarks among `keys`. Sharing the tuple `alone` saves memory."""
        for key in keys:
            if not key & LANDMARK_MASK:
                self.add_key(key, alone)

    def remove_credited(self, keys: Iterable[int], owner: Owner) -> None:
        for key in keys:
            if not key & LANDMARK_MASK:
                self.remove_key(key, owner)

    def add_key(self, key: int, alone: tuple[Owner]) -> None:
        holders = self._credited.setdefault(key, alone)
        if alone[0] not in holders:
            self._credited[key] = alone + holders[: HOLDERS_PER_LANDMARK - 1]

    def remove_key(self, key: int, owner: Owner) -> None:
        if owner in (holders := self._credited.get(key, ())):
            if len(holders) == 1:
                del self._credited[key]
            else:
                at = holders.index(owner)
                self._credited[key] = holders[:at] + holders[at + 1 :]

    def add_stored(self, keys: Keys, owner: Owner) -> None:
        keys, number = keys[keys & LANDMARK_MASK == 0], self._numbers[owner]
        while self._used + len(keys) > MAX_LOAD * len(self._keys):
            self._double()
        self._used += len(keys)
        while len(keys):
            rows = self._rows_of(keys)
            # A free place if there is one, or else that of the rank which joined first.
            at = rows * _ROW + self._holder_rows.take(rows, axis=0).argmin(axis=1)
            self._keys[at] = keys
            placed = self._keys[at] == keys  # Two may have wanted the same place.
            self._used -= int(np.count_nonzero(self._holders[at[placed]]))
            self._holders[at] = number
            keys = keys[~placed]

    def remove_stored(self, keys: Keys, owner: Owner) -> None:
        keys = keys[keys & LANDMARK_MASK == 0]
        if len(keys):
            rows = self._rows_of(keys)
            found, column = (self._key_rows.take(rows, axis=0) == keys[:, None]).nonzero()
            at = rows[found] * _ROW + column
            at = at[self._holders[at] == self._numbers[owner]]
            self._keys[at] = self._holders[at] = 0
            self._used -= len(at)

    def _rows_of(self, keys: Keys) -> NDArray[np.intp]:
        return (keys & self._mask).astype(np.intp) // _ROW

    def _allocate(self, places: int) -> None:
        self._keys = np.zeros(places, np.uint64)
        self._holders = np.zeros(places, np.uint32)
        # Python reads a few words faster through these than through numpy.
        self._key_words, self._holder_words = self._keys.data, self._holders.data
        self._key_rows = self._keys.reshape(-1, _ROW)
        self._holder_rows = self._holders.reshape(-1, _ROW)
        self._mask = places - 1

    def _double(self) -> None:
        """Each row splits in two. Its keys keep their columns, so none can clash."""
        at = self._holders.nonzero()[0]
        keys, numbers = self._keys[at], self._holders[at]
        self._allocate(2 * len(self._keys))
        at = self._rows_of(keys) * _ROW + at % _ROW
        self._keys[at], self._holders[at] = keys, numbers
        self._used = len(at)
