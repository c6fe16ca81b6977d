"""OpenAI's API. It is also the workers' own, so most of a request passes through untouched."""

import time
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from proxy.api.front_end import FrontEnd, ReplicaView
from proxy.api.openai import completions, responses
from proxy.placement import ListedName
from proxy.protocol.errors import ApiError


class OpenAiApi(FrontEnd):
    uncounted_paths = ("/v1/models",)

    def __init__(self, replica: ReplicaView) -> None:
        self._placer = replica.placer
        self._started = int(time.time())
        self.inference_routes = {
            ("POST", "/v1/completions"): completions.parse_completion,
            ("POST", "/v1/chat/completions"): completions.parse_chat,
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
