"""SGLang's own routes."""

from functools import partial

from proxy.api.front_end import FrontEnd, ReplicaView
from proxy.api.route_help import Array, Object, RouteHelp
from proxy.api.sglang import generate
from proxy.api.sglang.info import SglangInfo

_HELP = {
    "/generate": RouteHelp(
        "Continue a text on SGLang workers. POST takes this body too",
        {"text": "Once upon a time", "sampling_params": {"max_new_tokens": 32}},
        optional={
            "text": str | list[str],
            "input_ids": Array,
            "sampling_params": Object | list[Object],
            "stream": bool,
        },
        streams=True,
    ),
    "/v1/rerank": RouteHelp(
        "Rank documents for a query, on an aggregated worker",
        {"query": "A fruit", "documents": ["Apple", "Paris"]},
    ),
    "/health_generate": RouteHelp("Generate one token, as a health check", query=("model",)),
    **dict.fromkeys(
        ("/server_info", "/get_server_info"),
        RouteHelp("Show an SGLang worker's settings", query=("model",)),
    ),
    **dict.fromkeys(
        ("/model_info", "/get_model_info"),
        RouteHelp("Describe an SGLang worker's model", query=("model",)),
    ),
}


class SglangApi(FrontEnd):
    title = "SGLang's API"
    route_help = _HELP

    def __init__(self, replica: ReplicaView) -> None:
        # LightLLM's front end has `POST /generate`, and passes on the bodies that are SGLang's.
        self.inference_routes = {
            ("PUT", "/generate"): generate.parse_generate,
            ("POST", "/v1/rerank"): generate.parse_rerank,
            ("GET", "/health_generate"): partial(generate.health_generate, replica.placer),
        }
        info = SglangInfo(replica.placer, replica.to_workers)
        self.routes, self.admin_routes = info.public_routes, info.admin_routes
