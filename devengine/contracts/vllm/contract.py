"""The worker's routes, and both legs of its hand-off."""

import secrets
import uuid
from array import array
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from devengine.contracts.call import Call, read_ids
from devengine.contracts.contract import Json, answering, convert, decode, require_json
from devengine.contracts.openai import OpenAI
from devengine.contracts.publisher import HIGH_WATER_MARK, Dialect, EventStreams
from devengine.contracts.reply import CompletionJson
from devengine.contracts.vllm import checks, events, metrics, prompts
from devengine.contracts.vllm.models import Models
from devengine.contracts.vllm.reply import VERSION, VllmJson
from devengine.contracts.vllm.turns import VllmTurnJson
from devengine.core import transfer
from devengine.core.cache import Cleared
from devengine.core.detokenizer import hold_characters
from devengine.core.errors import EngineFailed, Refused
from devengine.core.faults import Faults
from devengine.core.sequence import Emit, Run, SequenceState
from devengine.core.transfer import Address
from devengine.core.worker import Worker
from devengine.server import Exchange, Response, json_response


class _Ticket(msgspec.Struct):
    """The fields of `kv_transfer_params` that decode cannot do without."""

    remote_block_ids: list[Any]
    remote_engine_id: str
    remote_request_id: str
    remote_host: str
    remote_port: int
    remote_prefill_cached_tokens: int | None = None

    @property
    def address(self) -> Address:
        return Address(self.remote_host, self.remote_port)


class Vllm(OpenAI):
    turn_json = VllmTurnJson

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        for engine in worker.engines:
            engine.holdback = hold_characters
        worker.lengths.clips = True
        self._engine_id = str(uuid.uuid4())
        self._events: EventStreams | None = None
        self._dead = False
        self._models = Models(worker)
        self.routes |= {
            "GET /version": answering(lambda: {"version": VERSION}),
            "GET /kv_event_sources": answering(self._event_sources),
            "GET /metrics": self._metrics,
            "POST /tokenize": partial(prompts.tokenize, worker, self._models),
            "POST /detokenize": partial(prompts.detokenize, worker, self._models),
            "POST /v1/load_lora_adapter": self._models.load,
            "POST /v1/unload_lora_adapter": self._models.unload,
            "POST /reset_prefix_cache": self._reset_prefix_cache,
        }

    async def start(self) -> None:
        if self.settings.kv_events:
            describe = partial(events.describe, self.settings.block_size)
            topic = self.settings.kv_events_topic.encode()
            dialects = [Dialect(describe, topic)] * self.settings.dp_size
            self._events = EventStreams(self.worker, dialects)

    async def health(self, exchange: Exchange) -> Response:
        return Response(status=503) if self._dead else await super().health(exchange)

    def model_cards(self) -> list[Json]:
        return self._models.cards()

    async def complete(self, exchange: Exchange, faults: Faults, *, chat: bool) -> Response | None:
        if self._dead:
            raise EngineFailed("The engine is dead")
        try:
            return await super().complete(exchange, faults, chat=chat)
        except Refused:
            # A request that decode refuses frees prefill's blocks at once.
            with suppress(Refused):
                ticket = convert(decode(exchange.body, Json).get("kv_transfer_params"), _Ticket)
                await transfer.release(ticket.address, ticket.remote_request_id)
            raise

    def error_response(self, exchange: Exchange, error: Exception, status: int) -> Response:
        body = self.error_body(str(error), status)
        if isinstance(error, Refused):
            body["error"]["param"] = error.param
        return json_response(body, status)

    def check(self, call: Call) -> None:
        require_json(call.exchange)
        checks.check(call)

    def settle(self, call: Call) -> None:
        body = call.body
        call.adapter = self._models.adapter_for(body.model)
        if call.adapter:
            call.model_name = call.adapter.name
        if not call.chat and not body.max_tokens:  # A 0 asks for the echo alone.
            body.max_tokens = self.default_completion_tokens if body.max_tokens is None else 1
        if defaults := self.settings.generation_config:
            if body.temperature is None:
                body.temperature = defaults.temperature
            if most := defaults.max_new_tokens:  # A ceiling too, not only a default.
                body.max_tokens = min(body.max_tokens or most, most)
        if body.temperature == 0 and (body.n or 1) > 1:
            raise Refused("n must be 1 when using greedy sampling")

    def prompts(self, call: Call) -> list["array[int]"]:
        if not call.chat:
            return super().prompts(call)
        ids = _transfer_params(call).get("prompt_token_ids")
        if ids is None or call.body.echo or prompts.has_media(call.body):
            return [prompts.chat_prompt(self.worker, call.body)]
        return [read_ids(self.worker.model, ids)]

    def plan(self, call: Call) -> list[Run]:
        if request_id := call.exchange.headers.get("x-request-id"):
            call.id = ("chatcmpl-" if call.chat else "cmpl-") + request_id
            call.exchange.response_headers["x-request-id"] = request_id
        return [partial(self._run, call, job) for job in call.jobs]

    def reply(self, call: Call) -> CompletionJson:
        return VllmJson(call, self.worker.model.tokenizer, self.settings.block_size)

    async def _run(self, call: Call, job: SequenceState, emit: Emit) -> None:
        """The engine looks at the rank and the ticket only after a stream has begun."""
        wanted = call.exchange.headers.get("x-data-parallel-rank", "")
        params = _transfer_params(call)
        rank = self.worker.rank(int(wanted) if wanted.isdecimal() else None)
        if params.get("do_remote_prefill"):
            await self._decode_leg(self._ticket_or_death(params), rank, job, emit)
        elif params.get("do_remote_decode"):
            await self._prefill_leg(call, rank, job, emit)
        else:
            await self.worker.engines[rank].generate(job, emit)

    def open_stream(self, call: Call, index: int, chunk: Json) -> None:
        is_told = call.fields.get("return_token_ids") or (not call.chat and call.fields.get("echo"))
        holder = chunk if call.chat else chunk["choices"][0]
        holder["prompt_token_ids"] = call.jobs[index].prompt.tolist() if is_told else None

    async def _prefill_leg(self, call: Call, rank: int, job: SequenceState, emit: Emit) -> None:
        """Leaves `max_tokens` alone, and pins every job's blocks but tells only of the first."""
        worker, engine = self.worker, self.worker.engines[rank]
        key, port = f"{call.id}-{secrets.token_hex(4)}", await worker.outbox.port()
        prefilled = await engine.prefill(job)
        await engine.decode(prefilled, emit)
        worker.outbox.pin(key, prefilled, worker.source(rank))
        blocks = -(-len(job.prompt) // self.settings.block_size)
        call.reply_extras["kv_transfer_params"] = call.reply_extras.get("kv_transfer_params") or {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [list(range(1, blocks + 1))],
            "remote_engine_id": self._id_of(rank),
            "remote_request_id": key,
            "remote_host": call.exchange.connection.local_host,
            "remote_port": port,
            "tp_size": 1,
            "dcp_size": 1,
            "pp_size": 1,
            "remote_num_tokens": len(job.prompt),
            "remote_blocks_expiry_time": None,
            "transfer_mode": "pull",
            "remote_prefill_cached_tokens": job.cached_tokens,
        }

    async def _decode_leg(self, ticket: _Ticket, rank: int, job: SequenceState, emit: Emit) -> None:
        """Prefill's token is not carried over: it is produced again here."""
        if ticket.remote_engine_id == self._id_of(rank):  # The blocks stay pinned.
            raise self.worker.misuse("Cannot register local engine as remote")
        kv, _ = await self.worker.fetch(job, rank, ticket.address, ticket.remote_request_id)
        hits = ticket.remote_prefill_cached_tokens
        job.cached_tokens = len(job.prompt) if hits is None else hits
        engine = self.worker.engines[rank]
        await engine.decode(await engine.adopt(job, kv, first_token=None), emit)

    def _id_of(self, rank: int) -> str:
        """To NIXL, each data-parallel rank is an engine of its own."""
        return f"{self._engine_id}_dp{rank}" if self.settings.dp_size > 1 else self._engine_id

    def _ticket_or_death(self, params: Json) -> _Ticket:
        try:
            return convert(params, _Ticket)
        except Refused:
            self._dead = True  # The real engine fails an assertion, and exits.
            raise self.worker.misuse("`kv_transfer_params` is incomplete") from None

    def _event_sources(self) -> Json:
        if (streams := self._events) is None:
            return {}
        return {
            str(rank): {
                "enable_kv_cache_events": True,
                "publisher": "zmq",
                "endpoint": streams.endpoint(rank),
                "replay_endpoint": streams.replay_endpoint(rank),
                "buffer_steps": self.settings.kv_event_buffer,
                "hwm": HIGH_WATER_MARK,
                "max_queue_size": HIGH_WATER_MARK,
                "topic": self.settings.kv_events_topic,
            }
            for rank in range(self.settings.dp_size)
        }

    async def _metrics(self, exchange: Exchange) -> Response:
        return metrics.render(self.worker)

    async def _reset_prefix_cache(self, exchange: Exchange) -> Response:
        for engine in self.worker.engines:
            engine.cache.empty(Cleared())
        return json_response({"success": True})


def _transfer_params(call: Call) -> Json:
    return convert(call.fields.get("kv_transfer_params") or {}, Json)
