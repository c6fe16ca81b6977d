"""The settings of an agent, and of its LightLLM bridge."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from controlplane.capabilities import Engine
from controlplane.detection import Hints
from controlplane.detection.launch import CommandLine
from controlplane.registry.drain import DRAIN_TIMEOUT
from controlplane.workers import Role

MASTER_PORT = 1212  # LightLLM's default for --pd_master_port.
# As long as LightLLM's own master and workers wait for each other.
STEP_TIMEOUT = 180.0


@dataclass(frozen=True, kw_only=True)
class BridgeSettings:
    master_port: int = MASTER_PORT
    http_port: int = 0
    protocol: str | None = None  # In place of the one that the worker's handshake implies.
    timeout: float = STEP_TIMEOUT


@dataclass(frozen=True, kw_only=True)
class AgentSettings:
    host: str = "127.0.0.1"
    port: int = 0
    advertise_host: str | None = None
    cluster_secret: str | None = field(default=None, repr=False)

    url: str
    advertise_url: str | None = None
    worker_api_key: str | None = field(default=None, repr=False)
    engine: Engine | None = None
    command: tuple[str, ...] = field(default=(), repr=False)
    bridge: BridgeSettings | None = None  # For a LightLLM prefill or decode worker.

    role: Role | None = None
    any_role: bool = False  # In place of a `role`.
    kv_connector: str | None = None
    overrides: Mapping[str, object] = field(default_factory=dict)  # Of `EngineInfo`, by field.
    labels: Mapping[str, str] = field(default_factory=dict)

    kv_events: bool = True
    kv_events_endpoint: str | None = None
    kv_replay_endpoint: str | None = None

    drain_timeout: float = DRAIN_TIMEOUT
    drain_within: float | None = None  # The deadline of SIGTERM's drain, if not the timeout.

    @property
    def hints(self) -> Hints:
        command = CommandLine(self.command)
        return Hints(
            role=self.role,
            connector=self.kv_connector,
            command=command,
            overrides=self.overrides,
            any_role=self.any_role,
        )
