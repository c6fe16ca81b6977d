"""Late binding: a request waits in the proxy, free to change its mind, until a target has room."""

from collections import defaultdict
from collections.abc import Callable
from itertools import count
from math import inf

from proxy.routing.bookings import Ledger, Placement
from proxy.routing.errors import Refusal
from proxy.routing.predictive import Predictive, Quote
from proxy.routing.ranks import BY_NAME, Pool, Target
from proxy.routing.request_queue import Waiter, WaitingLine
from proxy.routing.requests import RoutingRequest

# Shorter requests overtake one for at most this many times its own prefill, so none starves.
PATIENCE = 2.0
# Where others may want the same room, a request lingers briefly. A burst is then sorted before the
# last free targets are taken, and replicas hear of each other's requests before they collide.
MAX_LINGER = 0.01  # Seconds: about two trips of a load report between busy replicas.
LINGER_SHARE = 0.1  # Of its own prefill, so that a short request loses little.
MIN_LINGER = 0.001  # No timer is finer.
MAX_YIELD = 0.05  # Seconds that room is left for a peer which does not take it.
REVIEW_PERIOD = 0.02  # Age alone can make an idle target worth a miss, and no event tells of that.


class Scheduler:
    def __init__(
        self,
        policy: Predictive,
        ledger: Ledger,
        starters: Callable[[RoutingRequest, float], Pool],
        bind: Callable[[RoutingRequest, Pool, Target, float], Placement],
    ) -> None:
        self.line = WaitingLine(ledger)
        self._policy = policy
        self._ledger = ledger
        self._starters = starters
        self._bind = bind
        self._serials = count()

    def submit(
        self, ask: RoutingRequest, since: float, pool: Pool, now: float
    ) -> Placement | Waiter:
        quote = self._policy.quote(ask.prompt, pool.contenders(ask.prompt))
        home = self._policy.choose(ask.prompt, quote, now)
        prefill = quote.on(home) * self._policy.typical
        linger = self._linger(prefill, quote) if home.prefill.pace.queues else 0.0
        if not linger and _has_room(home, now) and self.line.is_empty_everywhere:
            return self._bind(ask, pool, home, now)
        due = since + PATIENCE * prefill
        waiter = Waiter(next(self._serials), due, now, home, quote, ask, ready_at=now + linger)
        self.line.add(waiter)
        self.step([home, *pool.sample()], now)
        return waiter

    def step(self, targets: list[Target], now: float) -> None:
        """Give what room `targets`, and the targets that the head waits for, have."""
        while self.line:
            in_view = dict.fromkeys(targets + [waiter.home for waiter in self.line.own_head()])
            self._policy.compare_speeds(in_view)  # Or a newcomer would have room for everyone.
            with_room = [target for target in in_view if _has_room(target, now)]
            with_room.sort(key=BY_NAME)  # So that every replica breaks ties alike.
            waiting = len(self.line)
            wake = self._share_out(with_room, now) if with_room else inf
            if len(self.line) == waiting:
                opens = (target.prefill.opens_at for target in in_view)
                wake = min(wake, *(when if when > now else now + REVIEW_PERIOD for when in opens))
                self._ledger.host.wake_at(wake)
                return

    def refuse_all(self, refusal: Refusal) -> None:
        while self.line:
            for waiter in self.line.own_head():
                self._settle(waiter, refusal)

    def _linger(self, prefill: float, quote: Quote) -> float:
        linger = min(LINGER_SHARE * prefill, MAX_LINGER)
        busy = any(target.prefill.requests for target in quote.uncached)
        contested = busy or self._ledger.replicas > 1
        return linger if contested and linger >= MIN_LINGER else 0.0

    def _share_out(self, with_room: list[Target], now: float) -> float:
        """Let each waiter in turn take the room that suits it. Says when to look again."""
        wake = inf
        ahead: dict[Target, int] = defaultdict(int)
        for waiter in self.line.head(with_room):
            target = self._consider(waiter, with_room, ahead, now)
            if target is None:
                ahead[waiter.home] += waiter.quote.on(waiter.home)
                continue
            if waiter.ask is not None and waiter.ready_at <= now:
                self._send(waiter, waiter.ask, target, now)
                full = not _has_room(target, now)
            else:
                # Leave the room for a peer's request, or for ours once it has lingered.
                waiter.yielded_at = waiter.yielded_at or now
                wake = min(wake, waiter.ready_at) if waiter.ask else wake
                full = waiter.quote.on(target) * target.prefill.per_token > target.prefill.lead
            if full:
                with_room.remove(target)
                if not with_room:
                    break
        return wake

    def _consider(
        self, waiter: Waiter, with_room: list[Target], ahead: dict[Target, int], now: float
    ) -> Target | None:
        """The target with room that the waiter should take, unless it does better to wait."""

        def cost(target: Target) -> float:
            # Age counts, as the estimate was too hopeful, but not against another's waiters.
            spare = target in with_room and (target is waiter.home or not target.waiting)
            age = 0.0 if spare else now - waiter.since
            return self._policy.cost(target, waiter.quote, ahead[target], now) + age

        if waiter.ask is None:
            best = min([waiter.home, *with_room], key=cost)
            overdue = waiter.yielded_at is not None and now > waiter.yielded_at + MAX_YIELD
            return best if best in with_room and not overdue else None
        try:
            pool = self._starters(waiter.ask, now)
        except Refusal as refusal:
            self._settle(waiter, refusal)
            return None
        options = [target for target in (waiter.home, *with_room) if target in pool.members]
        if waiter.home in pool.members:
            best = min(options, key=cost)
            if best not in with_room:
                return None
            if now < waiter.ready_at:
                return best
        # Caches have changed since it was quoted.
        options = list(dict.fromkeys(options + pool.contenders(waiter.ask.prompt)))
        self.line.remove(waiter)
        waiter.quote = self._policy.quote(waiter.ask.prompt, options)
        waiter.home = min(options, key=cost)
        self.line.add(waiter)
        return waiter.home if waiter.home in with_room else None

    def _send(self, waiter: Waiter, ask: RoutingRequest, target: Target, now: float) -> None:
        placement = self._bind(ask, self._starters(ask, now), target, now)
        placement.queued = now - waiter.since
        self._settle(waiter, placement)

    def _settle(self, waiter: Waiter, outcome: Placement | Refusal) -> None:
        self.line.remove(waiter)
        waiter.outcome = outcome
        if waiter.on_outcome is not None:
            waiter.on_outcome()


def _has_room(target: Target, now: float) -> bool:
    return target.prefill.opens_at <= now
