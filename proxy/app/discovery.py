"""How a replica learns who is in the cluster, and what it does in place of other processes."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import httpx
from msgspec.structs import replace
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.routing import BaseRoute, Route

from controlplane.dashboard import Dashboard
from controlplane.health.witness import Witness
from controlplane.monitor import Monitor, MonitorSettings
from controlplane.registry.membership import Membership
from controlplane.registry.names import NameKeeper
from controlplane.registry.registration import announce
from controlplane.registry.view import Update
from controlplane.store import (
    BuiltinSettings,
    EtcdSettings,
    Store,
    StoreRefusal,
    keys,
    stock_routes,
)
from controlplane.store.memory import MemoryStore
from controlplane.store.remote import store_app
from controlplane.store.write_check import writes_failing_metric
from controlplane.tasks import alongside
from controlplane.tenancy.ledger import LedgerKeeper
from controlplane.workers import Replica
from proxy.app.settings import ProxySettings
from proxy.app.static import StaticWorkers
from proxy.compat.naming import ModelNamer
from proxy.compat.signatures import only_signed
from proxy.compat.storage import relayed_routes
from proxy.tenants.directory import Directory

_JOIN_POLL_SECONDS = 0.01  # Only in the first moments, before the replica listens.
# Running processes try a lost etcd every second, and first write back that there are keys.
RESTORE_GRACE_SECONDS = 2.0


class Discovery:
    """Updates flow from the membership through the signature check and naming to `on_update`."""

    def __init__(
        self,
        settings: ProxySettings,
        store: Store,
        replica: Replica,
        to_workers: httpx.AsyncClient,
        on_update: Callable[[Update], None],
        directory: Directory,
    ) -> None:
        self._settings = settings
        self._store = store
        self._replica = replica
        self._on_update = on_update
        self._directory = directory
        self._tenancy = LedgerKeeper(store, directory.apply)
        self.membership = Membership(
            store,
            self._check,
            cluster_name=settings.cluster_name,
            worker_api_key=settings.upstream.worker_api_key,
            writes_under=[keys.REPLICAS],
            on_changes=self._tenancy.apply,
        )
        self._witness = Witness(self.membership.roster, settings.upstream.worker_api_key)
        self._namer = ModelNamer(to_workers, self._publish)
        self._names = NameKeeper(store, self.membership.roster.store_copy.entries)
        listing = settings.static
        self._static = StaticWorkers(listing, store, to_workers) if listing else None
        self._monitor = _embedded_monitor(settings, store, replica.admin_url)
        self._dashboard = Dashboard(self._monitor, store) if self._monitor else None

    @property
    def admin_routes(self) -> list[BaseRoute]:
        """A store of our own is served too, for further replicas and for `muster status`."""
        own_store = store_app(self._store).routes if isinstance(self._store, MemoryStore) else []
        embedded = (part for part in (self._monitor, self._dashboard) if part)
        embedded_routes = (route for part in embedded for route in part.routes)
        return [self._witness.route, *embedded_routes, *own_store]

    @property
    def metrics(self) -> list[Collector]:
        return [_StoreMetrics(self.membership), *([self._monitor.metrics] if self._monitor else [])]

    def storage_routes(self, to_peers: httpx.AsyncClient) -> list[Route]:
        """For the public port, where stock workers register if `cluster_uri` names it."""
        if not self._settings.serve_cluster_storage:
            return []
        if isinstance(self._settings.store, BuiltinSettings):
            return relayed_routes(self._settings.store.url, to_peers)
        assert isinstance(self._store, MemoryStore)
        return stock_routes.routes(self._store)

    def unready_reason(self) -> str | None:
        """Clients see it, so it holds no address."""
        if not self.membership.synced.is_set():
            error = self.membership.watch_error
            said = error.public if error else "it has not answered yet"
            return f"this proxy has not been able to list the workers in the store ({said})"
        static = self._static.unready_reason() if self._static else None
        return self._directory.unready_reason() or static

    async def run(self) -> NoReturn:
        optional = (self._monitor, self._dashboard)
        static = [self._static.run(self._await_restore)] if self._static else []
        parts = (self.membership, self._namer, self._names, self._tenancy, *optional)
        async with alongside(*(part.run() for part in parts if part), *static):
            await announce(
                self._store, replace(self._replica, probes=True, tenants=True, moves=True)
            )

    async def _await_restore(self) -> None:
        """An empty etcd may just have been wiped. With workers in it, we would serve anyone."""
        if isinstance(self._settings.store, EtcdSettings):
            await self.membership.synced.wait()
            if not (self.membership.workers or self._directory.needs_key):
                await asyncio.sleep(RESTORE_GRACE_SECONDS)

    async def joined(self) -> None:
        """Wait until the cluster knows this replica, and it knows the workers that are up."""
        while not self._has_joined():  # noqa: ASYNC110
            await asyncio.sleep(_JOIN_POLL_SECONDS)

    def _has_joined(self) -> bool:
        tried = self._static is None or self._static.all_tried
        membership = self.membership
        # A store that is full or read-only will not take our record, however long we wait.
        shut_out = membership.synced.is_set() and isinstance(membership.write_error, StoreRefusal)
        known = shut_out or self._replica.id in membership.replicas
        return tried and known and not self._namer.holding

    def _check(self, update: Update) -> None:
        if key := self._settings.record_auth_key:
            update = only_signed(update, self.membership.roster, key)
        self._namer.apply(update)

    def _publish(self, update: Update) -> None:
        self._on_update(update)
        self._names.apply(update)
        if self._static:
            self._static.apply(update)


@dataclass(eq=False)
class _StoreMetrics(Collector):
    membership: Membership

    def collect(self) -> list[Metric]:
        return [writes_failing_metric("muster_proxy_", self.membership.write_error)]


def _embedded_monitor(settings: ProxySettings, store: Store, url: str) -> Monitor | None:
    if settings.monitor is None:
        return None
    embedded = MonitorSettings(
        secret=settings.cluster_secret,
        worker_api_key=settings.upstream.worker_api_key,
        cluster_name=settings.cluster_name,
        timing=settings.monitor,
    )
    return Monitor(store, url, embedded)
