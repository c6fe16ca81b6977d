"""Decides when a request is sent to be prefilled, and to which rank, if there are no targets.

A request that queues on a worker is stuck there, even if another worker falls idle. So a rank is
sent only enough work to keep it busy, and other requests wait in the proxy, where they can still
change ranks. This is called late binding, and only the `predictive` policy uses it. The scheduler
chooses the rank for the first leg, which is a prefill rank or an aggregated one. The decode rank is
chosen at the moment of dispatch and is never waited for. A queued request books neither.

Where it goes. Each candidate rank has a cost in seconds (`Predictive.cost`), and the cheapest is
the request's preferred rank:

    cost = the time until the rank has prefilled what it has been sent
         + the time to prefill the queued requests that would go there first
         + the time to prefill this prompt's uncached tokens there
         + that time again for each request of its lane that would go there after it
         + the wait of the other conversations' turns that are expected there meanwhile
         + a penalty for those tokens, which grows as fewer ranks are idle
         + the expected wait of the conversation's later turns
         + on an aggregated rank, a charge for the tokens that it is decoding

When it waits. A rank has room when its unfinished prefills are expected to end within its lead
time (`PrefillEstimator.room_at`). Ranks always have room until one has been seen to queue requests.
A new request is dispatched at once if its preferred rank has room and no replica has a request
queued. Otherwise it joins the queue. It also joins it, for at most MAX_DISPATCH_DELAY, if others
may want the same room because a candidate is prefilling or there are several replicas. A burst is
then sorted before the last free ranks are taken, and replicas hear of each other's requests.

In what order. The queue is sorted by `due`, which is the arrival plus PATIENCE x the request's own
prefill time. Short requests thus overtake long ones, but `due` never changes, so none starves.
Tiers and tenants' shares come before that (`request_queue`). A request that would have no first
token within its timeout is refused (`admission`), and meanwhile running conversations go first.

How it leaves. A pass (`dispatch`) runs when a request is queued, a prefill ends, a load report
arrives, the workers change or a timer fires. In order of `due`, each request near the front
compares its preferred rank with the ranks that have room. If the cheapest has room, the request's
cache hits are looked up again, and it is dispatched unless that shows a busy rank to be cheaper.
Otherwise it stays, its tokens count against its preferred rank for the requests behind it, and
they get their turn. The time that a request has waited is added to the cost of every rank that it
could not take now, which is one without room or one that others are waiting for. So in the end it
accepts a cache miss on an idle rank rather than wait for a stuck one. It does so at once if that
rank would have no room before the request is refused.

How replicas cooperate. There is no leader and no lock. Each replica reports its load and the front
of its queue to the others (`sharing`), and each runs the same pass over all of those requests.
Where a peer's request would win some room, this replica leaves the room for the peer to use, for at
most MAX_YIELD. Together they act as one queue. A late report costs a worse choice, and no more.

The constants, with their reasons, are in `tuning`.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Protocol

from proxy.routing.admission import Admission
from proxy.routing.bookings import BookingLedger, Placement
from proxy.routing.candidates import ServingRanks
from proxy.routing.errors import Overloaded, Refusal, Shortage
from proxy.routing.predictive import Predictive, UncachedTokens
from proxy.routing.ranks import BY_NAME, Rank, RankSet
from proxy.routing.request_queue import LaneName, QueuedRequest, RequestQueue
from proxy.routing.requests import RoutingRequest, Tier
from proxy.routing.tuning import (
    DISPATCH_DELAY_SHARE,
    FLEX_POOL_SHARE,
    MAX_BACKLOG_SHARE,
    MAX_DISPATCH_DELAY,
    MAX_YIELD,
    MIN_DISPATCH_DELAY,
    PATIENCE,
    REVIEW_PERIOD,
    TTFT_SHARE,
)


@dataclass(frozen=True, slots=True)
class ModelRanks:
    """What a scheduler needs of its `ModelRouter`."""

    serving: Callable[[], ServingRanks]
    candidates_for: Callable[[RoutingRequest, float], RankSet]  # For the first leg.
    partners_for: Callable[[Rank, RoutingRequest, float], RankSet | None]
    book: Callable[[RoutingRequest, RankSet, Rank, float, Rank | None], Placement]  # All legs.


class Scheduler(Protocol):
    """Schedules the requests for one model in one replica, with targets or without."""

    def submit(
        self, request: RoutingRequest, arrived_at: float, candidates: RankSet, now: float
    ) -> Placement | QueuedRequest:
        """Place the request, or queue it. A queued one may have its outcome already."""

    def wake(self, now: float, freed: Rank | None) -> None:
        """Look at the queue again. `freed` is a rank on which a leg has just ended."""

    def fits(self, rank: Rank, request: RoutingRequest, now: float) -> bool:
        """Whether a request that skips the queue may decode on the rank."""


class PrefillScheduler:
    """The `Scheduler` for a model without targets."""

    def __init__(
        self,
        first_token_timeout: float,
        policy: Predictive,
        queue: RequestQueue,
        ledger: BookingLedger,
        ranks: ModelRanks,
    ) -> None:
        self.queue = queue
        self._admission = Admission(queue, TTFT_SHARE * first_token_timeout)
        self._max_backlog = MAX_BACKLOG_SHARE * first_token_timeout
        self._policy = policy
        self._ledger = ledger
        self._ranks = ranks

    def submit(
        self, request: RoutingRequest, arrived_at: float, candidates: RankSet, now: float
    ) -> Placement | QueuedRequest:
        """Place the request at once, or queue it and run a pass, which may place it already."""
        uncached = self._policy.count_uncached(request.prompt, candidates.shortlist(request.prompt))
        preferred = self._policy.choose(request.prompt, uncached, now)
        prefill_time = uncached.on(preferred) * self._policy.typical_per_token
        delay = self._delay(prefill_time, uncached) if preferred.prefill.pace.queues else 0.0
        is_flex, budget = request.share.tier is Tier.FLEX, self._admission.budget
        may_refuse = not (is_flex or request.is_admitted)
        if may_refuse and preferred.decodes and not request.streamed:
            wait = preferred.lateness.wait(preferred.active_requests, now - budget)
            if wait > budget:
                raise Overloaded(Shortage.PREFILL, wait - budget)
        if (
            not (delay or is_flex)
            and self._has_room(preferred, now)
            and self.queue.is_empty_everywhere
        ):
            return self._ranks.book(request, candidates, preferred, now, None)
        due, by_turn = arrived_at + PATIENCE * prefill_time, self._admission.is_overloaded(now)
        queued = self.queue.entry(request, due, now, preferred, uncached, by_turn=by_turn)
        queued.ready_at = now + delay
        if may_refuse:
            # The estimate for a very long prompt is rough, so it may wait for a while anyway.
            queued.expires_at = arrived_at + budget - min(prefill_time, budget / 2)
        self.queue.add(queued)
        self.dispatch([preferred, *candidates.sample()], now)
        if queued.outcome is None:
            per_token = self._policy.typical_per_token * preferred.prefill.pace.queues
            self._admission.judge(queued, candidates, per_token, now)
        return queued

    def wake(self, now: float, freed: Rank | None) -> None:
        if not self.queue:
            return
        first_leg = self._ranks.serving().first_leg
        if freed is None or freed in first_leg.as_set:
            self._admission.expire(now)
            self.dispatch([freed, *first_leg.sample()] if freed else first_leg.sample(), now)

    def fits(self, rank: Rank, request: RoutingRequest, now: float) -> bool:
        """Without targets a decode rank is never waited for."""
        return True

    def dispatch(self, ranks: list[Rank], now: float) -> None:
        """Dispatch queued requests to the ranks that have room, and set a timer for the rest.

        It looks at `ranks`, and at the ranks that the requests at the front of the queue prefer.
        """
        while self.queue:
            in_view = dict.fromkeys(ranks + [queued.preferred for queued in self.queue.own_head()])
            # A new rank must first borrow a speed, or it would seem to have room for everyone.
            self._policy.compare_speeds(in_view)
            with_room = [rank for rank in in_view if self._has_room(rank, now)]
            with_room.sort(key=BY_NAME)  # So that every replica breaks ties alike.
            length = len(self.queue)
            wake = self._fill_room(with_room, now) if with_room else inf
            if len(self.queue) == length:
                times = map(self._room_at, in_view)
                wake = min(wake, *(when if when > now else now + REVIEW_PERIOD for when in times))
                self._ledger.runtime.wake_at(min(wake, self.queue.next_expiry))
                return

    def _room_at(self, rank: Rank) -> float:
        prefill = rank.prefill
        if prefill.requests and prefill.lead_time > self._max_backlog:
            return prefill.free_at - self._max_backlog
        return prefill.room_at

    def _has_room(self, rank: Rank, now: float) -> bool:
        return self._room_at(rank) <= now

    def _delay(self, prefill_time: float, uncached: UncachedTokens) -> float:
        """How long a new request stays queued even if there is room, which others may want too."""
        delay = min(DISPATCH_DELAY_SHARE * prefill_time, MAX_DISPATCH_DELAY)
        busy = any(rank.prefill.requests for rank in uncached.by_rank)
        contested = busy or self._ledger.replicas > 1
        return delay if contested and delay >= MIN_DISPATCH_DELAY else 0.0

    def _fill_room(self, with_room: list[Rank], now: float) -> float:
        """Let each request in turn take a rank with room. Returns when a delay next ends."""
        wake = inf
        tokens_ahead: dict[Rank, int] = defaultdict(int)  # Of the requests that chose to wait.
        head = self.queue.merged_head(with_room)
        # A request gives way only to those of its own lane, or tiers and shares would not hold.
        behind: dict[LaneName, dict[Rank, int]] = defaultdict(lambda: defaultdict(int))
        for queued in head:
            behind[queued.lane][queued.preferred] += 1
        for queued in head:
            usable = with_room
            if queued.tier is Tier.FLEX:
                usable = [rank for rank in with_room if self._is_spare(rank, queued, now)]
                if not usable:
                    break
            behind[queued.lane][queued.preferred] -= 1
            rank = self._choose_room(queued, usable, tokens_ahead, behind[queued.lane], now)
            if rank is None:
                tokens_ahead[queued.preferred] += queued.uncached.on(queued.preferred)
                continue
            if queued.request is not None and queued.ready_at <= now:
                self._place(queued, queued.request, rank, now)
                full = not self._has_room(rank, now)
            else:
                # Leave the room for a peer's request, or for ours once its delay is over.
                queued.yielded_at = queued.yielded_at or now
                wake = min(wake, queued.ready_at) if queued.request else wake
                full = queued.uncached.on(rank) * rank.prefill.per_token > rank.prefill.lead_time
            if full:
                with_room.remove(rank)
                if not with_room:
                    break
        return wake

    def _choose_room(
        self,
        queued: QueuedRequest,
        with_room: list[Rank],
        tokens_ahead: dict[Rank, int],
        behind: dict[Rank, int],
        now: float,
    ) -> Rank | None:
        """The rank with room that the request should take, or None if it does better to wait."""

        def cost(rank: Rank) -> float:
            seconds = self._policy.cost(
                rank, queued.uncached, tokens_ahead[rank], now, behind[rank]
            )
            return seconds + self._impatience(queued, rank, rank in with_room, now)

        def cheapest(others: list[Rank]) -> Rank:
            best, least = queued.preferred, cost(queued.preferred)
            for rank in self._policy.might_cost_at_most(least, others, queued.uncached):
                if rank is not queued.preferred and (seconds := cost(rank)) < least:
                    best, least = rank, seconds
            return best

        if queued.request is None:  # It is a peer's, so we only predict what the peer will do.
            best = cheapest(with_room)
            overdue = queued.yielded_at is not None and now > queued.yielded_at + MAX_YIELD
            return best if best in with_room and not overdue else None
        try:
            candidates = self._ranks.candidates_for(queued.request, now)
        except Refusal as refusal:
            self.queue.resolve(queued, refusal)
            return None
        options = [rank for rank in (queued.preferred, *with_room) if rank in candidates.as_set]
        if queued.preferred in candidates.as_set:
            best = cheapest(options)
            if best not in with_room:
                return None
            if now < queued.ready_at:
                return best
        # It is about to leave, or its preferred rank is no longer a candidate. The caches may have
        # changed while it waited, so its hits are looked up again.
        prompt = queued.request.prompt
        options = list(dict.fromkeys(options + candidates.shortlist(prompt)))
        self.queue.remove(queued)
        queued.uncached = self._policy.count_uncached(prompt, options)
        stays = queued.preferred in candidates.as_set
        best = cheapest(options) if stays else min(options, key=cost)
        spread = self._policy.or_neglected(best, prompt, queued.uncached)
        queued.preferred = spread if spread in with_room else best
        self.queue.add(queued)
        return queued.preferred if queued.preferred in with_room else None

    def _impatience(self, queued: QueuedRequest, rank: Rank, has_room: bool, now: float) -> float:
        """The seconds that count against a rank which the request would have to go on waiting for.

        A long wait shows that the estimate was too hopeful. It gives no claim to a rank that other
        requests are waiting for.
        """
        if has_room and (rank is queued.preferred or not rank.waiting_tokens):
            return 0.0
        if not has_room and self._room_at(rank) > queued.expires_at:
            return inf  # It would be refused first, and any rank with room is better than that.
        return now - queued.queued_at

    def _place(
        self, queued: QueuedRequest, request: RoutingRequest, rank: Rank, now: float
    ) -> None:
        placement = self._ranks.book(
            request, self._ranks.candidates_for(request, now), rank, now, None
        )
        placement.queued = now - queued.queued_at
        self.queue.resolve(queued, placement)

    def _is_spare(self, rank: Rank, queued: QueuedRequest, now: float) -> bool:
        """Whether it would be idle, and some rank has memory to spare for the answer."""
        if rank.prefill.requests or rank.waiting_tokens or rank.prefill.free_at > now:
            return False
        partners = None
        if queued.request is not None and not rank.decodes:
            partners = self._ranks.partners_for(rank, queued.request, now)
        return any(
            each.active_tokens <= FLEX_POOL_SHARE * (each.owner.worker.cache_tokens or inf)
            for each in (partners.sample() if partners else [rank])
        )
