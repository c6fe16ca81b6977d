"""What only the drop-in for `trtllm-serve disaggregated` needs."""

from starlette.routing import Route

from controlplane.net.exposition import metrics_route
from controlplane.store import stock_routes
from proxy.api.front_end import FrontEnd
from proxy.api.route_help import RouteHelp
from proxy.compat.metrics import TrtllmMetrics
from proxy.compat.perf import PERF_PATH, PerfMetrics
from proxy.telemetry.stats import ProxyStats

METRICS_PATH = "/prometheus/metrics"

_HELP = {
    PERF_PATH: RouteHelp("Take the timings of recent requests"),
    **dict.fromkeys(
        (METRICS_PATH, METRICS_PATH + "/"),
        RouteHelp("Show the metrics of TensorRT-LLM's proxy", media_type="text/plain"),
    ),
    **dict.fromkeys(stock_routes.PATHS, RouteHelp("Keep the records of stock workers")),
}


class TrtllmServeApi(FrontEnd):
    """The routes that TensorRT-LLM's own proxy has beside OpenAI's."""

    title = "TensorRT-LLM's API"
    route_help = _HELP
    uncounted_paths = (METRICS_PATH,)
    operator_paths = (PERF_PATH,)  # It tells of everyone's requests, and only once.

    def __init__(self, perf: PerfMetrics, stats: ProxyStats, storage: list[Route]) -> None:
        """`storage` are the routes at which stock workers register, which have no key."""
        metrics = metrics_route(TrtllmMetrics(stats), path=METRICS_PATH)
        # That proxy redirects to the path with a slash, so scrapers are set up with either.
        mounted = Route(METRICS_PATH + "/", metrics.endpoint)
        self.routes = [*perf.public_routes, *storage, metrics, mounted]
        self.admin_routes = perf.admin_routes
        self.open_paths = [route.path for route in storage]
