"""Makes each model's sample from the replicas' running totals and the workers' records."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from statistics import median_high

from msgspec.structs import replace

from controlplane.feeds.demand import Demand, ModelDemand, RankCosts, Traffic
from controlplane.planning.planner import PoolSample, Sample
from controlplane.registry.records import Autoscaler
from controlplane.workers import State, Worker

Pools = dict[str, dict[str, list[Worker]]]  # The workers that serve, by model and role.


class Sampler:
    def __init__(self) -> None:
        self._earlier: Mapping[str, Demand] = {}  # By replica id, like the next.
        self._latest: Mapping[str, Demand] = {}
        self._seconds = 0.0  # Between the two.
        self._missing: str | None = None
        self._model_of: dict[str, str] = {}  # By worker id, as the proxies group the workers.

    def note(self, totals: Mapping[str, Demand], seconds: float, missing: str | None) -> None:
        """`missing` is a clause that says what could not be asked, if anything."""
        self._earlier, self._latest = self._latest, totals
        self._seconds, self._missing = seconds, missing
        if totals:
            self._model_of = {
                worker_id: model
                for demand in totals.values()
                for model, report in demand.models.items()
                for worker_id in report.workers
            }

    def pools(self, workers: Iterable[Worker]) -> Pools:
        pools: Pools = defaultdict(lambda: defaultdict(list))
        for worker in workers:
            if worker.state is State.SERVING:
                pools[self._model_of.get(worker.id, worker.model)][worker.role_name].append(worker)
        return dict(pools)

    def sample(self, model: str, pools: Pools, autoscalers: Collection[Autoscaler] = ()) -> Sample:
        reports = {id_: d.models[model] for id_, d in self._latest.items() if model in d.models}
        samples = {
            role: PoolSample(
                [_costs_of(worker, reports.values()) for worker in workers],
                _startup(workers, [a for a in autoscalers if (a.model, a.role) == (model, role)]),
            )
            for role, workers in pools.get(model, {}).items()
        }
        if not reports:
            return Sample(self._seconds, samples, None, self._missing or "it has no worker")
        # While a change of flags rolls out, the strictest targets count.
        chosen = min(
            reports.values(),
            key=lambda each: (not each.has_targets, bool(each.unready_reason), each.patience),
        )
        growths = [self._growth(replica_id, model, each) for replica_id, each in reports.items()]
        known, missing = [growth for growth in growths if growth is not None], self._missing
        if len(known) < len(growths):
            missing = missing or "a proxy has only just been asked for it"
        if chosen.has_targets and not all(each.has_targets for each in reports.values()):
            missing = missing or "a proxy has no targets, and so does not count it"
        if any(each.unready_reason for each in reports.values()):
            missing = missing or "a proxy cannot serve the model, and so does not count it"
        if not model and len(pools) > 1:
            missing = missing or "these workers name no model, and also serve the other models"
        demand = replace(chosen, traffic=_with_unmatched_repeats(sum(known, Traffic())))
        return Sample(self._seconds if known else 0.0, samples, demand, missing)

    def _growth(self, replica_id: str, model: str, report: ModelDemand) -> Traffic | None:
        if replica_id in self._earlier and (before := self._earlier[replica_id].models.get(model)):
            return report.traffic.since(before.traffic)
        return None


def _with_unmatched_repeats(traffic: Traffic) -> Traffic:
    """A first try that a tenant's rate limit refused was never counted, so its repeat must be."""
    unmatched = min(
        traffic.repeats - traffic.prefill_refusals - traffic.decode_refusals,
        traffic.sent - traffic.requests,
    )
    if unmatched <= 0:
        return traffic
    tokens = unmatched * traffic.sent_tokens / traffic.sent
    return traffic + Traffic(requests=unmatched, prompt_tokens=tokens)


def _costs_of(worker: Worker, reports: Iterable[ModelDemand]) -> list[RankCosts]:
    """Replicas share what they learn, so any that knows the worker will do."""

    def known(ranks: list[RankCosts]) -> int:
        return sum(bool(rank.step) + bool(rank.prefill) for rank in ranks)

    return max((report.workers.get(worker.id, []) for report in reports), key=known, default=[])


def _startup(workers: list[Worker], autoscalers: list[Autoscaler]) -> float | None:
    """An autoscaler also sees the time that a machine takes to come, which an agent cannot."""
    seconds = [each for autoscaler in autoscalers for each in autoscaler.startup_seconds]
    seconds = seconds or [w.startup_seconds for w in workers if w.startup_seconds is not None]
    return max(0.0, median_high(seconds)) if seconds else None
