"""OpenAI's API. It is also the workers' own, so most of a request passes through untouched."""

import time

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from proxy.api.front_end import FrontEnd, ReplicaView
from proxy.api.openai import completions, responses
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
            ("POST", "/v1/responses"): responses.parse,
        }
        self.routes = [
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
        ]

    async def _models(self, request: Request) -> Response:
        cards = [self._card(name) for name in self._placer.models()]
        return JSONResponse({"object": "list", "data": cards})

    async def _model(self, request: Request) -> Response:
        if (name := request.path_params["name"]) not in self._placer.models():
            raise ApiError(404, "No such model is served.", code="model_not_found")
        return JSONResponse(self._card(name))

    def _card(self, name: str) -> dict[str, object]:
        lengths = (w.max_model_len for w in self._placer.workers.values() if w.model == name)
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "muster",
            "max_model_len": min(filter(None, lengths), default=None),
        }
