"""vLLM, which hands off through its NixlConnector or its MooncakeConnector.

With NIXL, prefill answers with the transfer parameters. With Mooncake it gives none: the proxy
names the transfer on both legs, and tells decode where to look for the prefill worker's rank.
"""

import random
import re
from abc import abstractmethod
from functools import lru_cache

import msgspec
from msgspec import Raw

from controlplane.net.urls import authority
from controlplane.workers import Worker
from proxy.engines.adapter import (
    Destination,
    Dialect,
    EngineAdapter,
    LegSender,
    WorkerResponse,
    unstreamed,
)
from proxy.engines.prefill_first import DecodeRequest, PrefillFirst, as_whole_answer
from proxy.protocol.chunks import CHAT, COMPLETIONS
from proxy.protocol.errors import bad_field
from proxy.protocol.fields import (
    FALSE,
    NULL,
    TRUE,
    Fields,
    check_copied,
    decode_fields,
    given,
    only,
    raw,
    read,
    without,
)
from proxy.protocol.outline import has_more_items
from proxy.request import Sequence
from proxy.upstream.exchange import Exchange

PARAMS = "kv_transfer_params"
RETURN_IDS = "return_token_ids"
_ONE_TOKEN = {"max_tokens": raw(1)}
_FOR_REMOTE_DECODE = raw({"do_remote_decode": True})
_SPELLED = {"logprobs": TRUE}  # They show a resume what the parser has made of the first tokens.
_TOKENIZED_FIELDS = (
    *("tools", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
)
_IMPLIED_ARGUMENTS = ("documents", "reasoning_effort")
_OLD_REASONING = "reasoning_content"
_MAX_EDITED_MESSAGES = 16_384  # More than fit a context, and about a megabyte once decoded.
# Inside JSON text a quote is escaped, so these match fields and never what the model wrote.
_ID_FIELDS = re.compile(rb',\s*"(?:prompt_)?token_ids":\s*(?:\[[^\]]*\]|null)')
_CACHED_TOKENS = re.compile(rb'("prompt_tokens_details":\s*\{[^{}]*?"cached_tokens":\s*)\d+')
_OLD_REASONING_FIELD = re.compile(rb'"reasoning_content"\s*:')
_REQUEST_ID = re.compile(rb"^x-request-id: .*\n", re.MULTILINE)


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: _Details | None = None


class _PrefillReply(msgspec.Struct):
    choices: list[_Choice]
    usage: _Usage | None = None
    kv_transfer_params: Raw = NULL

    @property
    def cached_tokens(self) -> int:
        """Older releases leave the details out when nothing was cached."""
        details = self.usage and self.usage.prompt_tokens_details
        return (details and details.cached_tokens) or 0


class _Transfer(msgspec.Struct):
    """What NIXL's parameters must hold. Incomplete ones kill the decode worker's engine."""

    remote_block_ids: list[Raw]
    remote_engine_id: str
    remote_host: str
    remote_port: int
    remote_prefill_cached_tokens: int | None = None  # Older releases do not pass it on.


_decode_prefill_reply = msgspec.json.Decoder(_PrefillReply).decode
_decode_transfer = msgspec.json.Decoder(_Transfer).decode


class Adapter(EngineAdapter):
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
        _name_attempt(legs.sequence, to.worker)
        id_request = _id_request(legs.sequence)
        exchange = await legs.call(to, legs.sequence.fields | id_request, self.rank_header(to))
        return WorkerResponse(exchange, _hide_ids if id_request else None)

    def turn_from_ids(self, ids: Raw) -> Fields:
        """A release that ignores these gives itself away by the prompt's ids that it tells."""
        return {PARAMS: raw({"prompt_token_ids": ids})} | _SPELLED

    def turn_from_message(self) -> Fields:
        return {"continue_final_message": TRUE, "add_generation_prompt": FALSE} | _SPELLED

    def tokenize_fields(self, fields: Fields) -> Fields:
        if "messages" not in fields:
            return only(fields, "prompt", "add_special_tokens")
        # The chat route hands these to the template by itself, and `/tokenize` does not.
        implied = {name: fields[name] for name in _IMPLIED_ARGUMENTS if given(fields, name)}
        arguments = (read(fields, "chat_template_kwargs", Fields) or {}) | implied
        if effort := implied.get("reasoning_effort"):
            arguments.setdefault("enable_thinking", raw(effort != raw("none")))
        return only(fields, *_TOKENIZED_FIELDS) | {
            "messages": _with_reasoning_renamed(fields["messages"]),
            "chat_template_kwargs": raw(arguments),
        }

    async def disaggregated(self, legs: LegSender, prefill: Destination) -> WorkerResponse:
        _name_attempt(legs.sequence, prefill.worker)
        connector = _Mooncake(prefill) if prefill.worker.engine_ids else _NIXL
        return await connector.disaggregated(legs, prefill)


class _Connector(PrefillFirst):
    @abstractmethod
    def transfer(self, reply: _PrefillReply) -> tuple[Raw, bool]:
        """Decode's parameters, and whether they are sure to make it report prefill's cache hits."""

    def prefill_fields(self, legs: LegSender, prefill: Destination) -> Fields:
        fields = without(legs.sequence.fields, "max_completion_tokens", "min_tokens")
        return _with_params(unstreamed(fields) | _ONE_TOKEN, _FOR_REMOTE_DECODE)

    def read_prefill(
        self, legs: LegSender, prefill: Exchange, body: bytes
    ) -> DecodeRequest | WorkerResponse:
        sequence, reply = legs.sequence, _decode_prefill_reply(body)
        fields = sequence.fields | _id_request(sequence)
        if reply.kv_transfer_params == NULL and reply.choices[0].finish_reason == "stop":
            # It has kept no blocks. Decode computes the prompt itself if it was too early to stop,
            # or if this is a resume, which only a stream can confirm.
            if given(fields, "min_tokens") or PARAMS in fields:
                return DecodeRequest(fields, cached_tokens=reply.cached_tokens)
            return as_whole_answer(sequence, prefill, body)
        params, has_hits = self.transfer(reply)
        cached_tokens = None if has_hits else reply.cached_tokens
        return DecodeRequest(_with_params(fields, params), cached_tokens=cached_tokens)

    def response(self, legs: LegSender, decode: Exchange, sent: DecodeRequest) -> WorkerResponse:
        hide_ids = bool(_id_request(legs.sequence))
        if sent.cached_tokens is None:
            return WorkerResponse(decode, _hide_ids if hide_ids else None)
        count = rb"\g<1>%d" % sent.cached_tokens  # Decode counts all that it pulled as cached.
        return WorkerResponse(
            decode, lambda data: _CACHED_TOKENS.sub(count, _hide_ids(data) if hide_ids else data)
        )


class _Nixl(_Connector):
    def transfer(self, reply: _PrefillReply) -> tuple[Raw, bool]:
        params = reply.kv_transfer_params
        return params, _decode_transfer(params).remote_prefill_cached_tokens is not None


_NIXL = _Nixl()


class _Mooncake(_Connector):
    """One transfer."""

    def __init__(self, prefill: Destination) -> None:
        self._prefill = prefill
        self._id = f"xfer-{random.getrandbits(128):032x}"

    def prefill_fields(self, legs: LegSender, prefill: Destination) -> Fields:
        """Prefill must not stop. At a stop token it frees its blocks, at a stop string it keeps
        them, and its reply reads the same."""
        fields = without(super().prefill_fields(legs, prefill), "stop", "stop_token_ids")
        params = {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": self._id}
        return _with_params(fields | {"ignore_eos": TRUE}, raw(params))

    def transfer(self, reply: _PrefillReply) -> tuple[Raw, bool]:
        worker, rank = self._prefill.worker, self._prefill.rank or 0
        if worker.bootstrap_port is None:
            raise LookupError("its record has no bootstrap port")
        params = {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "transfer_id": self._id,
            "remote_engine_id": worker.engine_ids[rank],
            "remote_bootstrap_addr": "http://" + authority(worker.host, worker.bootstrap_port),
        }
        return raw(params), False


def _with_params(fields: Fields, params: Raw) -> Fields:
    """A resumed turn has its prompt's ids in the same object, and both legs need them."""
    if PARAMS in fields:
        params = raw(decode_fields(fields[PARAMS]) | decode_fields(params))
    return fields | {PARAMS: params}


def _name_attempt(sequence: Sequence, worker: Worker) -> None:
    """Give this attempt's legs a request id that no others have. It begins with the client's.

    Older releases tell requests apart, and match a transfer's two legs, by this id alone. Newer
    ones add to it themselves, so there a request's only attempt keeps the client's id as it is.
    """
    request, timeline = sequence.request, sequence.timeline
    others = request.account.sequences > 1 or timeline.faults or timeline.retries
    if others or _trusts_request_ids(worker.version):
        header = b"x-request-id: %b-%016x\r\n" % (request.id, random.getrandbits(64))
        sequence.headers = header + _REQUEST_ID.sub(b"", sequence.headers)


@lru_cache(maxsize=64)  # More than a cluster has releases.
def _trusts_request_ids(version: str) -> bool:
    release = re.match(r"0\.(\d{1,4})\.", version)
    return release is not None and int(release[1]) < 14


def _id_request(sequence: Sequence) -> Fields:
    """Token ids make a stream's resumption exact, so ask for them if the client has not."""
    resumable = sequence.request.stream and sequence.path in (COMPLETIONS, CHAT)
    return {RETURN_IDS: TRUE} if resumable and not given(sequence.fields, RETURN_IDS) else {}


def _hide_ids(data: bytes) -> bytes:
    return _ID_FIELDS.sub(b"", data)


def _with_reasoning_renamed(messages: Raw) -> Raw:
    """The chat route takes `reasoning_content` for `reasoning`, and `/tokenize` drops it."""
    if not _OLD_REASONING_FIELD.search(memoryview(messages)):
        return messages
    check_copied("messages", len(messages))
    if has_more_items(messages, _MAX_EDITED_MESSAGES):
        raise bad_field("messages", f"has more than {_MAX_EDITED_MESSAGES} items")

    def renamed(message: Raw) -> Raw:
        fields = read({"messages": message}, "messages", Fields) or {}
        if _OLD_REASONING not in fields or fields.get("reasoning", NULL) != NULL:
            return message
        return raw(without(fields, _OLD_REASONING) | {"reasoning": fields[_OLD_REASONING]})

    return raw([renamed(each) for each in msgspec.json.decode(messages, type=list[Raw])])
