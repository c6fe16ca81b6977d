"""vLLM, which hands off through its NixlConnector."""

import re

import msgspec
from msgspec import Raw

from proxy.engines.adapter import Destination, Dialect, LegSender, WorkerResponse, unstreamed
from proxy.engines.prefill_first import DecodeRequest, PrefillFirst
from proxy.protocol.chunks import CHAT, COMPLETIONS
from proxy.protocol.fields import TRUE, Fields, given, only, raw, read, without
from proxy.request import Sequence
from proxy.upstream.exchange import Exchange

PARAMS = "kv_transfer_params"
RETURN_IDS = "return_token_ids"
_PREFILL = {"max_tokens": raw(1), PARAMS: raw({"do_remote_decode": True})}
_TOKENIZED_FIELDS = (
    *("messages", "tools", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
)
_IMPLIED_ARGUMENTS = ("documents", "reasoning_effort")
# Inside JSON text a quote is escaped, so this matches fields and never what the model wrote.
_ID_FIELDS = re.compile(rb',\s*"(?:prompt_)?token_ids":\s*(?:\[[^\]]*\]|null)')


class _PrefillReply(msgspec.Struct):
    kv_transfer_params: Raw


class _Transfer(msgspec.Struct):
    """What the parameters must hold. Incomplete ones kill the decode worker's engine."""

    remote_block_ids: list[Raw]
    remote_engine_id: str
    remote_host: str
    remote_port: int


class Adapter(PrefillFirst):
    dialect = Dialect(
        handoff={PARAMS, "ec_transfer_params"},
        merged={"vllm_xargs"},
        grammar={"structured_outputs", "structural_tag"}
        | {"guided_json", "guided_regex", "guided_choice", "guided_grammar"},
        prompt={"prompt_logprobs"},
        keep_stop={"include_stop_str_in_output"},
        show_reasoning={"include_reasoning"},
        choice={"stop_reason", "token_ids"},
    )

    async def aggregated(self, legs: LegSender, to: Destination) -> WorkerResponse:
        id_request = _id_request(legs.sequence)
        exchange = await legs.call(to, legs.sequence.fields | id_request, self.rank_header(to))
        return WorkerResponse(exchange, _hide_ids if id_request else None)

    def tokenize_fields(self, fields: Fields) -> Fields:
        if "messages" not in fields:
            return only(fields, "prompt", "add_special_tokens")
        # The chat route hands these to the template by itself, and `/tokenize` does not.
        implied = {name: fields[name] for name in _IMPLIED_ARGUMENTS if given(fields, name)}
        arguments = (read(fields, "chat_template_kwargs", Fields) or {}) | implied
        if effort := implied.get("reasoning_effort"):
            arguments.setdefault("enable_thinking", raw(effort != raw("none")))
        return only(fields, *_TOKENIZED_FIELDS) | {"chat_template_kwargs": raw(arguments)}

    def prefill_fields(self, legs: LegSender, prefill: Destination) -> Fields:
        fields = without(legs.sequence.fields, "max_completion_tokens", "min_tokens")
        return unstreamed(fields) | _PREFILL

    def read_prefill(self, legs: LegSender, prefill: Exchange, body: bytes) -> DecodeRequest:
        params = msgspec.json.decode(body, type=_PrefillReply).kv_transfer_params
        msgspec.json.decode(params, type=_Transfer)
        return DecodeRequest(legs.sequence.fields | _id_request(legs.sequence) | {PARAMS: params})

    def response(self, legs: LegSender, decode: Exchange, sent: DecodeRequest) -> WorkerResponse:
        return WorkerResponse(decode, _hide_ids if _id_request(legs.sequence) else None)


def _id_request(sequence: Sequence) -> Fields:
    """Token ids make a stream's resumption exact, so ask for them if the client has not."""
    resumable = sequence.request.stream and sequence.path in (COMPLETIONS, CHAT)
    return {RETURN_IDS: TRUE} if resumable and not given(sequence.fields, RETURN_IDS) else {}


def _hide_ids(data: bytes) -> bytes:
    return _ID_FIELDS.sub(b"", data)
