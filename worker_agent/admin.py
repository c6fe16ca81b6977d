"""The routes of an agent's private port."""

import math

import msgspec
from prometheus_client.registry import Collector
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from controlplane.feeds.cache import CACHE_FEED_PATH
from controlplane.net.exposition import metrics_route
from controlplane.store import StoreRefusal
from worker_agent.agent import Agent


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
        wait = _wait(request)
        if request.method == "POST":
            self._agent.duty.drain()
        return await self._status(wait)

    async def _undrain(self, request: Request) -> Response:
        wait = _wait(request)
        if self._agent.leaving:
            raise HTTPException(409, "the agent is shutting down")
        self._agent.duty.undrain()
        return await self._status(wait)

    async def _status(self, wait: float) -> Response:
        settled = await self._agent.duty.settled(wait)
        body, registration = msgspec.to_builtins(self._agent.duty.status), self._agent.registration
        if not settled and registration and isinstance(registration.write_error, StoreRefusal):
            body["refusal"] = str(registration.write_error)
        return JSONResponse(body, 200 if settled else 202)


def _wait(request: Request) -> float:
    try:
        seconds = float(request.query_params.get("wait", 0))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise HTTPException(400, "wait must be a number of seconds")
    return seconds
