"""OpenAI's API. It is also the workers' own, so most of a request passes through untouched."""

import time
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from proxy.api.front_end import FrontEnd, ReplicaView
from proxy.api.openai import completions, responses
from proxy.api.route_help import HELLO, Array, Object, RouteHelp
from proxy.placement import ListedName
from proxy.protocol.errors import ApiError

_SAMPLING: Object = {"max_tokens": int, "temperature": float, "n": int, "stream": bool}
_HELP = {
    "/v1/chat/completions": RouteHelp(
        "Answer a chat",
        {"messages": HELLO, "max_tokens": 32},
        required={"messages": list[Object]},
        optional=_SAMPLING | {"max_completion_tokens": int, "tools": list[Object]},
        streams=True,
    ),
    "/v1/completions": RouteHelp(
        "Continue a text",
        {"prompt": "Once upon a time", "max_tokens": 32},
        optional={"prompt": str | Array} | _SAMPLING,
        streams=True,
    ),
    "/v1/responses": RouteHelp(
        "Answer in the Responses API, without stored state",
        {"input": "Hello", "max_output_tokens": 32},
        optional={
            "input": str | list[Object],
            "instructions": str,
            "max_output_tokens": int,
            "stream": bool,
            "tools": list[Object],
        },
        streams=True,
    ),
    "/v1/embeddings": RouteHelp(
        "Embed texts, on an aggregated worker",
        {"input": "Hello"},
        optional={"input": str | Array},
    ),
    "/v1/models": RouteHelp("List the models"),
    "/v1/models/{name}": RouteHelp("Describe one model"),
}


class OpenAiApi(FrontEnd):
    title = "OpenAI's API"
    route_help = _HELP
    uncounted_paths = ("/v1/models",)

    def __init__(self, replica: ReplicaView) -> None:
        self._placer = replica.placer
        self._started = int(time.time())
        self.inference_routes = {
            ("POST", "/v1/chat/completions"): completions.parse_chat,
            ("POST", "/v1/completions"): completions.parse_completion,
            ("POST", "/v1/embeddings"): completions.parse_embeddings,
            ("POST", "/v1/responses"): partial(responses.parse, replica.placer),
        }
        self.routes = [
            Route("/v1/models", self._models, methods=["GET", "POST"]),  # LightLLM takes either.
            Route("/v1/models/{name:path}", self._model),
        ]

    async def _models(self, request: Request) -> Response:
        cards = list(map(self._card, self._placer.listed_names()))
        return JSONResponse({"object": "list", "data": cards})

    async def _model(self, request: Request) -> Response:
        if (listed := self._placer.listed_name(request.path_params["name"])) is None:
            raise ApiError(404, "No such model is served.", code="model_not_found")
        return JSONResponse(self._card(listed))

    def _card(self, listed: ListedName) -> dict[str, object]:
        return {
            "id": listed.name,
            "object": "model",
            "created": self._started,
            "owned_by": "muster",
            "parent": listed.parent,
            "max_model_len": listed.max_model_len,
        }
