"""One proxy process: its parts, wired together, from start-up to shutdown."""

import asyncio
import gc
import logging
from contextlib import suppress
from functools import partial

import httpx
from starlette.routing import Route

from controlplane.dashboard import OPEN_PATHS
from controlplane.net import serving
from controlplane.net.exposition import metrics_route
from controlplane.registry.view import Update
from controlplane.store import Store, connect
from controlplane.store.memory import MemoryStore
from controlplane.tasks import alongside, race
from proxy import allocator
from proxy.api.inference import Orders
from proxy.api.info import Info
from proxy.api.lightllm import Generation, LightLlmInfo
from proxy.api.public import PublicApi, starlette_app
from proxy.api.sglang.generate import health_generate
from proxy.api.sglang.info import SglangInfo
from proxy.app.admin import admin_routes
from proxy.app.discovery import Discovery
from proxy.app.listeners import Listeners
from proxy.app.settings import ProxySettings
from proxy.budget import Budget
from proxy.compat.perf import PerfMetrics
from proxy.http.server import Server
from proxy.lifecycle.dispatcher import Dispatcher
from proxy.lifecycle.watchdog import Watchdog
from proxy.placement import Placer
from proxy.telemetry.metrics import ProxyMetrics
from proxy.telemetry.otlp import Traced, tracing
from proxy.telemetry.routes import figures_route, trtllm_metrics_route
from proxy.telemetry.stats import ProxyStats
from proxy.upstream.pools import WorkerPools

log = logging.getLogger(__name__)

# A replica listens once it knows the cluster and the cluster knows it, so that it refuses
# nobody. If that takes longer than this, it listens and says why.
JOIN_SECONDS = 3.0

# Requests leave no cycles (see `detach`), and Python's default of 700 has it walk every open
# stream far too often.
GC_THRESHOLD = 50_000


async def run(settings: ProxySettings, stop: asyncio.Event) -> None:
    """Serve until `stop` is set, and then until the last stream has ended."""
    allocator.tune()
    async with (
        connect(settings.store) if settings.store else MemoryStore() as store,
        serving.control_client(settings.upstream.worker_api_key) as to_workers,
        serving.control_client(settings.cluster_secret) as to_peers,
        tracing(settings.otlp_endpoint) as traced,
    ):
        await _Process(settings, store, to_workers, to_peers, traced).run(stop)


class _Process:
    def __init__(
        self,
        settings: ProxySettings,
        store: Store,
        to_workers: httpx.AsyncClient,
        to_peers: httpx.AsyncClient,
        traced: Traced,
    ) -> None:
        self._settings = settings
        self._listeners = Listeners(settings)
        self._replica = replica = self._listeners.replica
        self._discovery = discovery = Discovery(settings, store, replica, to_workers, self._apply)
        budget = Budget(settings.clients.max_buffered_bytes)
        self._placer = placer = Placer(
            settings.routing, replica.id, settings.cluster_secret, budget.scale
        )
        self._links = links = WorkerPools(
            settings.upstream, placer.note_progress, placer.peers_saw_progress, budget.descriptors
        )
        self._watchdog = Watchdog(links, placer, budget)
        self._tally = tally = ProxyStats()
        self._perf = PerfMetrics(
            settings.perf_metrics_max_requests, replica.id, to_workers, to_peers
        )
        self._info = Info(placer, settings.routing.minimal_instances, discovery.unready_reason)
        sglang = SglangInfo(placer, to_workers)

        dispatcher = Dispatcher(placer, links, settings.retries, self._perf.after(tally.note_job))
        storage = discovery.storage_routes(to_peers)
        lightllm = LightLlmInfo(placer, to_workers, self._info.unready_reason)
        inference_routes = Generation(placer, settings.lightllm_api).routes
        inference_routes["GET", "/health_generate"] = partial(health_generate, placer)
        api = PublicApi(
            Orders(placer, traced(dispatcher.run, replica.id), discovery.unready_reason),
            [
                *self._info.routes,
                *sglang.public_routes,
                *lightllm.routes,
                *self._perf.public_routes,
                *storage,
                trtllm_metrics_route(tally),
            ],
            inference_routes=inference_routes,
            replica_id=replica.id,
            api_keys=settings.api_keys,
            open_paths=[route.path for route in storage],  # Stock workers have no key.
            allows_templates=settings.allow_request_chat_template,
            total_timeout=settings.clients.total_timeout,
            on_refusal=tally.note_refusal,
        )
        self._server = server = Server(api, settings.clients, budget)

        membership, unready_reason = discovery.membership, self._info.unready_reason
        metrics = ProxyMetrics(tally, placer, membership, server, unready_reason)
        self._admin = starlette_app(
            [
                Route("/health", self._info.health),
                *admin_routes(replica.id, membership, placer, server, links, unready_reason),
                metrics_route(metrics, *discovery.metrics),
                figures_route(tally),
                *sglang.admin_routes,
                *self._perf.admin_routes,
                *discovery.admin_routes,
            ]
        )

    async def run(self, stop: asyncio.Event) -> None:
        listeners, replica = self._listeners, self._replica
        secret = self._settings.cluster_secret
        async with alongside(
            serving.serve(self._admin, listeners.admin, secret=secret, open_paths=OPEN_PATHS),
            self._placer.run(),
            self._links.run(),
            self._watchdog.run(),
            self._perf.run(),
            self._discovery.run(),
        ):
            if self._settings.reuse_port:  # Others on the port can serve its share of the clients.
                await race(self._discovery.membership.synced.wait(), stop.wait())
                if stop.is_set():
                    return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._discovery.joined(), JOIN_SECONDS)
            gc.freeze()
            gc.set_threshold(GC_THRESHOLD)
            listeners.open()
            async with alongside(self._server.serve(listeners.public, listeners.tls)):
                log.info("%s serves %s; admin on %s", replica.id, replica.url, replica.admin_url)
                await stop.wait()
                await self._leave()

    async def _leave(self) -> None:
        """Fail readiness, give the balancer time to notice, and finish what is open."""
        log.info("Shutting down, with %d requests open", self._server.requests)
        self._info.leaving = self._server.leaving = True
        await asyncio.sleep(self._settings.shutdown_delay)
        try:
            await asyncio.wait_for(self._server.finish(), self._settings.shutdown_timeout)
        except TimeoutError:
            log.warning("Cutting %d requests at the shutdown timeout", self._server.requests)

    def _apply(self, update: Update) -> None:
        self._placer.apply(update)
        self._links.apply(update)
        self._tally.note_update(update)
        self._perf.apply(update)
