"""Joins what the store holds with what each replica reports."""

from collections.abc import Iterable
from dataclasses import dataclass

import httpx
import msgspec

from controlplane.capabilities import Engine
from controlplane.overview import diagnosis
from controlplane.overview.goodput import GoodputRow, goodput_rows, legs_by_worker
from controlplane.overview.models import NameRow, name_rows
from controlplane.overview.reports import (
    STATE_PATH,
    ReplicaReport,
    Responses,
    WorkerReport,
    ask_all,
)
from controlplane.overview.usage import UsageRow, usage_rows
from controlplane.registry import names
from controlplane.registry.roster import Roster
from controlplane.store import StoreError
from controlplane.workers import ANY_ROLE, Replica, Role, State, Worker

# From best to worst. Where replicas disagree, the worst is shown.
_BREAKERS = ("closed", "half_open", "open")
_FEEDS = ("none", "live", "silent", "down")


class WorkerRow(msgspec.Struct, frozen=True, kw_only=True):
    """Loads are totals over the replicas that answered, and over the worker's ranks."""

    id: str
    url: str
    role: Role
    model: str
    engine: Engine
    state: State
    requests: int
    active_tokens: int
    backlog_tokens: int
    cached_tokens: int | None  # None unless a feed tells.
    cache_capacity: int | None
    feed: str
    breaker: str
    aliases: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    max_model_len: int | None = None
    any_role: bool = False  # Its `role` is then `aggregated`.
    recent_legs: dict[str, int] = {}  # Those of about the last minute: prefill, decode and whole.

    @property
    def role_name(self) -> str:
        return ANY_ROLE if self.any_role else self.role


class ProxyRow(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    url: str
    admin_url: str
    unready_reason: str | None
    requests: int | None  # None, like the next, if it did not answer.
    queued: int | None


class EvictionRow(msgspec.Struct, frozen=True, kw_only=True):
    worker: str
    reason: str
    time: float  # Seconds since 1970.


class Overview(msgspec.Struct, frozen=True, kw_only=True):
    version: int = 1
    ready: bool
    unready_reasons: list[str]
    warnings: list[str] = []
    write_error: str | None = None  # What the store said, while it takes no writes.
    monitor_url: str | None = None  # The leader's.
    workers: list[WorkerRow] = []
    proxies: list[ProxyRow] = []
    evictions: list[EvictionRow] = []
    names: list[NameRow] = []
    goodput: list[GoodputRow] = []
    usage: list[UsageRow] = []


async def gather(
    client: httpx.AsyncClient, roster: Roster, write_error: StoreError | None = None
) -> Overview:
    replicas = sorted(roster.replicas.values(), key=lambda replica: replica.id)
    responses = await ask_all(client, replicas, STATE_PATH, ReplicaReport)
    return summarize(roster, replicas, responses, write_error)


def summarize(
    roster: Roster,
    replicas: list[Replica],
    responses: Responses[ReplicaReport],
    write_error: StoreError | None,
) -> Overview:
    workers = sorted(roster.workers.values(), key=lambda w: (list(Role).index(w.role), w.url))
    proxies = [_proxy_row(replica, responses) for replica in replicas]
    faults = {proxy.id: proxy.unready_reason for proxy in proxies}
    evictions = (
        EvictionRow(worker=worker_id, reason=eviction.reason, time=eviction.time)
        for worker_id, eviction in roster.evictions.items()
    )
    named = [_as_proxies_name_it(worker, responses.given.values()) for worker in workers]
    recent = [report.recent for report in responses.given.values()]
    legs = legs_by_worker(recent)
    ready = None in faults.values()
    return Overview(
        ready=ready,
        unready_reasons=[] if ready else diagnosis.obstacles(roster, faults),
        warnings=list(
            diagnosis.warnings(roster, responses.given, faults if ready else {}, write_error)
        ),
        write_error=str(write_error) if write_error else None,
        monitor_url=roster.leader.url if roster.leader else None,
        workers=[_worker_row(w, responses.given.values(), dict(legs[w.id])) for w in workers],
        proxies=proxies,
        evictions=sorted(evictions, key=lambda eviction: -eviction.time),
        names=name_rows(named, names.stored_in(roster.store_copy.entries)),
        goodput=goodput_rows(recent),
        usage=usage_rows(each for report in responses.given.values() for each in report.usage),
    )


def _as_proxies_name_it(worker: Worker, reports: Iterable[ReplicaReport]) -> Worker:
    if worker.model:
        return worker
    views = (report.routing.workers.get(worker.id) for report in reports)
    return msgspec.structs.replace(
        worker, model=next((v.model for v in views if v and v.model), "")
    )


def _proxy_row(replica: Replica, responses: Responses[ReplicaReport]) -> ProxyRow:
    report = responses.given.get(replica.id)
    return ProxyRow(
        id=replica.id,
        url=replica.url,
        admin_url=replica.admin_url,
        unready_reason=report.unready_reason if report else responses.failures[replica.id],
        requests=report.requests if report else None,
        queued=report.routing.queued if report else None,
    )


@dataclass(frozen=True)
class _ReplicaView:
    """What one replica thinks of a worker."""

    worker: WorkerReport
    counts_peers: bool


def _worker_row(
    worker: Worker, reports: Iterable[ReplicaReport], legs: dict[str, int]
) -> WorkerRow:
    views = [
        _ReplicaView(report.routing.workers[worker.id], bool(report.routing.peers))
        for report in reports
        if worker.id in report.routing.workers
    ]
    seen = [view.worker for view in views]
    cached = (
        sum(rank.cached_blocks * rank.block_tokens for rank in one.ranks)
        for one in seen
        if one.feed == "live"
    )
    return WorkerRow(
        id=worker.id,
        url=worker.url,
        role=worker.role,
        model=worker.model,
        engine=worker.engine,
        state=worker.state,
        requests=sum(one.requests for one in seen),
        active_tokens=_load(views, "active_tokens"),
        backlog_tokens=_load(views, "backlog_tokens"),
        cached_tokens=max(cached, default=None),
        cache_capacity=worker.cache_tokens and worker.cache_tokens * worker.dp_ranks,
        feed=_worst({one.feed for one in seen}, _FEEDS),
        breaker=_worst({one.breaker for one in seen}, _BREAKERS),
        aliases=worker.aliases,
        adapters=worker.adapters,
        max_model_len=worker.max_model_len,
        any_role=worker.any_role,
        recent_legs=legs,
    )


def _load(views: list[_ReplicaView], field: str) -> int:
    """Replicas that share their load each report the total, and the others just their own."""
    shared = own = 0
    for view in views:
        tokens: int = sum(getattr(rank, field) for rank in view.worker.ranks)
        if view.counts_peers:
            shared = max(shared, tokens)
        else:
            own += tokens
    return shared + own


def _worst(states: set[str], order: tuple[str, ...]) -> str:
    return next((state for state in reversed(order) if state in states), order[0])
