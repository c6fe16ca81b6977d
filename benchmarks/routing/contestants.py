"""The routers in the comparison, each with the settings that are tried for it."""

from contextlib import ExitStack
from dataclasses import dataclass

from benchmarks.peers import PEERS
from benchmarks.routing.workloads import BLOCK_TOKENS, Workload
from tests.harness import Cluster, free_ports
from tests.harness.handles import Worker

# A queue that never refuses, and none of the features that need a real engine's load reports.
_SMG = ("--disable-load-monitoring", "--worker-warmup-secs=0", "--worker-warmup-divert-every=0")
_SMG_QUEUE = ("--prefill-queue-size=100000", "--prefill-queue-timeout-secs=600")


@dataclass(frozen=True)
class Contestant:
    router: str
    setting: str
    policy: str = "cache_aware"
    flags: tuple[str, ...] = ()

    @property
    def engine(self) -> str:
        return "vllm" if self.router == "vllm-router" else "sglang"

    @property
    def needs_ids(self) -> bool:
        """Given text, this policy would pay for a call to a worker's `/tokenize`."""
        return self.policy == "kv_aware"

    def start(
        self, cluster: Cluster, stack: ExitStack, workload: Workload, replicas: int
    ) -> tuple[list[str], list[Worker]]:
        """Starts workers and replicas. Returns the replicas' URLs and the prefill workers."""
        prefill, sources = self._start_prefill_workers(cluster, workload)
        flags = ["--block-size", BLOCK_TOKENS, "--no-kv-events"]
        decode = cluster.add_workers(
            "generation", 2, engine=self.engine, flags=flags, register=False
        )
        if self.router == "muster":
            cluster.add_agents(*prefill, *decode)
            proxies = [cluster.add_proxy(*self.flags) for _ in range(replicas)]
            for proxy in proxies:
                proxy.process.wait_until(lambda proxy=proxy: proxy.is_informed(replicas))
            return [proxy.url for proxy in proxies], prefill
        urls = []
        for _ in range(replicas):
            process, url = PEERS[self.router].start(
                cluster.logs,
                prefill=[(each.url, each.record["bootstrap_port"] or "none") for each in prefill],
                decode=[worker.url for worker in decode],
                policy="round_robin",
                flags=["--prefill-policy", self.policy, *self.flags, *sources],
            )
            stack.callback(process.close)
            urls.append(url)
        return urls, prefill

    def _start_prefill_workers(self, cluster: Cluster, workload: Workload):
        workers, sources = [], []
        for speed in dict.fromkeys(workload.speeds):
            ports = free_ports(workload.speeds.count(speed))
            flags = ["--block-size", BLOCK_TOKENS, "--cache-blocks", workload.cache_blocks]
            flags += ["--prefill-tokens-per-second", speed]
            if self.policy == "kv_aware":
                flags += ["--kv-events-endpoint", f"tcp://*:{ports[0]}"]
                flags += ["--kv-events-topic="]  # It ignores events under any other.
            elif self.router != "muster":
                flags += ["--no-kv-events"]
            options = {"engine": self.engine, "flags": flags, "register": False}
            added = cluster.add_workers("context", len(ports), **options)
            workers += added
            if self.policy == "kv_aware":
                for worker, port in zip(added, ports, strict=True):
                    sources += ["--pd-kv-events", f"{worker.url}=tcp://127.0.0.1:{port}"]
        return workers, sources


def _thresholds(absolute: int) -> tuple[str, ...]:
    return f"--balance-abs-threshold={absolute}", "--balance-rel-threshold=1.1"


def _smg_queue(limit: int) -> tuple[str, ...]:
    return *_SMG, *_SMG_QUEUE, f"--prefill-max-inflight-requests-per-worker={limit}"


CONTESTANTS = [
    Contestant("muster", "default", "predictive"),
    *(Contestant("smg", f"inflight-{n}", flags=_smg_queue(n)) for n in (1, 2, 3, 4)),
    Contestant("smg", "unqueued", flags=_SMG),
    Contestant("smg", "balance-2", flags=(*_SMG, *_thresholds(2))),
    *(Contestant("vllm-router", f"balance-{n}", flags=_thresholds(n)) for n in (2, 8, 16, 64)),
    Contestant("vllm-router", "kv-aware", "kv_aware"),
]
