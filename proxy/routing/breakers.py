"""Circuit breakers for workers, and for the links between context and generation workers.

Requests move a breaker, and so does the watchdog. A green health check never closes one, since such
a worker may still fail every request.
"""

from dataclasses import dataclass, field
from enum import Enum, StrEnum

WORKER_STRIKES = 3  # Errors in a row, each on a request that then succeeded elsewhere.
PAIR_STRIKES = 2
# Streams that fall silent while others flow were probably preempted. That is held against a worker
# only if it goes on for this long, and no request ends well meanwhile.
PAUSES_SECONDS = 10.0
MAX_COOL_OFF = 60.0  # Doubling stops here, so that a mended worker is back within a minute.
MAX_PAIRS = 4096  # Beyond this the fault is not in single links, and workers' breakers act.


class Fault(Enum):
    """What went wrong. The value is the first cool-off: long where a trial costs a client much."""

    UNREACHABLE = 1.0
    ERROR = 5.0
    STALL = 10.0


class BreakerState(StrEnum):
    CLOSED = "closed"
    OPEN = "open"
    HALF_OPEN = "half_open"


@dataclass(slots=True)
class _Breaker:
    strikes: int = 0
    partners: set[str] = field(default_factory=set)
    after_handoff: bool = False  # The last strike came once the context leg had succeeded.
    suspected: bool = False  # By the watchdog. The worker is barred for as long as that lasts.
    paused_since: float | None = None
    is_open: bool = False
    cool_off: float = 0.0  # The latest. It doubles until some request ends well.
    opened_at: float = 0.0
    retry_at: float = 0.0

    def trip(self, fault: Fault, started: float, now: float) -> None:
        # Requests that were already in flight when it opened say nothing new.
        if not self.cool_off or started >= self.opened_at:
            self.is_open = True
            self.cool_off = min(max(fault.value, 2 * self.cool_off), MAX_COOL_OFF)
            self.opened_at, self.retry_at = now, now + self.cool_off


@dataclass(frozen=True, slots=True)
class Leg:
    """One worker's part in a request."""

    worker: str
    pair: tuple[str, str] | None  # Context and generation.
    started: float

    @property
    def is_generation(self) -> bool:
        return self.pair is not None and self.worker == self.pair[1]


class Breakers:
    """Holds only those that have failed since their last success, so it is usually empty."""

    def __init__(self) -> None:
        self.troubled: dict[str | tuple[str, str], _Breaker] = {}

    def state(self, worker: str, now: float) -> BreakerState:
        breaker = self.troubled.get(worker)
        if breaker is not None and breaker.suspected:
            return BreakerState.OPEN
        if breaker is None or not breaker.is_open:
            return BreakerState.CLOSED
        return BreakerState.OPEN if now < breaker.retry_at else BreakerState.HALF_OPEN

    def barred(self, now: float) -> tuple[set[str], dict[str, set[str]]]:
        """Workers to keep away from, and the partners to keep each context worker away from."""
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

    def attempted(self, leg: Leg) -> None:
        """A half-open breaker lets one request through for each cool-off."""
        for name in (leg.worker, leg.pair):
            if name and (breaker := self.troubled.get(name)) and breaker.is_open:
                breaker.retry_at = max(breaker.retry_at, leg.started + breaker.cool_off)

    def started(self, leg: Leg) -> None:
        """A trial ends at its first token, for the answer may take minutes. The strikes stand."""
        for name in (leg.worker, leg.pair):
            if name and (breaker := self.troubled.get(name)) and leg.started >= breaker.opened_at:
                breaker.is_open, breaker.retry_at = False, 0.0

    def paused(self, leg: Leg, now: float) -> None:
        breaker = self._breaker(leg.worker)
        if breaker.paused_since is None:
            breaker.paused_since = now
        elif now - breaker.paused_since >= PAUSES_SECONDS:
            breaker.trip(Fault.STALL, leg.started, now)

    def suspect(self, worker: str, suspected: bool) -> None:
        self._breaker(worker).suspected = suspected
        if self.troubled[worker] == _Breaker():
            del self.troubled[worker]

    def succeeded(self, leg: Leg) -> None:
        context = leg.pair[0] if leg.pair and leg.is_generation else None
        for name in (leg.worker, leg.pair, context):
            breaker = self.troubled.get(name) if name else None
            if name is None or breaker is None or leg.started < breaker.opened_at:
                continue
            if leg.is_generation or leg.pair is None or not breaker.after_handoff:
                del self.troubled[name]

    def failed(self, leg: Leg, fault: Fault, now: float) -> None:
        if fault is not Fault.ERROR:
            self._breaker(leg.worker).trip(fault, leg.started, now)
        elif leg.pair is None:
            if self._strike(leg.worker, leg).strikes >= WORKER_STRIKES:
                self._breaker(leg.worker).trip(fault, leg.started, now)
        else:
            self._blame_pair(leg, leg.pair, now)

    def forget(self, worker: str) -> None:
        for name in list(self.troubled):
            if name == worker or (isinstance(name, tuple) and worker in name):
                del self.troubled[name]

    def _blame_pair(self, leg: Leg, pair: tuple[str, str], now: float) -> None:
        """An error may be either worker's, or the link's. A worker's shows with any partner."""
        if pair in self.troubled or len(self.troubled) < MAX_PAIRS:
            link = self._strike(pair, leg)
            if link.strikes >= PAIR_STRIKES:
                link.trip(Fault.ERROR, leg.started, now)
        context, generation = pair
        suspects = [pair, (generation, context)] if leg.is_generation else [pair]
        for suspect, partner in suspects:
            breaker = self._strike(suspect, leg)
            breaker.partners.add(partner)
            if breaker.strikes >= WORKER_STRIKES and len(breaker.partners) > 1:
                breaker.trip(Fault.ERROR, leg.started, now)

    def _strike(self, name: str | tuple[str, str], leg: Leg) -> _Breaker:
        breaker = self._breaker(name)
        breaker.strikes += 1
        breaker.after_handoff = leg.is_generation
        return breaker

    def _breaker(self, name: str | tuple[str, str]) -> _Breaker:
        return self.troubled.setdefault(name, _Breaker())
