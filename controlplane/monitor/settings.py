"""How a monitor is set up."""

from dataclasses import dataclass, field

from controlplane.health.rules import Timing


@dataclass(frozen=True, kw_only=True)
class MonitorSettings:
    secret: str | None = field(default=None, repr=False)
    worker_api_key: str | None = field(default=None, repr=False)
    cluster_name: str | None = None
    timing: Timing = field(default_factory=Timing)
    # Outlasts an etcd election. It is also how long a dead leader goes unreplaced.
    lease_ttl: int = 5
