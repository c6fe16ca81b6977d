"""LightLLM's routes that describe a server, answered for the cluster."""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from statistics import fmean

import httpx
import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from controlplane.workers import State, Worker
from proxy.api.lightllm.parameters import Parameters
from proxy.api.lightllm.workers import NATIVE_ENGINES, ModelWorkers
from proxy.budget import Account
from proxy.placement import Placer
from proxy.protocol.errors import ApiError, bad_field
from proxy.protocol.fields import (
    NULL,
    SMALL_BYTES,
    Fields,
    is_text,
    parse_body,
    raw,
    read,
    serialize,
)
from proxy.upstream.control import fetch

# A worker that fails to answer costs seconds, and a client should not wait for a thousand.
MAX_WORKERS_ASKED_TO_COUNT = 3
MAX_WORKERS_ASKED_FOR_LOAD = 32  # At once. The others' load is taken from our own bookings.
LOAD_TIMEOUT = 1.0
LOAD_LIFETIME = 1.0  # However many clients poll, the workers are asked no more often.

Load = tuple[float, float, float]
"""One rank's share of its KV capacity, by each of `_WorkerLoad`'s measures."""


class _WorkerLoad(msgspec.Struct):
    """Lists, if the worker has several ranks."""

    current_load: float | list[float]
    logical_max_load: float | list[float]
    dynamic_max_load: float | list[float]

    def by_rank(self) -> list[Load]:
        columns = [v if isinstance(v, list) else [v] for v in msgspec.structs.astuple(self)]
        return list(zip(*columns, strict=True))


class _Count(msgspec.Struct):
    ntokens: int


class LightLlmInfo:
    def __init__(
        self, placer: Placer, client: httpx.AsyncClient, unready_reason: Callable[[], str | None]
    ) -> None:
        """`client` carries the workers' key."""
        self._placer = placer
        self._client = client
        self._unready_reason = unready_reason
        self._survey: asyncio.Task[list[Load]] | None = None
        self._survey_expires = 0.0
        either = ["GET", "POST"]
        self.routes = [
            Route("/liveness", self._liveness, methods=either),
            Route("/readiness", self._readiness, methods=either),
            Route("/healthz", self._healthz),
            Route("/get_model_name", self._model_name, methods=either),
            Route("/tokens", self._tokens, methods=either),
            Route("/token_load", self._token_load),
        ]

    async def _liveness(self, request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _readiness(self, request: Request) -> Response:
        if reason := self._unready_reason():
            return JSONResponse({"status": "not ready", "reason": reason}, 503)
        return JSONResponse({"status": "ok"})

    async def _healthz(self, request: Request) -> Response:
        if reason := self._unready_reason():
            return JSONResponse({"message": "Error", "reason": reason}, 503)
        return JSONResponse({"message": "Ok"})

    async def _model_name(self, request: Request) -> Response:
        workers = ModelWorkers.of(self._placer, request.query_params.get("model"))
        return JSONResponse({"model_name": workers.model.name})

    async def _tokens(self, request: Request) -> Response:
        account, text = request.state.account, await request.body()
        parse = partial(parse_body, text)
        body = await account.in_thread(parse) if len(text) > SMALL_BYTES else parse()
        if not is_text(body.get("text", NULL)):
            raise bad_field("text", "is required, and must be a string")
        workers = ModelWorkers.of(self._placer, read(body, "model", str))
        parameters = Parameters(body)
        body["parameters"] = raw(parameters.fields)
        if "multimodal_params" in parameters.demands:
            if not workers.servers:
                raise bad_field("multimodal_params", "needs an aggregated LightLLM server")
            return await self._ask_to_count(workers.servers, body, account)
        special = "add_special_tokens" not in parameters.demands
        prompt = {"prompt": body["text"], "add_special_tokens": raw(special)}
        ids = await workers.tokenize(prompt, account)
        if ids is None:
            return await self._ask_to_count(workers.native, body, account)
        return JSONResponse({"ntokens": len(ids)})

    async def _ask_to_count(
        self, workers: list[Worker], body: Fields, account: Account
    ) -> Response:
        for worker in random.sample(workers, min(len(workers), MAX_WORKERS_ASKED_TO_COUNT)):
            with suppress(httpx.HTTPError, ValueError):
                url = worker.url + "/tokens"
                status, reply = await fetch(self._client, url, account, serialize(body))
                if status in (400, 417):
                    raise ApiError(400, "The LightLLM worker refused to count these tokens.")
                count = msgspec.json.decode(reply, type=_Count)
                return JSONResponse({"ntokens": count.ntokens})
        message = (
            "No tokenizer is loaded (see --tokenizer) or the text is too long for it, "
            "and no LightLLM worker answered."
        )
        raise ApiError(503, message, code="not_ready")

    async def _token_load(self, request: Request) -> Response:
        if self._survey is None or (
            self._survey.done() and time.monotonic() > self._survey_expires
        ):
            self._survey_expires = time.monotonic() + LOAD_LIFETIME
            self._survey = asyncio.create_task(self._loads())
        loads = await asyncio.shield(self._survey)
        means = map(fmean, zip(*loads, strict=True))  # None at all if no capacity is known.
        return JSONResponse(dict(zip_longest(_WorkerLoad.__struct_fields__, means)))

    async def _loads(self) -> list[Load]:
        workers = [w for w in self._placer.workers.values() if w.state is State.SERVING]
        loads = self._booked_loads(workers)
        asked = [w for w in workers if w.engine in NATIVE_ENGINES][:MAX_WORKERS_ASKED_FOR_LOAD]
        reported = await asyncio.gather(*map(self._reported_load, asked))
        loads |= {worker.id: load for worker, load in zip(asked, reported, strict=True) if load}
        return [load for by_rank in loads.values() for load in by_rank]

    def _booked_loads(self, workers: list[Worker]) -> dict[str, list[Load]]:
        """A worker that does not tell its capacity has room for one whole context at least."""
        statuses, loads = self._placer.describe().workers, {}
        for worker in workers:
            if capacity := worker.cache_tokens or worker.max_model_len:
                shares = (rank.active_tokens / capacity for rank in statuses[worker.id].ranks)
                loads[worker.id] = [(share, share, share) for share in shares]
        return loads

    async def _reported_load(self, worker: Worker) -> list[Load]:
        """Empty if it cannot say, as a `pd_master` cannot."""
        try:
            url = worker.url + "/token_load"  # One survey at a time serves all clients.
            _, reply = await fetch(self._client, url, Account.uncounted(), timeout=LOAD_TIMEOUT)
            return msgspec.json.decode(reply, type=_WorkerLoad).by_rank()
        except (httpx.HTTPError, ValueError):
            return []
