"""SGLang's own routes."""

from functools import partial

from proxy.api.front_end import FrontEnd, ReplicaView
from proxy.api.sglang import generate
from proxy.api.sglang.info import SglangInfo


class SglangApi(FrontEnd):
    def __init__(self, replica: ReplicaView) -> None:
        # LightLLM's front end has `POST /generate`, and passes on the bodies that are SGLang's.
        self.inference_routes = {
            ("PUT", "/generate"): generate.parse_generate,
            ("POST", "/v1/rerank"): generate.parse_rerank,
            ("GET", "/health_generate"): partial(generate.health_generate, replica.placer),
        }
        info = SglangInfo(replica.placer, replica.to_workers)
        self.routes, self.admin_routes = info.public_routes, info.admin_routes
