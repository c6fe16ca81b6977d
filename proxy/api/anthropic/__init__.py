"""Anthropic's API. A message goes to the workers as a chat."""

import math
import time
from datetime import UTC, datetime
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from proxy.api.anthropic.errors import error_body
from proxy.api.anthropic.request import translate_message, translate_prompt
from proxy.api.anthropic.writer import CountWriter, token_count
from proxy.api.front_end import DeferredParse, FrontEnd, ParsedRequest, ReplicaView
from proxy.api.route_help import HELLO, Object, RouteHelp
from proxy.api.translation.histories import Histories
from proxy.api.translation.request import ChatRequest, translate
from proxy.budget import HISTORIES_SHARE, Account
from proxy.placement import ListedName
from proxy.prompts import Untokenizable
from proxy.protocol.errors import ApiError, bad_field, detach
from proxy.protocol.fields import Fields
from proxy.tenants.limiter import Standing

USUAL_PAGE, MAX_PAGE = 20, 1000  # Of models, as Anthropic has them.

_PROMPT: Object = {"system": str | list[Object], "tools": list[Object]}
_HELP = {
    "/v1/messages": RouteHelp(
        "Answer a conversation",
        {"messages": HELLO, "max_tokens": 32},
        required={"messages": list[Object], "max_tokens": int},
        optional=_PROMPT | {"thinking": Object, "stream": bool},
        streams=True,
    ),
    "/v1/messages/count_tokens": RouteHelp(
        "Count the tokens of a conversation",
        {"messages": HELLO},
        required={"messages": list[Object]},
        optional=_PROMPT,
    ),
    "/v1/models": RouteHelp("List the models, given the header anthropic-version"),
    "/v1/models/{name}": RouteHelp("Describe one model, given the header anthropic-version"),
}


class AnthropicApi(FrontEnd):
    title = "Anthropic's API"
    route_help = _HELP
    client_header = b"anthropic-version"
    request_id_header = b"request-id"

    def __init__(self, replica: ReplicaView) -> None:
        self._placer = replica.placer
        self._engines = replica.engine_tokenizer
        self._histories = Histories(replica.memory_bytes * HISTORIES_SHARE)
        self._started = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        self.inference_routes = {
            ("POST", "/v1/messages"): self._parse_message,
            ("POST", "/v1/messages/count_tokens"): lambda fields: partial(self._count, fields),
        }
        self.routes = [
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
        ]

    def error_body(self, error: ApiError) -> bytes:
        return error_body(error)

    def limit_headers(self, standing: Standing) -> bytes:
        unit, limit, remaining, seconds = standing
        reset = datetime.fromtimestamp(math.ceil(time.time() + seconds), UTC)
        return (
            f"anthropic-ratelimit-{unit}-limit: {limit}\r\n"
            f"anthropic-ratelimit-{unit}-remaining: {remaining}\r\n"
            f"anthropic-ratelimit-{unit}-reset: {reset:%Y-%m-%dT%H:%M:%SZ}\r\n"
        ).encode()

    def _parse_message(self, fields: Fields) -> DeferredParse:
        return partial(translate, partial(translate_message, self._histories), fields, self._placer)

    async def _count(self, fields: Fields, account: Account) -> ParsedRequest | bytes:
        """If nobody can tokenize the prompt, a worker generates one token and tells its usage."""
        translator = partial(translate_prompt, self._histories)
        chat = await translate(translator, fields, self._placer, account)
        chat.stream, chat.max_tokens = False, 1
        parsed = chat.parsed(CountWriter())
        account.hold(parsed.copied_bytes)
        if tokens := await self._tokenize(chat, account):
            return token_count(len(tokens))
        account.free(parsed.copied_bytes)
        return parsed

    async def _tokenize(self, chat: ChatRequest, account: Account) -> list[int] | None:
        model = chat.model
        if model is None or chat.conversation.has_images:  # Only the model knows what those cost.
            return None
        if tokens := await self._engines.encode(self._placer.workers_of(model), chat.body, account):
            return tokens
        if (
            model.tokenizer is None
            or model.tokenizer_error
            or model.count_check.doubts(is_chat=True)
        ):
            return None
        try:
            return await model.tokenizer.encode_prompt(chat.body, account)
        except Untokenizable as error:
            detach(error)
            return None

    async def _models(self, request: Request) -> Response:
        query, listed = request.query_params, self._placer.listed_names()
        limit = query.get("limit", str(USUAL_PAGE))
        if not (limit.isdecimal() and len(limit) < 8 and 1 <= (size := int(limit)) <= MAX_PAGE):
            raise bad_field("limit", f"must be from 1 to {MAX_PAGE}")
        if "after_id" in query:
            listed = listed[_position(listed, "after_id", query["after_id"]) + 1 :]
        if "before_id" in query:
            listed = listed[: _position(listed, "before_id", query["before_id"])]
        page = listed[-size:] if "before_id" in query else listed[:size]
        return JSONResponse(
            {
                "data": list(map(self._card, page)),
                "has_more": len(listed) > size,
                "first_id": page[0].name if page else None,
                "last_id": page[-1].name if page else None,
            }
        )

    async def _model(self, request: Request) -> Response:
        if (listed := self._placer.listed_name(request.path_params["name"])) is None:
            raise ApiError(404, "No such model is served.")
        return JSONResponse(self._card(listed))

    def _card(self, listed: ListedName) -> dict[str, object]:
        return {
            "type": "model",
            "id": listed.name,
            "display_name": listed.name,
            "created_at": self._started,
            "lifecycle": "active",
            "max_input_tokens": listed.max_model_len,
        }


def _position(listed: list[ListedName], parameter: str, name: str) -> int:
    for index, each in enumerate(listed):
        if each.name == name:
            return index
    raise bad_field(parameter, "names no model that is served")
