"""Connections that have no request admitted: new, idle, sending a head, or refused.

Anyone can open one, with or without a key. So they get a bounded share of the descriptors and of
the memory, and when that is full the ones that have the least claim make way for newcomers.
"""

from collections.abc import Collection
from math import inf
from time import monotonic

from proxy.budget import WAITING_ROOM_SHARE, Budget
from proxy.http.client import CLOSING, ClientConnection
from proxy.http.limits import PLAIN, TransportCosts
from proxy.protocol.errors import NoRoom

HEADS_SHARE = 1 / 4  # Of the room's memory. The rest is for the connections themselves.
BORROWED_SHARE = 1 / 5  # Of the budget, as far as requests leave that unused.
# Looking for whom to dismiss walks every connection, so this share of them is dismissed at once.
DISMISSED_SHARE = 1 / 4
BURST_PATIENCE = 5  # In grace periods.


class WaitingRoom:
    def __init__(self, budget: Budget, connections: Collection[ClientConnection]) -> None:
        self._budget = budget
        self._connections = connections
        self._capacity = budget.scale * WAITING_ROOM_SHARE
        self._heads: dict[ClientConnection, int] = {}  # Bytes of unfinished requests, oldest first.
        self._head_bytes = 0
        self.admitted_at = -inf  # When a new connection last had a request admitted.

    def has_space(self, admitted: int, transport: TransportCosts) -> bool:
        by_memory = self._most_by_memory(transport)
        waiting = len(self._connections) - admitted
        return waiting < min(by_memory, self._budget.descriptors.for_waiting_clients)

    def give_back(self, admitted: int, transport: TransportCosts) -> None:
        """Shrink, if requests now need the memory that the room has borrowed."""
        excess = int(len(self._connections) - admitted - self._most_by_memory(transport))
        if excess > 0:
            is_urgent = self._budget.used > self._budget.scale
            for connection in self._dismissible((PLAIN if is_urgent else transport).grace)[:excess]:
                connection.dismiss(_no_room())

    def charge(self, connection: ClientConnection, size: int) -> None:
        """Say how much its unfinished request holds. The oldest others make way for it."""
        self._head_bytes += size - self._heads.get(connection, 0)
        if size:
            self._heads[connection] = size
        else:
            self._heads.pop(connection, None)
        while size and self._head_bytes > self._capacity * HEADS_SHARE and len(self._heads) > 1:
            oldest = next(other for other in self._heads if other is not connection)
            self.charge(oldest, 0)
            oldest.dismiss(_no_room())

    def make_space(self, admitted: int, transport: TransportCosts) -> None:
        count = 1 + int((len(self._connections) - admitted) * DISMISSED_SHARE)
        for connection in self._dismissible(transport.grace)[:count]:
            connection.dismiss(_no_room())

    def _dismissible(self, grace: float) -> list[ClientConnection]:
        """Those that were refused, then strangers, then known clients that are idle."""
        now = monotonic()
        # While newcomers get through, the room is full of a burst and not of stalled connections.
        if now - self.admitted_at < grace:
            grace *= BURST_PATIENCE
        due = [
            each
            for each in self._connections
            if (each.phase is CLOSING or now - each.since > (PLAIN.grace if each.known else grace))
            and each.is_waiting
        ]
        return sorted(due, key=lambda each: (each.phase is not CLOSING, each.known, each.since))

    def _most_by_memory(self, transport: TransportCosts) -> float:
        borrowed = max(0.0, self._budget.scale * BORROWED_SHARE - self._budget.used)
        return (self._capacity * (1 - HEADS_SHARE) + borrowed) / transport.memory


def _no_room() -> NoRoom:
    return NoRoom("connections that have yet to send a request")
