"""The worker's routes, and both legs of its hand-off."""

import base64
import hmac
import itertools
from array import array
from collections.abc import Sequence
from functools import partial

import msgspec

from devengine.contracts import chats
from devengine.contracts.call import Call, is_batch, read_ids
from devengine.contracts.contract import Json, answering, convert
from devengine.contracts.openai import OpenAI, error_fields
from devengine.contracts.trtllm.events import EventBuffer
from devengine.contracts.trtllm.perf import PerfMetrics
from devengine.contracts.trtllm.schema import (
    RELEASES,
    VERSIONS,
    Handoff,
    SchemaViolation,
    check_fields,
)
from devengine.contracts.trtllm.turns import TensorRtLlmTurnJson, forced_prefix
from devengine.core.engine import Prefilled
from devengine.core.errors import Cut, EngineFailed, Refused, TransferFailed
from devengine.core.sequence import Emit, Run, SequenceState, Step
from devengine.core.transfer import Address
from devengine.core.worker import Worker
from devengine.server import Exchange, Response, json_response

MAX_BATCH_SIZE = 64  # Reported, not enforced.


class TensorRtLlm(OpenAI):
    releases = RELEASES
    owner = "tensorrt_llm"
    failure_status = 400  # Even for the worker's own failures.
    default_completion_tokens = None
    turn_json = TensorRtLlmTurnJson

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        for engine in worker.engines:
            engine.cache.keeps_partial_blocks = True
        self._request_ids = itertools.count(1)
        self._events = EventBuffer(worker) if self.settings.kv_events else None
        self._perf = PerfMetrics(worker)
        self.routes |= {
            "GET /health_generate": self.health,
            "GET /version": answering(lambda: {"version": VERSIONS[self.release]}),
            "GET /metrics": answering(self._perf.iterations),
            "GET /perf_metrics": answering(self._perf.drain),
            "GET /steady_clock_offset": self._perf.read_clock,
            "POST /steady_clock_offset": self._perf.set_offset,
            "POST /kv_cache_events": self._kv_cache_events,
        }
        if self._events:
            self.routes["POST /dev/offload"] = answering(self._events.announce_offload)
        if self.release != "early":
            self.routes["GET /server_info"] = answering(self._server_info)

    def error_body(self, message: str, status: int) -> Json:
        return {"object": "error", **error_fields(message, status)}

    def error_response(self, exchange: Exchange, error: Exception, status: int) -> Response:
        if isinstance(error, SchemaViolation):
            return json_response({"error": str(error)}, status)
        return super().error_response(exchange, error, status)

    def error_event(self, error: EngineFailed) -> Json:
        if isinstance(error, TransferFailed):
            raise Cut  # The real worker has no error event. Only an injected failure gets one.
        return super().error_event(error)

    def check(self, call: Call) -> None:
        check_fields(call.fields, self.release, chat=call.chat)
        super().check(call)
        if handoff := _handoff(call):
            self._check_handoff(call, handoff)
        has_ids = call.fields.get("prompt_token_ids") or call.fields.get("prompt_token_ids_b64")
        if has_ids and isinstance(call.fields.get("tool_choice"), dict) and self.release == "late":
            raise Refused("A named `tool_choice` cannot go with `prompt_token_ids`")
        _apply_defaults(call)

    def prompts(self, call: Call) -> list["array[int]"]:
        ids = call.fields.get("prompt_token_ids")
        if packed := call.fields.get("prompt_token_ids_b64"):
            try:
                ids = array("I", base64.b64decode(packed))
            except (TypeError, ValueError) as error:
                raise Refused("`prompt_token_ids_b64` is not packed token ids") from error
        if ids is not None:
            return [read_ids(self.worker.model, ids)]
        if call.body.tools:
            call.body.tools = chats.as_declared(call.body.tools)
        prompts = super().prompts(call)
        if call.chat and self.settings.tool_call_parser:
            prompts[0] += self.worker.model.tokenizer.encode(forced_prefix(call.body))
        return prompts

    def choice_fields(self, call: Call, index: int, steps: Sequence[Step]) -> Json:
        return {"stop_reason": steps[-1].matched_stop}

    def plan(self, call: Call) -> list[Run]:
        return [partial(self._run, call, job) for job in call.jobs]

    async def _run(self, call: Call, job: SequenceState, emit: Emit) -> None:
        handoff, request_id = _handoff(call), next(self._request_ids)
        if handoff is None:
            await self.worker.engines[self.worker.rank()].generate(job, emit)
        elif handoff.request_type == "context_only":
            handoff.ctx_request_id = handoff.disagg_request_id or request_id
            await self._context_leg(call, handoff, emit)
        else:
            await self._generation_leg(job, handoff, emit)
        self._perf.add(job, request_id, handoff.ctx_request_id if handoff else None)

    async def _context_leg(self, call: Call, handoff: Handoff, emit: Emit) -> None:
        [job], rank = call.jobs, self.worker.rank()
        engine = self.worker.engines[rank]
        address = Address(call.exchange.connection.local_host, await self.worker.outbox.port())
        job.max_tokens = 1
        prefilled = await engine.prefill(job)

        async def hand_off(step: Step) -> None:
            ticket = Handoff(request_type="context_only")
            if step.finish_reason == "length":
                key = str(handoff.ctx_request_id)
                self.worker.outbox.pin(key, prefilled, self.worker.source(rank))
                ticket = self._ticket(handoff, prefilled, address, rank)
            call.choice_extras["disaggregated_params"] = ticket.as_known_to(self.release)
            await emit(step)

        await engine.decode(prefilled, hand_off)
        if handoff.return_prompt_token_ids_b64 and call.chat:
            call.reply_extras["prompt_token_ids_b64"] = base64.b64encode(job.prompt).decode()
        else:
            call.reply_extras["prompt_token_ids"] = job.prompt.tolist()

    def _ticket(self, asked: Handoff, prefilled: Prefilled, address: Address, rank: int) -> Handoff:
        return Handoff(
            request_type="context_only",
            first_gen_tokens=[prefilled.first_token.id],
            first_gen_log_probs=[prefilled.first_token.logprob],
            ctx_request_id=asked.ctx_request_id,
            disagg_request_id=asked.disagg_request_id,
            encoded_opaque_state=base64.b64encode(msgspec.json.encode(address)).decode(),
            ctx_dp_rank=rank,
        )

    async def _generation_leg(self, job: SequenceState, ticket: Handoff, emit: Emit) -> None:
        try:
            state = base64.b64decode(ticket.encoded_opaque_state or "")
            address = msgspec.json.decode(state, type=Address)
        except ValueError:
            raise self.worker.misuse("`encoded_opaque_state` is not a context worker's") from None
        rank = self.worker.rank()
        key = str(ticket.disagg_request_id or ticket.ctx_request_id)
        kv, parcel = await self.worker.fetch(job, rank, address, key)
        first_token = parcel.first_token
        if ticket.first_gen_tokens != [first_token.id] or str(ticket.ctx_request_id) != key:
            raise self.worker.misuse("`disaggregated_params` was changed on the way")
        if ticket.ctx_usage and ticket.ctx_usage.prompt_tokens_details:
            job.cached_tokens = ticket.ctx_usage.prompt_tokens_details.cached_tokens
        engine = self.worker.engines[rank]
        await engine.decode(await engine.adopt(job, kv, first_token), emit)

    def _check_handoff(self, call: Call, handoff: Handoff) -> None:
        self._check_signature(call, handoff)
        prompt, choices = call.body.prompt, call.fields.get("best_of") or call.body.n or 1
        if choices != 1 or (is_batch(prompt) and len(prompt or ()) > 1):
            raise Refused("Disaggregated serving takes one prompt and one choice")
        if handoff.schedule_style:
            raise Refused("The devengine does not schedule generation first")
        # Only a worker that is meant to prefill is started with `disable_overlap_scheduler`.
        overlaps = self.settings.role == "generation" and self.release != "late"
        if overlaps and handoff.request_type == "context_only":
            raise Refused("Context only requests are not supported when overlap is enabled")

    def _check_signature(self, call: Call, handoff: Handoff) -> None:
        key = self.settings.internal_request_auth_key
        signed = {
            "ctx_info_endpoint": handoff.ctx_info_endpoint,
            "encoded_opaque_state": handoff.encoded_opaque_state,
        }
        if not key or all(value is None for value in signed.values()):
            return
        digest = hmac.new(key.encode(), msgspec.json.encode(signed), "sha256").hexdigest()
        given = call.exchange.headers.get("x-trtllm-disagg-auth", "")
        if not hmac.compare_digest(given.encode(), f"sha256={digest}".encode()):
            raise Refused("The hand-off's signature is missing or wrong")

    def _server_info(self) -> Json:
        info: Json = {"disaggregated_params": {}}
        if self.release == "late":
            info["max_batch_size"] = MAX_BATCH_SIZE
            info["tokens_per_block"] = self.settings.block_size
            info["kv_cache_hash_algo"] = "v1_block_key"
        return info

    async def _kv_cache_events(self, exchange: Exchange) -> Response:
        if self._events is None:
            return json_response([])
        events = await self._events.drain(wait=self.release != "late")
        return Response(events, content_type="application/json")


def _apply_defaults(call: Call) -> None:
    """Where TensorRT-LLM reads a field otherwise than OpenAI does."""
    body = call.body
    body.logprobs = body.logprobs or None  # A completion's 0 is off.
    if options := body.stream_options:
        options.include_usage = call.fields["stream_options"].get("include_usage", True)
        options.continuous_usage_stats = options.include_usage and options.continuous_usage_stats


def _handoff(call: Call) -> Handoff | None:
    fields = call.fields.get("disaggregated_params")
    if fields is None:
        return None
    handoff = convert(fields, Handoff)
    return None if handoff.request_type == "context_and_generation" else handoff
