"""Requests that wait in a proxy for room on a worker, in the order in which they should go.

Each replica also sees the head of its peers' queues, so together they act as a single queue.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter

from proxy.routing.bookings import Ledger, Placement
from proxy.routing.errors import Refusal
from proxy.routing.predictive import Quote
from proxy.routing.ranks import Target
from proxy.routing.requests import RoutingRequest

HEAD = 12  # A step looks no deeper, so its cost does not depend on the length of the queue.
HEAD_OF_TARGET = 2  # But also at the first who wait for a target that has room.

_order = attrgetter("due", "serial")


@dataclass(slots=True, eq=False)
class Waiter:
    """One of this replica's requests or, without an `ask`, a peer's."""

    serial: int
    due: float  # The earliest goes first. It never changes, so whoever waits moves up.
    since: float
    home: Target  # The one it waits for, and counts against.
    quote: Quote
    ask: RoutingRequest | None = None
    ready_at: float = 0.0
    yielded_at: float | None = None  # When room was first left for a peer's request.
    outcome: Placement | Refusal | None = None
    on_outcome: Callable[[], None] | None = None
    line: "WaitingLine | None" = None

    def give_up(self) -> None:
        """Leave the line, or release the placement that came too late."""
        if self.line is not None:
            self.line.remove(self)
        elif isinstance(self.outcome, Placement):
            self.outcome.release()


class WaitingLine:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._own: list[Waiter] = []
        self._by_home: dict[Target, list[Waiter]] = {}
        self._peers: dict[str, list[Waiter]] = {}

    def __len__(self) -> int:
        return len(self._own)

    @property
    def is_empty_everywhere(self) -> bool:
        return not self._own and not self._peers

    def own_head(self) -> list[Waiter]:
        return self._own[:HEAD]

    def head(self, with_room: Iterable[Target]) -> list[Waiter]:
        """Who should be considered now, from every replica, in order."""
        firsts = (self._by_home.get(target, ())[:HEAD_OF_TARGET] for target in with_room)
        return sorted({*self.own_head(), *chain(*firsts, *self._peers.values())}, key=_order)

    def add(self, waiter: Waiter) -> None:
        waiter.line = self
        insort(self._own, waiter, key=_order)
        insort(self._by_home.setdefault(waiter.home, []), waiter, key=_order)
        waiter.home.waiting += waiter.quote.on(waiter.home)
        self._ledger.touch(waiter.home.member)

    def remove(self, waiter: Waiter) -> None:
        waiter.line = None
        neighbours = self._by_home[waiter.home]
        for waiters in (self._own, neighbours):
            del waiters[bisect_left(waiters, _order(waiter), key=_order)]
        if not neighbours:
            del self._by_home[waiter.home]
        waiter.home.waiting -= waiter.quote.on(waiter.home)
        self._ledger.touch(waiter.home.member)

    def take_peer_head(self, replica: str, waiters: list[Waiter]) -> None:
        yielded = {old.serial: old.yielded_at for old in self._peers.pop(replica, ())}
        for waiter in waiters:
            waiter.yielded_at = yielded.get(waiter.serial)
        if waiters:
            self._peers[replica] = waiters
