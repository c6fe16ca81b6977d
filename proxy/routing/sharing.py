"""Turns a router's state into load reports, and other replicas' reports into its state.

A report has four parts: the replica's own load on each rank, the blocks of the prompts that it has
just routed, what it has charged tenants, and the requests at the head of its queues, which the feed
calls claims. Times are sent relative to the moment of the report, because replicas share no clock.
"""

from collections.abc import Collection, Iterable

from controlplane.feeds.cache import pack_keys
from controlplane.feeds.load import Charge, Claim, LoadReport, Routed, WorkerLoad
from controlplane.workers import Worker
from proxy.routing.predictive import UncachedTokens
from proxy.routing.ranks import Rank, TrackedWorker
from proxy.routing.request_queue import LaneName, QueuedRequest
from proxy.routing.requests import Tier
from proxy.routing.router import Router

MAX_SNAPSHOT_HISTORY = 1 << 18  # Block keys: 2 MB for a new reader, in a few milliseconds.
_TIERS = frozenset(Tier)  # A later release may have more.


def snapshot(router: Router) -> LoadReport:
    """The whole load, with the routing history, which a new replica can learn nowhere else."""
    # The runtime ignores changes while the feed has no reader, so it must be told of the next one.
    router.ledger.runtime_notified = False
    report = _report(router, router.workers.values(), whole=True)
    keys_left = MAX_SNAPSHOT_HISTORY if router.settings.shared_load else 0
    for rank in router.ranks.values():
        if rank.cache.unconfirmed_blocks < keys_left:
            keys, sessions = rank.cache.unconfirmed(), rank.cache.sessions()
            keys_left -= len(keys) + len(sessions)
            if keys or sessions:
                report.routed.append(_routed(rank, keys, sessions, in_order=False))
    return report


def delta(router: Router) -> LoadReport:
    """What has changed since the last delta."""
    ledger = router.ledger
    report = _report(router, ledger.changed, whole=False)
    report.routed = [
        _routed(rank, keys, [session] if session else (), in_order=True)
        for rank, keys, session in ledger.routed
    ]
    for model, model_router in router.models.items():
        unshared = model_router.queue.shares.unshared
        report.charges += [Charge(model, *key, *charge) for key, charge in unshared.items()]
        unshared.clear()
    ledger.clear_changes()
    return report


def apply_report(router: Router, replica: str, report: LoadReport) -> None:
    now = router.ledger.runtime.now()
    for worker_id, load in report.workers.items():
        _apply_load(router, replica, worker_id, load, now)
    for worker_id in report.gone:
        if tracked := router.workers.get(worker_id):
            for rank in tracked.ranks:
                rank.drop_peer(replica, now)
    for routed in report.routed:
        if (tracked := router.workers.get(routed.worker)) and 0 <= routed.rank < len(tracked.ranks):
            tracked.ranks[routed.rank].cache.credit_from_peer(routed)
    for charge in report.charges:
        for model in _our_names(router, charge.model):
            if (model_router := router.models.get(model)) and charge.tier in _TIERS:
                tier, shares = Tier(charge.tier), model_router.queue.shares
                shares.apply(tier, charge.tenant, charge.requests, charge.amount)
    _apply_claims(router, replica, report.claims, now)
    router.wake()


def catch_up(router: Router, replica: str, known: LoadReport, workers: Iterable[Worker]) -> None:
    """Count the load that a peer had reported on these workers before we heard of them."""
    for worker in workers:
        if load := known.workers.get(worker.id):
            _apply_load(router, replica, worker.id, load, router.ledger.runtime.now())


def drop_peer(router: Router, replica: str) -> None:
    """Stop counting everything that a replica had booked or queued."""
    now = router.ledger.runtime.now()
    for rank in router.ranks.values():
        rank.drop_peer(replica, now)
    _apply_claims(router, replica, [], now)
    router.wake()


def _routed(
    rank: Rank, keys: Collection[int], sessions: Collection[int], *, in_order: bool
) -> Routed:
    return Routed(rank.owner.worker.id, rank.index, pack_keys(keys), in_order, pack_keys(sessions))


def _report(router: Router, workers: Iterable[TrackedWorker], *, whole: bool) -> LoadReport:
    report = LoadReport(router.revision)
    for tracked in workers:
        if current := router.workers.get(tracked.worker.id):
            loads = [rank.own_load(whole=whole) for rank in current.ranks]
            load = WorkerLoad(current.bookings, current.progress, loads)
            report.workers[current.worker.id] = load
        else:
            report.gone.append(tracked.worker.id)
    now = router.ledger.runtime.now()
    for model, model_router in router.models.items():
        if model_router.queue:
            head = model_router.queue.own_head()
            report.claims += [_claim(model, queued, now) for queued in head]
    return report


def _claim(model: str, queued: QueuedRequest, now: float) -> Claim:
    uncached = queued.uncached
    better = {rank.name: n for rank, n in uncached.by_rank.items() if n < uncached.elsewhere}
    return Claim(
        model=model,
        serial=queued.serial,
        due_in=queued.due - now,
        age=now - queued.queued_at,
        home=queued.preferred.name,
        uncached=better,
        uncached_elsewhere=uncached.elsewhere,
        tolled=uncached.max_penalized,
        tokens=queued.tokens,
        tier=queued.lane.tier,
        tenant=queued.lane.tenant,
        is_new=queued.lane.is_new,
        is_too_long=queued.lane.is_too_long,
    )


def _apply_load(router: Router, replica: str, worker_id: str, load: WorkerLoad, now: float) -> None:
    if tracked := router.workers.get(worker_id):
        for rank, rank_load in zip(tracked.ranks, load.ranks, strict=False):
            rank.set_peer_load(replica, rank_load, now)


def _apply_claims(router: Router, replica: str, claims: list[Claim], now: float) -> None:
    ranks = router.ranks
    for model, model_router in router.models.items():
        if model_router.scheduler is None:
            continue
        head = []
        for claim in claims:
            is_ours = model in _our_names(router, claim.model)
            if is_ours and claim.home in ranks and claim.tier in _TIERS:
                better = {ranks[name]: n for name, n in claim.uncached.items() if name in ranks}
                uncached = UncachedTokens(better, claim.uncached_elsewhere, claim.tolled)
                due, queued_at = now + claim.due_in, now - claim.age
                queued = QueuedRequest(claim.serial, due, queued_at, ranks[claim.home], uncached)
                queued.lane = LaneName(
                    Tier(claim.tier), claim.tenant, claim.is_new, claim.is_too_long
                )
                queued.tokens = max(claim.tokens, claim.tolled)  # Release 0.1.0 gives no length.
                head.append(queued)
        model_router.queue.set_peer_head(replica, head)


def _our_names(router: Router, model: str) -> Iterable[str]:
    """Replicas may know a model by different ones of its names."""
    return router.catalog.models_by_name.get(model, (model,))
