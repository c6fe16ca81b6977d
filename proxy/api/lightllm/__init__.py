"""LightLLM's own routes, on a model that any engine serves."""

from proxy.api.front_end import FrontEnd, ReplicaView
from proxy.api.lightllm.generate import GenerateRoutes
from proxy.api.lightllm.info import LightLlmInfo
from proxy.api.lightllm.shapes import Variant

Generation = GenerateRoutes  # Its name in release 0.1.0.

__all__ = ["Generation", "LightLlmApi", "LightLlmInfo", "Variant"]


class LightLlmApi(FrontEnd):
    open_paths = ("/healthz", "/liveness", "/readiness")
    uncounted_paths = ("/get_model_name",)

    def __init__(self, replica: ReplicaView) -> None:
        placer = replica.placer
        self.inference_routes = GenerateRoutes(placer, Variant(replica.lightllm_variant)).routes
        self.routes = LightLlmInfo(placer, replica.to_workers, replica.unready_reason).routes
