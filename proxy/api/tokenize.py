"""`/tokenize` and `/detokenize`, as vLLM and SGLang have them.

A worker answers where its engine can, since it is the authority. Otherwise the proxy's own
tokenizer does, unless the engine has been seen to count differently.
"""

from collections.abc import Awaitable, Callable
from functools import partial

import msgspec

from controlplane.workers import Worker
from proxy.api.front_end import DeferredParse, FrontEnd, ReplicaView
from proxy.api.route_help import Array, Object, RouteHelp
from proxy.budget import Account
from proxy.engines.tokenizer import DETOKENIZE, TOKENIZE
from proxy.engines.transcript import TokenId
from proxy.lifecycle.dispatcher import client_error_for
from proxy.placement import Model, Refusal
from proxy.prompts import ChatTokenizer, Untokenizable
from proxy.prompts.tokenizer import MAX_TOKENIZED_BYTES, SCRATCH_BYTES
from proxy.protocol.errors import ApiError, bad_field
from proxy.protocol.fields import (
    NULL,
    Fields,
    decode_fields,
    encode,
    given,
    is_list,
    is_text,
    read,
    without,
)

BYTES_PER_TOKEN = 128  # Its id and its name, as Python's objects and in the answer.

Handler = Callable[[Model, list[Worker], Fields, Account], Awaitable[bytes]]

_HELP = {
    **dict.fromkeys(
        ("/tokenize", "/v1/tokenize"),
        RouteHelp(
            "Turn either `prompt` or `messages` into token ids",
            {"prompt": "Hello"},
            optional={"prompt": str | list[str], "messages": list[Object]},
        ),
    ),
    **dict.fromkeys(
        ("/detokenize", "/v1/detokenize"),
        RouteHelp("Turn token ids into text", {"tokens": [40, 41]}, required={"tokens": Array}),
    ),
}


class TokenizeApi(FrontEnd):
    title = "Tokenizing, as in vLLM and SGLang"
    route_help = _HELP

    def __init__(self, replica: ReplicaView) -> None:
        self._placer = replica.placer
        self._engines = replica.engine_tokenizer
        handlers = {"/tokenize": self._tokenize, "/detokenize": self._detokenize}
        self.inference_routes = {
            ("POST", prefix + path): partial(self._parse, handler)
            for path, handler in handlers.items()
            for prefix in ("", "/v1")
        }

    def _parse(self, handler: Handler, fields: Fields) -> DeferredParse:
        async def answer(account: Account) -> bytes:
            try:
                model, name, *_ = self._placer.select(read(fields, "model", str))
            except Refusal as refusal:
                raise client_error_for(refusal) from None
            workers = self._placer.workers_of(model, name)
            return await handler(model, workers, without(fields, "model"), account)

        return answer

    async def _tokenize(
        self, model: Model, workers: list[Worker], fields: Fields, account: Account
    ) -> bytes:
        is_chat = fields.get("messages", NULL) != NULL
        if is_chat == (fields.get("prompt", NULL) != NULL):
            raise ApiError(400, "Give either `prompt` or `messages`.")
        if reply := await self._engines.forward(workers, TOKENIZE, fields, account):
            return reply
        if not (is_chat or is_text(fields["prompt"])):
            raise bad_field("prompt", "must be a string")
        tokenizer = _own_tokenizer(model, is_chat=is_chat)
        try:
            ids = await tokenizer.encode_prompt(fields, account)
        except Untokenizable as error:
            raise ApiError(400, f"The prompt cannot be tokenized: {error}.") from None
        account.afford(len(ids) * BYTES_PER_TOKEN)
        names = tokenizer.names_of(ids) if given(fields, "return_token_strs") else None
        length = max(filter(None, (worker.max_model_len for worker in workers)), default=None)
        return encode(
            {"count": len(ids), "max_model_len": length, "tokens": ids, "token_strs": names}
        )

    async def _detokenize(
        self, model: Model, workers: list[Worker], fields: Fields, account: Account
    ) -> bytes:
        """vLLM calls the result `prompt` and SGLang `text`, so the answer has both."""
        tokens = fields.get("tokens", NULL)
        if not is_list(tokens) or len(tokens) > MAX_TOKENIZED_BYTES:
            raise bad_field("tokens", f"must be a list of at most {MAX_TOKENIZED_BYTES} bytes")
        if reply := await self._engines.forward(workers, DETOKENIZE, fields, account):
            found = decode_fields(reply)
            text: object = found.get("prompt") or found.get("text")
        else:
            skips_special = given(fields, "skip_special_tokens")
            work = partial(_decode, _own_tokenizer(model, is_chat=False), tokens, skips_special)
            text = await account.in_thread(work, len(tokens) * SCRATCH_BYTES)
        return encode({"prompt": text, "text": text})


def _own_tokenizer(model: Model, *, is_chat: bool) -> ChatTokenizer:
    if model.tokenizer is None or model.tokenizer_error:  # It may be the last rollout's.
        why = "this proxy has no tokenizer for the model (see its --tokenizer)"
    elif model.count_check.doubts(is_chat=is_chat):
        why = "this proxy's tokens differ from the engine's (see `muster status`)"
    else:
        return model.tokenizer
    raise ApiError(503, f"No worker tokenizes, and {why}.", code="no_tokenizer", retry_after=1)


def _decode(tokenizer: ChatTokenizer, tokens: msgspec.Raw, skips_special: bool) -> str:
    try:
        ids = msgspec.json.decode(tokens, type=list[TokenId])
    except ValueError as error:
        raise bad_field("tokens", f"is not valid: {error}") from None
    if None in tokenizer.names_of(set(ids)):
        raise bad_field("tokens", "has an id that is not in the vocabulary")
    return tokenizer.decode(ids, skips_special)
