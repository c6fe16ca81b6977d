"""Routes the requests for one model.

`ModelRouter.place` is the path of a request. It finds the ranks that may take the first leg, which
are prefill and aggregated ranks. A classic policy then picks one at once, while the predictive
policy hands the request to the scheduler, which may queue it. Either way ends in `_book_legs`. That
books the first leg and, if the rank only prefills, picks and books a decode rank in the same step.
With conditional disaggregation a decode rank is tried before all this, and serves the request
alone if it has nearly all of the prompt cached.
"""

from collections.abc import Callable
from functools import partial
from random import Random

from controlplane.capabilities import Handoff
from controlplane.workers import Role
from proxy.routing import policies
from proxy.routing.bookings import Booking, BookingLedger, Placement
from proxy.routing.candidates import ServingRanks
from proxy.routing.errors import NotReady, QueueFull
from proxy.routing.policies import Policy
from proxy.routing.predictive import Predictive, PredictiveDecode
from proxy.routing.prefix_index import PrefixIndex
from proxy.routing.ranks import Pairing, Rank, RankSet, TrackedWorker
from proxy.routing.request_queue import QueuedRequest
from proxy.routing.requests import RoutingRequest
from proxy.routing.scheduler import Scheduler
from proxy.routing.settings import PolicyName, PolicySettings, RoutingSettings
from proxy.routing.tuning import EXPECTED_OUTPUT_TOKENS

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
        for policy in (self._aggregated_policy, self._prefill_policy):
            if isinstance(policy, Predictive):
                self.scheduler = Scheduler(policy, ledger, self._candidates_for, self._book_legs)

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
        arrived_at = now if request.first_asked is None else request.first_asked
        request.first_asked = arrived_at
        if self._settings.max_local_prefill_length and (
            alone := self._prefill_locally(request, now)
        ):
            return alone
        policy = self._first_leg_policy()
        if self.scheduler is None or not policy.binds_late:
            rank = policy.pick(candidates, request.prompt, now)
            return self._book_legs(request, candidates, rank, now)
        if is_new:
            self._refuse_if_full(self.scheduler, candidates, now)
        return self.scheduler.submit(request, arrived_at, candidates, now)

    def reschedule(self, freed: Rank | None, now: float) -> None:
        """Run a pass over the queue. `freed` is a rank on which a prefill has just ended."""
        if self.scheduler is None or not self.scheduler.queue:
            return
        serving = self.serving
        if serving.unready_reason is not None:
            self.scheduler.refuse_all(NotReady(serving.unready_reason))
        elif freed is None:
            self.scheduler.dispatch(serving.first_leg.sample(), now)
        elif freed in serving.first_leg.as_set:
            self.scheduler.dispatch([freed, *serving.first_leg.sample()], now)

    def _first_leg_policy(self) -> Policy:
        return self._prefill_policy if self.serving.disaggregated else self._aggregated_policy

    def _candidates_for(self, request: RoutingRequest, now: float) -> RankSet:
        serving = self.serving.fit_for(request)
        return serving.first_leg_candidates(request, self._ledger.breakers, now)

    def _partners_for(self, prefill: Rank, request: RoutingRequest, now: float) -> RankSet | None:
        serving = self.serving.fit_for(request)
        return serving.decode_candidates(prefill, request, self._ledger.breakers, now)

    def _refuse_if_full(self, scheduler: Scheduler, candidates: RankSet, now: float) -> None:
        """Requests that queue on workers count too, for none waits here until a speed is known."""
        # One request on each rank is being prefilled, and the others wait behind it.
        on_workers = self._ledger.prefilling_by_model[self.model] - len(candidates)
        if len(scheduler.queue) + on_workers >= self._settings.max_queue:
            wait = min(
                rank.prefill.wait(now) + rank.waiting_tokens * rank.prefill.per_token
                for rank in candidates.sample()
            )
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
                booking = self._book(policy, candidates, rank, request, now)
                self._note_attempt(booking)
                return Placement(None, booking, prompt.tokens, 0.0)
        return None

    def _book_legs(
        self, request: RoutingRequest, candidates: RankSet, rank: Rank, now: float
    ) -> Placement:
        """Book the first leg on `rank` and, unless that rank decodes too, a decode leg."""
        policy, tokens = self._first_leg_policy(), request.prompt.tokens
        first = self._book(policy, candidates, rank, request, now)
        alone = rank.decodes
        if policy.binds_late:
            if request.streamed or not alone:
                first.time_prefill(tokens, self.model)
            else:
                first.guess_prefill(tokens)
        if alone:
            self._note_attempt(first)
            return Placement(None, first, tokens, 0.0)
        partners = self._partners_for(rank, request, now)
        assert partners is not None, "a prefill rank is a candidate only while it has partners"
        decode = self._book_decode(first, partners, request, now)
        self._note_attempt(first)
        return Placement(first, decode, tokens, 0.0, partial(self._book_other_decode, request))

    def _book_other_decode(self, request: RoutingRequest, prefill: Booking) -> Booking | None:
        now = self._ledger.runtime.now()
        partners = self._partners_for(prefill.target, request, now)
        # The candidates include a worker to avoid only if no other is left.
        if partners is None or partners.ranks[0].owner.worker.id in request.avoid:
            return None
        return self._book_decode(prefill, partners, request, now)

    def _book_decode(
        self, prefill: Booking, candidates: RankSet, request: RoutingRequest, now: float
    ) -> Booking:
        policy = self._decode_policies[prefill.target.owner.pairing]
        rank = policy.pick(candidates, request.prompt, now)
        decode = self._book(policy, candidates, rank, request, now)
        prefill.pair = decode.pair = (prefill.worker.id, decode.worker.id)
        self._note_attempt(decode)
        return decode

    def _book(
        self, policy: Policy, candidates: RankSet, rank: Rank, request: RoutingRequest, now: float
    ) -> Booking:
        prompt, tokens = request.prompt, request.prompt.tokens
        if rank.decodes:
            limit = request.max_tokens or EXPECTED_OUTPUT_TOKENS
            tokens += max(0, min(limit, EXPECTED_OUTPUT_TOKENS))
        booking = Booking(self._ledger, rank, tokens, now)
        if policy.reads_cache or self._settings.max_local_prefill_length:
            booking.predicted_hit = rank.cache.hit(prompt)
            keys, renewed = rank.cache.keys_to_credit(prompt, booking.predicted_hit)
            if request.session:
                keys = [*keys, request.session]
            if keys and policy.settings.track_routed_blocks:
                booking.credit(keys, renewed)
        policy.booked(candidates, rank, prompt, booking.predicted_hit, self._ledger.replicas)
        return booking

    def _note_attempt(self, booking: Booking) -> None:
        if self._ledger.breakers.troubled:
            self._ledger.breakers.attempted(booking.leg)
