"""The process's limit on open files, shared out between clients' and workers' connections."""

import os
import resource
from collections.abc import Callable

from proxy.protocol.errors import NoRoom

# For feeds, etcd and the admin port to grow into between two measurements.
SLACK = 16
# Connections that no request can take, so that `/health` and refusals are always answered.
RESERVE = 24
ORDINARY_REQUEST = 3  # The client's connection, and one for each leg.

# Listing this many descriptors takes about a millisecond, and is done once a second at most.
_LISTED_PER_SECOND = 2000


class Descriptors:
    """A request is promised all that it may need before it starts, so that it never runs short."""

    def __init__(self) -> None:
        self.limit = 0
        self.capacity = 0  # What the limit leaves for clients' and workers' connections.
        self.for_requests = 0
        self.open = 0  # Such connections.
        self.promised = 0
        self.close_idle: Callable[[], None] = lambda: None  # Connections that are kept for reuse.
        self._others = 0
        self._next_listing = 0.0
        self._read_limit()

    @property
    def tight(self) -> bool:
        return self.open >= self.for_requests

    @property
    def for_retries(self) -> int:
        """A few more than new requests may take, so that a retry never waits behind them."""
        return self.for_requests + SLACK // 2

    @property
    def for_waiting_clients(self) -> int:
        """So few that every one of them could send a request, and be promised two more."""
        return max(RESERVE, (self.capacity - self.promised) // ORDINARY_REQUEST)

    def refusal(self, *, final: bool = False) -> NoRoom:
        return NoRoom(f"{self.limit} open files", final=final, resource="open_files")

    def measure(self, now: float) -> None:
        """See what the rest of the process has open, which grows with the cluster."""
        if now >= self._next_listing:
            self._next_listing = now + self.open / _LISTED_PER_SECOND
            try:
                everything = len(os.listdir("/dev/fd"))  # noqa: PTH208 (paths would cost more)
            except OSError:  # Listing takes a descriptor too.
                everything = self.limit
            self._others = max(0, everything - self.open)
        self._read_limit()

    def _read_limit(self) -> None:
        self.limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.capacity = self.limit - self._others - SLACK
        self.for_requests = self.capacity - RESERVE
