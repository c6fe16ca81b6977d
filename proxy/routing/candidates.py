"""The router sets of one model: which workers can start a request, and who can finish it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from random import Random

from controlplane.capabilities import Engine
from controlplane.workers import Role, State
from proxy.routing import policies
from proxy.routing.breakers import Breakers
from proxy.routing.errors import NotReady, Unservable
from proxy.routing.policies import Policy
from proxy.routing.predictive import Predictive, PredictiveGeneration
from proxy.routing.prefix_index import Directory
from proxy.routing.ranks import Member, Pool, Target
from proxy.routing.requests import RoutingRequest
from proxy.routing.settings import PolicyName, PolicySettings, RoutingSettings

Pairing = tuple[Engine, str]

# Their generation workers also serve a request that comes with no hand-off.
LOCAL_PREFILL_ENGINES = frozenset({Engine.TRTLLM, Engine.VLLM})

_POLICIES: dict[PolicyName, type[Policy]] = {
    PolicyName.PREDICTIVE: Predictive,
    PolicyName.KV_CACHE_AWARE: policies.KvCacheAware,
    PolicyName.CACHE_AWARE: policies.CacheAware,
    PolicyName.LOAD_BALANCING: policies.LoadBalancing,
    PolicyName.POWER_OF_TWO: policies.PowerOfTwo,
    PolicyName.ROUND_ROBIN: policies.RoundRobin,
    PolicyName.RANDOM: policies.Uniform,
}


def any_policy(settings: RoutingSettings, trait: Callable[[Policy], bool]) -> bool:
    return any(trait(make_policy(settings.of_role(role), role, Random())) for role in Role)


def make_policy(settings: PolicySettings, role: Role, random: Random) -> Policy:
    if settings.name is PolicyName.PREDICTIVE and role is Role.DECODE:
        return PredictiveGeneration(settings, random)
    return _POLICIES[settings.name](settings, random)


def pairing_of(target: Target) -> Pairing:
    return target.member.worker.engine, target.member.worker.pairing


class RouterSets:
    """One model's serving workers at one moment. A change in membership makes a new one."""

    def __init__(
        self,
        model: str,
        members: list[Member],
        settings: RoutingSettings,
        directory: Directory[Target],
    ) -> None:
        self._model = model
        self._directory = directory
        by_role: dict[Role, list[Target]] = {role: [] for role in Role}
        for member in members:
            if member.worker.state is State.SERVING:
                by_role[member.worker.role] += member.targets[: member.ranks]
        groups: dict[Pairing, list[Target]] = defaultdict(list)
        for target in by_role[Role.DECODE]:
            groups[pairing_of(target)].append(target)
        self.generation = {pairing: Pool(group, directory) for pairing, group in groups.items()}
        self._partner_counts = [_workers(group) for group in groups.values()]
        context = [target for target in by_role[Role.PREFILL] if pairing_of(target) in groups]
        self.shortage = _shortage(by_role, context, settings)
        self.disaggregated = self.shortage is None
        aggregated = by_role[Role.AGGREGATED]
        self.first = Pool(context + aggregated if self.disaggregated else aggregated, directory)
        self._restricted: dict[tuple[frozenset[Engine] | None, bool], Pool] = {}

    @property
    def unready_reason(self) -> str | None:
        if self.first.targets:
            return None
        return f"{f'model {self._model}' if self._model else 'the cluster'} has {self.shortage}"

    def starters(self, ask: RoutingRequest, breakers: Breakers, now: float) -> Pool:
        """The context and aggregated targets that may take `ask`. Never empty."""
        pool = self.first
        if not pool.targets:
            raise NotReady(self.unready_reason)
        if ask.engines is not None or ask.aggregated_only:
            pool = self._restrict(ask.engines, ask.aggregated_only)
        if not ask.avoid and not breakers.troubled:
            return pool
        barred, barred_partners = breakers.barred(now)
        pool = pool.without(ask.avoid).without(barred)
        return pool.without(self._stranded(pool, barred | ask.avoid, barred_partners))

    def partners(
        self, context: Target, ask: RoutingRequest, breakers: Breakers, now: float
    ) -> Pool | None:
        pool = self.generation.get(pairing_of(context))
        if pool is None or (not ask.avoid and not breakers.troubled):
            return pool
        barred, barred_partners = breakers.barred(now)
        unreachable = barred_partners.get(context.member.worker.id, set())
        return pool.without(ask.avoid).without(barred).without(unreachable)

    def can_serve_without(self, ask: RoutingRequest, worker_ids: set[str]) -> bool:
        """Whether every leg of `ask` could go to some other worker."""

        def others(pool: Pool) -> Iterator[Target]:
            return (target for target in pool if target.member.worker.id not in worker_ids)

        paired = {pairing for pairing, partners in self.generation.items() if any(others(partners))}
        return any(
            _suits(target, ask.engines, ask.aggregated_only)
            and (target.decodes or pairing_of(target) in paired)
            for target in others(self.first)
        )

    def _stranded(self, pool: Pool, barred: set[str], by_context: dict[str, set[str]]) -> set[str]:
        """Context workers with no sound partner left."""
        worst = len(barred) + max(map(len, by_context.values()), default=0)
        if all(workers > worst for workers in self._partner_counts):
            return set()
        sound = {
            pairing: {target.member.worker.id for target in partners} - barred
            for pairing, partners in self.generation.items()
        }
        return {
            target.member.worker.id
            for target in pool
            if not target.decodes
            and sound[pairing_of(target)] <= by_context.get(target.member.worker.id, set())
        }

    def _restrict(self, engines: frozenset[Engine] | None, aggregated_only: bool) -> Pool:
        pool = self._restricted.get((engines, aggregated_only))
        if pool is None:
            allowed = (target for target in self.first if _suits(target, engines, aggregated_only))
            pool = self._restricted[engines, aggregated_only] = Pool(allowed, self._directory)
        if not pool.targets:
            kind = ["aggregated"] * aggregated_only + [" or ".join(sorted(engines or ()))]
            raise Unservable(f"this route needs a worker that is {' '.join(kind).strip()}")
        return pool


def _suits(target: Target, engines: frozenset[Engine] | None, aggregated_only: bool) -> bool:
    is_of_engine = engines is None or target.member.worker.engine in engines
    return is_of_engine and (target.decodes or not aggregated_only)


def _workers(targets: list[Target]) -> int:
    return sum(target.rank == 0 for target in targets)


def _shortage(
    by_role: dict[Role, list[Target]], paired: list[Target], settings: RoutingSettings
) -> str | None:
    """What keeps requests from being served disaggregated, if anything does."""
    if not any(by_role.values()):
        return "no worker in service"
    minimal = settings.minimal_instances
    for role, needed in ((Role.PREFILL, minimal.context), (Role.DECODE, minimal.generation)):
        workers = _workers(by_role[role])
        if not workers:
            return f"no {role} worker"
        if workers < needed:
            return f"{workers} of the {needed} {role} workers that it needs"
    return None if paired else "no context and generation workers that can exchange KV blocks"
