"""SGLang's routes that describe or reset a server, answered for the cluster."""

import asyncio
import json
import re
from typing import Any

import httpx
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from controlplane.workers import State, Worker
from proxy.api.sglang.generate import NATIVE_ENGINES
from proxy.placement import Placer
from proxy.placement.names import ALLOWED_NAMES
from proxy.protocol.errors import ApiError
from proxy.upstream.addresses import hide_addresses
from proxy.upstream.control import fetch

# A worker that fails to answer costs seconds, and a client should not wait for a thousand.
MAX_WORKERS_ASKED = 3
MAX_CONCURRENT_FLUSHES = 16
# SGLang flushes only when idle, and each health probe has it generate a token. So it is asked to
# wait for a pause, for less time than we wait for its answer. Old releases ignore that.
_FLUSH_PATH = "/flush_cache?timeout=3"

# Secrets, internal addresses, and the free-form settings and command lines that may hold either.
_PRIVATE = re.compile(
    r"(^|_)(keys?|secrets?|passwords?|token|credentials?|hosts?|hostnames?|ips?|addrs?|address(es)?"
    r"|ur[il]s?|endpoints?|configs?|options|command|cmd|cmdline|argv|env)$",
    re.IGNORECASE,
)


class SglangInfo:
    def __init__(self, placer: Placer, client: httpx.AsyncClient) -> None:
        """`client` carries the workers' key."""
        self._placer = placer
        self._client = client

    @property
    def public_routes(self) -> list[Route]:
        names = ("server_info", "model_info", "get_server_info", "get_model_info")
        return [Route(f"/{name}", self._info) for name in names]

    @property
    def admin_routes(self) -> list[Route]:
        return [Route("/flush_cache", self._flush_cache, methods=["POST"])]

    async def _info(self, request: Request) -> Response:
        path = "/get_" + request.url.path.removeprefix("/").removeprefix("get_")  # In all releases.
        model = request.query_params.get("model")
        if model and self._placer.listed_name(model):  # It may be an alias.
            model = self._placer.resolve(model).name
        workers = [
            w for w in self._workers() if w.state is State.SERVING and model in (None, w.model)
        ]
        if ALLOWED_NAMES.get() is not None:
            workers = [worker for worker in workers if self._placer.listed_name(worker.model)]
        if not workers:
            raise ApiError(404, "This route describes an SGLang worker, and there is none.")
        for worker in workers[:MAX_WORKERS_ASKED]:
            try:
                status, body = await fetch(self._client, worker.url + path, request.state.account)
                if status == 200:
                    return JSONResponse(_public_part(json.loads(body), worker))
            except (httpx.HTTPError, ValueError, RecursionError):
                continue
        raise ApiError(502, "No SGLang worker answered.", code="worker_error")

    async def _flush_cache(self, request: Request) -> Response:
        turns = asyncio.Semaphore(MAX_CONCURRENT_FLUSHES)

        async def flush(worker: Worker) -> str | None:
            try:
                async with turns:
                    response = await self._client.post(worker.url + _FLUSH_PATH)
            except httpx.HTTPError as error:
                return type(error).__name__
            return None if response.is_success else f"{response.status_code}: {response.text[:200]}"

        workers = self._workers()
        problems = await asyncio.gather(*map(flush, workers))
        failed = {w.id: problem for w, problem in zip(workers, problems, strict=True) if problem}
        flushed = [worker.id for worker in workers if worker.id not in failed]
        return JSONResponse({"flushed": flushed, "failed": failed}, 502 if failed else 200)

    def _workers(self) -> list[Worker]:
        return [w for w in self._placer.workers.values() if w.engine in NATIVE_ENGINES]


def _public_part(value: Any, worker: Worker) -> Any:
    """A later release may put an address under a name that is new, so texts are read too."""
    match value:
        case dict():
            public = (name for name in value if not _PRIVATE.search(name))
            return {name: _public_part(value[name], worker) for name in public}
        case list():
            return [_public_part(item, worker) for item in value]
        case str():
            return hide_addresses(value, worker)
        case _:
            return value
