"""SGLang's dual dispatch: both legs leave at once, and find each other by a fresh room number."""

import random
from functools import lru_cache, partial
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Raw

from controlplane.workers import Worker
from proxy.engines.adapter import Answer, EngineAdapter, unstreamed
from proxy.engines.transcript import NativeTranscript, OpenAiTranscript
from proxy.http.send_queue import Piece
from proxy.lifecycle.attempt import Attempt
from proxy.placement import Booking
from proxy.protocol import outline
from proxy.protocol.errors import ApiError, bad_field, detach
from proxy.protocol.fields import NULL, Fields, encode, given, raw, serialize
from proxy.request import COMPLETIONS, GENERATE
from proxy.upstream.connection import Connection
from proxy.upstream.exchange import Exchange
from proxy.upstream.faults import WorkerFault
from proxy.upstream.pools import ERRAND_SECONDS, WorkerPools

DEFAULT_BOOTSTRAP_PORT = 8998

_PROMPT_LOGPROBS = ("input_token_logprobs", "input_top_logprobs", "input_token_ids_logprobs")
_RANK_FIELDS = ("routed_dp_rank", "data_parallel_rank")  # The new name and the old.


class DualDispatch(EngineAdapter):
    reserved = (
        "bootstrap_host",
        "bootstrap_port",
        "bootstrap_room",
        "rid",
        "routed_dp_rank",
        "disagg_prefill_dp_rank",
        "data_parallel_rank",
    )
    takes_token_ids = True
    any_serves_alone = False

    def __init__(self, default_max_tokens: int | None) -> None:
        self.default_max_tokens = default_max_tokens

    async def alone(self, attempt: Attempt, booking: Booking) -> Answer:
        fields = attempt.job.fields
        if booking.rank is not None:  # The native route has no header for it.
            fields = fields | dict.fromkeys(_RANK_FIELDS, raw(booking.rank))
        return Answer(await attempt.call(booking, fields))

    async def paired(self, attempt: Attempt, context: Booking) -> Answer:
        job, generation = attempt.job, attempt.placement.decode
        if job.path == COMPLETIONS and _wants_echoed_logprobs(job.fields):
            raise bad_field("echo", "cannot be combined with `logprobs` on disaggregated workers")
        to_context, to_generation = await _connect_both(attempt, context, generation)

        fields = job.fields | self.pairing_fields(context.worker, context.rank)
        prefill_body, decode_body = _bodies(fields, generation)
        prefill = attempt.send(to_context, prefill_body)
        decode = attempt.send(to_generation, decode_body)
        attempt.on_abandon = partial(_abort, attempt.links, (prefill, decode), fields["rid"])
        prefill.when_done(partial(_prefill_ended, attempt, prefill, decode))

        if job.path == GENERATE and given(fields, "return_logprob"):
            return await _with_prompt_logprobs(attempt, prefill, decode)
        return Answer(decode)

    def pairing_fields(self, context: Worker, rank: int | None = None) -> Fields:
        room = random.getrandbits(62) + context.dp_ranks
        if rank is not None:  # In every release the room's remainder picks the rank.
            room += rank - room % context.dp_ranks
        return {
            "bootstrap_host": _bootstrap_host(context.url),
            "bootstrap_port": raw(context.bootstrap_port or DEFAULT_BOOTSTRAP_PORT),
            "bootstrap_room": raw(room),
            # Aborts match by prefix, so all ids have one length.
            "rid": raw(f"{random.getrandbits(128):032x}"),
        }


def _wants_echoed_logprobs(fields: Fields) -> bool:
    return given(fields, "echo") and fields.get("logprobs", NULL) != NULL


async def _connect_both(
    attempt: Attempt, context: Booking, generation: Booking
) -> tuple[Connection, Connection]:
    """A leg waits minutes for its partner, so neither leaves unless both can."""
    to_context = await attempt.links.to(context.worker).connect()
    try:
        return to_context, await attempt.links.to(generation.worker).connect()
    except BaseException:
        to_context.give_back()
        raise


@lru_cache(maxsize=16_384)  # More than a cluster has workers.
def _bootstrap_host(url: str) -> Raw:
    host = urlsplit(url).hostname or ""
    return raw(f"[{host}]" if ":" in host else host)


def _bodies(fields: Fields, generation: Booking) -> tuple[bytes | list[Piece], bytes | list[Piece]]:
    """For prefill and for decode. Often they are the same, and a long prompt is copied once."""
    for_prefill = unstreamed(fields)
    if generation.rank is not None:
        # Old releases ignore this. Their own field would also name the prefill's rank.
        fields = fields | {"routed_dp_rank": raw(generation.rank)}
    body = serialize(fields)
    return body if for_prefill is fields else serialize(for_prefill), body


def _prefill_ended(attempt: Attempt, prefill: Exchange, decode: Exchange) -> None:
    """Its reply is read only for errors and for the cache hit. Decode repeats the first token."""
    kind = NativeTranscript if attempt.job.path == GENERATE else OpenAiTranscript
    try:
        attempt.note_prefill(kind.check_whole(prefill.worker, prefill.result()))
    except (ApiError, WorkerFault) as failure:
        detach(failure)
        if not (attempt.started or decode.done):
            decode.fail(failure)
    else:
        if not attempt.job.stream and attempt.placement.prefill is not None:
            attempt.placement.prefill.release()  # It answers once the transfer is over.


async def _with_prompt_logprobs(attempt: Attempt, prefill: Exchange, decode: Exchange) -> Answer:
    """Only prefill has them, so decode's output has to wait for its reply."""

    def decode_ended() -> None:
        try:
            decode.result()
        except (ApiError, WorkerFault) as failure:
            prefill.fail(failure)

    decode.when_done(decode_ended)
    await prefill.wait()
    reply = prefill.result()
    NativeTranscript.check_whole(prefill.worker, reply)
    attempt.job.account.hold(outline.decoded_size(reply))
    meta_info = msgspec.json.decode(reply).get("meta_info", {})
    prompt_part = {name: meta_info[name] for name in _PROMPT_LOGPROBS if meta_info.get(name)}
    return Answer(decode, partial(_prepend_logprobs, prompt_part))


def _prepend_logprobs(prompt_part: dict[str, Any], data: bytes) -> bytes:
    reply = msgspec.json.decode(data)
    meta_info = reply.setdefault("meta_info", {})
    for name, logprobs in prompt_part.items():
        meta_info[name] = logprobs + (meta_info.get(name) or [])
    return encode(reply)


def _abort(links: WorkerPools, legs: tuple[Exchange, ...], request_id: Raw) -> None:
    """A worker takes seconds to notice a closed connection, and minutes to give up on a partner."""

    async def tell(worker: Worker) -> None:
        connection = await links.to(worker).connect()
        connection.send(b"/abort_request", encode({"rid": request_id})).close(within=ERRAND_SECONDS)

    for leg in legs:
        links.run_errand(tell(leg.worker))
