"""What all contracts share: routing, the API key, the `/dev` routes, and injected faults."""

import asyncio
import hmac
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, TypeVar

import msgspec

from devengine.core.errors import Cut, EngineFailed, Refused
from devengine.core.faults import Faults
from devengine.core.worker import Worker
from devengine.server import Exchange, Handler, Response, json_response

Json = dict[str, Any]
InferenceHandler = Callable[[Exchange, Faults], Awaitable[Response | None]]

KEYLESS_PATHS = ("/health", "/ready", "/metrics", "/dev/")
HALF_AN_EVENT = b'data: {"id":"cut-short","choices":[{"index":0,"te'

_Shape = TypeVar("_Shape")


def decode(body: bytes, shape: type[_Shape]) -> _Shape:
    try:
        return msgspec.json.decode(body, type=shape)
    except (ValueError, RecursionError) as error:
        raise Refused(f"Invalid request: {error}") from error


def convert(fields: Any, shape: type[_Shape], *, strict: bool = True) -> _Shape:
    """Unless `strict`, a number may come as text, which the engines' own parser allows."""
    try:
        return msgspec.convert(fields, shape, strict=strict)
    except ValueError as error:
        raise Refused(f"Invalid request: {error}") from error


def answering(produce: Callable[[], Any]) -> Handler:
    """A route that takes nothing and gives JSON."""

    async def handler(exchange: Exchange) -> Response:
        return json_response(produce())

    return handler


def require_json(exchange: Exchange) -> None:
    if not exchange.headers.get("content-type", "").startswith("application/json"):
        raise Refused("Unsupported Media Type: only 'application/json' is allowed")


def _bears(exchange: Exchange, key: str | None) -> bool:
    given = exchange.headers.get("authorization", "").encode("latin-1")
    return not key or hmac.compare_digest(given, f"Bearer {key}".encode())


class EngineApi(ABC):
    """One worker's HTTP face."""

    releases: ClassVar[tuple[str, ...]] = ()  # Oldest first; the newest is the default.
    failure_status: ClassVar[int] = 500

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.settings = worker.settings
        self.release = worker.settings.release or "".join(self.releases[-1:])
        self.routes: dict[str, Handler] = {
            "GET /health": self.health,
            "GET /dev/stats": answering(self._stats),
            "POST /dev/faults": self._set_faults,
        }

    async def start(self) -> None:  # noqa: B027
        """Open whatever else the engine listens on."""

    @abstractmethod
    def error_body(self, message: str, status: int) -> Json:
        """An error in this engine's shape."""

    async def handle(self, exchange: Exchange) -> Response | None:
        handler = self.routes.get(f"{exchange.method} {exchange.path}")
        if handler is None:
            if any(route.endswith(f" {exchange.path}") for route in self.routes):
                return json_response({"detail": "Method Not Allowed"}, 405)
            return json_response({"detail": "Not Found"}, 404)
        if not _bears(exchange, self.key_for(exchange.path)):
            return json_response({"error": "Unauthorized"}, 401)
        try:
            return await handler(exchange)
        except Refused as error:
            return self.error_response(exchange, error, error.status)
        except EngineFailed as error:
            return self.error_response(exchange, error, self.failure_status)

    def key_for(self, path: str) -> str | None:
        return None if path.startswith(KEYLESS_PATHS) else self.settings.api_key

    def error_response(self, exchange: Exchange, error: Exception, status: int) -> Response:
        return json_response(self.error_body(str(error), status), status)

    async def health(self, exchange: Exchange) -> Response:
        plan = self.worker.faults
        while plan.current.health == "hang":
            await plan.hang()
        status = plan.current.health or 200
        await asyncio.sleep(plan.current.health_delay)
        return Response(status=status)

    def inference(self, handler: InferenceHandler) -> Handler:
        """Makes a route count in the stats and suffer the injected faults."""

        async def counted(exchange: Exchange) -> Response | None:
            self.record(exchange)
            with self.worker.stats.counting():
                return await self._with_faults(handler, exchange)

        return counted

    def record(self, exchange: Exchange) -> None:
        headers = exchange.headers
        if self.key_for(exchange.path):  # The stats are open to anyone who can reach the port.
            headers = {**headers, "authorization": "Bearer <this worker's key>"}
        self.worker.requests.add(exchange.path, headers, exchange.body)

    async def _with_faults(self, handler: InferenceHandler, exchange: Exchange) -> Response | None:
        plan, connection = self.worker.faults, exchange.connection
        faults = plan.for_next_request()
        if faults.hold_until_open:
            await plan.gather_crowd(self.worker.stats.open, faults.hold_until_open)
        if faults.header_delay:
            await asyncio.sleep(faults.header_delay)
        if faults.reset or (faults.reset_reused_connections and connection.reused):
            connection.reset()
            return None
        if faults.status:
            raise Refused("Injected failure", faults.status)
        if faults.null_body:
            return json_response(None)
        try:
            return await handler(exchange, faults)
        except Cut:
            if faults.cut_inside_event and exchange.streaming:
                await exchange.write(HALF_AN_EVENT)
            connection.close()
            return None

    def _stats(self) -> Json:
        worker = self.worker
        return worker.stats.report() | {
            "pinned": len(worker.outbox),
            "waiting": sum(engine.waiting for engine in worker.engines),
            "cached_blocks": [len(engine.cache) for engine in worker.engines],
            "requests": worker.requests.report(),
        }

    async def _set_faults(self, exchange: Exchange) -> Response:
        self.worker.inject(decode(exchange.body or b"{}", Faults))
        return json_response(self.worker.faults.current)
