"""The default policy, which picks the rank where a request costs least, to itself and to others.

For the first leg, `Predictive` estimates in seconds how long the request would take to be prefilled
on each rank, and adds the waits that it would cause to others there and that its conversation's
later turns would meet. Both grow with the square of a prefill's length, so long prompts gather on
ranks that serve few turns, and conversations that begin short keep away from those ranks.
`Predictive.cost` is the formula, and `scheduler` decides when the request goes.

For the decode leg, `PredictiveDecode` counts in KV tokens: those that the rank holds, plus a
penalty for those that it lacks.

Cost alone would keep every prompt with a popular prefix, such as a system prompt, on the first rank
that cached it. Yet copying the prefix is paid for only once. So `HotPrefixes` counts how many
prompts branch off each prefix, and that has two effects. The penalty for a shared prefix is divided
among the prompts that share it. And a rank that has had too few turns is given a prompt with a hot
prefix even where it is not the cheapest.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from random import Random

from msgspec.structs import replace

from proxy.routing.policies import Policy
from proxy.routing.prefill_speed import PrefillEstimator
from proxy.routing.ranks import Rank, RankSet
from proxy.routing.requests import Prompt
from proxy.routing.settings import PolicySettings
from proxy.routing.tuning import (
    AMPLE_IDLE_SHARE,
    BLOCKING_WEIGHT,
    DECODE_SAMPLE_SIZE,
    DECODE_WEIGHT,
    HOT_BRANCHES,
    MAX_BRANCH_POINTS,
    MAX_FOLLOW_UPS,
    MAX_HOT_PREFIXES,
    MAX_PRIVATE_SHARE,
    MAX_TRAFFIC_WEIGHT,
    MAX_UTILIZATION,
    MIN_MISS_PENALTY,
    MISS_PENALTY,
    NEGLECTED_ROUNDS,
    RECENT_PREFILLS,
    STALE_ROUNDS,
    TRAFFIC_WEIGHT,
)

_PER_TOKEN = attrgetter("per_token")


@dataclass(slots=True)
class UncachedTokens:
    """How many tokens of one prompt each rank would have to compute."""

    by_rank: dict[Rank, int]
    elsewhere: int  # Assumed for the ranks that were not looked at.
    max_penalized: int  # The prompt's length, less the other prompts' part of a shared prefix.
    has_own_history: bool = (
        False  # Most of it is cached somewhere, and no other prompt shares that.
    )

    def on(self, rank: Rank) -> int:
        return self.by_rank.get(rank, self.elsewhere)


class HotPrefixes:
    """Finds the prefixes from which many different prompts branch off. Depths are in blocks.

    A prompt branches off where its cache hit ends. One conversation matches deeper with each turn,
    so it never counts twice at the same place.
    """

    def __init__(self) -> None:
        # Both are keyed by the prefix's last block key. `_hot` has the least recently used first.
        self._branches: dict[int, int] = {}
        self._hot: dict[int, tuple[int, int]] = {}  # The depth, and the number of branches.

    def count(self, keys: Sequence[int], depth: int, weight: int) -> bool:
        """Note a prompt whose cache hit ended at `depth`. True if it is the first to end there."""
        if not depth:
            return False
        key = keys[depth - 1]
        if len(self._branches) >= MAX_BRANCH_POINTS:
            self._branches = {key: branches for key, (_, branches) in self._hot.items()}
        self._branches[key] = branches = self._branches.get(key, 0) + weight
        if branches >= HOT_BRANCHES:
            self._hot.pop(key, None)
            self._hot[key] = depth, branches
            if len(self._hot) > MAX_HOT_PREFIXES:
                del self._hot[next(iter(self._hot))]
        return branches == weight

    def longest_hot(self, keys: Sequence[int]) -> tuple[int, int]:
        """The depth of a prompt's longest hot prefix, and how many prompts have shared it."""
        longest = 0, 1
        for key, prefix in self._hot.items():
            if longest[0] < prefix[0] <= len(keys) and keys[prefix[0] - 1] == key:
                longest = prefix
        return longest

    def shared(self, keys: Sequence[int], matched: int) -> tuple[int, int]:
        """The depth of the prefix that a prompt shares with others, and how many share it.

        That is its best cache hit, if others have branched off there too, or else its hot prefix.
        """
        if 0 < matched <= len(keys) and (others := self._branches.get(keys[matched - 1])):
            return matched, others + 1
        return self.longest_hot(keys)


class _PrefixSpreading(Policy):
    """What the policies for both legs share: counting cache misses, and spreading hot prefixes."""

    reads_prompt = reads_cache = True

    def __init__(self, settings: PolicySettings, random: Random) -> None:
        super().__init__(settings, random)
        self._hot_prefixes = HotPrefixes()
        self._continued = False  # Whether the prompt last booked was a conversation's later turn.

    def booked(
        self, candidates: RankSet, rank: Rank, prompt: Prompt, hit: int, replicas: int
    ) -> None:
        super().booked(candidates, rank, prompt, hit, replicas)
        block_tokens = rank.cache.block_tokens
        # Each replica sees only its share of a prefix's uses, so one use stands for several.
        keys = prompt.keys(block_tokens)
        self._continued = self._hot_prefixes.count(keys, hit // block_tokens, weight=replicas)

    def count_uncached(self, prompt: Prompt, ranks: list[Rank]) -> UncachedTokens:
        tokens, block_tokens = max(prompt.tokens, 1), ranks[0].cache.block_tokens
        by_rank = {rank: tokens - rank.cache.likely_hit(prompt) for rank in ranks}
        matched = prompt.last_depth = (tokens - min(by_rank.values())) // block_tokens
        depth, branches = self._hot_prefixes.shared(prompt.keys(block_tokens), matched)
        shared = depth * block_tokens
        penalized = tokens - shared + shared // branches
        has_history = 2 * (matched * block_tokens - shared) > tokens - shared
        return UncachedTokens(by_rank, max(by_rank.values()), penalized, has_history)

    def _neglected(self, best: Rank, prompt: Prompt, uncached: UncachedTokens) -> Rank | None:
        """A rank that has had too few turns, if going there loses little but a hot prefix."""
        behind = [
            rank
            for rank in uncached.by_rank
            if self._round - rank.turns > NEGLECTED_ROUNDS
            and rank.active_requests <= best.active_requests
        ]
        if not behind or best in behind:
            return None
        block_tokens = best.cache.block_tokens
        hot = self._hot_prefixes.longest_hot(prompt.keys(block_tokens))[0] * block_tokens
        if not hot or prompt.tokens - uncached.on(best) - hot > MAX_PRIVATE_SHARE * hot:
            return None
        return min(behind, key=lambda rank: (rank.active_requests, rank.turns))


class PredictiveDecode(_PrefixSpreading):
    """Picks the rank for a decode leg, by the KV tokens in use and those that it would add."""

    def pick(self, candidates: RankSet, prompt: Prompt, now: float) -> Rank:
        uncached = self.count_uncached(prompt, candidates.shortlist(prompt, DECODE_SAMPLE_SIZE))
        best = min(
            uncached.by_rank,
            key=lambda rank: (rank.active_tokens + MISS_PENALTY * uncached.on(rank), rank.turns),
        )
        return self._neglected(best, prompt, uncached) or best


class Predictive(_PrefixSpreading):
    """Picks the prefill or aggregated rank for a first leg, by a cost in seconds."""

    binds_late = True

    def __init__(self, settings: PolicySettings, random: Random) -> None:
        super().__init__(settings, random)
        self._median = self._fastest = PrefillEstimator()  # Of the ranks last compared.
        self.typical_per_token = self._median.per_token
        self._mean_cached = self._mean_computed = 0.0  # Tokens of the average request.
        self._busy_share = 0.0  # Of the ranks, those that a new request finds prefilling.
        self._miss_penalty = MIN_MISS_PENALTY
        self._turn_share = 0.0  # Of requests, those that continue a conversation.
        self._follow_ups = 0.0  # How many later turns a request is expected to have.
        self._follow_up_tokens = 0.0  # What they are expected to prefill.

    def booked(
        self, candidates: RankSet, rank: Rank, prompt: Prompt, hit: int, replicas: int
    ) -> None:
        super().booked(candidates, rank, prompt, hit, replicas)
        weight = min(TRAFFIC_WEIGHT * replicas, MAX_TRAFFIC_WEIGHT)
        self._turn_share += weight * (self._continued - self._turn_share)
        self._follow_ups = self._turn_share / max(1 - self._turn_share, 1 / (1 + MAX_FOLLOW_UPS))
        self._mean_cached += weight * (hit - self._mean_cached)
        self._mean_computed += weight * (prompt.tokens - hit - self._mean_computed)
        # The more of the average prompt is cached, the more turns a conversation must have.
        surplus = max(0.0, self._mean_cached - self._mean_computed)
        self._follow_up_tokens = min(surplus, MAX_FOLLOW_UPS * self._mean_computed)

    @property
    def prompts_are_mostly_cached(self) -> bool:
        return self._mean_cached > self._mean_computed

    def pick(self, candidates: RankSet, prompt: Prompt, now: float) -> Rank:
        return self.choose(prompt, self.count_uncached(prompt, candidates.shortlist(prompt)), now)

    def choose(self, prompt: Prompt, uncached: UncachedTokens, now: float) -> Rank:
        """The cheapest rank, unless a neglected one is idle and no slower."""
        self.compare_speeds(uncached.by_rank)
        options: Iterable[Rank] = uncached.by_rank
        busy = len([rank for rank in options if rank.prefill.requests]) / len(uncached.by_rank)
        self._busy_share += TRAFFIC_WEIGHT * (busy - self._busy_share)
        idle_share = 1 - min(self._busy_share, MAX_UTILIZATION)
        self._miss_penalty = MIN_MISS_PENALTY * max(1.0, AMPLE_IDLE_SHARE / idle_share)
        cost = self.cost if self._median.pace.queues else self._cost_if_overlapping
        if uncached.has_own_history:
            home = min(options, key=uncached.by_rank.__getitem__)
            limit = cost(home, uncached, home.waiting_tokens, now)
            options = [home, *self.might_cost_at_most(limit, options, uncached)]
        best = min(
            options, key=lambda rank: (cost(rank, uncached, rank.waiting_tokens, now), rank.turns)
        )
        return self.or_neglected(best, prompt, uncached)

    def or_neglected(self, best: Rank, prompt: Prompt, uncached: UncachedTokens) -> Rank:
        """The rank that a prompt with a hot prefix should go to instead of `best`, if any."""
        other = self._neglected(best, prompt, uncached)
        if other and not other.prefill.requests and self._per_token(other) <= self._per_token(best):
            return other
        return best

    def cost(
        self, rank: Rank, uncached: UncachedTokens, tokens_ahead: int, now: float, behind: int = 0
    ) -> float:
        """The seconds that a prefill on `rank` costs its own conversation and all other requests.

        `tokens_ahead` are those of the requests, queued in any replica, that would go there first,
        and `behind` is how many queued requests would go there after it.
        """
        tokens, prefill, per_token = uncached.on(rank), rank.prefill, self._per_token(rank)
        seconds, recent = tokens * per_token, prefill.recent
        recent.fade(now)
        # The share of the window that each token takes. Until some rank has been timed, both are
        # guesses, and a forecast from them would only overrule the ranks' turns.
        time_share = per_token / recent.window if prefill.pace.tokens else 0.0
        # The turns that arrive during the prefill wait for half of it, on average.
        blocked = self._turn_share * recent.requests * tokens * time_share
        own_and_others = seconds * (1 + behind + BLOCKING_WEIGHT * blocked / 2)
        # Later turns wait for the rest of the prefill that they meet, and for those queued then.
        if (busy := recent.tokens * time_share) > MAX_UTILIZATION:
            busy = MAX_UTILIZATION
        met = self._follow_ups * recent.squares * time_share
        later_turns = (met + self._follow_up_tokens * busy / (1 - busy)) / 2
        most = uncached.max_penalized
        penalty_tokens = self._miss_penalty * (tokens if tokens < most else most)
        if rank.decodes:
            penalty_tokens += DECODE_WEIGHT * rank.active_tokens
        waits = prefill.wait(now) + (tokens_ahead + later_turns) * per_token
        return waits + own_and_others + penalty_tokens * self.typical_per_token

    def _cost_if_overlapping(
        self, rank: Rank, uncached: UncachedTokens, tokens_ahead: int, now: float
    ) -> float:
        """Where no rank queues, a rank's own speed mostly shows how many it was sent at once.

        So a new request counts each backlog at the speed that the rank is believed to have. A
        queued one must not, or it would wait for a full rank while others took the room.
        """
        cost = self.cost(rank, uncached, tokens_ahead, now)
        if backlog := rank.prefill.wait(now):
            cost += backlog * (self._per_token(rank) / rank.prefill.per_token - 1)
        return cost

    def might_cost_at_most(
        self, limit: float, ranks: Iterable[Rank], uncached: UncachedTokens
    ) -> list[Rank]:
        """Leaves out the ranks whose miss penalty alone is more, which is quick to tell."""
        tokens = limit / (self._miss_penalty * self.typical_per_token)
        if uncached.max_penalized <= tokens:
            return list(ranks)
        return [rank for rank in ranks if uncached.on(rank) <= tokens]

    def compare_speeds(self, ranks: Iterable[Rank]) -> None:
        """Find the median and the fastest speed, and lend the median to ranks not yet timed.

        If any of the ranks has been seen to queue requests, all are assumed to.
        """
        estimators = [rank.prefill for rank in ranks]
        timed = sorted([each for each in estimators if each.pace.samples], key=_PER_TOKEN)
        if not timed:
            return
        self._median, self._fastest = timed[len(timed) // 2], timed[0]
        self.typical_per_token = self._median.per_token
        queues = any(each.pace.queues for each in timed)
        window = RECENT_PREFILLS * max(1.0, self._mean_computed) * self.typical_per_token
        for estimator in estimators:
            estimator.recent.window = window
            if not estimator.pace.samples:
                estimator.borrow_from(self._median)
            if queues and not estimator.pace.queues:
                estimator.adopt(replace(estimator.pace, queues=True))

    def _per_token(self, rank: Rank) -> float:
        """A rank's own speed counts only where it clearly differs, or noise would pick winners."""
        prefill = rank.prefill
        if not prefill.pace.samples or self._round - rank.turns > STALE_ROUNDS:
            # Assume the best of it, or it would never get the request that shows its speed.
            if self._fastest.differs_from(self._median):
                return self._fastest.per_token
            return self.typical_per_token
        return prefill.per_token if prefill.differs_from(self._median) else self.typical_per_token
