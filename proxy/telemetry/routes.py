"""Where a replica's counts are read."""

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from controlplane.feeds.figures import FIGURES_PATH
from controlplane.net.exposition import metrics_route
from proxy.compat.metrics import TrtllmMetrics
from proxy.telemetry.stats import ProxyStats


def figures_route(tally: ProxyStats) -> Route:
    async def figures(_: Request) -> Response:
        return Response(msgspec.json.encode(tally.figures()), media_type="application/json")

    return Route(FIGURES_PATH, figures)


def trtllm_metrics_route(tally: ProxyStats) -> Route:
    return metrics_route(TrtllmMetrics(tally), path="/prometheus/metrics")
