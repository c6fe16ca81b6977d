"""The classic policies: each picks a target at once, by a rule that users know from elsewhere."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from operator import attrgetter
from random import Random

from proxy.routing.ranks import BY_NAME, Pool, Target
from proxy.routing.requests import Prompt
from proxy.routing.settings import PolicySettings

# In rounds, each as many picks as the pool has targets.
MAX_TURNS_OWED = 2.0  # A newcomer gets its share from now on, and no flood to make up for the past.
MAX_TURNS_AHEAD = 32.0


class Policy(ABC):
    reads_prompt = False  # Whether it needs more than a guess at the prompt's length.
    reads_cache = False
    reads_load = True
    binds_late = False

    def __init__(self, settings: PolicySettings, random: Random) -> None:
        self.settings = settings
        self._random = random
        self._round = MAX_TURNS_OWED

    @abstractmethod
    def pick(self, pool: Pool, prompt: Prompt, now: float) -> Target:
        """The best target of a pool that is not empty. Nothing is booked by asking."""

    def booked(self, pool: Pool, target: Target, prompt: Prompt, hit: int, replicas: int) -> None:
        """Keep the rota that breaks ties: the target with the lowest `turn` has had least."""
        self._round += 1 / len(pool.targets)
        turn = max(target.turn, self._round - MAX_TURNS_OWED) + 1
        target.turn = min(turn, self._round + MAX_TURNS_AHEAD)


class RoundRobin(Policy):
    """Goes on from the name last picked, so the order survives any change to the pool."""

    reads_load = False
    _last = ""

    def pick(self, pool: Pool, prompt: Prompt, now: float) -> Target:
        return pool.targets[bisect_right(pool.targets, self._last, key=BY_NAME) % len(pool.targets)]

    def booked(self, pool: Pool, target: Target, prompt: Prompt, hit: int, replicas: int) -> None:
        self._last = target.name


class Uniform(Policy):
    reads_load = False

    def pick(self, pool: Pool, prompt: Prompt, now: float) -> Target:
        return self._random.choice(pool.targets)


class LoadBalancing(Policy):
    def __init__(self, settings: PolicySettings, random: Random) -> None:
        super().__init__(settings, random)
        self.reads_prompt = self.reads_cache or settings.use_tokens
        self._load = attrgetter("tokens" if settings.use_tokens else "active", "turn")

    def pick(self, pool: Pool, prompt: Prompt, now: float) -> Target:
        return min(pool.targets, key=self._load)


class PowerOfTwo(LoadBalancing):
    def pick(self, pool: Pool, prompt: Prompt, now: float) -> Target:
        return min(self._random.sample(pool.targets, min(2, len(pool))), key=self._load)


class KvCacheAware(LoadBalancing):
    """TensorRT-LLM's rule: the match, less a charge for each active request."""

    reads_cache = True

    def pick(self, pool: Pool, prompt: Prompt, now: float) -> Target:
        contenders = [*pool.contenders(prompt), min(pool.targets, key=attrgetter("active"))]
        if self.settings.load_cap is not None:
            cap = self.settings.load_cap * self.settings.max_batch_size
            contenders = [target for target in contenders if target.active < cap] or contenders
        return min(contenders, key=lambda target: (-self._score(target, prompt), target.turn))

    def _score(self, target: Target, prompt: Prompt) -> float:
        block_tokens = target.cache.block_tokens
        matched = target.cache.hit(prompt) // block_tokens
        if self.settings.load_weight is not None:
            return matched - self.settings.load_weight * target.active
        padded = max(1, -(-prompt.tokens // block_tokens))
        return matched / padded - target.active / self.settings.max_batch_size


class CacheAware(LoadBalancing):
    """SGLang's rule: balance when loads are far apart, else a good match, else the emptiest."""

    reads_cache = True

    def pick(self, pool: Pool, prompt: Prompt, now: float) -> Target:
        loads = [target.active for target in pool]
        most, least = max(loads), min(loads)
        if (
            most - least > self.settings.balance_abs_threshold
            and most > least * self.settings.balance_rel_threshold
        ):
            return super().pick(pool, prompt, now)
        hits = {target: target.cache.hit(prompt) for target in pool.contenders(prompt)}
        best = min(hits, key=lambda target: (-hits[target], target.active, target.turn))
        if hits[best] > self.settings.cache_threshold * prompt.tokens:
            return best
        return min(hits, key=lambda target: (_blocks_held(target), target.turn))


def _blocks_held(target: Target) -> int:
    return target.cache.stored_blocks + target.cache.unconfirmed_blocks
