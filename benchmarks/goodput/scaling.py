"""Makes a workload light and short enough to replay over HTTP on two cores.

Running time faster is not enough, since every token costs the machine CPU. So all lengths shrink,
and a token's costs grow to match. A request then takes the same work, a prompt the same time, and
a step the same time at the same load, so the targets stay. What changes is that batches are smaller
and answers end sooner, by the same factor. Small batches vary more, so capacities come out lower
than at full scale, for every router.
"""

from dataclasses import replace
from typing import NamedTuple

from benchmarks.goodput.workloads import BLOCK_TOKENS, Hardware, Maker, Request, Workload
from devengine.core.batching import StepCosts


class Scale(NamedTuple):
    shrink: int
    speed_up: float
    seconds: float  # Of a run, on the clock.
    seed: int = 0

    def apply(self, maker: Maker) -> Maker:
        def make(load: float) -> Workload:
            workload = maker(load, seconds=self.seconds * self.speed_up, seed=self.seed)
            return shrunk(workload, self.shrink).sped_up(self.speed_up)

        return make


def shrunk(workload: Workload, factor: int) -> Workload:
    def shorter(request: Request) -> Request:
        tokens = max(1, round(request.tokens / factor))
        # An answer of one token has no gap, and would meet any target for the gaps.
        output = max(min(2, request.output), round(request.output / factor))
        blocks = request.blocks[factor - 1 :: factor][: tokens // BLOCK_TOKENS]
        then = request.then and replace(shorter(request.then), at=request.then.at / factor)
        return replace(request, tokens=tokens, output=output, blocks=blocks, then=then)

    hardware, requests = _dearer(workload.hardware, factor), list(map(shorter, workload.requests))
    return replace(workload, hardware=hardware, requests=requests)


def _dearer(hardware: Hardware, factor: int) -> Hardware:
    """A batch has fewer requests and each has fewer tokens, so its KV shrinks twice."""
    costs = hardware.costs
    return replace(
        hardware,
        costs=StepCosts(
            costs.step_seconds,
            costs.token_seconds * factor,
            costs.kv_token_seconds * factor**2,
            costs.transfer_token_seconds * factor,
            max(1, costs.chunk_tokens // factor),
        ),
        kv_tokens=hardware.kv_tokens // factor**2,
        max_sequences=max(1, hardware.max_sequences // factor),
    )
