"""vLLM's hand-off, through NixlConnector."""

import re

import msgspec
from msgspec import Raw

from proxy.engines.adapter import Answer, unstreamed
from proxy.engines.prefill_first import ContextFirst, Ticket
from proxy.lifecycle.attempt import Attempt
from proxy.placement import Booking
from proxy.protocol.fields import TRUE, Fields, given, raw, without
from proxy.request import CHAT, COMPLETIONS
from proxy.upstream.exchange import Exchange

PARAMS = "kv_transfer_params"
RETURN_IDS = "return_token_ids"

_PREFILL = {"max_tokens": raw(1), PARAMS: raw({"do_remote_decode": True})}
# Inside JSON text a quote is escaped, so this matches fields and never what the model wrote.
_ID_FIELDS = re.compile(rb',\s*"(?:prompt_)?token_ids":\s*(?:\[[^\]]*\]|null)')


class _ContextReply(msgspec.Struct):
    kv_transfer_params: Raw


class _Transfer(msgspec.Struct):
    """What a ticket must hold. An incomplete one kills the generation worker's engine."""

    remote_block_ids: list[Raw]
    remote_engine_id: str
    remote_host: str
    remote_port: int


class Vllm(ContextFirst):
    reserved = (PARAMS, "ec_transfer_params")
    default_max_tokens = 16

    async def alone(self, attempt: Attempt, booking: Booking) -> Answer:
        fields = attempt.job.fields | _id_request(attempt)
        exchange = await attempt.call(booking, fields, self.rank_header(booking))
        return Answer(exchange, _hide_ids if _id_request(attempt) else None)

    def prefill_fields(self, attempt: Attempt, context: Booking) -> Fields:
        fields = without(attempt.job.fields, "max_completion_tokens", "min_tokens")
        return unstreamed(fields) | _PREFILL

    def read_prefill(self, attempt: Attempt, prefill: Exchange, body: bytes) -> Ticket:
        params = msgspec.json.decode(body, type=_ContextReply).kv_transfer_params
        msgspec.json.decode(params, type=_Transfer)
        return Ticket(attempt.job.fields | _id_request(attempt) | {PARAMS: params})

    def answer(self, attempt: Attempt, generation: Exchange, ticket: Ticket) -> Answer:
        return Answer(generation, _hide_ids if _id_request(attempt) else None)


def _id_request(attempt: Attempt) -> Fields:
    """Token ids make a stream's resumption exact, so ask for them if the client has not."""
    job = attempt.job
    resumable = job.stream and job.path in (COMPLETIONS, CHAT)
    return {RETURN_IDS: TRUE} if resumable and not given(job.fields, RETURN_IDS) else {}


def _hide_ids(data: bytes) -> bytes:
    return _ID_FIELDS.sub(b"", data)
