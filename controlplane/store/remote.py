"""The built-in store over HTTP: its protocol, its server and its client.

Each method of `Store` is a POST of JSON under `PATH`. The server answers from a `MemoryStore`, and
`RemoteStore` is the client that `--store URL` selects.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, TypeVar

import httpx
import msgspec
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from controlplane.net.causes import root_cause, without_addresses
from controlplane.net.serving import control_client, read_body
from controlplane.net.urls import host_and_port
from controlplane.store import stock_routes
from controlplane.store.interface import (
    Changes,
    LeaseLost,
    Put,
    Store,
    StoreDenied,
    StoreError,
    StoreFull,
)
from controlplane.store.memory import MemoryStore
from controlplane.store.settings import BuiltinSettings

T = TypeVar("T")

PATH = "/store/v1"

# A watch is a line of JSON for each step, and an empty line when there has been none for a while.
HEARTBEAT_PERIOD = 2.0
SILENCE_TIMEOUT = 3 * HEARTBEAT_PERIOD

LEASE_LOST_STATUS = 410
FULL_STATUS = 507

OPEN_PATHS = ("/health", *stock_routes.PATHS)  # Stock workers have no way to present a secret.

_STATUSES: dict[type[StoreError], int] = {
    LeaseLost: LEASE_LOST_STATUS,
    StoreFull: FULL_STATUS,
}

_REFUSALS: dict[int, type[StoreError]] = {401: StoreDenied, FULL_STATUS: StoreFull}


class Prefixes(msgspec.Struct):
    prefixes: list[str]


class Commit(msgspec.Struct):
    writes: dict[str, Put | None]
    expect: dict[str, bytes | None]


class Grant(msgspec.Struct):
    ttl: int


class LeaseId(msgspec.Struct):
    lease: int


def store_app(store: MemoryStore) -> Starlette:
    async def health(_: Request) -> Response:
        return Response()

    async def watch(request: Request) -> Response:
        asked = await read_body(request, Prefixes)
        return StreamingResponse(_lines(store, asked.prefixes), media_type="application/x-ndjson")

    routes = [
        Route("/health", health),
        Route(f"{PATH}/watch", watch, methods=["POST"]),
        _verb("read", Prefixes, lambda asked: store.read(asked.prefixes)),
        _verb("commit", Commit, lambda asked: store.commit(asked.writes, asked.expect)),
        _verb("grant", Grant, lambda asked: store.grant(asked.ttl)),
        _verb("renew", LeaseId, lambda asked: store.renew(asked.lease)),
        _verb("revoke", LeaseId, lambda asked: store.revoke(asked.lease)),
    ]
    return Starlette(routes=routes + stock_routes.routes(store))


def _verb(name: str, kind: type[T], act: Callable[[T], Awaitable[object]]) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            result = await act(await read_body(request, kind))
        except StoreError as error:
            return JSONResponse({"error": str(error)}, _STATUSES.get(type(error), 400))
        return Response(msgspec.json.encode(result), media_type="application/json")

    return Route(f"{PATH}/{name}", endpoint, methods=["POST"])


async def _lines(store: MemoryStore, prefixes: list[str]) -> AsyncIterator[bytes]:
    with suppress(StoreError):
        async with aclosing(store.watch(prefixes, HEARTBEAT_PERIOD)) as steps:
            async for changes in steps:
                news = changes.entries or changes.complete
                yield (msgspec.json.encode(changes) if news else b"") + b"\n"


class RemoteStore(Store):
    def __init__(self, settings: BuiltinSettings) -> None:
        self._url = settings.url
        self._client = control_client(settings.secret)

    async def read(self, prefixes: Sequence[str]) -> Changes:
        listing: Changes = await self._call("read", Prefixes(list(prefixes)), Changes)
        return listing

    async def watch(self, prefixes: Sequence[str]) -> AsyncGenerator[Changes, None]:
        async with self._post("watch", Prefixes(list(prefixes))) as response:
            partial = b""
            # Not `aiter_lines`, which also splits at separators that JSON leaves as they are.
            async for chunk in response.aiter_bytes():
                *lines, partial = (partial + chunk).split(b"\n")
                for line in filter(None, lines):
                    yield msgspec.json.decode(line, type=Changes)
        raise self._error("it closed the watch")

    async def commit(
        self, writes: Mapping[str, Put | None], expect: Mapping[str, bytes | None] | None = None
    ) -> int | None:
        request = Commit(dict(writes), dict(expect or {}))
        revision: int | None = await self._call("commit", request, int | None)
        return revision

    async def check_writes(self, prefixes: Sequence[str]) -> None:
        await super().check_writes(prefixes)
        await self.revoke(await self.grant(1))  # Unlike etcd, it can run out of leases alone.

    async def grant(self, ttl: int) -> int:
        return int(await self._call("grant", Grant(ttl), int))

    async def renew(self, lease: int) -> bool:
        return bool(await self._call("renew", LeaseId(lease), bool))

    async def revoke(self, lease: int) -> None:
        await self._call("revoke", LeaseId(lease), None)

    async def close(self) -> None:
        await self._client.aclose()

    async def _call(self, verb: str, request: msgspec.Struct, reply_type: Any) -> Any:
        async with self._post(verb, request) as response:
            return msgspec.json.decode(await response.aread(), type=reply_type)

    @asynccontextmanager
    async def _post(self, verb: str, request: msgspec.Struct) -> AsyncIterator[httpx.Response]:
        url, body = f"{self._url}{PATH}/{verb}", msgspec.json.encode(request)
        try:
            async with self._client.stream(
                "POST", url, content=body, timeout=SILENCE_TIMEOUT
            ) as response:
                if response.status_code == LEASE_LOST_STATUS:
                    raise LeaseLost("the lease is gone")
                if not response.is_success:
                    await response.aread()
                    kind = _REFUSALS.get(response.status_code, StoreError)
                    answer = f"it answered {response.status_code} {response.text:.200}"
                    raise self._error(answer, kind)
                yield response
        except (httpx.HTTPError, msgspec.DecodeError) as error:
            raise self._error(root_cause(error)) from None

    def _error(self, cause: str, kind: type[StoreError] = StoreError) -> StoreError:
        public = without_addresses(cause, [host_and_port(self._url)[0]])
        return kind(f"the store at {self._url}: {cause}", public=f"muster store: {public}")
