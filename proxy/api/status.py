"""The routes that say how this replica and its cluster are."""

from importlib.metadata import version

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from controlplane.net.urls import host_and_port
from controlplane.workers import Role, State, Worker
from proxy.api.front_end import FrontEnd, ReplicaView
from proxy.api.route_help import RouteHelp
from proxy.protocol.errors import ApiError

# TensorRT-LLM's numbers for its two roles.
_ROLE_NUMBERS = {Role.PREFILL: 0, Role.DECODE: 1}

_HELP = {
    "/health": RouteHelp("Say whether a model can be served, and if not, why"),
    "/cluster_info": RouteHelp("List the workers that are serving"),
    "/version": RouteHelp("Give Muster's version"),
}


class StatusApi(FrontEnd):
    title = "Status"
    route_help = _HELP
    open_paths = ("/health",)
    uncounted_paths = ("/cluster_info", "/version")
    operator_paths = ("/cluster_info",)  # Workers' addresses lead around every limit.

    def __init__(self, replica: ReplicaView) -> None:
        self._replica = replica
        self.admin_routes = [Route("/health", self._health)]
        self.routes = [
            *self.admin_routes,
            Route("/cluster_info", self._cluster_info),
            Route("/version", self._version),
        ]

    async def _health(self, request: Request) -> Response:
        if reason := self._replica.unready_reason():
            raise ApiError(503, f"Cluster is not ready: {reason}", code="not_ready")
        return JSONResponse({"status": "ok"})

    async def _cluster_info(self, request: Request) -> Response:
        replica = self._replica
        serving = [w for w in replica.placer.workers.values() if w.state is State.SERVING]
        by_role = {role: [worker for worker in serving if role in worker.roles] for role in Role}
        return JSONResponse(
            {
                "is_ready": replica.unready_reason() is None,
                "minimal_instances": {
                    "context_servers": replica.minimal_instances.context,
                    "generation_servers": replica.minimal_instances.generation,
                },
                "current_workers": {
                    f"{role}_servers": [_entry(worker, role) for worker in workers]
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


def _entry(worker: Worker, listed_as: Role) -> dict[str, object]:
    return {
        "worker_id": worker.id,
        "host": worker.host,
        "port": host_and_port(worker.url)[1],
        "role": _ROLE_NUMBERS.get(listed_as if worker.any_role else worker.role),
    }
