"""TensorRT-LLM, in old and new releases. It calls prefill `context` and decode `generation`."""

import hashlib
import hmac
import json
import random

import msgspec
from msgspec import Raw

from controlplane.workers import Worker
from proxy.engines.adapter import Destination, Dialect, LegSender, WorkerResponse, unstreamed
from proxy.engines.prefill_first import DecodeRequest, PrefillFirst, as_whole_answer
from proxy.protocol import outline
from proxy.protocol.chunks import CHAT
from proxy.protocol.errors import ApiError, detach
from proxy.protocol.fields import (
    NULL,
    SMALL_BYTES,
    Fields,
    decode_fields,
    encode,
    is_object,
    raw,
    read,
    without,
)
from proxy.request import Sequence
from proxy.upstream.errors import WorkerError
from proxy.upstream.exchange import Exchange
from proxy.upstream.faults import Cause, WorkerFault

PARAMS = "disaggregated_params"
REQUEST_ID = "disagg_request_id"
PROMPT_IDS = ("prompt_token_ids", "prompt_token_ids_b64")
_SIGNED = ("ctx_info_endpoint", "encoded_opaque_state")
_GOES_ON = ("length", "not_finished")  # The prefill leg's finish reasons if decode has work to do.
_CONTEXT_FIRST = 0  # A `schedule_style`.


class _Choice(msgspec.Struct):
    finish_reason: str | None = None
    disaggregated_params: Fields | None = None


class _PrefillReply(msgspec.Struct):
    choices: list[_Choice]
    usage: Raw = NULL
    prompt_token_ids: Raw = NULL
    prompt_token_ids_b64: Raw = NULL


_decode_prefill_reply = msgspec.json.Decoder(_PrefillReply).decode


class Adapter(PrefillFirst):
    dialect = Dialect(
        handoff={PARAMS},
        prompt={*PROMPT_IDS},
        keep_stop={"include_stop_str_in_output"},
        choice={"stop_reason", "token_ids"},
    )

    async def aggregated(self, legs: LegSender, to: Destination) -> WorkerResponse:
        return WorkerResponse(await legs.call(to, _accepted(legs.sequence.fields)))

    async def disaggregated(self, legs: LegSender, prefill: Destination) -> WorkerResponse:
        """Old workers refuse a request id, new ones need it, and only trying tells them apart."""
        if REQUEST_ID not in legs.pools.to(prefill.worker).refused_fields:
            try:
                return await super().disaggregated(legs, prefill)
            except ApiError as refusal:
                if REQUEST_ID not in refusal.message:
                    raise
                detach(refusal)
        return await _WITHOUT_ID.disaggregated(legs, prefill)

    def chat_from_ids(self, worker: Worker, ids: Raw) -> Fields:
        return {"prompt_token_ids": ids}

    def turn_from_ids(self, ids: Raw) -> Fields:
        return {"prompt_token_ids": ids}

    def rank_header(self, to: Destination) -> bytes:
        return b""  # A worker chooses its own rank.

    def prefill_fields(self, legs: LegSender, prefill: Destination) -> Fields:
        # Random, so that replicas need no node ids. Lower ids are the workers' own.
        return _context_only(legs.sequence, {REQUEST_ID: random.randrange(2**62, 2**63 - 1)})

    def read_prefill(
        self, legs: LegSender, prefill: Exchange, body: bytes
    ) -> DecodeRequest | WorkerResponse:
        sequence, reply = legs.sequence, _decode_prefill_reply(body)
        (choice,) = reply.choices
        params = choice.disaggregated_params or {}
        if choice.finish_reason not in _GOES_ON and params.get("remote_tail_start", NULL) == NULL:
            return _ended_at_first_token(sequence, prefill, body)
        sequence.timeline.handoff_id = msgspec.json.decode(params["ctx_request_id"], type=int)
        # The object is opaque, but a key that is present shows that this release knows it.
        params["request_type"] = raw("generation_only")
        if "schedule_style" in params:
            params["schedule_style"] = raw(_CONTEXT_FIRST)
        if "ctx_usage" in params:
            params["ctx_usage"] = reply.usage
        fields = _accepted(sequence.fields) | _prompt_fields(sequence, reply)
        fields[PARAMS] = raw(params)
        key = legs.pools.settings.handoff_key
        prompt_ids = None if reply.prompt_token_ids == NULL else reply.prompt_token_ids
        return DecodeRequest(fields, signature_header(params, key) if key else b"", prompt_ids)

    def response(self, legs: LegSender, decode: Exchange, sent: DecodeRequest) -> WorkerResponse:
        decode.classify = _classify_decode_error
        rewrite = None if legs.sequence.request.stream else _hide_handoff
        return WorkerResponse(decode, rewrite, sent.prompt_ids)


class _WithoutRequestId(Adapter):
    """For a worker that may be too old for a request id.

    A refusal that names the id proves nothing, since it may quote the client's own text. So the
    worker counts as old only once it has answered with a hand-off that has no place for one.
    """

    async def disaggregated(self, legs: LegSender, prefill: Destination) -> WorkerResponse:
        return await PrefillFirst.disaggregated(self, legs, prefill)

    def prefill_fields(self, legs: LegSender, prefill: Destination) -> Fields:
        return _context_only(legs.sequence, {})

    def read_prefill(
        self, legs: LegSender, prefill: Exchange, body: bytes
    ) -> DecodeRequest | WorkerResponse:
        request = super().read_prefill(legs, prefill, body)
        if isinstance(request, DecodeRequest):
            params = read(request.fields, PARAMS, Fields) or {}
            if REQUEST_ID not in params:
                legs.pools.to(prefill.worker).refused_fields.add(REQUEST_ID)
        return request


_WITHOUT_ID = _WithoutRequestId()


def _context_only(sequence: Sequence, params: dict[str, object]) -> Fields:
    handoff = raw({"request_type": "context_only"} | params)
    return unstreamed(_accepted(sequence.fields)) | {PARAMS: handoff}


def _accepted(fields: Fields) -> Fields:
    """Workers refuse fields that they do not know, and routing has made use of this one."""
    return without(fields, "prompt_cache_key") if "prompt_cache_key" in fields else fields


def signature_header(params: Fields, key: str) -> bytes:
    signed = {name: read(params, name, object) for name in _SIGNED}
    if (salt := read(params, "multimodal_cache_salt", object)) is not None:
        signed["multimodal_cache_salt"] = salt
    message = json.dumps(signed, sort_keys=True, separators=(",", ":"))
    digest = hmac.new(key.encode(), message.encode(), hashlib.sha256).hexdigest()
    return b"x-trtllm-disagg-auth: sha256=%b\r\n" % digest.encode()


def _classify_decode_error(error: WorkerError, worker: Worker) -> Exception:
    """A decode worker reports its own failures as 400s, though prefill has accepted the request."""
    failure = error.classify(worker)
    if isinstance(failure, ApiError) and failure.code != "context_length_exceeded":
        return WorkerFault(worker, Cause.DISPUTED, "refused a prefilled request", failure)
    return failure


def _prompt_fields(sequence: Sequence, reply: _PrefillReply) -> Fields:
    """The prefill worker's token ids spare the decode worker from tokenizing again."""
    if sequence.path != CHAT:
        return {} if reply.prompt_token_ids == NULL else {"prompt": reply.prompt_token_ids}
    if is_object(sequence.fields.get("tool_choice", NULL)):
        return {}  # Some workers refuse a named tool together with ids.
    return {name: ids for name in PROMPT_IDS if (ids := getattr(reply, name)) != NULL}


def _ended_at_first_token(sequence: Sequence, prefill: Exchange, body: bytes) -> WorkerResponse:
    if len(body) > SMALL_BYTES:
        sequence.request.account.afford(2 * len(body) + outline.decoded_size(body))
    body = _hide_handoff(encode(without(decode_fields(body), *PROMPT_IDS)))
    return as_whole_answer(sequence, prefill, body)


def _hide_handoff(body: bytes) -> bytes:
    """The hand-off object holds workers' addresses."""
    if PARAMS.encode() not in body:
        return body
    reply = decode_fields(body)
    choices = msgspec.json.decode(reply["choices"], type=list[Fields])
    return encode(reply | {"choices": raw([without(choice, PARAMS) for choice in choices])})
