"""TensorRT-LLM's HTTP cluster storage, which its workers call when `cluster_uri` is an HTTP URL.

Stock workers cannot log in, so these routes are open. They reach none of Muster's own keys.
"""

from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from controlplane.net.serving import ListenError, is_loopback, read_body
from controlplane.store import keys
from controlplane.store.interface import Put, StoreError
from controlplane.store.memory import MemoryStore

T = TypeVar("T")

PATHS = ("/set", "/get", "/expire", "/delete", "/get_prefix")

_RESERVED = (keys.OURS, keys.WORKERS)


class _Key(msgspec.Struct):
    key: Annotated[str, msgspec.Meta(min_length=1)]

    def __post_init__(self) -> None:
        if self.key.startswith(_RESERVED):
            raise ValueError(f"keys under {' and '.join(_RESERVED)} need the cluster secret")


class _Set(_Key):
    value: str = ""
    ttl: int | None = -1
    overwrite_if_exists: bool = False


class _Expire(_Key):
    ttl: Annotated[int, msgspec.Meta(gt=0)]


class _Prefix(msgspec.Struct):
    key_prefix: str
    keys_only: bool = False


def require_consent(host: str, allowed: bool) -> None:
    if not allowed and not is_loopback(host):
        raise ListenError(
            f"on {host}, anyone who can reach this port could register a worker and be sent "
            "prompts, since stock workers cannot log in: give --allow-remote-workers to accept that"
        )


def routes(store: MemoryStore) -> list[Route]:
    async def set_key(request: Request) -> bool:
        asked = await read_body(request, _Set)
        if not asked.overwrite_if_exists and await store.get(asked.key):
            return False
        lease = await store.grant(asked.ttl) if asked.ttl and asked.ttl > 0 else 0
        return bool(await store.commit({asked.key: Put(asked.value.encode(), lease)}))

    async def get(request: Request) -> str | None:
        entry = await store.get(_query(request, _Key).key)
        return entry.value.decode(errors="replace") if entry else None

    async def expire(request: Request) -> bool:
        asked = _query(request, _Expire)
        entry = await store.get(asked.key)
        if entry and not await store.renew(entry.lease, asked.ttl):
            await store.commit({asked.key: Put(entry.value, await store.grant(asked.ttl))})
        return entry is not None

    async def delete(request: Request) -> bool:
        key = _query(request, _Key).key
        return bool(await store.get(key) and await store.commit({key: None}))

    async def get_prefix(request: Request) -> dict[str, str]:
        asked = _query(request, _Prefix)
        return {
            key: "" if asked.keys_only else entry.value.decode(errors="replace")
            for key, entry in (await store.read([asked.key_prefix])).entries.items()
            if entry and not key.startswith(_RESERVED)
        }

    return [
        _route("POST", "/set", set_key),
        _route("GET", "/get", get),
        _route("GET", "/expire", expire),
        _route("DELETE", "/delete", delete),
        _route("GET", "/get_prefix", get_prefix),
    ]


def _route(method: str, path: str, act: Callable[[Request], Awaitable[object]]) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            if "origin" in request.headers:
                raise HTTPException(403, "web pages may not call the store")
            result = await act(request)
        except HTTPException as refusal:
            return JSONResponse({"result": False, "error": refusal.detail}, refusal.status_code)
        except StoreError as error:
            return JSONResponse({"result": False, "error": str(error)}, 400)
        # Upstream answers 400 to whatever is falsy, even an empty listing.
        return JSONResponse({"result": result}, 200 if result else 400)

    return Route(path, endpoint, methods=[method])


def _query(request: Request, kind: type[T]) -> T:
    try:
        return msgspec.convert(dict(request.query_params), kind, strict=False)
    except msgspec.ValidationError as error:
        raise HTTPException(400, f"bad query: {error}") from None
