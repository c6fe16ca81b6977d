"""One proxy process: its parts, wired together, from start-up to shutdown."""

import asyncio
import gc
import logging
from contextlib import suppress
from dataclasses import replace
from pkgutil import resolve_name

import httpx

from controlplane.dashboard import OPEN_PATHS
from controlplane.net import serving
from controlplane.net.exposition import metrics_route
from controlplane.registry.view import Update
from controlplane.store import Store, connect
from controlplane.store.memory import MemoryStore
from controlplane.tasks import alongside, race
from controlplane.tenancy.policy import Policy
from proxy import allocator
from proxy.api import FRONT_ENDS
from proxy.api.front_end import FrontEnd, ReplicaView
from proxy.api.index import IndexApi
from proxy.api.inference import InferenceHandler
from proxy.api.public import PublicApi, starlette_app
from proxy.app.admin import admin_routes
from proxy.app.discovery import Discovery
from proxy.app.listeners import Listeners
from proxy.app.settings import ProxySettings
from proxy.budget import Budget
from proxy.compat import TrtllmServeApi
from proxy.compat.perf import PerfMetrics
from proxy.engines.tokenizer import EngineTokenizer
from proxy.http.cors import Cors
from proxy.http.server import Server
from proxy.lifecycle.dispatcher import Dispatcher
from proxy.lifecycle.moves.deadlines import DrainDeadlines
from proxy.lifecycle.watchdog import Watchdog
from proxy.placement import Placer
from proxy.routing.settings import Targets
from proxy.telemetry.access_log import AccessLog
from proxy.telemetry.metrics import ProxyMetrics
from proxy.telemetry.otlp import Traced, tracing
from proxy.telemetry.stats import ProxyStats
from proxy.telemetry.usage import TenantUsage
from proxy.tenants.directory import Directory
from proxy.tenants.limiter import Limiter
from proxy.tenants.peers import SharedAllowances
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
        directory = Directory(
            settings.api_keys, self._apply_policy, logs_usage=settings.access_log is not None
        )
        self._allowances = SharedAllowances(replica.id, settings.cluster_secret)
        self._access_log = (
            AccessLog(settings.access_log, replica.id) if settings.access_log else None
        )
        self._discovery = discovery = Discovery(
            settings, store, replica, to_workers, self._apply, directory
        )
        budget = Budget(settings.clients.max_buffered_bytes, settings.clients.max_requests)
        timeout = settings.upstream.first_token_timeout
        self._placer = placer = Placer(
            replace(settings.routing, first_token_timeout=timeout),
            replica.id,
            settings.cluster_secret,
            budget.scale,
        )
        self._pools = pools = WorkerPools(
            settings.upstream, placer.note_progress, placer.peers_saw_progress, budget.descriptors
        )
        self._watchdog = Watchdog(pools, placer, budget)
        self._stats = stats = ProxyStats(placer)
        usage = TenantUsage(placer, self._access_log)
        self._perf = PerfMetrics(
            settings.perf_metrics_max_requests, replica.id, to_workers, to_peers
        )

        view = ReplicaView(
            placer=placer,
            engine_tokenizer=EngineTokenizer(pools),
            to_workers=to_workers,
            unready_reason=self._unready_reason,
            minimal_instances=settings.routing.minimal_instances,
            lightllm_variant=settings.lightllm_api,
            memory_bytes=budget.scale,
        )
        front_ends: list[FrontEnd] = [resolve_name(name)(view) for name in FRONT_ENDS]
        front_ends.append(TrtllmServeApi(self._perf, stats, discovery.storage_routes(to_peers)))
        front_ends.append(IndexApi(front_ends))
        on_end = self._perf.after(stats.note_sequence)
        dispatcher = Dispatcher(placer, pools, settings.retries, on_end)
        self._deadlines = DrainDeadlines(pools, placer, dispatcher.mover)
        dispatch = traced(dispatcher.run, replica.id)
        total_timeout = settings.clients.total_timeout
        api = PublicApi(
            front_ends,
            InferenceHandler(placer, dispatch, directory, discovery.unready_reason, total_timeout),
            replica_id=replica.id,
            directory=directory,
            limiter=Limiter(self._allowances, directory, placer),
            awaited=discovery.unready_reason,
            allows_templates=settings.allow_request_chat_template,
            on_refusal=stats.note_refusal,
            on_end=usage.note,
        )
        cors = Cors(settings.cors_origins) if settings.cors_origins else None
        self._server = server = Server(api, settings.clients, budget, cors)

        membership, unready_reason = discovery.membership, self._unready_reason
        metrics = ProxyMetrics(stats, placer, membership, server, unready_reason)
        self._admin = starlette_app(
            [
                *(route for front_end in front_ends for route in front_end.admin_routes),
                *admin_routes(
                    replica.id, membership, placer, server, pools, stats, usage, unready_reason
                ),
                self._allowances.route,
                metrics_route(metrics, usage, *discovery.metrics),
                *discovery.admin_routes,
            ]
        )

    async def run(self, stop: asyncio.Event) -> None:
        listeners, replica = self._listeners, self._replica
        secret = self._settings.cluster_secret
        async with alongside(
            serving.serve(self._admin, listeners.admin, secret=secret, open_paths=OPEN_PATHS),
            self._placer.run(),
            self._pools.run(),
            self._watchdog.run(),
            self._deadlines.run(),
            self._perf.run(),
            self._discovery.run(),
            self._allowances.run(),
            *([self._access_log.run()] if self._access_log else []),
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
        self._server.leaving = True
        await asyncio.sleep(self._settings.shutdown_delay)
        try:
            await asyncio.wait_for(self._server.finish(), self._settings.shutdown_timeout)
        except TimeoutError:
            log.warning("Cutting %d requests at the shutdown timeout", self._server.requests)

    def _unready_reason(self) -> str | None:
        if self._server.leaving:
            return "this proxy is shutting down"
        closed = None if self._listeners.is_open else "this proxy does not listen for clients yet"
        return self._discovery.unready_reason() or self._placer.unready_reason() or closed

    def _apply_policy(self, policy: Policy) -> None:
        targets = {n: Targets(m.ttft_target, m.itl_target) for n, m in policy.models.items()}
        self._placer.set_targets({name: its for name, its in targets.items() if its})
        self._placer.set_aliases(policy.aliases)
        self._allowances.apply_policy(policy)

    def _apply(self, update: Update) -> None:
        self._placer.apply(update)
        self._pools.apply(update)
        self._deadlines.apply(update)
        self._stats.note_update(update)
        self._perf.apply(update)
        if update.replicas is not None:
            self._allowances.apply_replicas(update.replicas)
