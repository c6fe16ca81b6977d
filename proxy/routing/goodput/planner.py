"""Where a request would go now, so that it meets its targets and costs no other request its own.

There are no roles to plan. A rank of any role is simply used for what is asked of it, by two rules:

- Decodes are packed. One goes to a rank that can only decode if any has room, and otherwise to the
  first rank, in the order of their names, whose steps would stay within the ITL target.
- Prefills go where they cost least, which is on the ranks that packing has left without streams.
  A rank with streams lends itself only within its slack, and when waiting would cost more.

So the split follows the traffic, and a request is served whole where the two choices meet. Where
prompts are mostly cached that changes: a hand-off would keep each conversation in two caches, and
packing would leave the other ranks' memory unused. A request then decodes where it prefills.

A request that has to wait reserves what it waits for, until the end of the scheduler's pass. That
keeps the requests behind it from taking that room, and it is how peers' requests are allowed for.
"""

from collections import defaultdict
from collections.abc import Callable, Set
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from controlplane.workers import Role
from proxy.routing.errors import Shortage
from proxy.routing.goodput.legs import Limits
from proxy.routing.goodput.tuning import (
    ANY_ROLE_PENALTY,
    BORROW_PENALTY,
    CACHED_FULLNESS,
    FLEX_FULLNESS,
    LEAD_PREFILLS,
    MAX_DECODE_WAIT,
    MAX_LEAD_SHARE,
    MIN_SLACK_GAIN,
    STEPS_WEIGHED,
)
from proxy.routing.predictive import UncachedTokens
from proxy.routing.ranks import Rank, RankSet
from proxy.routing.requests import Prompt
from proxy.routing.tuning import MISS_PENALTY


@dataclass(slots=True)
class Need:
    """One request, this replica's or a peer's."""

    prompt: Prompt
    uncached: UncachedTokens
    kv_tokens: float  # That it will hold, on average over its steps.
    ranks: list[Rank]  # Those to consider for its prefill.
    partners: Callable[[Rank], RankSet | None]  # That may decode after one. None: only it may.
    seconds: float = inf  # Within which it must have its first token.
    is_flex: bool = False
    needs_idle: bool = False  # It may not be sent behind another prefill.
    may_be_late: bool = False  # If no rank is in time, it takes one that has no other prefill.
    closed: Set[Rank] = frozenset()  # Ranks on which it may not decode.
    is_cautious: bool = True  # It takes only room that is sure, despite doubt about step times.
    forced: bool = False  # It goes now, wherever it does the least harm.


class Plan(NamedTuple):
    prefill: Rank
    decode: Rank  # The same rank, if that serves the request whole.
    seconds: float  # To its first token.
    shortage: Shortage | None = None  # What the request has to wait for, if it does.


class _Option(NamedTuple):
    cost: float
    turns: float
    name: str
    rank: Rank
    wait: float  # Before its prefill would start.
    latency: float  # From then to its first token.
    has_room: bool


class Planner:
    """Makes the plans of one pass."""

    def __init__(self, limits: Limits, stays: bool, period: int, now: float) -> None:
        """With `stays`, a request decodes where it prefills if it can. `period` counts reviews."""
        self._limits = limits
        self.stays = stays
        self._period = period
        self._now = now
        self._seconds_ahead: dict[Rank, float] = defaultdict(float)
        self._streams_ahead: dict[Rank, tuple[int, float]] = {}

    def plan(self, need: Need) -> Plan:
        """The cheapest way that is in time.

        It waits for that only if some way would still be in time after twice the expected wait.
        """
        decodes: dict[RankSet, tuple[Rank, bool]] = {}
        waiting: Plan | None = None
        delay, fallback, late = 0.0, None, None
        for option in sorted([self._option(rank, need) for rank in need.ranks]):
            if waiting and not option.has_room:
                continue
            decode, fits = self._decode_after(option.rank, need, decodes)
            seconds = option.wait + option.latency
            if decode is not option.rank:
                seconds = max(seconds, decode.batch.wait(self._now))  # It queues behind prefills.
                seconds += decode.batch.costs.handoff(need.prompt.tokens, decode.batch.step)
            plan = Plan(option.rank, decode, seconds)
            if need.forced and fits:
                return plan
            if not fits or seconds > need.seconds:
                shortage = Shortage.PREFILL if fits else Shortage.DECODE
                fallback = fallback or plan._replace(shortage=shortage)
                if need.may_be_late and fits and option.has_room and not option.wait:
                    late = late or plan
            elif not option.has_room:
                waiting, delay = plan._replace(shortage=Shortage.PREFILL), option.wait
            elif waiting and min(waiting.seconds, seconds + delay) + delay < need.seconds:
                return waiting
            else:
                return plan
        plan_or_none = waiting or late or fallback
        assert plan_or_none is not None, "a request has at least one candidate"
        return plan_or_none._replace(shortage=None) if need.forced else plan_or_none

    def reserve(self, need: Need, plan: Plan) -> None:
        batch, tokens = plan.prefill.batch, need.uncached.on(plan.prefill)
        self._seconds_ahead[plan.prefill] += batch.costs.stall(tokens, need.prompt.tokens)
        streams, kv_tokens = self._streams_ahead.get(plan.decode, (0, 0.0))
        self._streams_ahead[plan.decode] = streams + 1, kv_tokens + need.kv_tokens

    def fits(self, rank: Rank, need: Need) -> bool:
        """A rank with no stream takes any one, since no other would serve it better."""
        if rank in need.closed:
            return False
        if not (rank.batch.total.streams or rank.untracked_requests or rank in self._streams_ahead):
            return True
        limit = FLEX_FULLNESS if need.is_flex else 1.0
        # The doubt takes longer to work out than all the rest.
        if need.is_cautious and self._fullness(rank, need) > limit:
            return False
        return self._fullness(rank, need, need.is_cautious) <= limit

    def _option(self, rank: Rank, need: Need) -> _Option:
        batch, limits, uncached = rank.batch, self._limits, need.uncached
        costs, total, step, tokens = batch.costs, batch.total, batch.step, uncached.on(rank)
        prompt, ahead = need.prompt.tokens, self._seconds_ahead[rank]
        stall, latency = costs.stall(tokens, prompt), costs.prefill(tokens, prompt, step)
        wait = batch.wait(self._now) + ahead
        if need.needs_idle:
            has_room = not (total.prefills or ahead)
        else:
            lead = LEAD_PREFILLS * max(rank.prefill.pace.best_latency, costs.step(0, 0))
            lead = min(lead or inf, MAX_LEAD_SHARE * limits.ttft)
            has_room = wait <= lead and not batch.is_window_full
        cost = latency + MISS_PENALTY * stall * min(1.0, uncached.max_penalized / tokens)
        if total.streams:
            cost += BORROW_PENALTY * stall
            has_room &= total.streams + 1 <= batch.ceiling.streams  # A prefill needs a place too.
            if (short := stall + ahead - total.slack) > 0 and costs.knows_steps:
                # Streams gain slack as fast as they run ahead of the target.
                gain = max(MIN_SLACK_GAIN, 1 - step / batch.itl_limit(limits.itl))
                wait, has_room = max(wait, short / gain), False
            if self.stays or rank.owner.worker.roles == (Role.AGGREGATED,):
                cost += STEPS_WEIGHED * step
        elif rank.owner.worker.any_role and not self.stays:
            cost *= ANY_ROLE_PENALTY
        return _Option(
            cost + wait + batch.lateness(self._now),
            rank.turns,
            rank.name,
            rank,
            wait,
            latency,
            has_room,
        )

    def _decode_after(
        self, rank: Rank, need: Need, known: dict[RankSet, tuple[Rank, bool]]
    ) -> tuple[Rank, bool]:
        """The rank to decode on after a prefill on `rank`, and whether that has room."""
        partners = need.partners(rank)
        if partners is None:
            return rank, self.fits(rank, need)
        if self.stays and rank.decodes and not partners.of_fixed_role and self.fits(rank, need):
            return rank, True
        if partners not in known:
            known[partners] = self._pick_decode(partners, need)
        decode, fits = known[partners]
        if decode.owner is rank.owner and rank.decodes:  # No worker hands off to itself.
            return rank, fits if decode is rank else self.fits(rank, need)
        return decode, fits

    def _pick_decode(self, partners: RankSet, need: Need) -> tuple[Rank, bool]:
        def fullness(rank: Rank) -> float:
            cached = rank.cache.hit(need.prompt) / max(1, need.prompt.tokens) if self.stays else 0
            return self._fullness(rank, need) - CACHED_FULLNESS * cached

        def suits(rank: Rank) -> bool:
            is_free = rank.batch.wait(self._now) <= MAX_DECODE_WAIT * self._limits.ttft
            return is_free and self.fits(rank, need)

        fixed, flexible = partners.of_fixed_role, partners.of_any_role
        spread = sorted(fixed.shortlist(need.prompt), key=fullness) if fixed else []
        if self.stays and flexible:
            spread += sorted(flexible.shortlist(need.prompt), key=fullness)
        for rank in spread:
            if suits(rank):
                return rank, True
        for ranks in (fixed, flexible):
            if ranks and (first := ranks.first_that(suits, self._period)):
                return first, True
        emptiest = min(partners.sample(), key=lambda rank: self._fullness(rank, need))
        return emptiest, self.fits(emptiest, need)

    def _fullness(self, rank: Rank, need: Need, is_cautious: bool = False) -> float:
        streams, kv_tokens = self._streams_ahead.get(rank, (0, 0.0))
        return rank.batch.fullness(
            streams + 1 + rank.untracked_requests,
            kv_tokens + need.kv_tokens + rank.untracked_tokens,
            need.prompt.tokens - need.uncached.max_penalized,
            rank.owner.worker.cache_tokens,
            self._limits.itl,
            is_cautious,
        )
