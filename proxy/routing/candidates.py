"""Which of a model's ranks may take each leg of a request.

The first leg goes to a prefill rank or an aggregated one. A prefill rank qualifies only if it has
partners, which are the decode ranks with the same engine and pairing. What the request requires is
binding. The workers that it would like to avoid, and those with open breakers, are left out only
while some other worker remains.
"""

from collections import defaultdict
from collections.abc import Iterator

from controlplane.capabilities import Engine
from controlplane.workers import Role, State
from proxy.routing.breakers import Breakers
from proxy.routing.errors import NotReady, Unservable
from proxy.routing.prefix_index import PrefixIndex
from proxy.routing.ranks import Rank, RankSet, TrackedWorker
from proxy.routing.requests import RoutingRequest
from proxy.routing.settings import RoutingSettings

Pairing = tuple[Engine, str]  # Workers can exchange KV blocks only if theirs are equal.


def pairing_of(rank: Rank) -> Pairing:
    return rank.owner.worker.engine, rank.owner.worker.pairing


class ServingRanks:
    """The ranks of one model's serving workers. A change in membership makes a new one."""

    def __init__(
        self,
        model: str,
        workers: list[TrackedWorker],
        settings: RoutingSettings,
        prefixes: PrefixIndex[Rank],
    ) -> None:
        self._model = model
        self._prefixes = prefixes
        by_role: dict[Role, list[Rank]] = {role: [] for role in Role}
        for tracked in workers:
            if tracked.worker.state is State.SERVING:
                by_role[tracked.worker.role] += tracked.ranks[: tracked.rank_count]
        groups: dict[Pairing, list[Rank]] = defaultdict(list)
        for rank in by_role[Role.DECODE]:
            groups[pairing_of(rank)].append(rank)
        self.decode = {pairing: RankSet(group, prefixes) for pairing, group in groups.items()}
        self._decode_worker_counts = [_count_workers(group) for group in groups.values()]
        prefill = [rank for rank in by_role[Role.PREFILL] if pairing_of(rank) in groups]
        self.shortage = _shortage(by_role, prefill, settings)
        self.disaggregated = self.shortage is None
        aggregated = by_role[Role.AGGREGATED]
        first_leg = prefill + aggregated if self.disaggregated else aggregated
        self.first_leg = RankSet(first_leg, prefixes)
        self._restricted: dict[tuple[frozenset[Engine] | None, bool], RankSet] = {}

    @property
    def unready_reason(self) -> str | None:
        if self.first_leg.ranks:
            return None
        return f"{f'model {self._model}' if self._model else 'the cluster'} has {self.shortage}"

    def first_leg_candidates(
        self, request: RoutingRequest, breakers: Breakers, now: float
    ) -> RankSet:
        """The prefill and aggregated ranks that may take the request. Raises if there is none."""
        ranks = self.first_leg
        if not ranks.ranks:
            raise NotReady(self.unready_reason)
        if request.engines is not None or request.aggregated_only:
            ranks = self._restrict(request.engines, request.aggregated_only)
        if not request.avoid and not breakers.troubled:
            return ranks
        blocked, blocked_partners = breakers.blocked(now)
        ranks = ranks.without(request.avoid).without(blocked)
        return ranks.without(self._stranded(ranks, blocked | request.avoid, blocked_partners))

    def decode_candidates(
        self, prefill: Rank, request: RoutingRequest, breakers: Breakers, now: float
    ) -> RankSet | None:
        """The decode ranks that may take the request over from `prefill`, if it has partners."""
        ranks = self.decode.get(pairing_of(prefill))
        if ranks is None or (not request.avoid and not breakers.troubled):
            return ranks
        blocked, blocked_partners = breakers.blocked(now)
        unreachable = blocked_partners.get(prefill.owner.worker.id, set())
        return ranks.without(request.avoid).without(blocked).without(unreachable)

    def can_serve_without(self, request: RoutingRequest, worker_ids: set[str]) -> bool:
        """Whether every leg of the request could go to a worker other than these."""

        def others(ranks: RankSet) -> Iterator[Rank]:
            return (rank for rank in ranks if rank.owner.worker.id not in worker_ids)

        paired = {pairing for pairing, partners in self.decode.items() if any(others(partners))}
        return any(
            _suits(rank, request.engines, request.aggregated_only)
            and (rank.decodes or pairing_of(rank) in paired)
            for rank in others(self.first_leg)
        )

    def _stranded(
        self, ranks: RankSet, blocked: set[str], blocked_partners: dict[str, set[str]]
    ) -> set[str]:
        """The ids of the prefill workers whose partners are all blocked."""
        most_blocked = len(blocked) + max(map(len, blocked_partners.values()), default=0)
        if all(workers > most_blocked for workers in self._decode_worker_counts):
            return set()
        sound = {
            pairing: {rank.owner.worker.id for rank in partners} - blocked
            for pairing, partners in self.decode.items()
        }
        return {
            rank.owner.worker.id
            for rank in ranks
            if not rank.decodes
            and sound[pairing_of(rank)] <= blocked_partners.get(rank.owner.worker.id, set())
        }

    def _restrict(self, engines: frozenset[Engine] | None, aggregated_only: bool) -> RankSet:
        ranks = self._restricted.get((engines, aggregated_only))
        if ranks is None:
            allowed = (rank for rank in self.first_leg if _suits(rank, engines, aggregated_only))
            ranks = self._restricted[engines, aggregated_only] = RankSet(allowed, self._prefixes)
        if not ranks.ranks:
            kind = ["aggregated"] * aggregated_only + [" or ".join(sorted(engines or ()))]
            raise Unservable(f"this route needs a worker that is {' '.join(kind).strip()}")
        return ranks


def _suits(rank: Rank, engines: frozenset[Engine] | None, aggregated_only: bool) -> bool:
    is_of_engine = engines is None or rank.owner.worker.engine in engines
    return is_of_engine and (rank.decodes or not aggregated_only)


def _count_workers(ranks: list[Rank]) -> int:
    return sum(rank.index == 0 for rank in ranks)


def _shortage(
    by_role: dict[Role, list[Rank]], paired: list[Rank], settings: RoutingSettings
) -> str | None:
    """What keeps requests from being served disaggregated. It completes "The model has ..."."""
    if not any(by_role.values()):
        return "no worker in service"
    minimal = settings.minimal_instances
    for role, needed in ((Role.PREFILL, minimal.context), (Role.DECODE, minimal.generation)):
        workers = _count_workers(by_role[role])
        if not workers:
            return f"no {role} worker"
        if workers < needed:
            return f"{workers} of the {needed} {role} workers that it needs"
    return None if paired else "no context and generation workers that can exchange KV blocks"
