"""A replica's Prometheus metrics.

Whatever names a worker is read from routing's state at each scrape, and so goes with it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from controlplane.registry.membership import Membership
from controlplane.registry.view import Departure
from controlplane.workers import Role
from proxy.http.server import Server
from proxy.placement import Placer, RoutingStatus
from proxy.placement.cache_feeds import FeedState
from proxy.placement.status import WorkerStatus
from proxy.routing.breakers import BreakerState
from proxy.telemetry.goodput import Outcome, RefusalCause
from proxy.telemetry.stats import LEGS, ProxyStats, outcomes_of
from proxy.upstream.faults import OUR_DOING, Cause

PREFIX = "muster_proxy_"

# The metric's name, the field of `ModelStats`, and what it means.
_MODEL_COUNTERS = (
    ("retries", "retries", "Further attempts before the first token."),
    ("resumes", "resumes", "Streams that were moved to another worker."),
    ("preemptions", "preemptions", "Times that batch work gave way to other requests."),
    ("moves", "moves", "Requests that left a worker to meet the deadline of its drain."),
    ("output_events", "output_events", "Streamed events with output, usually a token each."),
    ("prompt_tokens", "prompt_tokens", "Prompt tokens, as routing counted or estimated them."),
    ("predicted_cached_tokens", "predicted_tokens", "Those that routing expected to be cached."),
    (
        "compared_prompt_tokens",
        "compared_prompt_tokens",
        "Prompt tokens, where a hit was reported.",
    ),
    ("compared_predicted_tokens", "compared_predicted_tokens", "The prediction for those."),
    ("reported_cached_tokens", "reported_tokens", "The engines' report for those."),
)
_MODEL_HISTOGRAMS = (
    ("queue_wait_seconds", "queue_wait", "Time spent waiting in the proxy for a worker."),
    ("ttft_seconds", "ttft", "From a request's arrival to its first token."),
    ("inter_token_seconds", "inter_token", "Gaps between tokens, each at its stream's mean."),
    ("request_duration_seconds", "duration", "From arrival to the end of a successful answer."),
)

_TARGETS = ("ttft", "itl")
# The metric's name, the field of `Outcomes`, its label with all of its values, and what it means.
_OUTCOME_COUNTERS: tuple[tuple[str, str, str, Iterable[str], str], ...] = (
    (
        "outcomes",
        "outcomes",
        "outcome",
        Outcome,
        "Requests, less clients' mistakes and timely departures.",
    ),
    ("target_met", "met", "target", _TARGETS, "Answers that met a latency target."),
    ("target_missed", "missed", "target", _TARGETS, "Answers that missed a latency target."),
    ("refusals", "refusals", "cause", RefusalCause, "Requests that got a 429 or a 503."),
)

_BREAKER_LEVELS = {BreakerState.CLOSED: 0, BreakerState.HALF_OPEN: 1, BreakerState.OPEN: 2}

# A reading of None leaves that worker's series out.
_WORKER_GAUGES: tuple[tuple[str, Callable[[WorkerStatus], float | None], str], ...] = (
    ("requests", lambda w: w.requests, "Requests that this replica has on the worker."),
    (
        "active_tokens",
        lambda w: sum(rank.active_tokens for rank in w.ranks),
        "Tokens of the requests that all replicas have on the worker.",
    ),
    (
        "backlog_tokens",
        lambda w: sum(rank.backlog_tokens for rank in w.ranks),
        "Tokens that all replicas have sent it and that are not yet prefilled.",
    ),
    (
        "cached_tokens",
        lambda w: sum(rank.cached_blocks * rank.block_tokens for rank in w.ranks),
        "Tokens in its cache, according to its feed.",
    ),
    (
        "decoding_requests",
        lambda w: sum(rank.decoding_requests for rank in w.ranks),
        "Requests of all replicas that it is decoding, if its model has targets.",
    ),
    (
        "kv_tokens",
        lambda w: sum(rank.kv_tokens for rank in w.ranks),
        "Tokens that those requests hold in its KV cache.",
    ),
    (
        "predicted_itl_seconds",
        lambda w: max(filter(None, (rank.predicted_itl for rank in w.ranks)), default=None),
        "The predicted time between their tokens on its slowest rank, with no prefill.",
    ),
    ("breaker_state", lambda w: _BREAKER_LEVELS[w.breaker], "0 closed, 1 half open, 2 open."),
    (
        "feed_up",
        lambda w: None if w.feed is FeedState.NONE else w.feed is not FeedState.DOWN,
        "Whether its cache feed is connected, if it has one.",
    ),
    ("feed_age_seconds", lambda w: w.feed_age, "Time since its cache feed reported a block."),
)

Rows = Iterable[tuple[Sequence[str], float | None]]  # Label values, and a reading.


@dataclass(eq=False)
class ProxyMetrics(Collector):
    stats: ProxyStats
    placer: Placer
    membership: Membership
    server: Server
    unready_reason: Callable[[], str | None]

    def collect(self) -> Iterator[Metric]:
        routing = self.placer.describe()
        yield from _traffic(self.stats)
        yield from _troubles(self.stats)
        yield from self._replica(routing)
        yield from self._goodput(routing)
        yield from _workers(routing, self.stats)

    def _goodput(self, routing: RoutingStatus) -> Iterator[Metric]:
        models = self.stats.models.items()
        counts = {name: outcomes_of(model.verdicts.total().items()) for name, model in models}
        rows: Rows
        for metric, field, label, values, meaning in _OUTCOME_COUNTERS:
            rows = (
                ([name, value], getattr(counts[name], field).get(value, 0))
                for name, value in product(counts, values)
            )
            yield _counter(metric, meaning, ["model", label], rows)
        rows = (([name], sum(each.wasted_prefills.values())) for name, each in counts.items())
        yield _counter("wasted_prefills", "Prefills of requests then refused.", ["model"], rows)
        rows = (
            ([name, target], getattr(self.placer.targets_of(name), target))
            for name, target in product(routing.models, _TARGETS)
        )
        yield _gauge(
            "target_seconds", "Each latency target that is set.", ["model", "target"], rows
        )

    def _replica(self, routing: RoutingStatus) -> Iterator[Metric]:
        for name, value, meaning in (
            ("ready", self.unready_reason() is None, "Whether this replica can serve some model."),
            ("open_requests", self.server.requests, "Requests that are being answered."),
            ("queued_requests", routing.queued, "Requests that are waiting for a worker."),
            ("peers", len(routing.peers), "Other replicas whose load feed is connected."),
            ("avoided_pairs", len(routing.avoided_pairs), "Pairs of workers with an open breaker."),
            (
                "store_stale_seconds",
                self.membership.stale_seconds,
                "How long the watch on the store has been broken.",
            ),
        ):
            yield GaugeMetricFamily(PREFIX + name, meaning, value)
        models = routing.models.items()
        rows = (([name], model.unready_reason is None) for name, model in models)
        yield _gauge("model_ready", "Whether it has the workers that it needs.", ["model"], rows)
        rows = (([name], model.tokenizer is not None) for name, model in models)
        yield _gauge("tokenizer_loaded", "Whether its tokenizer has loaded.", ["model"], rows)


def _traffic(stats: ProxyStats) -> Iterator[Metric]:
    models = stats.models.items()
    yield _counter(
        "requests",
        "Sequences that have ended, and requests that were refused outright.",
        ["model", "status"],
        (([name, str(status)], n) for name, m in models for status, n in m.statuses.items()),
    )
    for metric, field, meaning in _MODEL_COUNTERS:
        rows = (([name], getattr(model, field)) for name, model in models)
        yield _counter(metric, meaning, ["model"], rows)
    for metric, field, meaning in _MODEL_HISTOGRAMS:
        family = HistogramMetricFamily(PREFIX + metric, meaning, labels=["model"])
        for name, model in models:
            getattr(model, field).add_to(family, [name])
        yield family


def _troubles(stats: ProxyStats) -> Iterator[Metric]:
    """Every series starts at 0, or `increase` would miss the first of these rare events."""
    causes = [cause for cause in Cause if cause not in OUR_DOING]
    faults = ((labels, stats.faults[labels]) for labels in product(Role, causes))
    yield _counter(
        "worker_faults", "Times that a worker failed a request.", ["role", "cause"], faults
    )
    departures = (([reason], stats.departures[reason]) for reason in Departure)
    yield _counter("departures", "Workers that left or were evicted.", ["reason"], departures)


def _workers(routing: RoutingStatus, stats: ProxyStats) -> Iterator[Metric]:
    names = ["worker", "role", "model"]
    workers = [([id_, w.role, w.model], w) for id_, w in routing.workers.items()]
    for metric, read, meaning in _WORKER_GAUGES:
        rows = ((labels, read(worker)) for labels, worker in workers)
        yield _gauge(f"worker_{metric}", meaning, names, rows)
    resets = ((labels, w.feed_resets) for labels, w in workers if w.feed is not FeedState.NONE)
    yield _counter("worker_feed_resets", "Times that its cache feed began anew.", names, resets)
    counts = stats.legs.total()
    legs = (([*labels, leg], counts[labels[0], leg]) for labels, _ in workers for leg in LEGS)
    yield _counter("worker_legs", "Legs that this replica gave it.", [*names, "leg"], legs)


def _gauge(name: str, meaning: str, labels: Sequence[str], rows: Rows) -> Metric:
    return _filled(GaugeMetricFamily(PREFIX + name, meaning, labels=labels), rows)


def _counter(name: str, meaning: str, labels: Sequence[str], rows: Rows) -> Metric:
    return _filled(CounterMetricFamily(PREFIX + name, meaning, labels=labels), rows)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, rows: Rows) -> Metric:
    for labels, value in rows:
        if value is not None:
            family.add_metric(labels, value)
    return family
