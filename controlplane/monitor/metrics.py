"""The monitor's Prometheus metrics. No label names a worker."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from controlplane.feeds.load import ClusterLoad
from controlplane.monitor.caches import CacheReaders
from controlplane.monitor.election import Election
from controlplane.monitor.history import History
from controlplane.monitor.planning import Planning
from controlplane.monitor.reachability import Reachability
from controlplane.planning.plan import Plan
from controlplane.registry.membership import Membership
from controlplane.registry.view import Departure
from controlplane.store.write_check import writes_failing_metric
from controlplane.workers import ANY_ROLE, Role, State


@dataclass(eq=False)
class MonitorMetrics(Collector):
    """All begin `muster_monitor_`, so that none clashes with those of a proxy that embeds it."""

    membership: Membership
    election: Election
    history: History
    load: ClusterLoad
    caches: CacheReaders
    reachability: Reachability
    planning: Planning

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "muster_monitor_leader", "1 if this monitor leads.", int(self.election.leading)
        )
        yield GaugeMetricFamily(
            "muster_monitor_store_stale_seconds",
            "How long the watch on the store has been broken.",
            self.membership.stale_seconds,
        )
        yield writes_failing_metric("muster_monitor_", self.membership.write_error)
        yield GaugeMetricFamily(
            "muster_monitor_isolated",
            "1 while this monitor has stepped down because it reaches no worker.",
            int(self.reachability.isolated),
        )
        yield GaugeMetricFamily(
            "muster_monitor_unreachable_workers",
            "Workers that are kept although this monitor cannot reach them.",
            len(self.reachability.cut_off),
        )
        yield GaugeMetricFamily(
            "muster_monitor_proxies", "Registered proxies.", len(self.membership.replicas)
        )
        yield GaugeMetricFamily(
            "muster_monitor_load_feeds",
            "Proxies whose load feed is connected.",
            len(self.load.reports),
        )
        yield GaugeMetricFamily(
            "muster_monitor_suspects",
            "Workers and proxies that are kept although their keys have vanished.",
            len(self.membership.roster.suspects),
        )
        yield CounterMetricFamily(
            "muster_monitor_evictions",
            "Evictions that this monitor has seen, whoever made them.",
            self.history.departures[Departure.EVICTED],
        )
        yield CounterMetricFamily(
            "muster_monitor_kv_event_gaps",
            "Times that KV events of a worker without an agent were lost for good.",
            self.caches.gaps,
        )
        yield self._workers()
        yield from self._plan()

    def _plan(self) -> Iterator[Metric]:
        """Only the leader has samples."""
        current, desired = (
            GaugeMetricFamily(f"muster_monitor_plan_{name}_workers", text, labels=["model", "role"])
            for name, text in (
                ("current", "Workers that serve."),
                ("desired", "Workers that the model needs to meet its targets."),
            )
        )
        for model, roles in (self.planning.plan() or Plan()).models.items():
            for role, advice in roles.items():
                current.add_metric([model, role], advice.current)
                desired.add_metric([model, role], advice.desired)
        yield from (current, desired)

    def _workers(self) -> Metric:
        counts = Counter((w.role_name, w.state) for w in self.membership.workers.values())
        gauge = GaugeMetricFamily(
            "muster_monitor_workers", "Workers in the cluster.", labels=["role", "state"]
        )
        for role, state in product((*Role, ANY_ROLE), State):
            gauge.add_metric([role, state], counts[role, state])
        return gauge
