"""The built-in store over HTTP."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import TypeVar

import msgspec
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from controlplane.store import stock_routes, wire
from controlplane.store.bodies import read_body
from controlplane.store.contract import LeaseLost, StoreError, StoreFull
from controlplane.store.memory import MemoryStore

T = TypeVar("T")

OPEN_PATHS = ("/health", *stock_routes.PATHS)  # Stock workers have no way to present a secret.

_STATUSES: dict[type[StoreError], int] = {
    LeaseLost: wire.LEASE_LOST_STATUS,
    StoreFull: wire.FULL_STATUS,
}


def store_app(store: MemoryStore) -> Starlette:
    async def health(_: Request) -> Response:
        return Response()

    async def watch(request: Request) -> Response:
        asked = await read_body(request, wire.Prefixes)
        return StreamingResponse(_lines(store, asked.prefixes), media_type="application/x-ndjson")

    routes = [
        Route("/health", health),
        Route(f"{wire.PATH}/watch", watch, methods=["POST"]),
        _verb("read", wire.Prefixes, lambda asked: store.read(asked.prefixes)),
        _verb("commit", wire.Commit, lambda asked: store.commit(asked.writes, asked.expect)),
        _verb("grant", wire.Grant, lambda asked: store.grant(asked.ttl)),
        _verb("renew", wire.LeaseId, lambda asked: store.renew(asked.lease)),
        _verb("revoke", wire.LeaseId, lambda asked: store.revoke(asked.lease)),
    ]
    return Starlette(routes=routes + stock_routes.routes(store))


def _verb(name: str, kind: type[T], act: Callable[[T], Awaitable[object]]) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            result = await act(await read_body(request, kind))
        except StoreError as error:
            return JSONResponse({"error": str(error)}, _STATUSES.get(type(error), 400))
        return Response(msgspec.json.encode(result), media_type="application/json")

    return Route(f"{wire.PATH}/{name}", endpoint, methods=["POST"])


async def _lines(store: MemoryStore, prefixes: list[str]) -> AsyncIterator[bytes]:
    with suppress(StoreError):
        async with aclosing(store.watch(prefixes, wire.HEARTBEAT_PERIOD)) as steps:
            async for changes in steps:
                news = changes.entries or changes.complete
                yield (msgspec.json.encode(changes) if news else b"") + b"\n"
