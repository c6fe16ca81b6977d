"""The client of a `muster store`."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import httpx
import msgspec

from controlplane.net.causes import root_cause, without_addresses
from controlplane.net.serving import control_client
from controlplane.net.urls import host_and_port
from controlplane.store import wire
from controlplane.store.contract import (
    Changes,
    LeaseLost,
    Put,
    Store,
    StoreDenied,
    StoreError,
    StoreFull,
)
from controlplane.store.settings import BuiltinSettings

_REFUSALS: dict[int, type[StoreError]] = {401: StoreDenied, wire.FULL_STATUS: StoreFull}


class RemoteStore(Store):
    def __init__(self, settings: BuiltinSettings) -> None:
        self._url = settings.url
        self._client = control_client(settings.secret)

    async def read(self, prefixes: Sequence[str]) -> Changes:
        listing: Changes = await self._call("read", wire.Prefixes(list(prefixes)), Changes)
        return listing

    async def watch(self, prefixes: Sequence[str]) -> AsyncGenerator[Changes, None]:
        async with self._post("watch", wire.Prefixes(list(prefixes))) as response:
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
        request = wire.Commit(dict(writes), dict(expect or {}))
        revision: int | None = await self._call("commit", request, int | None)
        return revision

    async def check_writes(self, prefixes: Sequence[str]) -> None:
        await super().check_writes(prefixes)
        await self.revoke(await self.grant(1))  # Unlike etcd, it can run out of leases alone.

    async def grant(self, ttl: int) -> int:
        return int(await self._call("grant", wire.Grant(ttl), int))

    async def renew(self, lease: int) -> bool:
        return bool(await self._call("renew", wire.LeaseId(lease), bool))

    async def revoke(self, lease: int) -> None:
        await self._call("revoke", wire.LeaseId(lease), None)

    async def close(self) -> None:
        await self._client.aclose()

    async def _call(self, verb: str, request: msgspec.Struct, reply_type: Any) -> Any:
        async with self._post(verb, request) as response:
            return msgspec.json.decode(await response.aread(), type=reply_type)

    @asynccontextmanager
    async def _post(self, verb: str, request: msgspec.Struct) -> AsyncIterator[httpx.Response]:
        url, body = f"{self._url}{wire.PATH}/{verb}", msgspec.json.encode(request)
        try:
            async with self._client.stream(
                "POST", url, content=body, timeout=wire.SILENCE_TIMEOUT
            ) as response:
                if response.status_code == wire.LEASE_LOST_STATUS:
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
