"""One monitor: what it does always, and what it does while it leads.

Every monitor follows the membership and the proxies' load, stands for election, and writes back
what a wipe of the store took. The leader also deletes stale keys, reads the KV events of workers
that have no agent, and plans the cluster's size. Each of these jobs is a loop of its own.

The leader is in charge of health checks and evictions. Where no monitor can lead, because the store
refuses writes or all of them are isolated from the workers, each of them is in charge, so that dead
workers are still evicted.
"""

import asyncio
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from controlplane.feeds.activity import Activity
from controlplane.feeds.cache import CACHE_FEED_PATH
from controlplane.feeds.load import ClusterLoad
from controlplane.health.rules import Timing
from controlplane.health.witness import Witnesses
from controlplane.monitor import upkeep
from controlplane.monitor.caches import CacheReaders
from controlplane.monitor.election import Election
from controlplane.monitor.evictions import Evictor
from controlplane.monitor.health_checks import HealthChecker
from controlplane.monitor.history import History
from controlplane.monitor.metrics import MonitorMetrics
from controlplane.monitor.planning import Planning
from controlplane.monitor.reachability import Reachability, TroubleReporter
from controlplane.net.urls import authority, base_url, host_and_port
from controlplane.planning.plan import PLAN_PATH
from controlplane.registry.membership import Membership
from controlplane.registry.names import NameKeeper
from controlplane.registry.records import Leader
from controlplane.registry.roster import is_read_by_leader
from controlplane.registry.view import Update
from controlplane.store import Store, StoreRefusal, keys
from controlplane.store.recovery import keep_trying
from controlplane.tasks import ChangeSignal, Coro, TaskPerKey, alongside
from controlplane.tenancy.ledger import LedgerKeeper
from controlplane.workers import Replica, Worker

# Each review walks the whole roster, so a burst of changes shares one.
_REVIEW_SPACING = 0.1
_UPKEEP_PERIOD = 60.0  # Notices grow old without any change to tell of it.


@dataclass(frozen=True, kw_only=True)
class MonitorSettings:
    secret: str | None = field(default=None, repr=False)
    worker_api_key: str | None = field(default=None, repr=False)
    cluster_name: str | None = None
    timing: Timing = field(default_factory=Timing)
    # Outlasts an etcd election. It is also how long a dead leader goes unreplaced.
    lease_ttl: int = 5


class Monitor:
    """Runs on its own, or inside a proxy. `url` is where the cluster reaches `routes`."""

    def __init__(self, store: Store, url: str, settings: MonitorSettings) -> None:
        self._store = store
        self._url = url
        self.settings = settings
        self._changes = ChangeSignal()
        self._activity = Activity()
        self._tenancy = LedgerKeeper(store)
        self.membership = Membership(
            store,
            self._note,
            cluster_name=settings.cluster_name,
            worker_api_key=settings.worker_api_key,
            writes_under=keys.WRITTEN,
            on_writability=self._changes.notify,
            on_changes=self._tenancy.apply,
        )
        self._roster = self.membership.roster
        self._names = NameKeeper(store, self._roster.store_copy.entries)
        self.reachability = Reachability(self._roster.workers, self._note_reachability)
        self._witnesses = Witnesses(settings.secret, self._possible_witnesses)
        self._caches = CacheReaders(self._activity, settings.worker_api_key)
        self.load = ClusterLoad(settings.secret, self._activity.note)
        self.history = History()
        candidate = Leader(id=secrets.token_hex(8), url=url)
        self.election = Election(store, candidate, settings.lease_ttl)
        self._evictor = Evictor(store, self.election, self._roster)
        self._trouble_reporter = TroubleReporter(store, self._roster, candidate, settings.lease_ttl)
        self.planning = Planning(self.membership, self.election, settings.secret)
        self.metrics = MonitorMetrics(
            self.membership,
            self.election,
            self.history,
            self.load,
            self._caches,
            self.reachability,
            self.planning,
        )
        self.routes = [
            Route(CACHE_FEED_PATH + "/{worker_id:path}", self._caches.feed),
            Route("/events", self._events),
            Route(PLAN_PATH, self.planning.route),
            Route("/agents", self._agents),
        ]

    async def run(self) -> NoReturn:
        async with self.load, alongside(self.membership.run()):
            await self.membership.synced.wait()
            async with alongside(
                self._witnesses.run(),
                self._names.run(),
                self._tenancy.run(),
                self._trouble_reporter.run(),
                self._check_health(),
                self._repeat_on_change(self._restore_after_wipe),
                self._repeat_on_change(self._evictor.write_owed_notices),
                self._repeat_on_change(lambda: self._trouble_reporter.post(self.reachability)),
            ):
                await self.election.run(self._lead)

    async def _restore_after_wipe(self) -> None:
        if self._roster.store_copy.lost:  # No worker may be back before the manifest is.
            await self._tenancy.repair()
        await upkeep.restore_after_wipe(self._store, self._roster)

    async def _check_health(self) -> NoReturn:
        async with asyncio.TaskGroup() as group:
            checker = HealthChecker(
                group,
                self._evictor,
                self._activity,
                self._witnesses,
                self.reachability,
                self.settings.timing,
                self.settings.worker_api_key,
            )

            async def review() -> None:
                checker.review(in_charge=self._is_in_charge())
                self._activity.forget_all_but(self._roster.workers.keys())

            await self._changes.run_on_change(review, spacing=_REVIEW_SPACING)

    async def _lead(self) -> NoReturn:
        self._changes.notify()
        try:
            async with asyncio.TaskGroup() as group:
                readers = TaskPerKey(group, self._caches.read)

                async def review() -> None:
                    present = _to_read(self._roster.workers.values())
                    readers.match(present)
                    evicted = _to_read(self._roster.restorable.values())
                    self._caches.forget_all_but(present | evicted)

                group.create_task(self.planning.run())
                group.create_task(
                    self._repeat_on_change(
                        lambda: upkeep.delete_stale_keys(self.election, self._roster)
                    )
                )
                await self._changes.run_on_change(review, spacing=_REVIEW_SPACING)
        finally:
            self._caches.forget_all_but(set())
            self._changes.notify()

    def _is_in_charge(self) -> bool:
        barred = self.reachability.isolated or isinstance(self.membership.write_error, StoreRefusal)
        return self.election.leading or (barred and self._roster.leader is None)

    def _possible_witnesses(self) -> list[Replica]:
        """The proxies other than our own process, and if possible only those we hear from."""
        others = [r for r in self._roster.replicas.values() if r.admin_url != self._url]
        return [replica for replica in others if replica.id in self.load.reports] or others

    def _note_reachability(self) -> None:
        self.election.stand_aside(self.reachability.isolated)
        self._changes.notify()

    async def _repeat_on_change(self, chore: Callable[[], Coro]) -> NoReturn:
        await self._changes.run_on_change(
            lambda: keep_trying("keep the registry in order", chore),
            spacing=_REVIEW_SPACING,
            period=_UPKEEP_PERIOD,
        )

    def _note(self, update: Update) -> None:
        self.history.note(update, self._roster)
        self._names.apply(update)
        if update.replicas is not None:
            self.load.follow(update.replicas)
        self._changes.notify()

    async def _agents(self, _: Request) -> Response:
        """For Prometheus's HTTP service discovery, which keeps its last list after an error."""
        if not self.membership.synced.is_set():
            return Response("The registry has not been listed yet.", 503)
        agents = set()
        for worker in self._roster.workers.values():
            with suppress(ValueError):  # It has no agent, or its record gives no usable address.
                agents.add(authority(*host_and_port(base_url(worker.agent_url or ""))))
        body = msgspec.json.encode([{"targets": sorted(agents)}])
        return Response(body, media_type="application/json")

    async def _events(self, _: Request) -> Response:
        body = msgspec.json.encode({"events": list(self.history.events)})
        return Response(body, media_type="application/json")


def _to_read(workers: Iterable[Worker]) -> set[tuple[str, str]]:
    return {(worker.id, worker.url) for worker in workers if is_read_by_leader(worker)}
