"""Decides when a request is sent, or refused, for a model that has latency targets.

A request is sent once the `Planner` has a plan for both of its legs, so no prefill is spent on one
that then finds no room to decode. Until then it waits in the same queue as without targets, in the
order of its tier, its tenant's share, and its arrival. A pass plans the requests at the front,
peers' included. It runs when a request arrives, a leg ends or a peer reports, and with each review
of the streams, which happens every few steps.

A new request has until its first token could no longer be in time, and `Admission` refuses it then,
or at once if that can be foreseen. Other requests are never refused:

- A retry, a resume, or a sequence whose sibling has been sent, was admitted already. It goes first.
  A retry or a resume that has found no room within the TTFT target is sent anyway.
- Batch work goes last, leaves a margin, and is preempted when an interactive request has to wait.

A prompt may be too long to be prefilled within the target on any rank. No retry could change that,
so it is served late if there is room to spare, as for batch work.
"""

from math import inf

from proxy.routing.admission import Admission
from proxy.routing.bookings import BookingLedger
from proxy.routing.errors import Refusal
from proxy.routing.goodput import ceiling, costs
from proxy.routing.goodput.answers import RecentAnswers
from proxy.routing.goodput.demand import DemandMeter
from proxy.routing.goodput.legs import NO_LIMIT, Limits, Stream
from proxy.routing.goodput.planner import Need, Plan, Planner
from proxy.routing.goodput.spare import SpareCapacity
from proxy.routing.goodput.tuning import (
    CAUTIOUS_REVIEWS,
    CAUTIOUS_SHARE,
    ITLS_PER_TTFT,
    MAX_PASS_GAP,
    MIN_PASS_GAP,
    MIN_REVIEW_PERIOD,
    MIN_WAIT_SHARE,
    PASS_SHARE,
    REVIEW_SECONDS_PER_STREAM,
    REVIEW_STEPS,
    REVIEWS_PER_LOAN,
    REVIEWS_PER_TTFT,
    TURN_WAIT_SHARE,
)
from proxy.routing.predictive import Predictive
from proxy.routing.ranks import Rank, RankSet
from proxy.routing.request_queue import QueuedRequest, RequestQueue
from proxy.routing.requests import Prompt, RoutingRequest, Tier
from proxy.routing.scheduler import ModelRanks
from proxy.routing.settings import Targets
from proxy.routing.tuning import MAX_FULL_SCAN, MAX_YIELD, SAMPLE_SIZE, TTFT_SHARE

# A pass ends after this many requests that have to wait. Where each waits for the rank with its
# cache, those behind them are more likely to find theirs free.
MAX_BLOCKED, MAX_BLOCKED_BY_CACHES = 3, 8


class GoodputScheduler:
    """Schedules the requests for one model in one replica."""

    def __init__(
        self,
        targets: Targets,
        first_token_timeout: float,
        policy: Predictive,
        queue: RequestQueue,
        ledger: BookingLedger,
        ranks: ModelRanks,
        meter: DemandMeter,
    ) -> None:
        self.queue = queue
        self._meter = meter
        itl = targets.itl or NO_LIMIT
        self._limits = Limits(targets.ttft or min(first_token_timeout, ITLS_PER_TTFT * itl), itl)
        period = min(REVIEW_STEPS * self._limits.itl, self._limits.ttft / REVIEWS_PER_TTFT)
        self._period = max(period, MIN_REVIEW_PERIOD)
        self._pass_gap = min(max(PASS_SHARE * self._period, MIN_PASS_GAP), MAX_PASS_GAP)
        self._next_pass, self._is_pass_owed = 0.0, False
        self._policy = policy
        self._ledger = ledger
        self._ranks = ranks
        budget = TTFT_SHARE * (targets.ttft or first_token_timeout)
        self._admission = Admission(queue, budget, meter.note_refusal)
        self._turn_patience = TURN_WAIT_SHARE * self._limits.ttft
        self._answers = RecentAnswers()
        self._review_at, self._reviews = 0.0, 0
        self._watched: set[Rank] = set()  # Those on which this replica has legs, or lately had.
        self._spare = SpareCapacity(queue, self._limits.ttft)
        self._knows_steps = False
        self._without_streams: list[Rank] = []

    def submit(
        self, request: RoutingRequest, arrived_at: float, candidates: RankSet, now: float
    ) -> QueuedRequest:
        """Queue the request and run a pass, which may give it its outcome already."""
        self._review_if_due(now)
        prompt = request.prompt
        uncached = self._policy.count_uncached(prompt, candidates.shortlist(prompt))
        latency, preferred = min(
            ((_latency(rank, tokens, prompt), rank) for rank, tokens in uncached.by_rank.items()),
            key=lambda pair: pair[0],
        )
        queued = self.queue.entry(request, arrived_at, now, preferred, uncached, by_turn=True)
        self._meter.note_arrival(request)
        if request.share.tier is not Tier.FLEX:
            self._set_expiry(queued, request, latency, now)
        self.queue.add(queued)
        if len(self.queue.lane_of(queued).requests) == 1:
            self._pass(now)
        else:
            self._is_pass_owed = True
        if queued.outcome is None:
            per_token = preferred.batch.costs.stall(1) * preferred.batch.costs.knows_prefills
            self._admission.judge(queued, candidates, per_token, now)
        self._set_alarm()
        return queued

    def _set_expiry(
        self, queued: QueuedRequest, request: RoutingRequest, latency: float, now: float
    ) -> None:
        """`latency` is the least that its prefill would take."""
        deadline = queued.due + self._admission.budget
        if request.attempts:
            queued.expires_at = now + self._limits.ttft
        elif request.is_admitted:
            return
        elif (spare := deadline - now - latency) > 0:
            queued.deadline = deadline
            # A running conversation would rather risk being late than be refused.
            margin = self._answers.delay if queued.lane.is_new else 0.0
            queued.expires_at = now + max(spare - margin, MIN_WAIT_SHARE * spare)
        else:
            queued.lane = queued.lane._replace(is_too_long=queued.tier is not Tier.PRIORITY)
            queued.expires_at = max(deadline, now + self._period)

    def wake(self, now: float, freed: Rank | None) -> None:
        self._review_if_due(now)
        self._is_pass_owed = bool(self.queue)
        if self._is_pass_owed and (now >= self._next_pass or now >= self.queue.next_expiry):
            self._pass(now)
            for queued in self.queue.expired(now):
                if queued.request is not None and queued.request.attempts:
                    self._force(queued, queued.request, now)
            self._admission.expire(now)
        self._set_alarm()

    def fits(self, rank: Rank, request: RoutingRequest, now: float) -> bool:
        """Whether a request that skips the queue may decode on the rank."""
        uncached = self._policy.count_uncached(request.prompt, [rank])
        need = Need(request.prompt, uncached, self._kv_tokens(request), [rank], lambda _: None)
        return self.queue.is_empty_everywhere and self._planner(now).fits(rank, need)

    def _set_alarm(self) -> None:
        if self._watched or self.queue:
            when = min(self._review_at, self.queue.next_expiry)
            self._ledger.runtime.wake_at(min(when, self._next_pass) if self._is_pass_owed else when)

    def _planner(self, now: float) -> Planner:
        can_pack = self._knows_steps and self._limits.itl < NO_LIMIT
        stays = self._policy.prompts_are_mostly_cached or not can_pack
        return Planner(self._limits, stays, self._reviews, now)

    def _pass(self, now: float) -> None:
        self._is_pass_owed, self._next_pass = False, now + self._pass_gap
        while self.queue and self._dispatch_head(now):
            pass

    def _dispatch_head(self, now: float) -> bool:
        """Plan the requests at the front in turn. True if that has brought others to the front."""
        planner, length = self._planner(now), len(self.queue)
        passed_over: list[QueuedRequest] = []
        blocked = 0
        for queued in self.queue.merged_head(()):
            if any(self._holds_back(each, queued, now) for each in passed_over):
                continue
            if self._keeps_waiting(queued, planner, not passed_over, now):
                passed_over.append(queued)
                blocked += queued.yielded_at is None
                if blocked == (MAX_BLOCKED_BY_CACHES if planner.stays else MAX_BLOCKED):
                    break
            elif len(self.queue) < length and self.queue.has_several_lanes:
                return True  # Its charge may have changed the order.
        return len(self.queue) < length and not passed_over

    def _holds_back(self, waiting: QueuedRequest, later: QueuedRequest, now: float) -> bool:
        """Whether a later request may not even take room that is of no use to one that waits."""
        if later.tier is Tier.FLEX:
            return waiting.tier is not Tier.FLEX
        # A new conversation would bring further turns, when the running ones are short already.
        is_short = not waiting.lane.is_new and now - waiting.queued_at > self._turn_patience
        return is_short and later.lane.is_new and later.lane.tenant == waiting.lane.tenant

    def _keeps_waiting(
        self, queued: QueuedRequest, planner: Planner, is_first: bool, now: float
    ) -> bool:
        """Send the request if it is ours and can go. True if it has reserved room instead."""
        try:
            need = self._need(queued, is_first, now)
        except Refusal as refusal:
            if queued.request is not None:
                self.queue.resolve(queued, refusal)
            return False
        plan = planner.plan(need)
        if queued.request is None:
            queued.yielded_at = None if plan.shortage else queued.yielded_at or now
            queued.shortage = plan.shortage or queued.shortage
            if now > (queued.yielded_at or now) + MAX_YIELD:  # The room may not suit it after all.
                return False
        else:
            if plan.shortage is None and queued.queued_at < now:
                plan = self._plan_afresh(queued, need, planner)
            if plan.shortage is None:
                self._place(queued, queued.request, plan, now)
                return False
            queued.shortage = plan.shortage
        if queued.lane.is_too_long:  # It will be late, so it holds nobody up.
            return False
        planner.reserve(need, plan)
        return True

    def _force(self, queued: QueuedRequest, request: RoutingRequest, now: float) -> None:
        try:
            need = self._need(queued, is_first=True, now=now)
        except Refusal as refusal:
            self.queue.resolve(queued, refusal)
        else:
            need.forced = True
            self._place(queued, request, self._planner(now).plan(need), now)

    def _plan_afresh(self, queued: QueuedRequest, need: Need, planner: Planner) -> Plan:
        """The caches may have changed while it waited."""
        need.uncached = self._policy.count_uncached(need.prompt, need.ranks)
        self.queue.remove(queued)
        queued.uncached = need.uncached
        self.queue.add(queued)
        return planner.plan(need)

    def _need(self, queued: QueuedRequest, is_first: bool, now: float) -> Need:
        request, ranks = queued.request, self._ranks
        if request is None:  # A peer's is taken to suit every worker.
            request = RoutingRequest({}, prompt=Prompt(queued.tokens))
        candidates = ranks.candidates_for(request, now)
        considered = candidates.ranks
        if len(candidates) > MAX_FULL_SCAN:
            drawn = (*queued.uncached.by_rank, *candidates.sample(), *self._some_without_streams())
            considered = [rank for rank in dict.fromkeys(drawn) if rank in candidates.as_set]
        need = Need(
            request.prompt,
            queued.uncached,
            self._kv_tokens(request),
            considered,
            lambda rank: ranks.partners_for(rank, request, now),
            seconds=queued.deadline - now,
        )
        need.is_flex = queued.tier is Tier.FLEX
        if queued.lane.uses_spare:
            need.needs_idle = True
            if candidates is ranks.serving().first_leg:  # Or it may have no other choice.
                spared = self._spare.no_prefill
                need.ranks = [rank for rank in considered if rank not in spared] or considered
                need.closed = self._spare.no_decode if need.is_flex else frozenset()
        elif request.is_admitted:
            need.seconds, need.is_cautious = inf, False
        elif queued.request is not None and is_first:
            waited, allowed = now - queued.queued_at, queued.expires_at - queued.queued_at
            need.may_be_late = waited < self._period or not queued.lane.is_new
            if waited > min(CAUTIOUS_SHARE * allowed, CAUTIOUS_REVIEWS * self._period):
                need.is_cautious = False
        is_cold = queued.request is not None and not self._knows_steps
        if is_cold and (self._answers.are_known or not request.streamed):
            need.is_cautious = False  # No step is about to be timed, so waiting would not help.
        return need

    def _some_without_streams(self) -> list[Rank]:
        ranks = self._without_streams
        self._without_streams = ranks[SAMPLE_SIZE:] + ranks[:SAMPLE_SIZE]
        return ranks[:SAMPLE_SIZE]

    def _kv_tokens(self, request: RoutingRequest) -> float:
        return request.prompt.tokens + min(self._answers.growth, request.output_limit / 2)

    def _place(
        self, queued: QueuedRequest, request: RoutingRequest, plan: Plan, now: float
    ) -> None:
        candidates = self._ranks.candidates_for(request, now)
        was_sent = request.attempts > 0
        placement = self._ranks.book(request, candidates, plan.prefill, now, plan.decode)
        placement.queued = now - queued.queued_at
        prompt = request.prompt.tokens
        shared = prompt - min(prompt, queued.uncached.max_penalized)
        limit, promised_at = request.output_limit, now + plan.seconds
        stream = Stream(
            self._answers, prompt, shared, limit, request.streamed, promised_at, queued.deadline
        )
        placement.track(stream, self._limits, queued.lane.uses_spare)
        self._watched.update((plan.prefill, plan.decode))
        if queued.tier is Tier.FLEX:
            self._spare.note_sent(request, placement)
        elif was_sent:
            self._meter.note_sent_again(stream)
        else:
            hit = (placement.prefill or placement.decode).predicted_hit
            self._meter.note_sent(stream, prompt - hit)
        self.queue.resolve(queued, placement)

    def _review_if_due(self, now: float) -> None:
        if now < self._review_at:
            return
        serving = self._ranks.serving()
        if self._reviews % REVIEWS_PER_LOAN == 0 or not self._knows_steps:
            costs.lend({rank.batch.costs: not rank.active_requests for rank in serving.ranks})
        ceiling.lend([rank.batch.ceiling for rank in serving.ranks])
        for rank in self._watched.union(r for r in serving.ranks if r.batch.total.streams):
            rank.batch.review(self._limits, self._answers, now)
        streams = [stream for rank in self._watched for stream in rank.batch.streams]
        ages = [stream.kv_tokens - stream.prompt for stream in streams if stream.began_at]
        self._answers.mean_age = sum(ages) / max(1, len(ages))
        for rank in self._watched:
            self._ledger.mark_changed(rank.owner)
        self._watched = {rank for rank in self._watched if rank.batch.needs_review}
        self._review_at = now + max(self._period, len(streams) * REVIEW_SECONDS_PER_STREAM)
        self._reviews += 1
        self._knows_steps = any(rank.batch.costs.knows_steps for rank in serving.ranks)
        self._without_streams = [rank for rank in serving.first_leg if not rank.batch.total.streams]
        self._spare.review(serving, now)


def _latency(rank: Rank, tokens: int, prompt: Prompt) -> float:
    """Of a prefill with the rank to itself, as far as that is known."""
    costs = rank.batch.costs
    return costs.prefill(tokens, prompt.tokens, 0.0) if costs.knows_prefills else 0.0
