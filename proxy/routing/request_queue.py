"""The requests that wait in a proxy for room on a rank, in the order in which they should go.

The queue also holds copies of the requests at the head of other replicas' queues, so that the
scheduler can treat them all as a single queue.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter

from proxy.routing.bookings import BookingLedger, Placement
from proxy.routing.errors import Refusal
from proxy.routing.predictive import UncachedTokens
from proxy.routing.ranks import Rank
from proxy.routing.requests import RoutingRequest
from proxy.routing.tuning import QUEUE_HEAD, QUEUE_HEAD_PER_RANK

_order = attrgetter("due", "serial")


@dataclass(slots=True, eq=False)
class QueuedRequest:
    """A request that waits in this replica, or a copy of one that waits in a peer."""

    serial: int  # Identifies it within its replica.
    due: float  # The earliest goes first. It is only a sort key, and nothing expires at that time.
    queued_at: float
    preferred: Rank  # The rank that it waits for. It counts in that rank's `waiting_tokens`.
    uncached: UncachedTokens
    request: RoutingRequest | None = None  # None for a peer's.
    ready_at: float = 0.0  # The end of its dispatch delay.
    yielded_at: float | None = None  # When room was first left for it. Only a peer's times out.
    outcome: Placement | Refusal | None = None  # Set when the scheduler takes it off the queue.
    on_outcome: Callable[[], None] | None = None
    queue: "RequestQueue | None" = None

    def cancel(self) -> None:
        """Leave the queue, or release the placement if it has been given one already."""
        if self.queue is not None:
            self.queue.remove(self)
        elif isinstance(self.outcome, Placement):
            self.outcome.release()


class RequestQueue:
    def __init__(self, ledger: BookingLedger) -> None:
        self._ledger = ledger
        self._own: list[QueuedRequest] = []
        self._by_rank: dict[Rank, list[QueuedRequest]] = {}  # The same ones, by preferred rank.
        self._peer_heads: dict[str, list[QueuedRequest]] = {}

    def __len__(self) -> int:
        """The number of this replica's own requests."""
        return len(self._own)

    @property
    def is_empty_everywhere(self) -> bool:
        return not self._own and not self._peer_heads

    def own_head(self) -> list[QueuedRequest]:
        return self._own[:QUEUE_HEAD]

    def merged_head(self, with_room: Iterable[Rank]) -> list[QueuedRequest]:
        """Every replica's head, and our first requests for each rank with room, in order."""
        firsts = (self._by_rank.get(rank, ())[:QUEUE_HEAD_PER_RANK] for rank in with_room)
        return sorted({*self.own_head(), *chain(*firsts, *self._peer_heads.values())}, key=_order)

    def add(self, queued: QueuedRequest) -> None:
        queued.queue = self
        insort(self._own, queued, key=_order)
        insort(self._by_rank.setdefault(queued.preferred, []), queued, key=_order)
        queued.preferred.waiting_tokens += queued.uncached.on(queued.preferred)
        self._ledger.mark_changed(queued.preferred.owner)

    def remove(self, queued: QueuedRequest) -> None:
        queued.queue = None
        same_rank = self._by_rank[queued.preferred]
        for requests in (self._own, same_rank):
            del requests[bisect_left(requests, _order(queued), key=_order)]
        if not same_rank:
            del self._by_rank[queued.preferred]
        queued.preferred.waiting_tokens -= queued.uncached.on(queued.preferred)
        self._ledger.mark_changed(queued.preferred.owner)

    def set_peer_head(self, replica: str, head: list[QueuedRequest]) -> None:
        """Replace the copies of a peer's requests, but remember how long room was left for each."""
        yielded = {old.serial: old.yielded_at for old in self._peer_heads.pop(replica, ())}
        for queued in head:
            queued.yielded_at = yielded.get(queued.serial)
        if head:
            self._peer_heads[replica] = head
