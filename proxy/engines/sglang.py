"""SGLang, which hands off by dual dispatch.

Both legs leave at once, with the same fresh room number. The decode worker finds its partner by
that number at the prefill worker's bootstrap port, and the decode leg's response is the answer. A
leg waits minutes for a partner that never comes, so if either fails before the first token, both
are aborted.
"""

import random
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Raw

from controlplane.workers import Worker
from proxy.engines.adapter import (
    Destination,
    Dialect,
    EngineAdapter,
    LegSender,
    WorkerResponse,
    unstreamed,
)
from proxy.engines.openai_transcript import OpenAiTranscript
from proxy.engines.transcript import (
    FAILED_REASONS,
    FINISH,
    OUTPUT,
    Event,
    Transcript,
    Usage,
    decode_event,
)
from proxy.http.send_queue import Piece
from proxy.protocol import outline
from proxy.protocol.chunks import CHAT, COMPLETIONS
from proxy.protocol.errors import ApiError, bad_field, detach
from proxy.protocol.fields import (
    FALSE,
    NULL,
    TRUE,
    Fields,
    encode,
    given,
    raw,
    serialize,
    without,
)
from proxy.request import Sequence
from proxy.upstream.connection import Connection
from proxy.upstream.errors import WorkerError
from proxy.upstream.exchange import Exchange
from proxy.upstream.faults import WorkerFault
from proxy.upstream.pools import BACKGROUND_SECONDS, WorkerPools

GENERATE = b"/generate"  # Its native route.
DEFAULT_BOOTSTRAP_PORT = 8998
_PROMPT_LOGPROBS = ("input_token_logprobs", "input_top_logprobs", "input_token_ids_logprobs")
# A worker records these for the tokens that it computes, so decode's are wrong for the prompt.
_PER_TOKEN_RECORDS = ("return_routed_experts", "return_indexer_topk")
_RANK_FIELDS = ("routed_dp_rank", "data_parallel_rank")  # The new name and the old.
_PAIRING_FIELDS = {
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "bootstrap_pair_key", "rid"),
    *("disagg_prefill_dp_rank", "decode_tp_size"),
}
# Meant for its own processes and for routers. Most name an address, which a worker would dial.
_INTERNAL_FIELDS = {
    *("http_worker_ipc", "kv_hints", "encoder_urls", "encoder_handoff"),
    *("need_wait_for_mm_inputs", "num_items_assigned"),
}


class Adapter(EngineAdapter):
    dialect = Dialect(
        handoff={*_PAIRING_FIELDS, *_RANK_FIELDS, *_INTERNAL_FIELDS},
        grammar={"json_schema", "regex", "ebnf", "stop_regex"},
        prompt={"input_ids"},
        keep_stop={"no_stop_trim"},
        choice={"matched_stop"},
    )

    async def aggregated(self, legs: LegSender, to: Destination) -> WorkerResponse:
        _refuse_unsure_salt(legs.sequence, to.worker)
        fields, rewrite = _with_spelling(legs.sequence, to.worker)
        if to.rank is not None:  # The native route has no header for it.
            fields = fields | dict.fromkeys(_RANK_FIELDS, raw(to.rank))
        return WorkerResponse(await legs.call(to, fields), rewrite)

    async def disaggregated(self, legs: LegSender, prefill: Destination) -> WorkerResponse:
        sequence, decode = legs.sequence, legs.decode
        _refuse_what_needs_one_worker(sequence)
        _refuse_unsure_salt(sequence, prefill.worker, decode.worker)
        to_prefill, to_decode = await _connect_both(legs.pools, prefill.worker, decode.worker)
        fields, rewrite = _with_spelling(sequence, decode.worker)
        fields = fields | self.pairing_fields(prefill.worker, prefill.rank)
        prefill_body, decode_body = _bodies(fields, prefill, decode)
        prefill_leg = legs.send(to_prefill, prefill_body)
        decode_leg = legs.send(to_decode, decode_body)
        legs.on_abandon = partial(_abort, legs.pools, (prefill_leg, decode_leg), fields["rid"])
        prefill_leg.when_done(partial(_prefill_ended, legs, prefill_leg, decode_leg))
        if sequence.path == GENERATE and given(fields, "return_logprob"):
            return await _with_prompt_logprobs(legs, prefill_leg, decode_leg)
        return WorkerResponse(decode_leg, rewrite)

    def chat_from_ids(self, worker: Worker, ids: Raw) -> Fields:
        if worker.version.startswith("0."):  # It may ignore them, and start the answer again.
            return {}
        # Should a release do that all the same, its running counts give it away.
        counts = raw({"include_usage": True, "continuous_usage_stats": True})
        return {"input_ids": ids, "separate_reasoning": FALSE, "stream_options": counts}

    def turn_from_message(self) -> Fields:
        """Given ids, its parser would not know whether the reasoning has ended."""
        return {"continue_final_message": TRUE}

    def tokenize_fields(self, fields: Fields) -> Fields:
        if "messages" not in fields:
            return {"prompt": fields.get("prompt", NULL)}
        # It reads a whole chat request, and also two fields that the chat route ignores.
        return without(unstreamed(fields), "add_generation_prompt", "add_special_tokens", "prompt")

    def pairing_fields(self, prefill: Worker, rank: int | None = None) -> Fields:
        room, rank_field = random.getrandbits(62) + prefill.dp_ranks, {}
        if rank is not None:
            # The remainder is all that old releases go by. New ones do so only with their default
            # `load_balance_method`, so they are also told the rank.
            room += rank - room % prefill.dp_ranks
            rank_field = {"disagg_prefill_dp_rank": raw(rank)}
        return rank_field | {
            "bootstrap_host": _bootstrap_host(prefill.url),
            "bootstrap_port": raw(prefill.bootstrap_port or DEFAULT_BOOTSTRAP_PORT),
            "bootstrap_room": raw(room),
            # Aborts match by prefix, so all ids have one length.
            "rid": raw(f"{random.getrandbits(128):032x}"),
        }


class _MetaInfo(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    finish_reason: dict[str, Any] | None = None


class _GenerateReply(msgspec.Struct, gc=False):
    meta_info: _MetaInfo = msgspec.field(default_factory=_MetaInfo)
    error: msgspec.Raw = NULL


_GENERATE_REPLY = msgspec.json.Decoder(_GenerateReply)


class GenerateTranscript(Transcript):
    """For the native route."""

    __slots__ = ()

    @classmethod
    def check_whole(cls, worker: Worker, body: bytes) -> Usage | None:
        transcript = cls(worker)
        transcript.note(body)
        return transcript.usage

    def note(self, data: bytes) -> Event:
        reply: _GenerateReply | None = decode_event(_GENERATE_REPLY, data, self.worker)
        if reply is not None:
            meta = reply.meta_info
            self.usage = Usage.of(meta.prompt_tokens, meta.cached_tokens, meta.completion_tokens)
            if reason := meta.finish_reason:
                if reason.get("type") in FAILED_REASONS:
                    raise WorkerError.from_json(reason).classify(self.worker)
                return FINISH
        return OUTPUT


class _Choice(msgspec.Struct, gc=False):
    delta: Fields = {}
    logprobs: Raw = NULL
    finish_reason: str | None = None


class _Choices(msgspec.Struct, gc=False):
    choices: list[_Choice] = []


_decode_choices = msgspec.json.Decoder(_Choices).decode


def _with_spelling(
    sequence: Sequence, worker: Worker
) -> tuple[Fields, Callable[[bytes], bytes] | None]:
    """A resume needs the tags around the reasoning, and only logprobs have them.

    This gives the body, and what hides the logprobs from a client that has not asked for them.
    """
    fields = sequence.fields
    resumable = sequence.request.stream and (sequence.resumes_left or sequence.continuation)
    if not (worker.reasoning_logprobs and resumable and sequence.path == CHAT):
        return fields, None
    if given(fields, "logprobs"):
        return fields, None
    return without(fields, "top_logprobs") | {"logprobs": TRUE}, _hide_logprobs


def _hide_logprobs(data: bytes) -> bytes:
    """Nothing is left of an event that was sent only for their sake."""
    choices = _decode_choices(data).choices
    if not choices or (choice := choices[0]).logprobs == NULL:
        return data
    if not choice.finish_reason and [*choice.delta.values()].count(NULL) == len(choice.delta):
        return b""
    return data.replace(choice.logprobs, b"null", 1)  # Inside a text its quotes would be escaped.


def _refuse_unsure_salt(sequence: Sequence, *workers: Worker) -> None:
    """A release that does not know the field would ignore it, and share the tenant's cache."""
    if sequence.needs_salt and any(worker.version.startswith("0.") for worker in workers):
        message = "This tenant has a cache of its own (`own_cache`), which needs SGLang 1.0."
        raise ApiError(400, message, code="no_cache_salt", param="model")


def _refuse_what_needs_one_worker(sequence: Sequence) -> None:
    fields = sequence.fields
    wants_logprobs = fields.get("logprobs", NULL) != NULL
    if sequence.path == COMPLETIONS and given(fields, "echo") and wants_logprobs:
        raise bad_field("echo", "cannot be combined with `logprobs` on disaggregated workers")
    for name in _PER_TOKEN_RECORDS:
        if given(fields, name):
            raise bad_field(name, "is not available on disaggregated workers")


async def _connect_both(
    pools: WorkerPools, prefill: Worker, decode: Worker
) -> tuple[Connection, Connection]:
    """A leg waits minutes for its partner, so neither leaves unless both can."""
    to_prefill = await pools.to(prefill).connect()
    try:
        return to_prefill, await pools.to(decode).connect()
    except BaseException:
        to_prefill.give_back()
        raise


@lru_cache(maxsize=16_384)  # More than a cluster has workers.
def _bootstrap_host(url: str) -> Raw:
    host = urlsplit(url).hostname or ""
    return raw(f"[{host}]" if ":" in host else host)


def _bodies(
    fields: Fields, prefill: Destination, decode: Destination
) -> tuple[bytes | list[Piece], bytes | list[Piece]]:
    """For prefill and for decode. Often they are the same, and a long prompt is copied once."""
    for_prefill, for_decode = _routed(unstreamed(fields), prefill), _routed(fields, decode)
    body = serialize(for_decode)
    return body if for_prefill is for_decode else serialize(for_prefill), body


def _routed(fields: Fields, to: Destination) -> Fields:
    """Old releases ignore this field. To a decode worker, their own would name both legs' ranks."""
    return fields if to.rank is None else fields | {"routed_dp_rank": raw(to.rank)}


def _prefill_ended(legs: LegSender, prefill: Exchange, decode: Exchange) -> None:
    """Its reply is read only for errors and for the cache hit. Decode repeats the first token."""
    kind = GenerateTranscript if legs.sequence.path == GENERATE else OpenAiTranscript
    try:
        legs.note_prefill(kind.check_whole(prefill.worker, prefill.result()))
    except (ApiError, WorkerFault) as failure:
        detach(failure)
        if not (legs.has_output or decode.done):
            decode.fail(failure)
    else:
        if not legs.sequence.request.stream:
            legs.note_transfer()  # The prefill worker answers once the transfer is over.


async def _with_prompt_logprobs(
    legs: LegSender, prefill: Exchange, decode: Exchange
) -> WorkerResponse:
    """Only prefill has them, so decode's output has to wait for its reply."""

    def decode_ended() -> None:
        try:
            decode.result()
        except (ApiError, WorkerFault) as failure:
            prefill.fail(failure)

    decode.when_done(decode_ended)
    await prefill.wait()
    reply = prefill.result()
    GenerateTranscript.check_whole(prefill.worker, reply)
    legs.sequence.request.account.hold(outline.decoded_size(reply))
    meta_info = msgspec.json.decode(reply).get("meta_info", {})
    prompt_part = {
        name: value
        for name, value in meta_info.items()
        if name.startswith(_PROMPT_LOGPROBS) and value not in (None, [])
    }
    return WorkerResponse(decode, partial(_prepend_logprobs, prompt_part))


def _prepend_logprobs(prompt_part: dict[str, Any], data: bytes) -> bytes:
    reply = msgspec.json.decode(data)
    meta_info = reply.setdefault("meta_info", {})
    for name, logprobs in prompt_part.items():
        # The flat format has longer names, and each of its fields describes the whole prompt.
        is_flat = name not in _PROMPT_LOGPROBS
        meta_info[name] = logprobs if is_flat else logprobs + (meta_info.get(name) or [])
    return encode(reply)


def _abort(pools: WorkerPools, legs: tuple[Exchange, ...], request_id: Raw) -> None:
    """A worker takes seconds to notice a closed connection, and minutes to give up on a partner."""

    async def tell(worker: Worker) -> None:
        connection = await pools.to(worker).connect()
        abort = connection.send(b"/abort_request", encode({"rid": request_id}))
        abort.close(within=BACKGROUND_SECONDS)

    for leg in legs:
        pools.run_in_background(tell(leg.worker))
