"""Makes glibc's allocator give back what the replica has freed.

Left alone, it learns from each large block that is freed to serve the next from its heap, where one
small survivor pins everything below it. A flood of large bodies would then stay in the process's
memory for good, although nothing refers to them. Other C libraries need none of this.
"""

import ctypes
import platform

from proxy.budget import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8

OWN_MAPPING_BYTES = MIB  # Ordinary bodies stay below this, and so cost no system call.
SPARE_BYTES = 8 * MIB  # Freed memory that is worth keeping for the next requests.
IDLE_LOOKS = 4

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def tune() -> None:
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, OWN_MAPPING_BYTES)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, SPARE_BYTES)
        _GLIBC.mallopt(_M_ARENA_MAX, 1)  # Or each thread would keep its own high-water mark.


class Heap:
    """Returns freed pages to the system when the load has fallen, and now and then when idle."""

    def __init__(self) -> None:
        self._peak = 0
        self._idle_looks = 0

    def follow(self, used: int) -> None:
        self._peak = max(self._peak, used)
        self._idle_looks = 0 if used else self._idle_looks + 1
        if self._peak > 2 * used + SPARE_BYTES or self._idle_looks >= IDLE_LOOKS:
            self._peak, self._idle_looks = used, 0
            if _GLIBC:
                _GLIBC.malloc_trim(0)
