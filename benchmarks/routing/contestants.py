"""The routers in the comparison, each with the settings that are tried for it."""

from contextlib import ExitStack
from dataclasses import dataclass

from benchmarks.dynamo.plan import SHORTEST_FIRST, Limits, Tuning
from benchmarks.dynamo.replicas import Replicas, member
from benchmarks.peers import PEERS
from benchmarks.routing.workloads import BLOCK_TOKENS, Workload
from tests.harness import Cluster, free_ports
from tests.harness.handles import Worker

# A queue that never refuses, and none of the features that need a real engine's load reports.
_SMG = ("--disable-load-monitoring", "--worker-warmup-secs=0", "--worker-warmup-divert-every=0")
_SMG_QUEUE = ("--prefill-queue-size=100000", "--prefill-queue-timeout-secs=600")
# Dynamo's queue threshold is a share of this. It stands for a usual batch of 8,192 tokens.
_BATCH_TOKENS = 256
# It counts on a prompt being cached from when it is routed, for longer than a prefill waits.
# Replicas do not share these predictions, so several of them may need another setting than one.
_PREDICTING = {"predicted_ttl_secs": 3}


@dataclass(frozen=True)
class Started:
    urls: list[str]  # Of the replicas.
    prefill: list[Worker]
    dynamo: Replicas | None = None


@dataclass(frozen=True)
class Contestant:
    router: str
    setting: str
    policy: str = "cache_aware"
    flags: tuple[str, ...] = ()
    tuning: Tuning | None = None  # Dynamo's.

    def __str__(self) -> str:
        return f"{self.router}, {self.setting}"

    @property
    def engine(self) -> str:
        return "vllm" if self.router == "vllm-router" else "sglang"

    @property
    def needs_ids(self) -> bool:
        """Given text, this policy would pay for a call to a worker's `/tokenize`."""
        return self.router == "vllm-router" and self.policy == "kv_aware"

    def start(
        self, cluster: Cluster, stack: ExitStack, workload: Workload, replicas: int
    ) -> Started:
        """Starts workers and replicas."""
        prefill, event_ports = self._start_prefill_workers(cluster, workload)
        flags = ["--block-size", BLOCK_TOKENS, "--no-kv-events"]
        decode = cluster.add_workers(
            "generation", 2, engine=self.engine, flags=flags, register=False
        )
        if self.router == "muster":
            cluster.add_agents(*prefill, *decode)
            proxies = [cluster.add_proxy(*self.flags) for _ in range(replicas)]
            for proxy in proxies:
                proxy.process.wait_until(lambda proxy=proxy: proxy.is_informed(replicas))
            return Started([proxy.url for proxy in proxies], prefill)
        if self.tuning:
            members = {
                "prefill": [member(worker, event_ports[worker]) for worker in prefill],
                "decode": [member(worker) for worker in decode],
            }
            limits = Limits(BLOCK_TOKENS, workload.cache_blocks, _BATCH_TOKENS)
            dynamo = Replicas.start(cluster.logs, stack, members, limits, self.tuning, replicas)
            return Started([each.url for each in dynamo.services], prefill, dynamo)
        urls = []
        sources = [f"--pd-kv-events={w.url}=tcp://127.0.0.1:{n}" for w, n in event_ports.items()]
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
        return Started(urls, prefill)

    def _start_prefill_workers(self, cluster: Cluster, workload: Workload):
        """Also the port of each one's KV events, if a peer is to subscribe to them."""
        workers, event_ports = [], {}
        for speed in dict.fromkeys(workload.speeds):
            ports = free_ports(workload.speeds.count(speed))
            flags = ["--block-size", BLOCK_TOKENS, "--cache-blocks", workload.cache_blocks]
            flags += ["--prefill-tokens-per-second", speed]
            if self.policy == "kv_aware":
                flags += ["--kv-events-endpoint", f"tcp://*:{ports[0]}"]
                flags += ["--kv-events-topic="]  # vllm-router ignores events under any other.
            elif self.router != "muster":
                flags += ["--no-kv-events"]
            options = {"engine": self.engine, "flags": flags, "register": False}
            added = cluster.add_workers("context", len(ports), **options)
            workers += added
            if self.policy == "kv_aware":
                event_ports |= zip(added, ports, strict=True)
        return workers, event_ports


def _thresholds(absolute: int) -> tuple[str, ...]:
    return f"--balance-abs-threshold={absolute}", "--balance-rel-threshold=1.1"


def _smg_queue(limit: int) -> tuple[str, ...]:
    return *_SMG, *_SMG_QUEUE, f"--prefill-max-inflight-requests-per-worker={limit}"


def _dynamo(name: str, credit: float, options: dict) -> Contestant:
    """`credit` weighs a cached token against one that a worker has yet to prefill."""
    options = options | _PREDICTING | {"kv_overlap_score_credit": credit}
    return Contestant("dynamo", f"{name}-{credit}", "kv_aware", tuning=Tuning(options))


def _dynamo_in_tiers(spread: int) -> Contestant:
    """The longest prefix wins, unless workers' requests differ by more than `spread`."""
    policy = {"type": "dynamo-two-tier-cost-fn", "parameters": {"balance_abs_threshold": spread}}
    roles = dict.fromkeys(("aggregated", "prefill", "decode"), "tiers")
    selection = {"instances": [{"name": "tiers", **policy}], **roles}
    tuning = Tuning(SHORTEST_FIRST | _PREDICTING, policy={"worker_selection": selection})
    return Contestant("dynamo", f"tiers-{spread}", "kv_aware", tuning=tuning)


CONTESTANTS = [
    Contestant("muster", "default", "predictive"),
    *(Contestant("smg", f"inflight-{n}", flags=_smg_queue(n)) for n in (1, 2, 3, 4)),
    Contestant("smg", "unqueued", flags=_SMG),
    Contestant("smg", "balance-2", flags=(*_SMG, *_thresholds(2))),
    *(Contestant("vllm-router", f"balance-{n}", flags=_thresholds(n)) for n in (2, 8, 16, 64)),
    Contestant("vllm-router", "kv-aware", "kv_aware"),
    Contestant("dynamo", "stock", "kv_aware", tuning=Tuning()),
    *(_dynamo("queued", credit, SHORTEST_FIRST) for credit in (1.4, 2, 4)),
    *(_dynamo("direct", credit, {}) for credit in (1.4, 1.7, 2)),
    *map(_dynamo_in_tiers, (16, 64)),
]
