"""Runs a workload through real processes, and notes whether the machine kept up."""

import gc
import itertools
import resource
import tempfile
import time
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from statistics import quantiles

import msgspec
import psutil
import uvloop

from benchmarks.dynamo.plan import Limits
from benchmarks.dynamo.replicas import Replicas, member
from benchmarks.goodput.capacity import Layout
from benchmarks.goodput.contestants import DYNAMO, ENGINES, MUSTER, SETTINGS, Contestant
from benchmarks.goodput.outcomes import Outcome
from benchmarks.goodput.replay import Replay
from benchmarks.goodput.workloads import Hardware, Workload
from benchmarks.overhead.routers import set_up
from benchmarks.peers import PEERS
from controlplane.tenancy.policy import Policy, TenantPolicy
from tests.harness import Cluster, Process
from tests.harness.handles import Worker

KV_BLOCK_TOKENS = 16

# Beyond any of these, a run's figures may be the machine's and not the router's.
LATE_REQUESTS = 0.05  # Of the TTFT target, at p99.
LATE_STEPS = 0.1  # Of the ITL target, on average.
BUSY_CORES = 0.85  # Of all the cores.
OTHERS_CORES = 0.25


class Conditions(msgspec.Struct):
    late_requests: float  # As a share of the TTFT target, at p99.
    late_steps: float  # As a share of the ITL target, on average.
    cores: dict[str, float]  # The mean CPU use of each part, and of the machine's other processes.
    machine_cores: int
    prefills: int
    preemptions: int
    failed: int
    first_failure: str
    shim_seconds: float = 0  # What Dynamo's shim added to a request. It is taken off each TTFT.

    @property
    def doubts(self) -> list[str]:
        reasons = {
            "the client ran late": self.late_requests > LATE_REQUESTS,
            "the workers ran late": self.late_steps > LATE_STEPS,
            "the CPU was full": sum(self.cores.values()) > BUSY_CORES * self.machine_cores,
            "other processes ran": self.cores["others"] > OTHERS_CORES,
        }
        return [reason for reason, holds in reasons.items() if holds]


class Stage:
    """Each run has new routers, which know nothing yet. Workers are kept while they will do."""

    def __init__(self, replicas: int = 2):
        self._replicas = replicas
        self._stack = ExitStack()
        self._cast = None
        self._salts = itertools.count()
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # An open loop has many sockets.

    def close(self):
        self._stack.close()
        self._cast = None

    def run(self, workload: Workload, contestant: Contestant) -> tuple[Outcome, Conditions]:
        cast = contestant.router, contestant.layout, workload.hardware
        weights = {each.share.tenant: each.share.weight for each in workload.requests}
        keys = {tenant: f"key-of-{tenant}" for tenant in weights if tenant}
        if keys or cast != self._cast or not self._is_idle():
            self.close()
            self._start_workers(*cast)
            self._cast = None if keys else cast  # A cluster that has had keys stays closed.
        if keys:
            policy = Policy(tenants={name: TenantPolicy(weight=weights[name]) for name in keys})
            set_up(self._cluster, policy, {key: tenant for tenant, key in keys.items()})
        with ExitStack() as stack:
            dynamo = None
            if contestant.router == DYNAMO:
                dynamo = self._start_dynamo(contestant, workload.hardware, stack)
                routers = {each.process: each.url for each in dynamo.services}
            else:
                routers = dict(self._start_routers(contestant, workload.hardware, stack))
            replay = Replay(workload, list(routers.values()), next(self._salts), keys)
            workers = self._cluster.workers
            parts = {
                "client": {psutil.Process().pid},
                "routers": {router.pid for router in routers},
                "workers": {worker.process.pid for worker in workers},
                "agents": {worker.agent.process.pid for worker in workers if worker.agent},
            }
            before, cpu_before, started = self._counts(), _cpu_seconds(parts), time.monotonic()
            gc.freeze()  # Or a full collection would hold up the client in mid-run.
            uvloop.run(replay.run())
            gc.unfreeze()
            seconds, cpu = time.monotonic() - started, _cpu_seconds(parts)
            counts = {name: count - before[name] for name, count in self._counts().items()}
            shim_seconds = dynamo.shim_seconds() if dynamo else 0
        results, targets = replay.results, workload.hardware.targets
        for each in results:
            each.ttft -= shim_seconds
        refused = sum(each.refused_after is not None for each in results)
        # At most: one that was still waiting when the run ended may have had its prefill too.
        wasted = counts["prefills"] - sum(each.ttft < float("inf") for each in results)
        conditions = Conditions(
            late_requests=quantiles(replay.lateness, n=100, method="inclusive")[-1] / targets.ttft,
            late_steps=counts["late_seconds"] / max(1, counts["steps"]) / targets.itl,
            cores={part: max(0, cpu[part] - cpu_before[part]) / seconds for part in cpu},
            machine_cores=psutil.cpu_count(),
            prefills=counts["prefills"],
            preemptions=counts["preemptions"],
            failed=len(replay.failures),
            first_failure="".join(replay.failures[:1]),
            shim_seconds=shim_seconds,
        )
        return Outcome(workload, results, max(0, wasted) if refused else 0), conditions

    def _start_workers(self, router: str, layout: Layout, hardware: Hardware):
        logs = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        self._cluster = self._stack.enter_context(Cluster(logs))
        flags = ["--batching", "--max-sequences", hardware.max_sequences]
        flags += ["--block-size", KV_BLOCK_TOKENS]
        flags += ["--cache-blocks", hardware.kv_tokens // KV_BLOCK_TOKENS]
        for cost in fields(hardware.costs):
            flags += ["--" + cost.name.replace("_", "-"), getattr(hardware.costs, cost.name)]
        self._cluster.add_pools(
            **dict(zip(("context", "generation", "aggregated", "any"), layout, strict=True)),
            engine=ENGINES[router],
            flags=flags if router in (MUSTER, DYNAMO) else [*flags, "--no-kv-events"],
            agent=router == MUSTER,
            register=False,
        )

    def _start_routers(
        self, contestant: Contestant, hardware: Hardware, stack: ExitStack
    ) -> list[tuple[Process, str]]:
        if contestant.router != MUSTER:
            return [self._start_peer(contestant, stack) for _ in range(self._replicas)]
        flags = ["--ttft-target", hardware.targets.ttft, "--itl-target", hardware.targets.itl]
        proxies = [
            self._cluster.add_proxy(*flags, "--shutdown-delay", 0) for _ in range(self._replicas)
        ]
        for proxy in proxies:
            stack.callback(proxy.process.terminate)  # Killed, it would stay registered for a while.
        for proxy in proxies:
            proxy.process.wait_until(lambda proxy=proxy: proxy.is_informed(self._replicas))
        return [(proxy.process, proxy.url) for proxy in proxies]

    def _workers_of(self, role: str) -> list[Worker]:
        return [each for each in self._cluster.workers if each.record["server_role"] == role]

    def _start_dynamo(self, contestant: Contestant, hardware: Hardware, stack: ExitStack):
        def events_port(worker: Worker) -> int:
            return int(worker.get("/kv_event_sources").json()["0"]["endpoint"].rpartition(":")[2])

        roles = {"prefill": "CONTEXT", "decode": "GENERATION", "aggregated": "AGGREGATED"}
        members = {
            name: [member(each, events_port(each)) for each in workers]
            for name, role in roles.items()
            if (workers := self._workers_of(role))
        }
        blocks = hardware.kv_tokens // KV_BLOCK_TOKENS
        limits = Limits(KV_BLOCK_TOKENS, blocks, hardware.costs.chunk_tokens)
        tuning = SETTINGS[DYNAMO][contestant.setting]
        return Replicas.start(self._cluster.logs, stack, members, limits, tuning, self._replicas)

    def _start_peer(self, contestant: Contestant, stack: ExitStack) -> tuple[Process, str]:
        of = self._workers_of
        policy, *flags = SETTINGS[contestant.router][contestant.setting]
        process, url = PEERS[contestant.router].start(
            self._cluster.logs,
            prefill=[(each.url, each.record["bootstrap_port"] or "none") for each in of("CONTEXT")],
            decode=[each.url for each in of("GENERATION")],
            aggregated=[each.url for each in of("AGGREGATED")],
            policy=policy,
            flags=flags,
        )
        stack.callback(process.close)
        return process, url

    def _counts(self) -> dict[str, float]:
        stats = [worker.stats() for worker in self._cluster.workers]
        names = "prefills", "preemptions", "steps", "late_seconds", "open", "pinned"
        return {name: sum(each[name] for each in stats) for name in names}

    def _is_idle(self) -> bool:
        """A hand-off that the last run gave up on would hold its KV for minutes."""
        counts = self._counts()
        return not (counts["open"] or counts["pinned"])


def _cpu_seconds(parts: dict[str, set[int]]) -> dict[str, float]:
    def used(pid: int) -> float:
        process = psutil.Process(pid)
        family = [process] if process == psutil.Process() else [process, *process.children(True)]
        return sum(sum(member.cpu_times()[:2]) for member in family)

    seconds = {part: sum(map(used, pids)) for part, pids in parts.items()}
    machine = psutil.cpu_times()
    return seconds | {
        "others": machine.user + machine.nice + machine.system - sum(seconds.values())
    }
