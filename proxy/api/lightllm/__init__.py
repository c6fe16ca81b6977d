"""LightLLM's own routes, on a model that any engine serves."""

from dataclasses import replace

from proxy.api.front_end import FrontEnd, ReplicaView
from proxy.api.lightllm.generate import GenerateRoutes
from proxy.api.lightllm.info import LightLlmInfo
from proxy.api.lightllm.shapes import Variant
from proxy.api.route_help import Object, RouteHelp

Generation = GenerateRoutes  # Its name in release 0.1.0.

__all__ = ["Generation", "LightLlmApi", "LightLlmInfo", "Variant"]

_GENERATE = RouteHelp(
    "Continue a text",
    {"inputs": "Once upon a time", "parameters": {"max_new_tokens": 32}},
    required={"inputs": str | list[int]},
    optional={"parameters": Object},
)
_HELP = {
    "/": replace(
        _GENERATE,
        summary="Continue a text, as a stream if `stream` is true",
        optional={"parameters": Object, "stream": bool},
        streams=True,
    ),
    "/generate": replace(
        _GENERATE,
        summary="Continue a text. A body without `inputs` is read as SGLang's",
        required={},
        optional={"inputs": str | list[int], "parameters": Object},
        streams=True,
    ),
    "/generate_stream": replace(
        _GENERATE, summary="Continue a text as a stream", streams=True, media_type=None
    ),
    "/get_score": RouteHelp("Score a chat, on an aggregated LightLLM server", {"chat": "Hello"}),
    "/liveness": RouteHelp("Say whether this proxy is running"),
    **dict.fromkeys(("/readiness", "/healthz"), RouteHelp("Say whether a model can be served")),
    "/get_model_name": RouteHelp("Name the model", query=("model",)),
    "/tokens": RouteHelp(
        "Count the tokens of the body's `text`", {"text": "Hello"}, required={"text": str}
    ),
    "/token_load": RouteHelp("Show how full the workers' KV caches are"),
}


class LightLlmApi(FrontEnd):
    title = "LightLLM's API"
    route_help = _HELP
    open_paths = ("/healthz", "/liveness", "/readiness")
    uncounted_paths = ("/get_model_name",)

    def __init__(self, replica: ReplicaView) -> None:
        placer = replica.placer
        self.inference_routes = GenerateRoutes(placer, Variant(replica.lightllm_variant)).routes
        self.routes = LightLlmInfo(placer, replica.to_workers, replica.unready_reason).routes
