"""The worker's routes."""

import asyncio
from collections.abc import Sequence
from functools import partial

import msgspec

from devengine.contracts.call import Call, is_batch
from devengine.contracts.contract import Json, answering, decode
from devengine.contracts.openai import OpenAI, error_fields
from devengine.contracts.publisher import Dialect, EventStreams
from devengine.contracts.sglang.events import TaggedArrays, as_maps
from devengine.contracts.sglang.extras import Extras
from devengine.contracts.sglang.info import Info
from devengine.contracts.sglang.native import NativeRoute
from devengine.contracts.sglang.scheduler import NEW, OLD, Scheduler
from devengine.core.cache import Cleared
from devengine.core.errors import Refused
from devengine.core.sequence import Run, Step
from devengine.core.worker import Worker
from devengine.server import Exchange, Response, json_response

HEALTH_GENERATE_SECONDS = 1  # The real route never answers sooner.


class _Abort(msgspec.Struct):
    rid: str | None = None
    abort_all: bool = False


class SgLang(OpenAI):
    releases = (OLD, NEW)
    owner = "sglang"

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self.holds_headers = self.release == NEW
        self._scheduler = Scheduler(worker, self.release)
        self._info = info = Info(worker, self.release)
        generate = self.inference(NativeRoute(worker, self._scheduler))
        extras = Extras(worker, self._scheduler)
        self.routes |= {
            "POST /generate": generate,
            "PUT /generate": generate,
            "POST /v1/embeddings": self.inference(extras.embeddings),
            "POST /v1/rerank": self.inference(extras.rerank),
            "POST /v1/responses": self.inference(extras.responses),
            "POST /abort_request": self._abort,
            "GET /flush_cache": self._flush_cache,
            "POST /flush_cache": self._flush_cache,
            "GET /health_generate": self._health_generate,
            "GET /get_server_info": answering(info.server),
            "GET /get_model_info": answering(info.model),
        }
        if self.release == OLD:
            self.routes["GET /get_load"] = answering(info.old_loads)
        else:
            self.routes |= {
                "GET /ready": self.health,
                "GET /server_info": answering(info.server),
                "GET /model_info": answering(info.model),
                "GET /v1/loads": answering(info.loads),
            }

    async def start(self) -> None:
        worker, size = self.worker, self.settings.block_size
        if self.settings.role == "context":
            worker.outbox.admits_early_pullers = True
            self._info.bootstrap_port = await worker.outbox.port()
        if self.settings.role == "generation":
            for engine in worker.engines:
                engine.cache.capacity = 0  # A decode worker has no prefix cache.
        elif self.settings.kv_events:
            old = self.release == OLD
            dialects = [
                Dialect(TaggedArrays(size) if old else partial(as_maps, size), b"", not old)
                for _ in worker.engines
            ]
            self._info.events = EventStreams(worker, dialects)

    def error_body(self, message: str, status: int) -> Json:
        return {"object": "error", **error_fields(message, status)}

    def error_response(self, exchange: Exchange, error: Exception, status: int) -> Response:
        if exchange.path == "/v1/responses":
            return json_response({"error": error_fields(str(error), status)}, status)
        if exchange.path == "/generate" and status < 500:
            return json_response({"error": {"message": str(error)}}, status)
        return super().error_response(exchange, error, status)

    def model_card(self) -> Json:
        name = self.settings.served_model_name
        return super().model_card() | {"root": name, "max_model_len": self.worker.max_length}

    def check(self, call: Call) -> None:
        if not call.exchange.headers.get("content-type", "").startswith("application/json"):
            raise Refused("Unsupported Media Type: only 'application/json' is allowed")

    def choice_fields(self, call: Call, index: int, steps: Sequence[Step]) -> Json:
        return {"matched_stop": steps[-1].matched_stop}

    def plan(self, call: Call) -> list[Run]:
        fields = call.fields
        if (rank := call.exchange.headers.get("x-data-parallel-rank", "")).isdecimal():
            fields = {**fields, "routed_dp_rank": int(rank)}
        batch = not call.chat and is_batch(call.body.prompt)
        scheduler = self._scheduler
        placements = scheduler.place(
            fields, call.jobs, n=call.body.n or 1, batch=batch, native=False
        )
        call.id = placements[0].rid
        return [partial(scheduler.run, *pair) for pair in zip(call.jobs, placements, strict=True)]

    async def _abort(self, exchange: Exchange) -> Response:
        self.record(exchange)
        self.worker.stats.abort_calls += 1
        abort = decode(exchange.body, _Abort)
        self._scheduler.abort(abort.rid or "", everything=abort.abort_all)
        return Response()

    async def _flush_cache(self, exchange: Exchange) -> Response:
        if self.worker.stats.open:
            return Response(b"Cache not flushed: requests are running or waiting.\n", 400)
        for engine in self.worker.engines:
            engine.cache.empty(Cleared())
        return Response(b"Cache flushed.\n")

    async def _health_generate(self, exchange: Exchange) -> Response:
        await asyncio.sleep(HEALTH_GENERATE_SECONDS)
        return await self.health(exchange)
