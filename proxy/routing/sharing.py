"""Turns a router's state into load reports, and its peers' reports into state."""

from collections.abc import Iterable

from controlplane.feeds.cache import pack_keys, unpack_keys
from controlplane.feeds.load import Claim, LoadReport, Routed, WorkerLoad
from controlplane.workers import Worker
from proxy.routing.predictive import Quote
from proxy.routing.ranks import Member
from proxy.routing.request_queue import Waiter
from proxy.routing.router import Router

MAX_SNAPSHOT_HISTORY = 1 << 18  # Block keys: 2 MB for a new reader, in a few milliseconds.


def snapshot(router: Router) -> LoadReport:
    """Includes routing history, which a replica that starts late can learn nowhere else."""
    router.ledger.host_knows = False  # It may have ignored the news, while nobody was reading.
    report = _report(router, router.members.values())
    room = MAX_SNAPSHOT_HISTORY if router.settings.shared_load else 0
    for target in router.targets.values():
        if 0 < target.cache.unconfirmed_blocks <= room:
            keys = target.cache.unconfirmed()
            room -= len(keys)
            report.routed.append(Routed(target.member.worker.id, target.rank, pack_keys(keys)))
    return report


def delta(router: Router) -> LoadReport:
    """What has changed since the last delta."""
    ledger = router.ledger
    report = _report(router, ledger.changed)
    report.routed = [
        Routed(target.member.worker.id, target.rank, pack_keys(keys))
        for target, keys in ledger.routed
    ]
    ledger.forget_news()
    return report


def absorb(router: Router, replica: str, report: LoadReport) -> None:
    now = router.ledger.host.now()
    for worker_id, load in report.workers.items():
        _take_load(router, replica, worker_id, load)
    for worker_id in report.gone:
        if member := router.members.get(worker_id):
            for target in member.targets:
                target.drop_peer(replica, now)
    for routed in report.routed:
        if holder := router.targets.get(f"{routed.worker}@{routed.rank}"):
            holder.cache.credit(unpack_keys(routed.keys))
    _take_claims(router, replica, report.claims, now)
    router.wake()


def catch_up(router: Router, replica: str, known: LoadReport, workers: Iterable[Worker]) -> None:
    """A peer may have heard of a worker, and booked it, before we did."""
    for worker in workers:
        if load := known.workers.get(worker.id):
            _take_load(router, replica, worker.id, load)


def lapse(router: Router, replica: str) -> None:
    """Drop everything that a replica had booked."""
    now = router.ledger.host.now()
    for target in router.targets.values():
        target.drop_peer(replica, now)
    _take_claims(router, replica, [], now)
    router.wake()


def _report(router: Router, members: Iterable[Member]) -> LoadReport:
    report = LoadReport(router.revision)
    for member in members:
        if current := router.members.get(member.worker.id):
            ranks = [target.own_load() for target in current.targets]
            report.workers[current.worker.id] = WorkerLoad(current.held, current.progress, ranks)
        else:
            report.gone.append(member.worker.id)
    now = router.ledger.host.now()
    for model, service in router.services.items():
        if service.scheduler is not None:
            report.claims += [
                _claim(model, each, now) for each in service.scheduler.line.own_head()
            ]
    return report


def _claim(model: str, waiter: Waiter, now: float) -> Claim:
    quote = waiter.quote
    better = {
        target.name: tokens for target, tokens in quote.uncached.items() if tokens < quote.elsewhere
    }
    due_in, age = waiter.due - now, now - waiter.since
    return Claim(
        model, waiter.serial, due_in, age, waiter.home.name, better, quote.elsewhere, quote.tolled
    )


def _take_load(router: Router, replica: str, worker_id: str, load: WorkerLoad) -> None:
    if member := router.members.get(worker_id):
        for target, rank_load in zip(member.targets, load.ranks, strict=False):
            target.take_peer_load(replica, rank_load, router.ledger.host.now())


def _take_claims(router: Router, replica: str, claims: list[Claim], now: float) -> None:
    targets = router.targets
    for model, service in router.services.items():
        if service.scheduler is None:
            continue
        waiters = []
        for claim in claims:
            if claim.model == model and claim.home in targets:
                better = {targets[name]: n for name, n in claim.uncached.items() if name in targets}
                quote = Quote(better, claim.uncached_elsewhere, claim.tolled)
                due, since = now + claim.due_in, now - claim.age
                waiters.append(Waiter(claim.serial, due, since, targets[claim.home], quote))
        service.scheduler.line.take_peer_head(replica, waiters)
