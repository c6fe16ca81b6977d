"""A cluster of real processes around a real etcd."""

from collections.abc import Sequence
from pathlib import Path

from devengine import SIMULATED_TOKENIZER
from tests.harness.etcd import Etcd
from tests.harness.handles import Proxy, Service, Worker
from tests.harness.ports import free_port, free_ports
from tests.harness.process import Process, muster
from tests.harness.waiting import wait_until


class Cluster:
    """Starts empty. Each `add_` method returns once what it added is serving.

    The methods block; an async test with traffic in flight calls them by `asyncio.to_thread`.
    """

    def __init__(
        self, logs: Path, *, etcd: Etcd | None = None, host="127.0.0.1", secret: str | None = None
    ):
        self.logs = logs
        self.etcd = etcd or Etcd(logs, host=host)
        self.workers: list[Worker] = []
        self.proxies: list[Proxy] = []
        # Another copy of Muster, such as a release, for the processes that are added from now on.
        self.source: Path | None = None
        self._host = host
        self._secret = secret
        self._processes: list[Process] = []

    def add_pair(self, engine="trtllm", **options) -> tuple[Worker, Worker]:
        """A context worker and a generation worker."""
        prefill, decode = self.add_pools(context=1, generation=1, engine=engine, **options)
        return prefill[0], decode[0]

    def add_worker(self, role: str, **options) -> Worker:
        return self.add_workers(role, 1, **options)[0]

    def add_workers(self, role: str, count: int, **options) -> list[Worker]:
        return self.add_pools(**{role: count}, **options)[0]

    def add_pools(
        self,
        *,
        context=0,
        generation=0,
        aggregated=0,
        any=0,  # noqa: A002 (the name of the role)
        engine="trtllm",
        model="simulated",
        flags: Sequence = (),
        agent: bool | Sequence = False,
        register=True,
        record: dict | None = None,
    ) -> list[list[Worker]]:
        """Simulated workers, in one process and one list for each role that has any.

        `flags` go to the devengine. With `agent`, which may be a list of its flags, each worker
        gets a `muster agent`. Without, its record is written straight to etcd, with any further
        fields in `record`, unless `register` is false. A LightLLM pair always needs agents.
        """
        counts = {
            "context": context,
            "generation": generation,
            "aggregated": aggregated,
            "any": any,
        }
        pools = [
            self._start_engines(role, count, engine, model, flags)
            for role, count in counts.items()
            if count
        ]
        workers = [worker for pool in pools for worker in pool]
        for worker in workers:
            worker.record |= record or {}
            worker.wait_healthy()
        self.workers += workers
        if agent or (register and [worker for worker in workers if worker.bridge_port]):
            self.add_agents(*workers, flags=() if isinstance(agent, bool) else agent)
        elif register:
            self.register(*workers)
        return pools

    def register(self, *workers: Worker):
        """Write records as an agent would, but unleased, and wait for the proxies to see them."""
        for worker in workers:
            self.etcd.put(worker.key, worker.record)
        self._wait_until_known(workers)

    def add_agents(self, *workers: Worker, flags: Sequence = ()):
        """Start an agent beside each worker, whose `id` becomes the one that it registers."""
        known = set(self.etcd.items("trtllm/"))
        for worker in workers:
            role = "any" if worker.record.get("any_role") else worker.record["server_role"].lower()
            tokenizer = ("--tokenizer", SIMULATED_TOKENIZER)
            bridge = ("--bridge-port", worker.bridge_port) if worker.bridge_port else ()
            worker.agent = self._start(
                "agent", "--url", worker.url, "--role", role, *tokenizer, *bridge, *flags
            )
        for worker in workers:
            worker.id = worker.agent.process.wait_until(lambda w=worker: self._new_id(w, known))
        self._wait_until_known(workers)

    def add_monitor(self, *flags) -> Service:
        monitor = self._start("monitor", *flags)
        monitor.wait_healthy()
        return monitor

    def add_proxy(
        self, *flags, env: dict[str, str] | None = None, under: Sequence = (), cold=False
    ) -> Proxy:
        """A proxy that has listed etcd. It is not ready until the workers of some model are.

        `under` is a command that runs it, such as `prlimit` with its options. Only a `cold`
        proxy, which is not forked, tells its memory.
        """
        admin_port = free_port()
        revision = self.etcd.revision()
        public = self._start(
            "proxy", "--admin-port", admin_port, *flags, env=env, under=under, cold=cold
        )
        admin = Service(self._url(admin_port), public.process, public.headers)
        proxy = Proxy(public.url, public.process, admin=admin)
        proxy.process.wait_until(lambda: proxy.state()["revision"] >= revision)
        proxy.process.wait_until(lambda: proxy.get("/health"))
        self.proxies.append(proxy)
        return proxy

    def assert_idle(self):
        """Wait until no living proxy counts a request, and no living worker has one open."""
        wait_until(self._check_idle, "the cluster to be idle", timeout=10)

    def close(self):
        for process in self._processes:
            process.close()
        self.etcd.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _check_idle(self):
        for proxy in _living(self.proxies):
            assert proxy.state()["requests"] == 0, f"{proxy} has requests in flight"
        for worker in _living(self.workers):
            assert worker.stats()["open"] == 0, f"{worker} has open requests"
        return True

    def _start_engines(self, role, count, engine, model, flags) -> list[Worker]:
        own_role = "aggregated" if role == "any" else role
        ports, bootstrap_ports = free_ports(count), free_ports(count)
        master_ports = free_ports(count) if engine == "lightllm" and role != "aggregated" else []
        process = self._spawn(
            role,
            *("devengine", "--simulated", "--engine", engine, "--role", own_role),
            *("--host", self._host, "--port", ports[0], "--workers", count),
            *("--bootstrap-port", bootstrap_ports[0], "--served-model-name", model, *flags),
            *(("--pd-master-port", master_ports[0]) if master_ports else ()),
        )
        workers = []
        for port, bootstrap_port in zip(ports, bootstrap_ports, strict=True):
            record = {
                "schema": 1,
                "url": self._url(port),
                "server_role": own_role.upper(),
                "model": model,
                "engine": engine,
                "tokenizer": str(SIMULATED_TOKENIZER),
                "bootstrap_port": bootstrap_port if engine == "sglang" else None,
            } | ({"any_role": True} if role == "any" else {})
            workers.append(Worker(record["url"], process, id=f"{role}-{port}", record=record))
        for worker, port in zip(workers, master_ports, strict=False):
            worker.bridge_port = port
        return workers

    def _start(self, command: str, *flags, env=None, **options) -> Service:
        port = free_port()
        env = {"MUSTER_CLUSTER_SECRET": self._secret or ""} | (env or {})
        listen = ("--host", self._host, "--port", port)
        process = self._spawn(
            command, command, "--etcd", self.etcd.url, *listen, *flags, env=env, **options
        )
        headers = {"authorization": f"Bearer {self._secret}"} if self._secret else {}
        return Service(self._url(port), process, headers)

    def _spawn(self, name: str, *arguments, under=(), **options) -> Process:
        command = [*under, *muster(*arguments)]
        # `python -m muster` runs the source in its working directory.
        self._processes.append(Process(command, self.logs, name=name, cwd=self.source, **options))
        return self._processes[-1]

    def _url(self, port: int) -> str:
        return (
            f"http://[{self._host}]:{port}" if ":" in self._host else f"http://{self._host}:{port}"
        )

    def _new_id(self, worker: Worker, known_keys: set[str]) -> str | None:
        for key, value in self.etcd.items("trtllm/").items():
            if key not in known_keys and f'"{worker.agent.url}"'.encode() in value:
                return key.removeprefix("trtllm/")
        return None

    def _wait_until_known(self, workers):
        for proxy in _living(self.proxies):
            proxy.wait_for(*workers)


def _living(services):
    return [service for service in services if service.process.running]
