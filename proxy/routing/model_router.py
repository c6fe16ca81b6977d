"""Routes the requests for one model.

`ModelRouter.place` is the path of a request. It finds the ranks that may take the first leg, which
are prefill and aggregated ranks. A classic policy then picks one at once, while the predictive
policy hands the request to a scheduler, which may queue it. That is the `GoodputScheduler` if the
model has targets, which also chooses the decode rank. Either way ends in `_book_legs`. That
books the first leg and, if the rank only prefills, picks and books a decode rank in the same step.
With conditional disaggregation a decode rank is tried before all this, and serves the request
alone if it has nearly all of the prompt cached.
"""

from collections.abc import Callable
from functools import partial
from random import Random

from controlplane.capabilities import Handoff
from controlplane.feeds.demand import ModelDemand
from controlplane.workers import Role
from proxy.routing import policies
from proxy.routing.bookings import Booking, BookingLedger, Placement
from proxy.routing.candidates import ServingRanks
from proxy.routing.errors import NotReady, QueueFull
from proxy.routing.goodput.demand import DemandMeter, costs_of
from proxy.routing.goodput.legs import NO_LIMIT
from proxy.routing.goodput.scheduler import GoodputScheduler
from proxy.routing.landmarks import PrefixIndex
from proxy.routing.policies import Policy
from proxy.routing.predictive import Predictive, PredictiveDecode
from proxy.routing.ranks import Pairing, Rank, RankSet, TrackedWorker
from proxy.routing.request_queue import QueuedRequest, RequestQueue
from proxy.routing.requests import RoutingRequest, Tier
from proxy.routing.scheduler import ModelRanks, PrefillScheduler, Scheduler
from proxy.routing.settings import PolicyName, PolicySettings, RoutingSettings, Targets
from proxy.routing.tuning import EXPECTED_OUTPUT_TOKENS, TTFT_SHARE

_POLICIES: dict[PolicyName, type[Policy]] = {
    PolicyName.PREDICTIVE: Predictive,
    PolicyName.KV_CACHE_AWARE: policies.KvCacheAware,
    PolicyName.CACHE_AWARE: policies.CacheAware,
    PolicyName.LOAD_BALANCING: policies.LoadBalancing,
    PolicyName.POWER_OF_TWO: policies.PowerOfTwo,
    PolicyName.ROUND_ROBIN: policies.RoundRobin,
    PolicyName.RANDOM: policies.RandomChoice,
}


def make_policy(settings: PolicySettings, role: Role, random: Random) -> Policy:
    if settings.name is PolicyName.PREDICTIVE and role is Role.DECODE:
        return PredictiveDecode(settings, random)
    return _POLICIES[settings.name](settings, random)


def any_policy(settings: RoutingSettings, test: Callable[[Policy], bool]) -> bool:
    """Whether the policy of any role passes the test."""
    return any(test(make_policy(settings.of_role(role), role, Random())) for role in Role)


class ModelRouter:
    """One model's workers, policies and queue."""

    def __init__(
        self,
        model: str,
        settings: RoutingSettings,
        ledger: BookingLedger,
        prefixes: PrefixIndex[Rank],
        random: Random,
    ) -> None:
        self.model = model
        self.workers: dict[str, TrackedWorker] = {}
        self.queue = RequestQueue(ledger)
        self.has_targets = False
        self._targets = Targets()
        self._meter = DemandMeter()
        self.scheduler: Scheduler | None = None  # Only a predictive policy has one.
        self._settings = settings
        self._ledger = ledger
        self._prefixes = prefixes
        self._random = random
        self._serving: ServingRanks | None = None
        self._reads_prompts = False
        self._prefill_policy = make_policy(settings.context, Role.PREFILL, random)
        aggregated = make_policy(settings.aggregated, Role.AGGREGATED, random)
        # One queue serves both roles, so they must share one predictive policy.
        shared = aggregated.binds_late and self._prefill_policy.binds_late
        self._aggregated_policy = self._prefill_policy if shared else aggregated
        self._decode_policies: dict[Pairing, Policy] = {}
        self._make_scheduler()

    def set_targets(self, targets: Targets) -> None:
        """Queued requests stay queued. Those already sent are counted only roughly from now on."""
        if targets != self._targets:
            self._targets, self.has_targets = targets, bool(targets)
            self._make_scheduler()

    def _make_scheduler(self) -> None:
        timeout, ledger = self._settings.first_token_timeout, self._ledger
        ranks = ModelRanks(
            lambda: self.serving, self._candidates_for, self._partners_for, self._book_legs
        )
        for policy in (self._aggregated_policy, self._prefill_policy):
            if not isinstance(policy, Predictive):
                continue
            if self.has_targets:
                self.scheduler = GoodputScheduler(
                    self._targets, timeout, policy, self.queue, ledger, ranks, self._meter
                )
            else:
                self.scheduler = PrefillScheduler(timeout, policy, self.queue, ledger, ranks)

    @property
    def serving(self) -> ServingRanks:
        """Built when next needed, so that many workers joining at once cost one rebuild."""
        if self._serving is None:
            workers = list(self.workers.values())
            minimal = self._settings.minimal_instances
            self._serving = ServingRanks(self.model, workers, minimal, self._prefixes)
            self._decode_policies = {
                pairing: self._decode_policies.get(pairing)
                or make_policy(self._settings.generation, Role.DECODE, self._random)
                for pairing in self._serving.decode
            }
            in_use = (self._first_leg_policy(), *self._decode_policies.values())
            self._reads_prompts = any(policy.reads_prompt for policy in in_use)
        return self._serving

    @property
    def reads_prompts(self) -> bool:
        """Whether a decision needs more than a guess at the prompt's length."""
        conditional = self.serving.disaggregated and self._settings.max_local_prefill_length > 0
        return conditional or self._reads_prompts or self.serving.lengths_differ

    def workers_changed(self) -> None:
        self._serving = None

    def place(self, request: RoutingRequest, now: float) -> Placement | QueuedRequest:
        candidates = self._candidates_for(request, now)
        is_new = request.first_asked is None
        if request.first_asked is None:
            request.first_asked = now if request.arrived is None else request.arrived
        if self._settings.max_local_prefill_length and (
            alone := self._prefill_locally(request, now)
        ):
            return alone
        policy = self._first_leg_policy()
        if self.scheduler is None or not policy.binds_late:
            rank = policy.pick(candidates, request.prompt, now)
            return self._book_legs(request, candidates, rank, now)
        if is_new:
            self._refuse_if_full(request, candidates, now)
        return self.scheduler.submit(request, request.first_asked, candidates, now)

    def reschedule(self, freed: Rank | None, now: float) -> None:
        """Run a pass over the queue. `freed` is a rank on which a prefill has just ended."""
        if self.queue and (reason := self.serving.unready_reason) is not None:
            self.queue.refuse_all(NotReady(reason))
        if self.scheduler is not None:
            self.scheduler.wake(now, freed)

    def demand(self) -> ModelDemand:
        targets = self._targets
        learns = self.has_targets and self._first_leg_policy().binds_late
        own = [each for each in self.workers.values() if each.model == self.model]
        return ModelDemand(
            ttft_target=targets.ttft,
            itl_target=targets.itl,
            patience=TTFT_SHARE * (targets.ttft or self._settings.first_token_timeout),
            learns_costs=learns,
            unready_reason=self.serving.unready_reason,
            traffic=self._meter.traffic(),
            workers=costs_of(own, targets.itl or NO_LIMIT),
        )

    def _first_leg_policy(self) -> Policy:
        return self._prefill_policy if self.serving.disaggregated else self._aggregated_policy

    def _candidates_for(self, request: RoutingRequest, now: float) -> RankSet:
        serving = self.serving.fit_for(request)
        return serving.first_leg_candidates(request, self._ledger.breakers, now)

    def _partners_for(self, prefill: Rank, request: RoutingRequest, now: float) -> RankSet | None:
        serving = self.serving.fit_for(request)
        return serving.decode_candidates(prefill, request, self._ledger.breakers, now)

    def _refuse_if_full(self, request: RoutingRequest, candidates: RankSet, now: float) -> None:
        """Requests that queue on workers count too, for none waits here until a speed is known."""
        # One request on each rank is being prefilled, and the others wait behind it.
        on_workers = self._ledger.prefilling_by_model[self.model] - len(candidates)
        waiting = self.queue.flex_requests  # Batch work has as many places of its own.
        if request.share.tier is not Tier.FLEX:
            waiting = len(self.queue) - waiting + on_workers
        if waiting >= self._settings.max_queue:
            wait = min(
                rank.prefill.wait(now) + rank.waiting_tokens * rank.prefill.per_token
                for rank in candidates.sample()
            )
            if self.has_targets:
                self._meter.note_full_queue(request)
            raise QueueFull(wait)

    def _prefill_locally(self, request: RoutingRequest, now: float) -> Placement | None:
        """Skip the prefill leg if the chosen decode rank holds nearly all of the prompt."""
        serving = self.serving.fit_for(request)
        if request.aggregated_only or not serving.disaggregated:
            return None
        prompt, (blocked, _) = request.prompt, self._ledger.breakers.blocked(now)
        avoid = request.avoid | request.suspects | request.other_weights | blocked
        for pairing, ranks in serving.decode.items():
            engine = pairing[0]
            # Only with this kind of hand-off does a decode worker serve a request that has none.
            if engine.can.handoff is not Handoff.PREFILL_FIRST:
                continue
            if request.engines and engine not in request.engines:
                continue
            policy, candidates = self._decode_policies[pairing], ranks.without(avoid)
            rank = policy.pick(candidates, prompt, now)
            hit = rank.cache.hit(prompt)
            nearly_all = hit and prompt.tokens - hit <= self._settings.max_local_prefill_length
            if nearly_all and rank.owner.worker.id not in avoid:
                if self.scheduler is not None and not self.scheduler.fits(rank, request, now):
                    continue
                booking = self._book(policy, candidates, rank, request, now, decodes=True)
                self._note_attempt(booking)
                if self.has_targets:
                    self._meter.note_decode_only(request)
                self._admit(request, booking, booking)
                return Placement(None, booking, prompt.tokens, 0.0)
        return None

    def _book_legs(
        self,
        request: RoutingRequest,
        candidates: RankSet,
        rank: Rank,
        now: float,
        decode_rank: Rank | None = None,
    ) -> Placement:
        """Book the first leg on `rank` and, unless that rank decodes it too, a decode leg."""
        policy, tokens = self._first_leg_policy(), request.prompt.tokens
        partners = self._partners_for(rank, request, now)
        assert partners or rank.decodes, "a prefill rank is a candidate only while it has partners"
        # Without targets, a rank of any role hands off only to keep decode workers busy.
        if decode_rank is None and partners and (partners.of_fixed_role or not rank.decodes):
            decode_rank = self._decode_policy(rank).pick(partners, request.prompt, now)
        alone = decode_rank is None or (rank.decodes and decode_rank.owner is rank.owner)
        first = self._book(policy, candidates, rank, request, now, decodes=alone)
        if policy.binds_late:
            if request.streamed or not alone:
                first.time_prefill(tokens, self.model)
            else:
                first.guess_prefill(tokens)
        if alone or partners is None or decode_rank is None:
            self._note_attempt(first)
            self._admit(request, first, first)
            return Placement(None, first, tokens, 0.0)
        decode = self._book_decode(first, partners, decode_rank, request, now)
        self._note_attempt(first)
        self._admit(request, first, decode)
        return Placement(first, decode, tokens, 0.0, partial(self._book_other_decode, request))

    def _admit(self, request: RoutingRequest, first: Booking, decode: Booking) -> None:
        """Note that work is now spent on the request, and charge its tenant."""
        request.attempts += 1
        if request.siblings is not None:
            request.siblings.any_booked = True
        if self.scheduler is not None and (share := request.share).tenant:
            shares, uncached = self.queue.shares, request.prompt.tokens - first.predicted_hit
            advance = shares.charge(share, uncached, request.output_limit)
            decode.settle = partial(shares.settle, share, advance)

    def _decode_policy(self, prefill: Rank) -> Policy:
        return self._decode_policies[prefill.owner.pairing]

    def _book_other_decode(self, request: RoutingRequest, prefill: Booking) -> Booking | None:
        now = self._ledger.runtime.now()
        partners = self._partners_for(prefill.target, request, now)
        if partners is None:
            return None
        # The candidates include a worker to avoid, or the prefill's own, only if no other is left.
        unwanted = request.avoid | {prefill.worker.id} if prefill.worker.any_role else request.avoid
        partners = partners.without(unwanted)
        if partners.ranks[0].owner.worker.id in unwanted:
            return None
        rank = self._decode_policy(prefill.target).pick(partners, request.prompt, now)
        return self._book_decode(prefill, partners, rank, request, now)

    def _book_decode(
        self, prefill: Booking, partners: RankSet, rank: Rank, request: RoutingRequest, now: float
    ) -> Booking:
        policy = self._decode_policy(prefill.target)
        decode = self._book(policy, partners, rank, request, now, decodes=True)
        prefill.pair = decode.pair = (prefill.worker.id, decode.worker.id)
        self._note_attempt(decode)
        return decode

    def _book(
        self,
        policy: Policy,
        candidates: RankSet,
        rank: Rank,
        request: RoutingRequest,
        now: float,
        *,
        decodes: bool,
    ) -> Booking:
        prompt, tokens = request.prompt, request.prompt.tokens
        if decodes:
            limit = request.max_tokens or EXPECTED_OUTPUT_TOKENS
            tokens += max(0, min(limit, EXPECTED_OUTPUT_TOKENS))
        booking = Booking(self._ledger, rank, tokens, now, hands_off=not decodes)
        if policy.reads_cache or self._settings.max_local_prefill_length:
            booking.predicted_hit = rank.cache.hit(prompt)
            keys, renewed = rank.cache.keys_to_credit(prompt, booking.predicted_hit)
            if (keys or request.session) and policy.settings.track_routed_blocks:
                booking.credit(keys, renewed, request.session)
        policy.booked(candidates, rank, prompt, booking.predicted_hit, self._ledger.replicas)
        return booking

    def _note_attempt(self, booking: Booking) -> None:
        if self._ledger.breakers.troubled:
            self._ledger.breakers.attempted(booking.leg)
