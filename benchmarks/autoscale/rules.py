"""Who decides the cluster's size: Muster's planner, and Dynamo 1.6.1's two rules."""

from dataclasses import dataclass
from itertools import product
from math import ceil

from benchmarks.autoscale import cluster as model
from benchmarks.autoscale.cluster import Cluster, Size, size_for
from controlplane.feeds.demand import ModelDemand, RankCosts, StepCosts, Traffic
from controlplane.planning.planner import Memory, PoolSample, Sample, step
from controlplane.workers import Role
from proxy.routing.goodput.tuning import POOL_SHARE

_ROLES = (Role.PREFILL, Role.DECODE)


class Planner:
    """The product's. It is told the true costs, as Dynamo's SLA rule is by its profile."""

    def __init__(self, speed: float = 1.0):
        """With another `speed`, it is told that the workers are so many times as fast."""
        costs = model.COSTS
        seconds = (costs.step_seconds, costs.token_seconds, costs.kv_token_seconds)
        step_costs = StepCosts(
            *(each / speed for each in (*seconds, costs.token_seconds)),
            model.LONGEST_STEP,
            max_context_tokens=POOL_SHARE * model.WORKER.kv_tokens,
        )
        self._worker = [RankCosts(model.PREFILL_SECONDS / model.PROMPT / speed, step_costs)]
        self.memory, self._totals = Memory(), Traffic()

    def __call__(self, cluster: Cluster) -> Size:
        earlier, self._totals = self._totals, _totals(cluster)
        demand = ModelDemand(
            ttft_target=model.WORKER.targets.ttft,
            itl_target=model.WORKER.targets.itl,
            patience=model.PATIENCE,
            traffic=self._totals.since(earlier),
        )
        serving = dict(zip(_ROLES, cluster.serving, strict=True))
        pools = {
            role: PoolSample([self._worker] * n, cluster.startup) for role, n in serving.items()
        }
        step(self.memory, Sample(model.PERIOD if cluster.now else 0, pools, demand))
        return Size(*(self.memory.advice(role, n, 0).desired for role, n in serving.items()))


def _totals(cluster: Cluster) -> Traffic:
    return Traffic(
        requests=cluster.requests,
        prompt_tokens=cluster.requests * model.PROMPT,
        prefill_refusals=cluster.refusals[0],
        decode_refusals=cluster.refusals[1],
        sent=cluster.sent,
        sent_tokens=cluster.sent * model.PROMPT,
        uncached_tokens=cluster.sent * model.PROMPT,
        uncached_squares=cluster.sent * model.PROMPT**2 * model.SPREAD,
        ended=cluster.ended,
        output_tokens=cluster.output_tokens,
        context_tokens=cluster.output_tokens * model.CONTEXT,
        own_context_tokens=cluster.output_tokens * model.CONTEXT,
    )


@dataclass(frozen=True)
class Thresholds:
    """Adds or removes one worker at a time. Each pair of marks is the upper and the lower."""

    prefill: tuple[float, float]  # Queued tokens over the context length.
    decode: tuple[float, float]  # Running and queued KV over the capacity.
    context_length: int

    def __str__(self) -> str:
        return f"marks {self.prefill} of {self.context_length} tokens, and {self.decode}"

    def __call__(self, cluster: Cluster) -> Size:
        kv_tokens = cluster.streams * model.CONTEXT + cluster.waiting[1] * model.PROMPT
        # Each pool's load, and the part of it that one request is.
        loads = (
            (cluster.waiting[0] * model.PROMPT, model.PROMPT, self.context_length, self.prefill),
            (kv_tokens, model.CONTEXT, model.WORKER.kv_tokens, self.decode),
        )
        wanted = []
        for fleet, (tokens, each, full, (upper, lower)) in zip(cluster.fleets, loads, strict=True):
            count = fleet.serving
            highest = ceil(tokens / each / count) * each / full
            if fleet.starting or highest > upper:
                wanted.append(count + 1)
            elif count > 1 and highest <= lower and tokens / full / (count - 1) < upper:
                wanted.append(count - 1)
            else:
                wanted.append(count)
        return Size(*wanted)


class Sla:
    """Every 180 s it sizes for the rate of the last 180 s, or for that rate's trend."""

    INTERVAL = 180

    def __init__(self, extrapolates: bool, headroom: float = 0.0):
        """The rule has no `headroom`. An operator gets some by understating the profile."""
        self.extrapolates, self.headroom = extrapolates, headroom
        self._requests, self._rate, self._wanted = 0.0, None, None

    def __str__(self) -> str:
        return f"{'trend' if self.extrapolates else 'last rate'}, {self.headroom:.0%} of headroom"

    def __call__(self, cluster: Cluster) -> Size:
        if cluster.now == 0:
            self._requests, self._rate, self._wanted = 0.0, None, cluster.serving
        elif cluster.now % self.INTERVAL == 0:
            rate = (cluster.requests - self._requests) / self.INTERVAL
            change = rate - self._rate if self.extrapolates and self._rate is not None else 0.0
            sizes = size_for((1 + self.headroom) * (rate + change))
            self._wanted = Size(
                *(
                    min(size, fleet.serving + len(fleet.starting)) if fleet.starting else size
                    for size, fleet in zip(sizes, cluster.fleets, strict=True)
                )
            )
            self._requests, self._rate = cluster.requests, rate
        return self._wanted


def documented() -> list[Thresholds | Sla]:
    """The settings that Dynamo offers, with context lengths on both sides of the best."""
    marks = product([(1.0, 0.1), (0.1, 0.0)], [(1.0, 0.6), (0.4, 0.1)], [4096, 32_768])
    return [*(Thresholds(*each) for each in marks), Sla(False), Sla(True)]


def tuned() -> list[Thresholds | Sla]:
    """What someone might find who could replay the day beforehand."""
    marks = product([(1.0, 0.1), (0.1, 0.0)], [(0.9, 0.7), (0.8, 0.5)], [4096])
    headrooms = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.55, 0.7, 1.0)
    return [
        *(Thresholds(*each) for each in marks),
        *(Sla(False, headroom) for headroom in headrooms),
        *(Sla(True, headroom) for headroom in headrooms[1::2]),
    ]
