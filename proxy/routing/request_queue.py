"""The requests that wait in a proxy for room on a rank, in the order in which they should go.

They stand in lanes, one for each tier and tenant, with another for the turns of that tenant's
running conversations. Lanes go by tier, then by their tenants' `FairShares`, and running
conversations before new ones. Within a lane the order is by `due`.

The queue also holds copies of the requests at the head of other replicas' queues, so that the
scheduler can treat them all as a single queue.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from heapq import nsmallest
from itertools import chain, count
from math import inf
from operator import attrgetter
from typing import NamedTuple

from proxy.routing.bookings import BookingLedger, Placement
from proxy.routing.errors import Refusal, Shortage
from proxy.routing.fairness import FairShares, Standing
from proxy.routing.predictive import UncachedTokens
from proxy.routing.ranks import Rank
from proxy.routing.requests import RoutingRequest, Tier
from proxy.routing.tuning import QUEUE_HEAD, QUEUE_HEAD_PER_RANK

_by_due = attrgetter("due", "serial")
_in_order = attrgetter(
    "lane.tier", "lane.is_too_long", "standing.level", "lane.is_new", "due", "serial"
)
_by_expiry = attrgetter("expires_at", "serial")


class LaneName(NamedTuple):
    tier: Tier = Tier.DEFAULT
    tenant: str = ""
    is_new: bool = True  # It is not known to continue something that the cluster has begun.
    is_too_long: bool = False  # No rank could prefill it within the TTFT target.

    @property
    def uses_spare(self) -> bool:
        """Whether its requests get only the capacity that the others leave."""
        return self.tier is Tier.FLEX or self.is_too_long


@dataclass(slots=True, eq=False)
class QueuedRequest:
    """A request that waits in this replica, or a copy of one that waits in a peer."""

    serial: int  # Identifies it within its replica.
    due: float  # The earliest of a lane goes first. It is only a sort key.
    queued_at: float
    preferred: Rank  # The rank that it waits for. It counts in that rank's `waiting_tokens`.
    uncached: UncachedTokens
    request: RoutingRequest | None = None  # None for a peer's.
    ready_at: float = 0.0  # The end of its dispatch delay.
    yielded_at: float | None = None  # When room was first left for it. Only a peer's times out.
    outcome: Placement | Refusal | None = None  # Set when the scheduler takes it off the queue.
    on_outcome: Callable[[], None] | None = None
    queue: "RequestQueue | None" = None
    lane: LaneName = LaneName()  # noqa: RUF009
    standing: Standing = field(default_factory=Standing)  # Its tenant's.
    tokens: int = 0  # Of its prompt.
    deadline: float = inf  # For its first token, if it can meet one.
    expires_at: float = inf  # When it stops waiting. Do not change it while it is queued.
    served_before: int = -1  # Its lane's count when it was first added.
    shortage: Shortage = Shortage.PREFILL  # What it was last found to wait for.

    @property
    def tier(self) -> Tier:
        return self.lane.tier

    def cancel(self) -> None:
        """Leave the queue, or release the placement if it has been given one already."""
        if self.queue is not None:
            self.queue.remove(self)
        elif isinstance(self.outcome, Placement):
            self.outcome.release()


@dataclass(slots=True)
class Lane:
    requests: list[QueuedRequest] = field(default_factory=list)
    tokens: int = 0  # Their uncached ones.
    served: int = 0  # The requests that have been sent since it was last empty.


class RequestQueue:
    def __init__(self, ledger: BookingLedger) -> None:
        self.shares = FairShares()
        self.interactive_tokens = 0  # Uncached, of our requests that use no spare capacity.
        self.flex_requests = 0
        self._ledger = ledger
        self._serials = count()
        self._lanes: dict[LaneName, Lane] = {}
        self._by_expiry: list[QueuedRequest] = []  # All of this replica's.
        self._by_rank: dict[Rank, list[QueuedRequest]] = {}  # Those that are not batch work.
        self._peer_heads: dict[str, list[QueuedRequest]] = {}

    def __len__(self) -> int:
        """The number of this replica's own requests."""
        return len(self._by_expiry)

    @property
    def is_empty_everywhere(self) -> bool:
        return not self._by_expiry and not self._peer_heads

    @property
    def has_several_lanes(self) -> bool:
        return len({*self._lanes, *(each.lane for each in chain(*self._peer_heads.values()))}) > 1

    @property
    def next_expiry(self) -> float:
        return self._by_expiry[0].expires_at if self._by_expiry else inf

    def expired(self, now: float) -> list[QueuedRequest]:
        return self._by_expiry[: bisect_right(self._by_expiry, (now, inf), key=_by_expiry)]

    def lane_of(self, queued: QueuedRequest) -> Lane:
        return self._lanes[queued.lane]

    def own_head(self) -> list[QueuedRequest]:
        lanes = self._lanes
        if len(lanes) == 1:
            return next(iter(lanes.values())).requests[:QUEUE_HEAD]
        if len(self._by_expiry) <= QUEUE_HEAD**2:
            return sorted(self._by_expiry, key=_in_order)[:QUEUE_HEAD]
        firsts = nsmallest(QUEUE_HEAD, [lane.requests[0] for lane in lanes.values()], _in_order)
        fronts = (lanes[first.lane].requests[:QUEUE_HEAD] for first in firsts)
        return nsmallest(QUEUE_HEAD, chain(*fronts), _in_order)

    def merged_head(self, with_room: Iterable[Rank]) -> list[QueuedRequest]:
        """Every replica's head, and our first requests for each rank with room, in order."""
        firsts = (self._by_rank.get(rank, ())[:QUEUE_HEAD_PER_RANK] for rank in with_room)
        head = dict.fromkeys(chain(self.own_head(), *firsts, *self._peer_heads.values()))
        return sorted(head, key=_in_order)

    def entry(
        self,
        request: RoutingRequest,
        due: float,
        now: float,
        preferred: Rank,
        uncached: UncachedTokens,
        *,
        by_turn: bool,
    ) -> QueuedRequest:
        """One to `add`. With `by_turn`, it goes before new conversations if it continues one."""
        continues = by_turn and (
            request.is_admitted or uncached.has_own_history or request.has_earlier_turns
        )
        lane = LaneName(request.share.tier, request.share.tenant, not continues)
        queued = QueuedRequest(next(self._serials), due, now, preferred, uncached, request)
        queued.lane, queued.tokens = lane, request.prompt.tokens
        queued.standing = self.shares.standing(lane.tier, lane.tenant)
        return queued

    def add(self, queued: QueuedRequest) -> None:
        queued.queue = self
        if queued.lane not in self._lanes:
            self._lanes[queued.lane] = Lane(served=max(0, queued.served_before))
        if queued.served_before < 0:
            queued.served_before = self._lanes[queued.lane].served
        insort(self._lanes[queued.lane].requests, queued, key=_by_due)
        insort(self._by_expiry, queued, key=_by_expiry)
        if queued.tier is not Tier.FLEX:
            insort(self._by_rank.setdefault(queued.preferred, []), queued, key=_by_due)
        self._count(queued, 1)

    def remove(self, queued: QueuedRequest) -> None:
        queued.queue = None
        self._count(queued, -1)
        del self._by_expiry[bisect_left(self._by_expiry, _by_expiry(queued), key=_by_expiry)]
        if not _take_out(queued, self._lanes[queued.lane].requests):
            del self._lanes[queued.lane]
        if queued.tier is not Tier.FLEX and not _take_out(queued, self._by_rank[queued.preferred]):
            del self._by_rank[queued.preferred]

    def resolve(self, queued: QueuedRequest, outcome: Placement | Refusal) -> None:
        self.lane_of(queued).served += isinstance(outcome, Placement)
        self.remove(queued)
        queued.outcome = outcome
        if queued.on_outcome is not None:
            queued.on_outcome()

    def refuse_all(self, refusal: Refusal) -> None:
        while self._by_expiry:
            self.resolve(self._by_expiry[-1], refusal)

    def set_peer_head(self, replica: str, head: list[QueuedRequest]) -> None:
        """Replace the copies of a peer's requests, but remember what passes have found of each."""
        known = {old.serial: old for old in self._peer_heads.pop(replica, ())}
        for queued in head:
            if old := known.get(queued.serial):
                queued.yielded_at, queued.shortage = old.yielded_at, old.shortage
            queued.standing = self.shares.standing(queued.tier, queued.lane.tenant)
        if head:
            self._peer_heads[replica] = head

    def _count(self, queued: QueuedRequest, sign: int) -> None:
        """What uses spare capacity is ahead of nobody, so it makes no rank look busier."""
        tokens = sign * queued.uncached.on(queued.preferred)
        self._lanes[queued.lane].tokens += tokens
        self.flex_requests += sign * (queued.tier is Tier.FLEX)
        if not queued.lane.uses_spare:
            self.interactive_tokens += tokens
            queued.preferred.waiting_tokens += tokens
        self._ledger.mark_changed(queued.preferred.owner)


def _take_out(queued: QueuedRequest, requests: list[QueuedRequest]) -> int:
    """Returns how many are left."""
    del requests[bisect_left(requests, _by_due(queued), key=_by_due)]
    return len(requests)
