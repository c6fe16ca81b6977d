"""The worker's routes."""

import asyncio
from array import array
from functools import partial

import msgspec

from devengine.contracts.call import Call, is_batch, read_ids
from devengine.contracts.contract import Json, answering, convert, decode, require_json
from devengine.contracts.openai import OpenAI, error_fields
from devengine.contracts.publisher import Dialect, EventStreams
from devengine.contracts.reply import CompletionJson
from devengine.contracts.sglang import checks, prompts
from devengine.contracts.sglang.events import TaggedArrays, as_maps
from devengine.contracts.sglang.extras import Extras
from devengine.contracts.sglang.info import Info
from devengine.contracts.sglang.models import Models, default_temperature
from devengine.contracts.sglang.native import NativeRoute
from devengine.contracts.sglang.reply import SgLangJson
from devengine.contracts.sglang.scheduler import NEW, OLD, Scheduler
from devengine.contracts.sglang.turns import SgLangTurnJson
from devengine.core.cache import Cleared
from devengine.core.errors import Refused
from devengine.core.lengths import Lengths
from devengine.core.sequence import Run
from devengine.core.worker import Worker
from devengine.server import Exchange, Response, json_response

HEALTH_GENERATE_SECONDS = 1  # The real route never answers sooner.
PROMPT_MARGIN = 6  # A prompt must leave one token for the answer, and five more.
ADAPTER_PATHS = ("/load_lora_adapter", "/unload_lora_adapter")
ADMIN_PATHS = (*ADAPTER_PATHS, "/abort_request", "/flush_cache")


class _Abort(msgspec.Struct):
    rid: str | None = None
    abort_all: bool = False


class SgLang(OpenAI):
    releases = (OLD, NEW)
    turn_json = SgLangTurnJson

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self.holds_headers = self.release == NEW
        pool = self.settings.max_total_tokens
        longest = min(worker.max_length, pool or worker.max_length)
        worker.lengths = Lengths(longest, PROMPT_MARGIN, pool=pool, page=self.settings.block_size)
        self._models = Models(worker)
        self._scheduler = Scheduler(worker, self.release)
        self._info = info = Info(worker, self.release)
        generate = self.inference(NativeRoute(worker, self._scheduler, self._models))
        extras = Extras(worker, self._scheduler)
        self.routes |= {
            "POST /generate": generate,
            "PUT /generate": generate,
            "POST /v1/embeddings": self.inference(extras.embeddings),
            "POST /v1/rerank": self.inference(extras.rerank),
            "POST /v1/responses": self.inference(extras.responses),
            "POST /load_lora_adapter": self._models.load,
            "POST /unload_lora_adapter": self._models.unload,
            "POST /abort_request": self._abort,
            "GET /flush_cache": self._flush_cache,
            "POST /flush_cache": self._flush_cache,
            "GET /health_generate": self._health_generate,
            "GET /get_server_info": answering(info.server),
            "GET /get_model_info": answering(info.model),
        }
        for prefix in ("", "/v1"):
            self.routes[f"POST {prefix}/tokenize"] = partial(
                prompts.tokenize, worker, takes_messages=self.release == NEW
            )
            self.routes[f"POST {prefix}/detokenize"] = partial(prompts.detokenize, worker)
        if self.settings.batching:
            self.routes["GET /metrics"] = info.metrics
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

    async def handle(self, exchange: Exchange) -> Response | None:
        locked = self.release == NEW and not self.settings.admin_api_key
        if locked and exchange.path in ADAPTER_PATHS:
            return json_response({"error": "This route needs --admin-api-key"}, 403)
        return await super().handle(exchange)

    def key_for(self, path: str) -> str | None:
        admin_key = self.settings.admin_api_key if path in ADMIN_PATHS else None
        return admin_key or super().key_for(path)

    def error_body(self, message: str, status: int) -> Json:
        return {"object": "error", **error_fields(message, status)}

    def error_response(self, exchange: Exchange, error: Exception, status: int) -> Response:
        if exchange.path == "/v1/responses":
            return json_response({"error": error_fields(str(error), status)}, status)
        return super().error_response(exchange, error, status)

    def model_cards(self) -> list[Json]:
        return self._models.cards()

    def check(self, call: Call) -> None:
        require_json(call.exchange)
        checks.check(call)
        wants_ids = any(map(call.fields.get, ("return_token_ids", "return_prompt_token_ids")))
        if call.chat and call.body.stream and wants_ids and self.release == NEW:
            raise Refused("Token ids are not returned with a streamed chat")

    def settle(self, call: Call) -> None:
        body = call.body
        call.adapter = self._models.adapter_for(body.model, call.fields)
        call.model_name = "default" if body.model is None else body.model
        if body.temperature is None:
            body.temperature = default_temperature(self.settings, chat=call.chat)

    def prompts(self, call: Call) -> list["array[int]"]:
        if not call.chat:
            return super().prompts(call)
        if self.release == NEW and (ids := call.fields.get("input_ids")) is not None:
            prompts.check(call.body)
            return [read_ids(self.worker.model, ids)]
        return [prompts.chat_prompt(self.worker, call.body)]

    def reply(self, call: Call) -> CompletionJson:
        return SgLangJson(call, self.worker.model.tokenizer, gives_ids=self.release == NEW)

    def plan(self, call: Call) -> list[Run]:
        fields = call.fields
        if rank := call.exchange.headers.get("x-data-parallel-rank"):
            fields = {**fields, "routed_dp_rank": convert(rank, int, strict=False)}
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
