"""Finds what is remembered of a conversation, from the bytes that its next request begins with.

Nothing is parsed for that. A beginning is filed under the last whole window of bytes that it has,
so a later text finds it by trying its own windows from the end, of which only the first few are
new. One hash of the whole beginning then confirms it. Two that have the same last window at the
same place are nearly the same text, and the later one replaces the earlier.
"""

import threading
from collections import OrderedDict
from typing import Generic, NamedTuple, TypeVar

from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

T = TypeVar("T")

WINDOW_BYTES = 512  # Less than any two long conversations differ by.
MAX_WINDOWS = 2048  # So a search takes a millisecond at most. No usual turn adds a megabyte.


class _Entry(NamedTuple, Generic[T]):
    length: int
    digest: int
    value: T
    size: int


class Beginnings(Generic[T]):
    """It forgets the oldest first, and is safe to share with a thread.

    Each `seed` has texts of its own. It must be secret, or clients could make two texts collide.
    """

    def __init__(self) -> None:
        self._entries: OrderedDict[int, _Entry[T]] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def find(self, text: memoryview, seed: int) -> T | None:
        """The value of the longest beginning of `text` that is known."""
        last = len(text) // WINDOW_BYTES
        for window in range(last, max(-1, last - MAX_WINDOWS), -1):
            entry = self._entries.get(_key(text, window, seed))
            if entry is not None and entry.length <= len(text):
                is_same = xxh3_128_intdigest(text[: entry.length], seed) == entry.digest
                return entry.value if is_same else None
        return None

    def keep(self, beginning: memoryview, seed: int, value: T, size: int, limit: float) -> None:
        """The sizes of all values together stay within `limit`."""
        key = _key(beginning, len(beginning) // WINDOW_BYTES, seed)
        entry = _Entry(len(beginning), xxh3_128_intdigest(beginning, seed), value, size)
        with self._lock:
            self._drop(key)
            self._entries[key] = entry
            self._size += size
            while self._size > limit:
                self._drop(next(iter(self._entries)))

    def forget(self, beginning: memoryview, seed: int) -> None:
        with self._lock:
            self._drop(_key(beginning, len(beginning) // WINDOW_BYTES, seed))

    def _drop(self, key: int) -> None:
        if entry := self._entries.pop(key, None):
            self._size -= entry.size


def _key(text: memoryview, window: int, seed: int) -> int:
    end = window * WINDOW_BYTES
    return xxh3_64_intdigest(text[max(0, end - WINDOW_BYTES) : end], seed ^ window)
