"""Which workers to remove: those whose loss costs least in load and cache."""

from collections.abc import Collection, Iterable, Mapping

from controlplane.overview.overview import WorkerRow
from controlplane.workers import Role, Worker

# A token of a running request is certain to be waited for or computed again. A cached one is
# missed only if it is asked for again, and most of a full cache never is.
CACHED_TOKEN_WORTH = 0.1


def choose(
    count: int,
    candidates: Iterable[Worker],
    serving: Collection[Worker],
    loads: Mapping[str, WorkerRow],
) -> list[Worker]:
    """At most `count` of the candidates. `serving` has the cluster's workers of every role."""
    remaining = {worker.id: worker for worker in serving}
    chosen: list[Worker] = []
    for worker in sorted(candidates, key=lambda worker: _cost(loads.get(worker.id))):
        if len(chosen) < count and not _is_needed(worker, remaining.values()):
            chosen.append(remaining.pop(worker.id))
    return chosen


def _cost(load: WorkerRow | None) -> tuple[bool, float, int]:
    """A worker that the proxies avoid as faulty goes first, and one of unknown load goes last."""
    if load is None:
        return True, float("inf"), 0
    cached = CACHED_TOKEN_WORTH * (load.cached_tokens or 0)
    return load.breaker != "open", load.active_tokens + load.backlog_tokens + cached, load.requests


def _is_needed(worker: Worker, serving: Collection[Worker]) -> bool:
    """Whether it is the last of its role, the last with an adapter, or someone's last partner."""
    others = [other for other in serving if other.id != worker.id and other.serves(worker.model)]
    peers = [other for other in others if other.role_name == worker.role_name]
    if not peers or set(worker.adapters).difference(*(peer.adapters for peer in peers)):
        return True
    return any(
        _are_partners(other, worker) and not any(_are_partners(other, each) for each in others)
        for other in others
        if Role.AGGREGATED not in other.roles
    )


def _are_partners(one: Worker, other: Worker) -> bool:
    return one.complements(other) and one.pairs_with(other)
