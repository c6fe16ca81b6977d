"""Everything that a replica is told at start-up."""

from dataclasses import dataclass, field
from pathlib import Path

from controlplane.health.rules import Timing
from controlplane.store import StoreSettings
from proxy.api.lightllm import Variant
from proxy.app.static import StaticList
from proxy.http.limits import ClientLimits
from proxy.lifecycle.retries import RetrySettings
from proxy.placement import RoutingSettings
from proxy.upstream.pools import UpstreamSettings

SHUTDOWN_DELAY = 3.0  # Time for a balancer to see two failed checks, a second apart.
SHUTDOWN_TIMEOUT = 600.0  # The longest streams take minutes.


@dataclass(frozen=True, slots=True, kw_only=True)
class ProxySettings:
    store: StoreSettings | None  # None: this replica keeps the registry in its own memory.
    static: StaticList | None = None
    cluster_name: str | None = None  # Of a TensorRT-LLM `disagg_cluster`.
    serve_cluster_storage: bool = False
    allow_remote_workers: bool = False
    record_auth_key: str | None = field(default=None, repr=False)
    monitor: Timing | None = None  # None: no monitor is embedded.

    host: str
    port: int
    advertise_host: str | None = None
    reuse_port: bool = False
    report_addr: Path | None = None
    admin_host: str
    admin_port: int = 0
    cluster_secret: str | None = field(default=None, repr=False)
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    cors_origins: tuple[str, ...] = ()
    allow_request_chat_template: bool = True
    lightllm_api: Variant = Variant.NATIVE
    tls_cert: Path | None = None
    tls_key: Path | None = None

    access_log: Path | None = None
    otlp_endpoint: str | None = None
    perf_metrics_max_requests: int = 0  # 0: no timings are kept.
    shutdown_delay: float = SHUTDOWN_DELAY
    shutdown_timeout: float = SHUTDOWN_TIMEOUT
    routing: RoutingSettings
    clients: ClientLimits = field(default_factory=ClientLimits)
    upstream: UpstreamSettings = field(default_factory=UpstreamSettings)
    retries: RetrySettings = field(default_factory=RetrySettings)
