"""Which of a model's ranks may take each leg of a request.

The first leg goes to a prefill rank or an aggregated one. A prefill rank qualifies only if it has
partners, which are the decode ranks that it can exchange KV blocks with. A rank of any role is all
three kinds at once, and so among its own partners.

What a request requires is binding on both legs. So `fit_for` first narrows the model down to the
workers that have the request's name and adapter, and room for its tokens. The result is a smaller
`ServingRanks`, to which all the same rules apply.

What a request would rather avoid is left out only while something else remains. In order of weight,
that is: workers that have failed it, pairs that have failed it, workers and then pairs with open
breakers, workers with other weights than its stream began on, and the workers that its failed
hand-offs point to.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from itertools import chain

from controlplane.capabilities import Engine
from controlplane.workers import Role, State, Worker
from proxy.routing import lengths
from proxy.routing.breakers import Breakers
from proxy.routing.errors import NotReady, Unservable
from proxy.routing.landmarks import PrefixIndex
from proxy.routing.ranks import Pairing, Rank, RankSet, TrackedWorker
from proxy.routing.requests import RoutingRequest
from proxy.routing.settings import MinimalInstances

MAX_NARROWED = 1024  # For each model, the combinations of name, adapter and length that are kept.


class ServingRanks:
    """The ranks of one model's serving workers. A change in membership makes a new one."""

    def __init__(
        self,
        model: str,
        workers: list[TrackedWorker],
        minimal: MinimalInstances,
        prefixes: PrefixIndex[Rank],
        scope: Hashable = None,
    ) -> None:
        """`scope` says what these workers have in common, if they are only some of the model's."""
        self._model = model
        self._prefixes = prefixes
        self._scope = scope
        self._minimal = minimal
        self.workers = [tracked for tracked in workers if tracked.worker.state is State.SERVING]
        by_role: dict[Role, list[Rank]] = {role: [] for role in Role}
        for tracked in self.workers:
            for role in tracked.worker.roles:
                by_role[role] += tracked.ranks[: tracked.rank_count]
        self.decode = self._partners(by_role)  # By the pairing of the prefill workers.
        self._decode_worker_counts = [_count_workers(each.ranks) for each in self.decode.values()]
        prefill = [rank for rank in by_role[Role.PREFILL] if rank.owner.pairing in self.decode]
        self.shortage = _shortage(by_role, prefill, minimal)
        self.disaggregated = self.shortage is None
        aggregated = by_role[Role.AGGREGATED]
        first_leg = dict.fromkeys(prefill + aggregated) if self.disaggregated else aggregated
        self.first_leg = self._as_set(list(first_leg))
        self.ranks = list(dict.fromkeys(chain(*by_role.values())))
        self._restricted: dict[tuple[frozenset[Engine] | None, bool], RankSet] = {}

        records = [tracked.worker for tracked in self.workers]
        self.engines = frozenset(worker.engine for worker in records)
        self._lengths = sorted(set(map(lengths.assumed, records)))
        self.lengths_differ = len(self._lengths) > 1
        listings = [{"", worker.model, *worker.aliases} for worker in records if worker.model]
        self._common_names = set.intersection(*listings) if listings else {""}
        self._narrowed: dict[Hashable, ServingRanks] = {}

    @property
    def unready_reason(self) -> str | None:
        if self.first_leg.ranks:
            return None
        return f"{f'model {self._model}' if self._model else 'the cluster'} has {self.shortage}"

    def longest_request(self, name: str, lora: str) -> int | None:
        """Of the workers that have this name and adapter."""
        if not self.lengths_differ:
            return self.workers[0].worker.max_model_len if self.workers else None
        able = (worker for worker, adapters in self._kinds if not lora or lora in adapters)
        return lengths.longest_request([worker for worker in able if worker.serves(name)])

    @cached_property
    def _kinds(self) -> list[tuple[Worker, frozenset[str]]]:
        """One of each kind of worker, since `/v1/models` may ask about thousands of adapters."""
        kinds = {}
        for tracked in self.workers:
            worker, adapters = tracked.worker, frozenset(tracked.worker.adapters)
            names = worker.model, worker.aliases, adapters
            kinds[worker.roles, tracked.pairing, worker.max_model_len, names] = worker, adapters
        return list(kinds.values())

    def fit_for(self, request: RoutingRequest) -> "ServingRanks":
        """Those that meet what the request requires. There may be none."""
        if request.name in self._common_names and not (request.lora or self.lengths_differ):
            return self
        serving = self.having(request.name, request.lora if request.lora_is_listed else "")
        if not serving.lengths_differ:
            return serving
        tier = bisect_left(serving._lengths, request.context_needed)
        return serving._with_room(tier, request.engines, request.aggregated_only)

    def having(self, name: str, lora: str) -> "ServingRanks":
        """Those that serve the model by this name, with this adapter. Either may be empty."""
        if (narrowed := self._narrowed.get((name, lora))) is None:
            able = [tracked for tracked in self.workers if _serves(tracked.worker, name, lora)]
            label = f"{name or self._model}:{lora}" if lora else name
            narrowed = self._narrow((name, lora), label, able)
        return narrowed

    def first_leg_candidates(
        self, request: RoutingRequest, breakers: Breakers, now: float
    ) -> RankSet:
        """The prefill and aggregated ranks that may take the request. Raises if there is none."""
        ranks = self.first_leg
        if not ranks.ranks:
            raise NotReady(self.unready_reason)
        if request.engines is not None or request.aggregated_only:
            ranks = self._restrict(request.engines, request.aggregated_only)
        if not (request.has_preferences or breakers.troubled):
            return ranks
        blocked, blocked_partners = breakers.blocked(now)
        ranks = ranks.without(request.avoid)
        if failed_partners := request.failed_partners:
            ranks = ranks.without(self._stranded(ranks, request.avoid, failed_partners))
            for prefill, partners in failed_partners.items():
                blocked_partners.setdefault(prefill, set()).update(partners)
        ranks = ranks.without(blocked)
        ranks = ranks.without(self._stranded(ranks, blocked | request.avoid, blocked_partners))
        return ranks.without(request.other_weights).without(request.suspects)

    def decode_candidates(
        self, prefill: Rank, request: RoutingRequest, breakers: Breakers, now: float
    ) -> RankSet | None:
        """The decode ranks that may take the request over from `prefill`, if it has partners."""
        if prefill.decodes and (request.aggregated_only or not prefill.owner.worker.any_role):
            return None
        ranks = self.decode.get(prefill.owner.pairing)
        if ranks is None or not (request.has_preferences or breakers.troubled):
            return ranks
        blocked, blocked_partners = breakers.blocked(now)
        prefill_id = prefill.owner.worker.id
        ranks = ranks.without(request.avoid).without(request.failed_partners.get(prefill_id, set()))
        ranks = ranks.without(blocked).without(blocked_partners.get(prefill_id, set()))
        return ranks.without(request.other_weights).without(request.suspects)

    def can_serve_without(self, request: RoutingRequest, worker_ids: set[str]) -> bool:
        """Whether every leg of the request could go to a worker other than these."""

        def others(ranks: RankSet) -> Iterator[Rank]:
            return (rank for rank in ranks if rank.owner.worker.id not in worker_ids)

        paired = {pairing for pairing, partners in self.decode.items() if any(others(partners))}
        return any(
            _suits(rank, request.engines, request.aggregated_only)
            and (rank.decodes or rank.owner.pairing in paired)
            for rank in others(self.first_leg)
        )

    def _partners(self, by_role: dict[Role, list[Rank]]) -> dict[Pairing, RankSet]:
        samples = {rank.owner.pairing: rank.owner.worker for rank in by_role[Role.PREFILL]}
        partners = {
            pairing: [rank for rank in by_role[Role.DECODE] if sample.pairs_with(rank.owner.worker)]
            for pairing, sample in samples.items()
        }
        return {pairing: self._as_set(ranks) for pairing, ranks in partners.items() if ranks}

    def _with_room(
        self, tier: int, engines: frozenset[Engine] | None, aggregated_only: bool
    ) -> "ServingRanks":
        """Those of at least the length that has this index, or else the longest."""
        key = tier, engines, aggregated_only
        if (narrowed := self._narrowed.get(key)) is None:
            needed = self._lengths[tier] if tier < len(self._lengths) else lengths.UNKNOWN + 1
            able = lengths.with_room(self._usable(engines, aggregated_only), needed)
            ids = {worker.id for worker in able}
            workers = [tracked for tracked in self.workers if tracked.worker.id in ids]
            narrowed = self._narrow(key, self._model, workers or self.workers)
        return narrowed

    def _usable(self, engines: frozenset[Engine] | None, aggregated_only: bool) -> list[Worker]:
        """The workers that could take some leg of such a request."""
        first = [rank for rank in self.first_leg if _suits(rank, engines, aggregated_only)]
        hand_off = (rank.owner for rank in first if Role.PREFILL in rank.owner.worker.roles)
        pairings = set() if aggregated_only else {owner.pairing for owner in hand_off}
        ranks = first + [rank for pairing in pairings for rank in self.decode[pairing]]
        return [owner.worker for owner in dict.fromkeys(rank.owner for rank in ranks)]

    def _narrow(self, key: Hashable, label: str, workers: list[TrackedWorker]) -> "ServingRanks":
        if len(self._narrowed) >= MAX_NARROWED:
            self._narrowed.clear()
        narrowed = self
        if len(workers) < len(self.workers):
            # The minimal numbers of workers are for the model as a whole.
            minimal = MinimalInstances() if self.disaggregated else self._minimal
            narrowed = ServingRanks(label, workers, minimal, self._prefixes, (self._scope, key))
        self._narrowed[key] = narrowed
        return narrowed

    def _stranded(
        self, ranks: RankSet, blocked: set[str], blocked_partners: Mapping[str, set[str]]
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
            and sound[rank.owner.pairing] <= blocked_partners.get(rank.owner.worker.id, set())
        }

    def _restrict(self, engines: frozenset[Engine] | None, aggregated_only: bool) -> RankSet:
        ranks = self._restricted.get((engines, aggregated_only))
        if ranks is None:
            allowed = [rank for rank in self.first_leg if _suits(rank, engines, aggregated_only)]
            ranks = self._restricted[engines, aggregated_only] = self._as_set(allowed)
        if not ranks.ranks:
            kind = ["aggregated"] * aggregated_only + [" or ".join(sorted(engines or ()))]
            raise Unservable(f"this route needs a worker that is {' '.join(kind).strip()}")
        return ranks

    def _as_set(self, ranks: list[Rank]) -> RankSet:
        return RankSet(ranks, self._prefixes, self._scope)


def _serves(worker: Worker, name: str, lora: str) -> bool:
    return worker.serves(name) and (not lora or lora in worker.adapters)


def _suits(rank: Rank, engines: frozenset[Engine] | None, aggregated_only: bool) -> bool:
    is_of_engine = engines is None or rank.owner.worker.engine in engines
    return is_of_engine and (rank.decodes or not aggregated_only)


def _count_workers(ranks: list[Rank]) -> int:
    return sum(rank.index == 0 for rank in ranks)


def _shortage(
    by_role: dict[Role, list[Rank]], paired: list[Rank], minimal: MinimalInstances
) -> str | None:
    """What keeps requests from being served disaggregated. It completes "The model has ..."."""
    if not any(by_role.values()):
        return "no worker in service"
    for role, needed in ((Role.PREFILL, minimal.context), (Role.DECODE, minimal.generation)):
        workers = _count_workers(by_role[role])
        if not workers:
            return f"no {role} worker"
        if workers < needed:
            return f"{workers} of the {needed} {role} workers that it needs"
    return None if paired else "no context and generation workers that can exchange KV blocks"
