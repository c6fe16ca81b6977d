"""What a policy is, and the classic ones, which pick at once by rules known from other routers."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Hashable
from operator import attrgetter
from random import Random

from proxy.routing.ranks import BY_NAME, Rank, RankSet
from proxy.routing.requests import Prompt
from proxy.routing.settings import PolicySettings
from proxy.routing.tuning import MAX_TURNS_AHEAD, MAX_TURNS_OWED

MAX_SCOPES = 1024  # Starting them all afresh costs only one uneven round.


class Policy(ABC):
    """Picks the rank for one leg. Its flags spare the proxy from gathering what it would ignore."""

    reads_prompt = False  # Whether it needs more than a guess at the prompt's length.
    reads_cache = False  # Whether it needs the workers' cache feeds.
    reads_load = True  # Whether it needs the other replicas' load feeds.
    binds_late = False  # Whether its requests go through the scheduler, and so may be queued.

    def __init__(self, settings: PolicySettings, random: Random) -> None:
        self.settings = settings
        self._random = random
        self._round = MAX_TURNS_OWED  # The turns that each rank would have had with equal shares.

    @abstractmethod
    def pick(self, candidates: RankSet, prompt: Prompt, now: float) -> Rank:
        """The best of the candidates, of which there is at least one. This books nothing."""

    def booked(
        self, candidates: RankSet, rank: Rank, prompt: Prompt, hit: int, replicas: int
    ) -> None:
        """Note that `rank` got a request. Ties go to the rank that has had the fewest `turns`."""
        self._round += 1 / len(candidates.ranks)
        turns = max(rank.turns, self._round - MAX_TURNS_OWED) + 1
        rank.turns = min(turns, self._round + MAX_TURNS_AHEAD)


class RoundRobin(Policy):
    """Goes on from the name last picked, so the order survives any change to the candidates."""

    reads_load = False

    def __init__(self, settings: PolicySettings, random: Random) -> None:
        super().__init__(settings, random)
        # Requests that only some workers can take have a round of their own, or the others would
        # always start again behind those workers.
        self._last: dict[Hashable, str] = {}

    def pick(self, candidates: RankSet, prompt: Prompt, now: float) -> Rank:
        ranks, last = candidates.ranks, self._last.get(candidates.scope, "")
        return ranks[bisect_right(ranks, last, key=BY_NAME) % len(ranks)]

    def booked(
        self, candidates: RankSet, rank: Rank, prompt: Prompt, hit: int, replicas: int
    ) -> None:
        if len(self._last) > MAX_SCOPES:
            self._last.clear()
        self._last[candidates.scope] = rank.name


class RandomChoice(Policy):
    reads_load = False

    def pick(self, candidates: RankSet, prompt: Prompt, now: float) -> Rank:
        return self._random.choice(candidates.ranks)


class LoadBalancing(Policy):
    def __init__(self, settings: PolicySettings, random: Random) -> None:
        super().__init__(settings, random)
        self.reads_prompt = self.reads_cache or settings.use_tokens
        load = "active_tokens" if settings.use_tokens else "active_requests"
        self._load = attrgetter(load, "turns")

    def pick(self, candidates: RankSet, prompt: Prompt, now: float) -> Rank:
        return min(candidates.ranks, key=self._load)


class PowerOfTwo(LoadBalancing):
    def pick(self, candidates: RankSet, prompt: Prompt, now: float) -> Rank:
        return min(self._random.sample(candidates.ranks, min(2, len(candidates))), key=self._load)


class KvCacheAware(LoadBalancing):
    """TensorRT-LLM's rule: the highest cache match, less a charge for each active request."""

    reads_cache = True

    def pick(self, candidates: RankSet, prompt: Prompt, now: float) -> Rank:
        least_loaded = min(candidates.ranks, key=attrgetter("active_requests"))
        shortlist = [*candidates.shortlist(prompt), least_loaded]
        if self.settings.load_cap is not None:
            cap = self.settings.load_cap * self.settings.max_batch_size
            shortlist = [rank for rank in shortlist if rank.active_requests < cap] or shortlist
        return min(shortlist, key=lambda rank: (-self._score(rank, prompt), rank.turns))

    def _score(self, rank: Rank, prompt: Prompt) -> float:
        block_tokens = rank.cache.block_tokens
        matched = rank.cache.likely_hit(prompt) / block_tokens
        if self.settings.load_weight is not None:
            return matched - self.settings.load_weight * rank.active_requests
        prompt_blocks = max(1, -(-prompt.tokens // block_tokens))
        return matched / prompt_blocks - rank.active_requests / self.settings.max_batch_size


class CacheAware(LoadBalancing):
    """SGLang's rule: balance if loads are far apart, else a good match, else the emptiest cache."""

    reads_cache = True

    def pick(self, candidates: RankSet, prompt: Prompt, now: float) -> Rank:
        loads = [rank.active_requests for rank in candidates]
        most, least = max(loads), min(loads)
        if (
            most - least > self.settings.balance_abs_threshold
            and most > least * self.settings.balance_rel_threshold
        ):
            return super().pick(candidates, prompt, now)
        hits = {rank: rank.cache.likely_hit(prompt) for rank in candidates.shortlist(prompt)}
        best = min(hits, key=lambda rank: (-hits[rank], rank.active_requests, rank.turns))
        if hits[best] > self.settings.cache_threshold * prompt.tokens:
            return best
        return min(hits, key=lambda rank: (_blocks_held(rank), rank.turns))


def _blocks_held(rank: Rank) -> int:
    return rank.cache.stored_blocks + rank.cache.unconfirmed_blocks
