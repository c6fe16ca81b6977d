"""One model's part of the cluster: its workers, its policies and its queue."""

from functools import partial
from math import ceil
from random import Random

from controlplane.workers import Role
from proxy.routing.bookings import Booking, Ledger, Placement
from proxy.routing.candidates import (
    LOCAL_PREFILL_ENGINES,
    Pairing,
    RouterSets,
    make_policy,
    pairing_of,
)
from proxy.routing.errors import NotReady, QueueFull
from proxy.routing.policies import Policy
from proxy.routing.predictive import Predictive
from proxy.routing.prefix_index import Directory
from proxy.routing.ranks import Member, Pool, Target
from proxy.routing.request_queue import Waiter
from proxy.routing.requests import RoutingRequest
from proxy.routing.scheduler import Scheduler
from proxy.routing.settings import RoutingSettings

EXPECTED_OUTPUT_TOKENS = 128  # Half way through a typical answer. `max_tokens` is mostly a ceiling.
MAX_RETRY_AFTER = 60  # OpenAI's clients ignore a longer one.


class ModelRouter:
    def __init__(
        self,
        model: str,
        settings: RoutingSettings,
        ledger: Ledger,
        directory: Directory[Target],
        random: Random,
    ) -> None:
        self.model = model
        self.members: dict[str, Member] = {}
        self.scheduler: Scheduler | None = None
        self._settings = settings
        self._ledger = ledger
        self._directory = directory
        self._random = random
        self._sets: RouterSets | None = None
        self._reads_prompts = False
        self._context = make_policy(settings.context, Role.PREFILL, random)
        aggregated = make_policy(settings.aggregated, Role.AGGREGATED, random)
        # One queue serves both, so they must share one predictive policy.
        shared = aggregated.binds_late and self._context.binds_late
        self._aggregated = self._context if shared else aggregated
        self._generation: dict[Pairing, Policy] = {}
        for policy in (self._aggregated, self._context):
            if isinstance(policy, Predictive):
                self.scheduler = Scheduler(policy, ledger, self._starters, self._bind)

    @property
    def sets(self) -> RouterSets:
        """Built when next needed, so that many workers joining at once cost one rebuild."""
        if self._sets is None:
            members = list(self.members.values())
            self._sets = RouterSets(self.model, members, self._settings, self._directory)
            self._generation = {
                pairing: self._generation.get(pairing)
                or make_policy(self._settings.generation, Role.DECODE, self._random)
                for pairing in self._sets.generation
            }
            in_use = (self._first_policy(), *self._generation.values())
            self._reads_prompts = any(policy.reads_prompt for policy in in_use)
        return self._sets

    @property
    def reads_prompts(self) -> bool:
        """Whether a decision needs more than a guess at the prompt's length."""
        conditional = self.sets.disaggregated and self._settings.max_local_prefill_length > 0
        return conditional or self._reads_prompts

    def members_changed(self) -> None:
        self._sets = None

    def place(self, ask: RoutingRequest, now: float) -> Placement | Waiter:
        pool = self._starters(ask, now)
        is_new = ask.first_asked is None
        since = ask.first_asked = now if ask.first_asked is None else ask.first_asked
        if self._settings.max_local_prefill_length and (alone := self._prefill_locally(ask, now)):
            return alone
        policy = self._first_policy()
        if self.scheduler is None or not policy.binds_late:
            return self._bind(ask, pool, policy.pick(pool, ask.prompt, now), now)
        if is_new:
            self._admit(self.scheduler, pool, now)
        return self.scheduler.submit(ask, since, pool, now)

    def reschedule(self, freed: Target | None, now: float) -> None:
        if self.scheduler is None or not self.scheduler.line:
            return
        sets = self.sets
        if sets.unready_reason is not None:
            self.scheduler.refuse_all(NotReady(sets.unready_reason))
        elif freed is None:
            self.scheduler.step(sets.first.sample(), now)
        elif freed in sets.first.members:
            self.scheduler.step([freed, *sets.first.sample()], now)

    def _first_policy(self) -> Policy:
        return self._context if self.sets.disaggregated else self._aggregated

    def _starters(self, ask: RoutingRequest, now: float) -> Pool:
        return self.sets.starters(ask, self._ledger.breakers, now)

    def _admit(self, scheduler: Scheduler, pool: Pool, now: float) -> None:
        """Requests queued on workers count too: none is held here until a speed is known."""
        queued = len(scheduler.line) + self._ledger.prefilling_by_model[self.model] - len(pool)
        if queued >= self._settings.max_queue:
            wait = min(
                target.prefill.wait(now) + target.waiting * target.prefill.per_token
                for target in pool.sample()
            )
            raise QueueFull(max(1, min(ceil(wait), MAX_RETRY_AFTER)))

    def _prefill_locally(self, ask: RoutingRequest, now: float) -> Placement | None:
        """Skip the context leg if the generation worker holds nearly all of the prompt."""
        if ask.aggregated_only or not self.sets.disaggregated:
            return None
        avoid = ask.avoid | self._ledger.breakers.barred(now)[0]
        for pairing, everyone in self.sets.generation.items():
            if pairing[0] not in LOCAL_PREFILL_ENGINES & (ask.engines or LOCAL_PREFILL_ENGINES):
                continue
            policy, pool = self._generation[pairing], everyone.without(avoid)
            target = policy.pick(pool, ask.prompt, now)
            hit = target.cache.hit(ask.prompt)
            nearly_all = hit and ask.prompt.tokens - hit <= self._settings.max_local_prefill_length
            if nearly_all and target.member.worker.id not in avoid:
                booking = self._book(policy, pool, target, ask, now)
                self._note_attempt(booking)
                return Placement(None, booking, ask.prompt.tokens, 0.0)
        return None

    def _bind(self, ask: RoutingRequest, pool: Pool, target: Target, now: float) -> Placement:
        """Book both legs in one step."""
        policy, tokens = self._first_policy(), ask.prompt.tokens
        first = self._book(policy, pool, target, ask, now)
        alone = target.decodes
        if policy.binds_late:
            if ask.streamed or not alone:
                first.time_prefill(tokens, self.model)
            else:
                first.guess_prefill(tokens)
        if alone:
            self._note_attempt(first)
            return Placement(None, first, tokens, 0.0)
        partners = self.sets.partners(target, ask, self._ledger.breakers, now)
        assert partners is not None, "a context target starts requests only while it has partners"
        second = self._book_partner(first, partners, ask, now)
        self._note_attempt(first)
        return Placement(first, second, tokens, 0.0, partial(self._change_partner, ask))

    def _change_partner(self, ask: RoutingRequest, context: Booking) -> Booking | None:
        now = self._ledger.host.now()
        partners = self.sets.partners(context.target, ask, self._ledger.breakers, now)
        if partners is None or partners.targets[0].member.worker.id in ask.avoid:
            return None
        return self._book_partner(context, partners, ask, now)

    def _book_partner(
        self, context: Booking, partners: Pool, ask: RoutingRequest, now: float
    ) -> Booking:
        policy = self._generation[pairing_of(partners.targets[0])]
        partner = self._book(policy, partners, policy.pick(partners, ask.prompt, now), ask, now)
        context.pair = partner.pair = (context.worker.id, partner.worker.id)
        self._note_attempt(partner)
        return partner

    def _book(
        self, policy: Policy, pool: Pool, target: Target, ask: RoutingRequest, now: float
    ) -> Booking:
        prompt, tokens = ask.prompt, ask.prompt.tokens
        if target.decodes:
            tokens += max(0, min(ask.max_tokens or EXPECTED_OUTPUT_TOKENS, EXPECTED_OUTPUT_TOKENS))
        booking = Booking(self._ledger, target, tokens, now)
        if policy.reads_cache or self._settings.max_local_prefill_length:
            booking.predicted_hit = target.cache.hit(prompt)
            keys, renewed = target.cache.to_credit(prompt, booking.predicted_hit)
            if keys and policy.settings.track_routed_blocks:
                booking.credit(keys, renewed)
        policy.booked(pool, target, prompt, booking.predicted_hit, self._ledger.replicas)
        return booking

    def _note_attempt(self, booking: Booking) -> None:
        if self._ledger.breakers.troubled:
            self._ledger.breakers.attempted(booking.leg)
