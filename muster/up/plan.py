"""What to run: the command line of each member of a local cluster."""

import shutil
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from controlplane.capabilities import Engine
from controlplane.net.serving import http_url
from controlplane.workers import INSTANCE_LABEL
from devengine import SIMULATED_TOKENIZER
from muster.flags.default_store import StoreFlag

HOST = "127.0.0.1"
PARSERS = ("--reasoning-parser", "qwen3", "--tool-call-parser", "hermes")


@dataclass(frozen=True)
class ServedModel:
    name: str
    folder: Path | None  # None for the simulated model.
    has_parsers: bool = False  # It then reasons and calls tools.
    batches: bool = False
    step_costs: tuple[str, ...] = ()  # The devengine's flags, for a model that batches.


SIMULATED = ServedModel("simulated", None)
SIMULATED_WITH_PARSERS = ServedModel("simulated", None, has_parsers=True)


@dataclass(frozen=True)
class ProcessSpec:
    name: str
    command: tuple[str, ...]
    url: str  # Its /health answers 200 once it does its job.


class Plan:
    def __init__(self, folder: Path) -> None:
        self._ports: set[int] = set()
        etcd = shutil.which("etcd")
        self.store = self._etcd(etcd, folder / "etcd") if etcd else self._muster("store", "store")
        self.store_flags = StoreFlag("--etcd" if etcd else "--store", self.store.url)

    def monitor(self, port: int) -> ProcessSpec:
        return self._muster("monitor", "monitor", *self.store_flags, port=port)

    def worker(self, name: str, role: str, engine: Engine, model: ServedModel) -> list[ProcessSpec]:
        """An engine and its agent."""
        identity = ("--engine", engine, "--role", role)
        weights = ("--model", model.folder) if model.folder else ("--simulated",)
        master_port = self._free_port() if engine.can.need_bridge else None
        devengine = self._muster(
            name,
            *("devengine", *identity, *weights, "--served-model-name", model.name),
            *(PARSERS if model.has_parsers else ()),
            *(("--batching", *model.step_costs) if model.batches else ()),
            *(("--pd-master-port", master_port) if master_port else ()),
        )
        agent = self._muster(
            f"{name}-agent",
            *("agent", *self.store_flags, *identity, "--url", devengine.url),
            *("--tokenizer", model.folder or SIMULATED_TOKENIZER),
            *("--label", f"{INSTANCE_LABEL}={name}"),
            *(("--bridge-port", master_port) if master_port else ()),
        )
        return [devengine, agent]

    def proxy(self, name: str, port: int, flags: tuple[str, ...]) -> ProcessSpec:
        """One of the proxies that share `port`. It is told apart by its admin port."""
        return self._muster(
            name,
            *("proxy", *self.store_flags, "--port", port, "--reuse-port"),
            *("--shutdown-delay", 0, *flags),
            port_flag="--admin-port",
        )

    def _muster(
        self, name: str, *arguments: object, port_flag: str = "--port", port: int = 0
    ) -> ProcessSpec:
        port = port or self._free_port()
        # -P keeps the current folder off the path: one named `proxy` must not replace ours.
        command = (sys.executable, "-P", "-m", "muster", *arguments, port_flag, port)
        return ProcessSpec(name, tuple(map(str, command)), http_url(HOST, port))

    def _etcd(self, executable: str, data: Path) -> ProcessSpec:
        url, peer_url = http_url(HOST, self._free_port()), http_url(HOST, self._free_port())
        command = (
            executable,
            f"--data-dir={data}",
            f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
        )
        return ProcessSpec("etcd", command, url)

    def _free_port(self) -> int:
        """A port that is still free when a child listens there, some seconds from now.

        A closed connection is left on it, in TIME_WAIT. For a minute the kernel then lends the port
        to no socket that asks for any free one, while a server can still ask for it by number.
        """
        while True:
            with socket.create_server((HOST, 0)) as probe:
                port: int = probe.getsockname()[1]
                with socket.create_connection((HOST, port)):
                    probe.accept()[0].close()  # The side that closes first is the one that waits.
            if port not in self._ports:
                self._ports.add(port)
                return port
