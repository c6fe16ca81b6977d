"""The default policy in simulation: its targets, and conditions that it must not depend on."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from benchmarks.routing.report import header, own_verdicts, row
from benchmarks.routing.simulation import EngineModel, Simulation
from benchmarks.routing.workloads import Workload
from proxy.routing.settings import PolicyName

# Each is a speed-up, a share of busy time, and the simulation's options.
CONDITIONS = {
    "75% busy": (10, 0.75, {}),
    "Real time": (1, 0.75, {}),
    "40 x": (40, 0.75, {}),
    "40% busy": (10, 0.4, {}),
    "90% busy": (10, 0.9, {}),
    "Batching engines": (10, 0.6, {"engine_model": EngineModel(batch_tokens=256, step_tokens=16)}),
    "No KV events": (10, 0.75, {"engine_model": EngineModel(events=False)}),
    "4 replicas": (10, 0.75, {"replicas": 4}),
    "4 replicas, load not shared": (10, 0.75, {"replicas": 4, "shared_load": False}),
}


def targets(by_seed: list[list[Workload]]) -> Iterator[str]:
    yield f"Targets in virtual time, as means over {len(by_seed)} seeds\n"
    yield header("Workload", "Measure", "Target", "Result", "")
    for workloads in zip(*by_seed, strict=True):
        name, scaled = workloads[0].name, [each.sped_up(10) for each in workloads]
        trials = [(w, {n: Simulation(w, replicas=n).run() for n in (1, 4)}) for w in scaled]
        for n in (1, 4):
            mean = fmean(ours[n].mean for _, ours in trials)
            p99 = fmean(ours[n].p99 for _, ours in trials)
            result = f"{1000 * mean:.0f} / {1000 * p99:.0f}"
            yield row(name, f"Mean / p99 of TTFT with {n}, ms", "", result, "")
        yield from (row(name, *verdict) for verdict in own_verdicts(trials))
        # What is left of the gap once no request has to wait for the worker that has its cache.
        pooled = EngineModel(pooled_cache=True)
        ratio = fmean(Simulation(w, engine_model=pooled).run().mean / w.ideal_ttft for w in scaled)
        yield row(name, "Mean TTFT / ideal router's, given its one cache", "", f"{ratio:.2f}", "")


def sweep(workloads: list[Workload]) -> Iterator[str]:
    yield "\nMean TTFT over that of one pooled cache with no queue: predictive / kv_cache_aware\n"
    yield header("Condition", *(workload.name for workload in workloads))
    for condition, (speed_up, busy, options) in CONDITIONS.items():
        scaled = [replace(workload.sped_up(speed_up), busy=busy) for workload in workloads]
        yield row(condition, *(_compare(workload, options) for workload in scaled))


def _compare(workload: Workload, options: dict) -> str:
    policies = PolicyName.PREDICTIVE, PolicyName.KV_CACHE_AWARE
    means = (Simulation(workload, policy, **options).run().mean for policy in policies)
    return " / ".join(f"{mean / workload.pooled_ttft:.1f}" for mean in means)
