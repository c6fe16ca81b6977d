"""The same counts under the names and buckets of TensorRT-LLM's proxy, for existing dashboards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from controlplane.workers import Role
from proxy.request import CLIENT_LEFT
from proxy.telemetry.histogram import Histogram
from proxy.telemetry.stats import LEG_BOUNDS, ProxyStats

# fmt: off
SHORT_BOUNDS = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0,
    20.0, 40.0, 80.0, 160.0, 640.0, 2560.0,
)
# fmt: on

_INVALID = (400, 422)


@dataclass(eq=False)
class TrtllmMetrics(Collector):
    """An aggregated worker counts as a decode worker."""

    stats: ProxyStats

    def collect(self) -> Iterator[Metric]:
        stats, models = self.stats, self.stats.models.values()
        yield from self._requests()
        waits = Histogram.merged(model.queue_wait for model in models)
        yield _histogram("queue_latency_seconds", "Time spent waiting for a worker.", waits)

        never = Histogram()  # Prefill legs are not streamed, in that proxy either.
        gaps = Histogram.merged(model.inter_token for model in models)
        yield from self._leg("ctx", [Role.PREFILL], stats.prefill_legs, never, never)
        roles = [Role.DECODE, Role.AGGREGATED]
        yield from self._leg("gen", roles, stats.decode_legs, stats.decode_first_tokens, gaps)

    def _requests(self) -> Iterator[Metric]:
        statuses, streams = self.stats.statuses(), self.stats.streams
        total = statuses.total()
        invalid = sum(statuses[status] for status in _INVALID)
        internal = sum(count for status, count in statuses.items() if status >= 500)
        other = total - statuses[200] - statuses[CLIENT_LEFT] - invalid - internal
        yield CounterMetricFamily("total_requests", "Requests that have ended.", total)
        yield CounterMetricFamily("stream_requests", "Those that were streamed.", streams)
        yield CounterMetricFamily("nonstream_requests", "The others.", total - streams)
        yield CounterMetricFamily("total_responses", "Those that succeeded.", statuses[200])
        yield CounterMetricFamily("validation_exceptions", "Those that were malformed.", invalid)
        yield CounterMetricFamily("http_exceptions", "Those with any other 4xx.", other)
        yield CounterMetricFamily("internal_errors", "Those with a 5xx.", internal)

    def _leg(
        self, leg: str, roles: list[Role], whole: Histogram, first: Histogram, gaps: Histogram
    ) -> Iterator[Metric]:
        completed = sum(whole.counts)
        failed = sum(n for (role, _), n in self.stats.faults.items() if role in roles)
        retried = sum(self.stats.retried_faults[role] for role in roles)
        for name, meaning, count in (
            ("total", "Legs that were completed or failed.", completed + failed),
            ("completed", "Legs that were completed.", completed),
            ("error", "Legs that a worker failed.", failed),
            ("retry", "Failed legs after which the request was tried again.", retried),
        ):
            yield CounterMetricFamily(f"{leg}_{name}_requests", meaning, count)
        yield _histogram(f"{leg}_complete_latency_seconds", "A whole leg.", whole, LEG_BOUNDS)
        yield _histogram(f"{leg}_first_token_latency_seconds", "A leg, to its first token.", first)
        yield _histogram(f"{leg}_per_token_latency_seconds", "Gaps between tokens.", gaps)


def _histogram(
    name: str, meaning: str, histogram: Histogram, bounds: Sequence[float] = SHORT_BOUNDS
) -> Metric:
    family = HistogramMetricFamily(name, meaning)
    histogram.add_to(family, bounds=bounds)
    return family
