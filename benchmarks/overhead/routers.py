"""Starting each router in front of the same workers."""

import asyncio
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.overhead.requests import KEY
from benchmarks.overhead.workers import MODEL
from benchmarks.peers import PEERS
from controlplane.store import EtcdSettings, Put, connect, keys
from controlplane.tenancy import changes, records
from controlplane.tenancy.policy import ModelPolicy, Policy, TenantPolicy
from devengine import DEFAULT_MODEL
from devengine.download import download
from tests.harness import Cluster, Process, Service, free_ports, wait_until

NAMES = ("muster", *PEERS)
WORKERS_PER_ROLE = 4
BOOTSTRAP_PORT = 8998  # Passed along, never dialled.
POLICY = Policy(
    tenants={"ours": TenantPolicy(weight=2.0), "theirs": TenantPolicy()},
    models={MODEL: ModelPolicy(ttft_target=5.0, itl_target=0.05)},
)


@dataclass(frozen=True)
class Router:
    service: Service

    def cpu_seconds(self) -> tuple[float, float]:
        """All CPU time of its threads and child processes, and the kernel's part of that."""
        process = self.service.process
        family = [psutil.Process(process.pid), *process.descendants()]
        times = [member.cpu_times() for member in family]
        return sum(each.user + each.system for each in times), sum(each.system for each in times)


class Pools:
    """The zero-work workers, all in one process."""

    def __init__(self, logs: Path) -> None:
        ports = {role: free_ports(WORKERS_PER_ROLE) for role in ("prefill", "decode")}
        arguments = [f"{role}:{port}" for role in ports for port in ports[role]]
        command = [sys.executable, "-m", "benchmarks.overhead.workers", *arguments]
        self.process = Process(command, logs, name="workers", cwd=Path(__file__).parents[2])
        self.prefill = [f"http://127.0.0.1:{port}" for port in ports["prefill"]]
        self.decode = [f"http://127.0.0.1:{port}" for port in ports["decode"]]
        self._last = Service(self.decode[-1], self.process)
        self._last.wait_healthy()

    def legs(self) -> dict[str, int]:
        return {"prefill": 0, "decode": 0} | self._last.get("/legs").json()


@contextmanager
def start(
    name: str,
    pools: Pools,
    logs: Path,
    *,
    cache_aware: bool,
    one_thread: bool = True,
    record: Mapping = {},
) -> Iterator[Router]:
    """A router on its cache-aware policy, which is Muster's default, or else on round robin."""
    if name == "muster":
        with start_muster(
            pools, logs, None, cache_aware=cache_aware, record=record, prepare=with_policy
        ) as router:
            yield router
        return
    process, url = PEERS[name].start(
        logs,
        prefill=[(url, BOOTSTRAP_PORT) for url in pools.prefill],
        decode=pools.decode,
        policy="cache_aware" if cache_aware else "round_robin",
        one_thread=one_thread,
    )
    with process:
        yield Router(Service(url, process))


@contextmanager
def start_muster(
    pools: Pools,
    logs: Path,
    source: Path | None,
    *,
    cache_aware: bool,
    record: Mapping = {},
    prepare: Callable[[Cluster], None] = lambda _cluster: None,
) -> Iterator[Router]:
    """This tree's proxy, or that in `source`. Its workers' records also say what `record` does."""
    common = {"schema": 1, "model": MODEL, "engine": "sglang", "bootstrap_port": BOOTSTRAP_PORT}
    common |= {"tokenizer": str(download(DEFAULT_MODEL)), **record}
    with Cluster(logs) as cluster:
        cluster.source = source
        prepare(cluster)
        for role, urls in (("CONTEXT", pools.prefill), ("GENERATION", pools.decode)):
            for number, url in enumerate(urls):
                own = {"url": url, "server_role": role}
                cluster.etcd.put(f"trtllm/{role}-{number}", common | own)
        proxy = cluster.add_proxy(*(() if cache_aware else ("--router", "round_robin")))
        proxy.wait_healthy()
        # Resuming needs it under every policy, and loading it is no request's cost.
        wait_until(lambda: proxy.state()["routing"]["models"][MODEL]["tokenizer"])
        yield Router(proxy)


def with_policy(cluster: Cluster) -> None:
    """Give it targets, tenants and a key. Metrics and resume are on by default."""
    set_up(cluster, POLICY, {KEY: "ours"})


def set_up(cluster: Cluster, policy: Policy, owners: dict[str, str]) -> None:
    """`owners` has each key's tenant. The keys are written a hundred at a time."""

    async def write() -> None:
        async with connect(EtcdSettings.parse(cluster.etcd.url)) as store:
            await changes.apply_policy(store, policy)
            puts = [
                (
                    keys.API_KEYS + records.digest_of(key.encode()),
                    Put(records.encode(records.KeyRecord(tenant=tenant, created=time.time()))),
                )
                for key, tenant in owners.items()
            ]
            for start in range(0, len(puts), 100):
                await store.commit(dict(puts[start : start + 100]))

    asyncio.run(write())
