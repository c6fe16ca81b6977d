"""Circuit breakers for workers, and for the links between prefill and decode workers.

A closed breaker lets requests through. It opens at once if its worker is unreachable or stalls, and
after a few errors in a row, which are called strikes. The worker is then avoided for a cool-off.
After that the breaker is half open: it lets one request through as a trial, and closes at that
request's first token. Each time it opens again the cool-off doubles, until a request ends well.

An error in a disaggregated request may be the fault of either worker, or of the link between them.
So it first counts against the pair, and opens a worker's own breaker only when that worker has
failed with more than one partner.

The watchdog can also hold a breaker open while it suspects the worker. A green health check never
closes one, since such a worker may still fail every request.
"""

from dataclasses import dataclass, field
from enum import Enum, StrEnum

WORKER_STRIKES = 3  # Errors in a row, each on a request that then succeeded elsewhere.
PAIR_STRIKES = 2  # Fewer, because avoiding one pair leaves both of its workers in use.
# Streams that fall silent while others flow were probably preempted. That is held against a worker
# only if it goes on for this long, and no request ends well meanwhile.
PAUSES_SECONDS = 10.0
MAX_COOL_OFF = 60.0  # Doubling stops here, so that a mended worker is back within a minute.
MAX_PAIRS = 4096  # Beyond this the fault is not in single links, and workers' breakers act.


class TripReason(Enum):
    """Its value is the first cool-off in seconds, which is longer where a trial costs more."""

    UNREACHABLE = 1.0
    ERROR = 5.0
    STALL = 10.0


class BreakerState(StrEnum):
    CLOSED = "closed"
    OPEN = "open"
    HALF_OPEN = "half_open"


@dataclass(slots=True)
class _Breaker:
    strikes: int = 0  # Errors since the last success.
    partners: set[str] = field(default_factory=set)  # The other workers in those errors.
    after_handoff: bool = False  # The last strike came once the prefill leg had succeeded.
    suspected: bool = False  # By the watchdog. The worker is blocked for as long as that lasts.
    paused_since: float | None = None
    is_open: bool = False
    cool_off: float = 0.0  # The length of the latest one. It doubles until a request ends well.
    opened_at: float = 0.0
    retry_at: float = 0.0

    def trip(self, reason: TripReason, started: float, now: float) -> None:
        # Requests that were already in flight when it opened say nothing new.
        if not self.cool_off or started >= self.opened_at:
            self.is_open = True
            self.cool_off = min(max(reason.value, 2 * self.cool_off), MAX_COOL_OFF)
            self.opened_at, self.retry_at = now, now + self.cool_off


@dataclass(frozen=True, slots=True)
class LegInfo:
    """What the breakers need to know of one leg of a request."""

    worker: str
    pair: tuple[str, str] | None  # The ids of the prefill and decode workers, if there are two.
    started: float

    @property
    def is_decode(self) -> bool:
        return self.pair is not None and self.worker == self.pair[1]


class Breakers:
    """One replica's breakers, by worker id or by pair of ids."""

    def __init__(self) -> None:
        # A success deletes a breaker, so this is usually empty and callers can skip all the rest.
        self.troubled: dict[str | tuple[str, str], _Breaker] = {}

    def state(self, worker: str, now: float) -> BreakerState:
        breaker = self.troubled.get(worker)
        if breaker is not None and breaker.suspected:
            return BreakerState.OPEN
        if breaker is None or not breaker.is_open:
            return BreakerState.CLOSED
        return BreakerState.OPEN if now < breaker.retry_at else BreakerState.HALF_OPEN

    def blocked(self, now: float) -> tuple[set[str], dict[str, set[str]]]:
        """The workers to avoid, and for each prefill worker the decode workers to avoid."""
        workers: set[str] = set()
        partners: dict[str, set[str]] = {}
        for name, breaker in self.troubled.items():
            if now >= breaker.retry_at and not breaker.suspected:
                continue
            if isinstance(name, str):
                workers.add(name)
            else:
                partners.setdefault(name[0], set()).add(name[1])
        return workers, partners

    def attempted(self, leg: LegInfo) -> None:
        """Note that a leg was booked. A half-open breaker allows one trial in each cool-off."""
        for name in (leg.worker, leg.pair):
            if name and (breaker := self.troubled.get(name)) and breaker.is_open:
                breaker.retry_at = max(breaker.retry_at, leg.started + breaker.cool_off)

    def started(self, leg: LegInfo) -> None:
        """Close on a trial's first token, for the answer may take minutes. The strikes remain."""
        for name in (leg.worker, leg.pair):
            if name and (breaker := self.troubled.get(name)) and leg.started >= breaker.opened_at:
                breaker.is_open, breaker.retry_at = False, 0.0

    def paused(self, leg: LegInfo, now: float) -> None:
        breaker = self._breaker(leg.worker)
        if breaker.paused_since is None:
            breaker.paused_since = now
        elif now - breaker.paused_since >= PAUSES_SECONDS:
            breaker.trip(TripReason.STALL, leg.started, now)

    def suspect(self, worker: str, suspected: bool) -> None:
        self._breaker(worker).suspected = suspected
        if self.troubled[worker] == _Breaker():
            del self.troubled[worker]

    def succeeded(self, leg: LegInfo) -> None:
        prefill = leg.pair[0] if leg.pair and leg.is_decode else None
        for name in (leg.worker, leg.pair, prefill):
            breaker = self.troubled.get(name) if name else None
            if name is None or breaker is None or leg.started < breaker.opened_at:
                continue
            # A prefill that succeeds does not clear a worker whose hand-offs fail afterwards.
            if leg.is_decode or leg.pair is None or not breaker.after_handoff:
                del self.troubled[name]

    def failed(self, leg: LegInfo, reason: TripReason, now: float) -> None:
        if reason is not TripReason.ERROR:
            self._breaker(leg.worker).trip(reason, leg.started, now)
        elif leg.pair is None:
            if self._strike(leg.worker, leg).strikes >= WORKER_STRIKES:
                self._breaker(leg.worker).trip(reason, leg.started, now)
        else:
            self._blame_pair(leg, leg.pair, now)

    def forget(self, worker: str) -> None:
        for name in list(self.troubled):
            if name == worker or (isinstance(name, tuple) and worker in name):
                del self.troubled[name]

    def _blame_pair(self, leg: LegInfo, pair: tuple[str, str], now: float) -> None:
        """Strike the pair and its suspects. A worker is blamed once it fails with two partners."""
        if pair in self.troubled or len(self.troubled) < MAX_PAIRS:
            link = self._strike(pair, leg)
            if link.strikes >= PAIR_STRIKES:
                link.trip(TripReason.ERROR, leg.started, now)
        prefill, decode = pair
        # Each is a suspect and its partner. A decode leg may fail through either worker's fault.
        suspects = [pair, (decode, prefill)] if leg.is_decode else [pair]
        for suspect, partner in suspects:
            breaker = self._strike(suspect, leg)
            breaker.partners.add(partner)
            if breaker.strikes >= WORKER_STRIKES and len(breaker.partners) > 1:
                breaker.trip(TripReason.ERROR, leg.started, now)

    def _strike(self, name: str | tuple[str, str], leg: LegInfo) -> _Breaker:
        breaker = self._breaker(name)
        breaker.strikes += 1
        breaker.after_handoff = leg.is_decode
        return breaker

    def _breaker(self, name: str | tuple[str, str]) -> _Breaker:
        return self.troubled.setdefault(name, _Breaker())
