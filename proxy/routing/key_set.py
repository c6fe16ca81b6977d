"""A set of block keys in about nine bytes each. Python's own sets take ten times that.

The keys are kept sorted, and found by bisection. A small delta is applied key by key. A large one
is merged in by numpy, which reads memory in order and so beats even a hash table.
"""

from array import array
from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]

# A large set is cut into buckets by the keys' first bits, to keep an insertion's memmove short.
MAX_BUCKET_KEYS = 8192
BULK_KEYS = 64  # From this many changes for each bucket on, merging is cheaper.


class KeySet:
    __slots__ = ("_buckets", "_count", "_shift")

    def __init__(self) -> None:
        self._buckets = [array("Q")]
        self._count = 0
        self._shift = 64

    def __len__(self) -> int:
        return self._count

    def holds(self, key: int) -> bool:
        bucket = self._buckets[key >> self._shift]
        at = bisect_left(bucket, key)
        return at < len(bucket) and bucket[at] == key

    def to_array(self) -> Keys:
        return np.frombuffer(b"".join(self._buckets), np.uint64)

    def change(self, removed: Keys, added: Keys) -> None:
        """Remove, and then add. Keys may be repeated, absent or there already."""
        if len(removed) + len(added) < BULK_KEYS * len(self._buckets):
            self._change_each(removed.tolist(), added.tolist())
        else:
            parts = self._buckets, self._split(np.sort(removed)), self._split(np.sort(added))
            self._buckets = list(map(_merged, *parts))
        self._count = sum(map(len, self._buckets))
        if self._count > MAX_BUCKET_KEYS * len(self._buckets):
            self._shift = 64 - (self._count // MAX_BUCKET_KEYS).bit_length()
            self._buckets = [array("Q", run.tobytes()) for run in self._split(self.to_array())]

    def _change_each(self, removed: list[int], added: list[int]) -> None:
        for key in removed:
            bucket = self._buckets[key >> self._shift]
            at = bisect_left(bucket, key)
            if at < len(bucket) and bucket[at] == key:
                del bucket[at]
        for key in added:
            bucket = self._buckets[key >> self._shift]
            at = bisect_left(bucket, key)
            if at == len(bucket) or bucket[at] != key:
                bucket.insert(at, key)

    def _split(self, ordered: Keys) -> list[Keys]:
        if self._shift == 64:
            return [ordered]
        bounds = np.arange(1, 1 << 64 - self._shift, dtype=np.uint64) << np.uint64(self._shift)
        return np.split(ordered, ordered.searchsorted(bounds))


def _merged(bucket: "array[int]", removed: Keys, added: Keys) -> "array[int]":
    """All three are sorted."""
    keys = np.frombuffer(bucket, np.uint64)
    if len(keys) and len(removed):
        at = keys[:-1].searchsorted(removed)
        kept = np.ones(len(keys), bool)
        kept[at[keys[at] == removed]] = False
        keys = keys[kept]
    keys = np.concatenate([keys, added])
    keys.sort(kind="stable")  # It finds the two runs, and only merges them.
    if np.count_nonzero(keys[1:] == keys[:-1]):
        keys = np.unique(keys)
    return array("Q", keys.tobytes())
