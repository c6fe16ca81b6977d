"""The latest joins, departures and evictions, with their reasons."""

import logging
import time
from collections import Counter, deque

import msgspec

from controlplane.registry.roster import Roster
from controlplane.registry.view import Departure, Update
from controlplane.workers import Worker

log = logging.getLogger(__name__)

MAX_EVENTS = 200  # More than anyone scrolls through. The log has them all.

_REASONS = {
    Departure.LEFT: "its owner took it out",
    Departure.EVICTED: "no reason was given",
    Departure.REPLACED: "another worker has its address",
    Departure.VANISHED: "its key went, and it stopped answering or did not return in time",
}


class Event(msgspec.Struct, frozen=True, kw_only=True):
    time: float  # Seconds since 1970.
    kind: str  # "joined", a `State` that it changed to, or a `Departure`.
    worker: str
    role: str
    url: str
    reason: str = ""


class History:
    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self.departures: Counter[Departure] = Counter()
        self._known: dict[str, Worker] = {}
        self._just_gone: dict[str, Worker] = {}

    def note(self, update: Update, roster: Roster) -> None:
        # The next update can still turn a worker's leaving into its eviction.
        earlier, self._just_gone = self._just_gone, {}
        for worker_id, departure in update.departures.items():
            if worker := self._known.pop(worker_id, None) or earlier.get(worker_id):
                self._just_gone[worker_id] = worker
                eviction = roster.evictions.get(worker_id)
                self.departures[departure] += 1
                self._add(departure, worker, eviction.reason if eviction else _REASONS[departure])
        for worker in update.workers:
            before, self._known[worker.id] = self._known.get(worker.id), worker
            if before is None:
                self._add("joined", worker)
            elif before.state is not worker.state:
                self._add(worker.state, worker)

    def _add(self, kind: str, worker: Worker, reason: str = "") -> None:
        event = Event(
            time=time.time(),
            kind=str(kind),
            worker=worker.id,
            role=worker.role_name,
            url=worker.url,
            reason=reason,
        )
        self.events.append(event)
        level = logging.WARNING if kind is Departure.EVICTED else logging.INFO
        because = f", because {reason}" if reason else ""
        log.log(level, "%s (%s at %s): %s%s", worker.id, event.role, worker.url, kind, because)
