"""The routes of an agent's private port, and the Prometheus metrics that it serves there."""

import math
import time
from collections.abc import Iterator

import msgspec
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from controlplane.feeds.cache import CACHE_FEED_PATH
from controlplane.net.exposition import metrics_route
from controlplane.registry.registration import seconds_until
from controlplane.store import StoreRefusal
from controlplane.store.write_check import writes_failing_metric
from controlplane.workers import State
from worker_agent.agent import Agent
from worker_agent.supervisor import Supervisor


class Admin:
    def __init__(self, agent: Agent, metrics: Collector) -> None:
        self._agent = agent
        self.routes = [
            Route("/health", self._health),
            metrics_route(metrics),
            Route(CACHE_FEED_PATH, self._cache_feed),
            Route("/drain", self._drain, methods=["GET", "POST"]),
            Route("/undrain", self._undrain, methods=["POST"]),
        ]

    async def _health(self, _: Request) -> Response:
        registration = self._agent.registration
        if registration is None:
            return JSONResponse({"error": "the engine is not up"}, 503)
        if not registration.registered:
            said = f" ({error.public})" if (error := registration.write_error) else ""
            return JSONResponse({"error": f"the worker's record is not in the store{said}"}, 503)
        return JSONResponse({"worker": registration.worker.id, "state": registration.worker.state})

    async def _cache_feed(self, _: Request) -> Response:
        return self._agent.cache.feed.response()

    async def _drain(self, request: Request) -> Response:
        wait = _seconds(request, "wait") or 0.0
        if request.method == "POST":
            self._agent.drain_controller.drain(_seconds(request, "within"))
        return await self._status(wait)

    async def _undrain(self, request: Request) -> Response:
        wait = _seconds(request, "wait") or 0.0
        if self._agent.leaving:
            raise HTTPException(409, "the agent is shutting down")
        self._agent.drain_controller.undrain()
        return await self._status(wait)

    async def _status(self, wait: float) -> Response:
        settled = await self._agent.drain_controller.settled(wait)
        body = msgspec.to_builtins(self._agent.drain_controller.status)
        if (within := seconds_until(self._agent.drain_controller.deadline)) is not None:
            body["within"] = within
        registration = self._agent.registration
        if not settled and registration and isinstance(registration.write_error, StoreRefusal):
            body["refusal"] = str(registration.write_error)
        return JSONResponse(body, 200 if settled else 202)


def _seconds(request: Request, name: str) -> float | None:
    if name not in request.query_params:
        return None
    try:
        seconds = float(request.query_params[name])
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise HTTPException(400, f"{name} must be a number of seconds")
    return seconds


class AgentMetrics(Collector):
    def __init__(self, agent: Agent, supervisor: Supervisor | None) -> None:
        self._agent = agent
        self._supervisor = supervisor

    def collect(self) -> Iterator[Metric]:
        yield from self._membership()
        yield from self._cache()

    def _membership(self) -> Iterator[Metric]:
        agent, registration = self._agent, self._agent.registration
        registered = registration is not None and registration.registered
        stale = registration.stale_seconds if registration else 0.0
        restarts = self._supervisor.restarts if self._supervisor else 0
        yield _gauge("engine_up", "Whether the engine is well.", registration is not None)
        yield _gauge("registered", "Whether the worker's record is in the store.", registered)
        yield _gauge("store_stale_seconds", "How long the store has been out of reach.", stale)
        yield writes_failing_metric(
            "muster_agent_", registration.write_error if registration else None
        )
        yield _counter("incarnations", "Times that the engine was registered.", agent.incarnations)
        yield _counter("engine_restarts", "Times that its command was run again.", restarts)
        states = GaugeMetricFamily("muster_agent_state", "1 for the current one.", labels=["state"])
        for state in State:
            states.add_metric([state], state is agent.drain_controller.status.state)
        yield states

    def _cache(self) -> Iterator[Metric]:
        cache, stats = self._agent.cache, self._agent.cache.stats
        yield _counter("kv_events", "KV events read.", stats.events)
        yield _counter("kv_event_gaps", "Times that KV events were lost for good.", stats.gaps)
        yield _counter("kv_event_restarts", "Times that their numbering restarted.", stats.restarts)
        yield _counter("kv_event_orphans", "Chains stored under an unknown parent.", stats.orphans)
        yield _gauge("cached_blocks", "Blocks that the engine is known to hold.", cache.blocks)
        yield _gauge("feed_readers", "Connections to the cache feed.", cache.feed.readers)
        if stats.last_event is not None:
            age = time.monotonic() - stats.last_event
            yield _gauge("kv_event_age_seconds", "Time since the last KV event.", age)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"muster_agent_{name}", meaning, value)


def _counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily(f"muster_agent_{name}", meaning, value)
