"""An agent's Prometheus metrics, read from its state at each scrape."""

import time
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from controlplane.store.write_check import writes_failing_metric
from controlplane.workers import State
from worker_agent.agent import Agent
from worker_agent.supervisor import Supervisor


class AgentMetrics(Collector):
    def __init__(self, agent: Agent, supervisor: Supervisor | None) -> None:
        self._agent = agent
        self._supervisor = supervisor

    def collect(self) -> Iterator[Metric]:
        yield from self._membership()
        yield from self._cache()

    def _membership(self) -> Iterator[Metric]:
        agent, registration = self._agent, self._agent.registration
        registered = registration is not None and registration.registered
        stale = registration.stale_seconds if registration else 0.0
        restarts = self._supervisor.restarts if self._supervisor else 0
        yield _gauge("engine_up", "Whether the engine is well.", registration is not None)
        yield _gauge("registered", "Whether the worker's record is in the store.", registered)
        yield _gauge("store_stale_seconds", "How long the store has been out of reach.", stale)
        yield writes_failing_metric(
            "muster_agent_", registration.write_error if registration else None
        )
        yield _counter("incarnations", "Times that the engine was registered.", agent.incarnations)
        yield _counter("engine_restarts", "Times that its command was run again.", restarts)
        states = GaugeMetricFamily("muster_agent_state", "1 for the current one.", labels=["state"])
        for state in State:
            states.add_metric([state], state is agent.duty.status.state)
        yield states

    def _cache(self) -> Iterator[Metric]:
        cache, stats = self._agent.cache, self._agent.cache.stats
        yield _counter("kv_events", "KV events read.", stats.events)
        yield _counter("kv_event_gaps", "Times that KV events were lost for good.", stats.gaps)
        yield _counter("kv_event_restarts", "Times that their numbering restarted.", stats.restarts)
        yield _counter("kv_event_orphans", "Chains stored under an unknown parent.", stats.orphans)
        yield _gauge("cached_blocks", "Blocks that the engine is known to hold.", cache.blocks)
        yield _gauge("feed_readers", "Connections to the cache feed.", cache.feed.readers)
        if stats.last_event is not None:
            age = time.monotonic() - stats.last_event
            yield _gauge("kv_event_age_seconds", "Time since the last KV event.", age)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"muster_agent_{name}", meaning, value)


def _counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily(f"muster_agent_{name}", meaning, value)
