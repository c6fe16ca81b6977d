"""The routes that say how this replica and its cluster are."""

import time
from collections.abc import Callable
from importlib.metadata import version

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from controlplane.net.urls import host_and_port
from controlplane.workers import Role, State, Worker
from proxy.placement import Placer
from proxy.protocol.errors import ApiError
from proxy.routing.settings import MinimalInstances

# TensorRT-LLM's numbers for its two roles.
_ROLE_NUMBERS = {Role.PREFILL: 0, Role.DECODE: 1}


class Info:
    """`awaited` says what the replica still waits for at start-up, if anything."""

    def __init__(
        self, placer: Placer, minimal: MinimalInstances, awaited: Callable[[], str | None]
    ) -> None:
        self._awaited = awaited
        self._placer = placer
        self._minimal = minimal
        self._started = int(time.time())
        self.leaving = False

    @property
    def routes(self) -> list[Route]:
        return [
            Route("/health", self.health),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/cluster_info", self._cluster_info),
            Route("/version", self._version),
        ]

    def unready_reason(self) -> str | None:
        if self.leaving:
            return "this proxy is shutting down"
        return self._awaited() or self._placer.unready_reason()

    async def health(self, request: Request) -> Response:
        if reason := self.unready_reason():
            raise ApiError(503, f"Cluster is not ready: {reason}", code="not_ready")
        return JSONResponse({"status": "ok"})

    async def _models(self, request: Request) -> Response:
        cards = [self._card(name) for name in self._placer.models()]
        return JSONResponse({"object": "list", "data": cards})

    async def _model(self, request: Request) -> Response:
        if (name := request.path_params["name"]) not in self._placer.models():
            raise ApiError(404, "No such model is served.", code="model_not_found")
        return JSONResponse(self._card(name))

    async def _cluster_info(self, request: Request) -> Response:
        serving = [w for w in self._placer.workers.values() if w.state is State.SERVING]
        by_role = {role: [worker for worker in serving if worker.role is role] for role in Role}
        return JSONResponse(
            {
                "is_ready": self.unready_reason() is None,
                "minimal_instances": {
                    "context_servers": self._minimal.context,
                    "generation_servers": self._minimal.generation,
                },
                "current_workers": {
                    f"{role}_servers": [_entry(worker) for worker in workers]
                    for role, workers in by_role.items()
                },
                "server_lists": {
                    role: [worker.address for worker in workers]
                    for role, workers in by_role.items()
                },
            }
        )

    async def _version(self, request: Request) -> Response:
        return JSONResponse({"version": version("muster")})

    def _card(self, name: str) -> dict[str, object]:
        lengths = (w.max_model_len for w in self._placer.workers.values() if w.model == name)
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "muster",
            "max_model_len": min(filter(None, lengths), default=None),
        }


def _entry(worker: Worker) -> dict[str, object]:
    return {
        "worker_id": worker.id,
        "host": worker.host,
        "port": host_and_port(worker.url)[1],
        "role": _ROLE_NUMBERS.get(worker.role),
    }
