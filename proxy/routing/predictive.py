"""The default policy: what a request would cost on each target, to itself and to everyone else."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from random import Random

from msgspec.structs import replace

from proxy.routing.hotspots import Hotspots
from proxy.routing.policies import MAX_TURNS_OWED, Policy
from proxy.routing.prefill_speed import PrefillClock
from proxy.routing.ranks import Pool, Target
from proxy.routing.requests import Prompt
from proxy.routing.settings import PolicySettings

# A miss delays its own request once, and takes the same time from those behind it, who then miss
# in turn. From 3 to 20 serves on light traffic; near saturation, 3 lets that cascade run away.
MISS_TOLL = 6.0
# On an aggregated worker a token being decoded costs far less than one being prefilled.
DECODE_WEIGHT = 0.25
GENERATION_SAMPLE = 3  # No idle target has to be found: the best of a few evens out a large pool.
NEGLECTED_ROUNDS = MAX_TURNS_OWED + 1  # So a target gets at least half its share of hot prompts.
STALE_ROUNDS = 20.0  # A target passed over this long is tried again, in case it has sped up.
MAX_PRIVATE_SHARE = 0.25  # Of a hot prefix: what a conversation may lose by moving with it.
# Where prompts are mostly cached, a conversation stays where it starts, and so its later turns will
# queue there. By queueing theory, each waits its own time x utilization / (1 - utilization).
MAX_FOLLOW_UPS = 5.0
MAX_UTILIZATION = 0.8  # The estimate is rough, and the formula has no bound.
# The average request is that of the cluster's last thirty, and of at least eight of this replica's.
TRAFFIC_WEIGHT = 0.03
MAX_TRAFFIC_WEIGHT = 0.125

_PER_TOKEN = attrgetter("per_token")


@dataclass(slots=True)
class Quote:
    """The tokens that one prompt would have to prefill on each target."""

    uncached: dict[Target, int]
    elsewhere: int
    tolled: int  # The most that it is charged for. Copying a shared prefix serves others too.

    def on(self, target: Target) -> int:
        return self.uncached.get(target, self.elsewhere)


class _Spreading(Policy):
    """Cost alone would keep a hot prefix on one target, though copying it is paid for once."""

    reads_prompt = reads_cache = True

    def __init__(self, settings: PolicySettings, random: Random) -> None:
        super().__init__(settings, random)
        self._hotspots = Hotspots()

    def booked(self, pool: Pool, target: Target, prompt: Prompt, hit: int, replicas: int) -> None:
        super().booked(pool, target, prompt, hit, replicas)
        block_tokens = target.cache.block_tokens
        # Each replica sees only its share of a prefix's uses.
        self._hotspots.count(prompt.keys(block_tokens), hit // block_tokens, weight=replicas)

    def quote(self, prompt: Prompt, targets: list[Target]) -> Quote:
        tokens, block_tokens = max(prompt.tokens, 1), targets[0].cache.block_tokens
        uncached = {target: tokens - target.cache.hit(prompt) for target in targets}
        matched = prompt.last_depth = (tokens - min(uncached.values())) // block_tokens
        depth, branches = self._hotspots.shared(prompt.keys(block_tokens), matched)
        shared = depth * block_tokens
        return Quote(uncached, max(uncached.values()), tokens - shared + shared // branches)

    def _neglected(self, best: Target, prompt: Prompt, quote: Quote) -> Target | None:
        """A target that is short of work and could take this prompt for little but a hot prefix."""
        behind = [
            target
            for target in quote.uncached
            if self._round - target.turn > NEGLECTED_ROUNDS and target.active <= best.active
        ]
        if not behind or best in behind:
            return None
        block_tokens = best.cache.block_tokens
        hot = self._hotspots.hot(prompt.keys(block_tokens))[0] * block_tokens
        if not hot or prompt.tokens - quote.on(best) - hot > MAX_PRIVATE_SHARE * hot:
            return None
        return min(behind, key=lambda target: (target.active, target.turn))


class PredictiveGeneration(_Spreading):
    """Counts in KV tokens: those in use, and those that this request would add."""

    def pick(self, pool: Pool, prompt: Prompt, now: float) -> Target:
        quote = self.quote(prompt, pool.contenders(prompt, GENERATION_SAMPLE))
        best = min(
            quote.uncached,
            key=lambda target: (target.tokens + MISS_TOLL * quote.on(target), target.turn),
        )
        return self._neglected(best, prompt, quote) or best


class Predictive(_Spreading):
    """For the leg that prefills. Counts in seconds."""

    binds_late = True

    def __init__(self, settings: PolicySettings, random: Random) -> None:
        super().__init__(settings, random)
        self._median = self._fastest = PrefillClock()  # Of the targets last compared.
        self.typical = self._median.per_token
        self._cached = self._computed = 0.0  # Tokens, of the average request.
        self._follow_ups = 0.0  # The tokens that its later turns are expected to prefill.

    def booked(self, pool: Pool, target: Target, prompt: Prompt, hit: int, replicas: int) -> None:
        super().booked(pool, target, prompt, hit, replicas)
        weight = min(TRAFFIC_WEIGHT * replicas, MAX_TRAFFIC_WEIGHT)
        self._cached += weight * (hit - self._cached)
        self._computed += weight * (prompt.tokens - hit - self._computed)
        surplus = max(0.0, self._cached - self._computed)
        self._follow_ups = min(surplus, MAX_FOLLOW_UPS * self._computed)

    def pick(self, pool: Pool, prompt: Prompt, now: float) -> Target:
        return self.choose(prompt, self.quote(prompt, pool.contenders(prompt)), now)

    def choose(self, prompt: Prompt, quote: Quote, now: float) -> Target:
        self.compare_speeds(quote.uncached)
        best = min(
            quote.uncached,
            key=lambda target: (self.cost(target, quote, target.waiting, now), target.turn),
        )
        other = self._neglected(best, prompt, quote)
        if other and not other.prefill.requests and self._per_token(other) <= self._per_token(best):
            return other
        return best

    def cost(self, target: Target, quote: Quote, waiting: int, now: float) -> float:
        """`waiting` tokens, held in proxies for this target, would go first."""
        uncached, clock = quote.on(target), target.prefill
        busy = min(clock.utilization(now), MAX_UTILIZATION)
        later = self._follow_ups * busy / (1 - busy)
        own = clock.wait(now) + (waiting + uncached + later) * self._per_token(target)
        others = MISS_TOLL * min(uncached, quote.tolled)
        if target.decodes:
            others += DECODE_WEIGHT * target.tokens
        return own + others * self.typical

    def compare_speeds(self, targets: Iterable[Target]) -> None:
        """What some targets have shown stands in for what the others have not shown yet."""
        clocks = [target.prefill for target in targets]
        known = sorted([clock for clock in clocks if clock.pace.samples], key=_PER_TOKEN)
        if not known:
            return
        self._median, self._fastest = known[len(known) // 2], known[0]
        self.typical = self._median.per_token
        queues = any(clock.pace.queues for clock in known)
        for clock in clocks:
            if not clock.pace.samples:
                clock.resemble(self._median)
            if queues and not clock.pace.queues:
                clock.adopt(replace(clock.pace, queues=True))

    def _per_token(self, target: Target) -> float:
        """Its own speed counts only where it clearly differs, or noise would pick winners."""
        clock = target.prefill
        if not clock.pace.samples or self._round - target.turn > STALE_ROUNDS:
            # Or it would never get the request that could prove it.
            return self._fastest.per_token if self._fastest.unlike(self._median) else self.typical
        return clock.per_token if clock.unlike(self._median) else self.typical
