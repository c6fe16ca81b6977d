"""Counts what is asked of a model, and reports its ranks' costs, for the monitor's planner."""

from copy import copy
from itertools import chain
from math import inf

from controlplane.feeds.demand import RankCosts, StepCosts, Traffic
from proxy.routing.errors import Shortage
from proxy.routing.goodput.batches import BatchEstimator
from proxy.routing.goodput.legs import Stream
from proxy.routing.goodput.tuning import POOL_SHARE, STEP_SHARE, TRIED_SHARE
from proxy.routing.ranks import Rank, TrackedWorker
from proxy.routing.requests import RoutingRequest, Tier


class DemandMeter:
    def __init__(self) -> None:
        self._traffic = Traffic()
        self._running: set[Stream] = set()

    def note_arrival(self, request: RoutingRequest) -> None:
        if not _is_demand(request):
            return
        if request.is_repeat:
            self._traffic.repeats += 1
        else:
            self._traffic.requests += 1
            self._traffic.prompt_tokens += request.prompt.tokens

    def note_decode_only(self, request: RoutingRequest) -> None:
        """It has skipped the queue and the prefill leg. Its answer is taken to be like the rest."""
        self._traffic.requests += _is_demand(request) and not request.is_repeat

    def note_full_queue(self, request: RoutingRequest) -> None:
        if _is_demand(request):
            self.note_arrival(request)
            self.note_refusal(Shortage.QUEUE)

    def note_refusal(self, shortage: Shortage) -> None:
        if shortage is Shortage.DECODE:
            self._traffic.decode_refusals += 1
        else:
            self._traffic.prefill_refusals += 1

    def note_sent(self, stream: Stream, uncached: int) -> None:
        traffic = self._traffic
        traffic.sent += 1
        traffic.sent_tokens += stream.prompt
        traffic.uncached_tokens += uncached
        traffic.uncached_squares += uncached**2
        self._running.add(stream)
        stream.on_end = self._note_end

    def note_sent_again(self, stream: Stream) -> None:
        """A retry, a resume or a move adds only its output to that of the first attempt.

        As a request of its own it would make answers look shorter, and prompts less often cached.
        """
        self._running.add(stream)
        stream.on_end = self._note_output

    def traffic(self) -> Traffic:
        traffic = copy(self._traffic)
        for stream in self._running:
            _add_output(traffic, stream)
        return traffic

    def _note_end(self, stream: Stream) -> None:
        self._traffic.ended += 1
        self._note_output(stream)

    def _note_output(self, stream: Stream) -> None:
        self._running.remove(stream)
        _add_output(self._traffic, stream)


def _is_demand(request: RoutingRequest) -> bool:
    """Batch work takes what the others leave, and a further attempt was counted with its first."""
    return request.share.tier is not Tier.FLEX and not request.attempts


def _add_output(traffic: Traffic, stream: Stream) -> None:
    tokens = stream.generated
    context = stream.prompt + tokens / 2
    traffic.output_tokens += tokens
    traffic.context_tokens += tokens * context
    traffic.own_context_tokens += tokens * (context - stream.shared)


def costs_of(workers: list[TrackedWorker], itl_target: float) -> dict[str, list[RankCosts]]:
    """By the workers' ids."""
    ranks = {each.worker.id: each.ranks[: each.rank_count] for each in workers}
    batches = [rank.batch for rank in chain(*ranks.values()) if rank.batch.costs.knows_steps]
    fullest = max(batches, key=lambda batch: batch.ceiling.most, default=None)
    return {
        worker_id: [
            RankCosts(
                rank.batch.throughput.seconds_per_token,
                _step_costs(rank, fullest, itl_target) if fullest else None,
            )
            for rank in its_ranks
        ]
        for worker_id, its_ranks in ranks.items()
    }


def _step_costs(rank: Rank, fullest: BatchEstimator, itl_target: float) -> StepCosts | None:
    """Decodes are packed, so some ranks have run too few streams to show what a full batch costs.

    Those are taken to be like the fullest rank, but as much slower as their emptiest step is. Both
    costs are mostly the reading of memory.
    """
    batch, pool = rank.batch, rank.cache.capacity_tokens
    if not batch.costs.knows_steps:
        return None
    tried = batch if batch.ceiling.most >= TRIED_SHARE * fullest.ceiling.most else fullest
    fixed, per_stream, per_context_token, _ = tried.costs.steps.costs
    slower = batch.costs.steps.costs[0] / fixed if fixed else 1.0
    return StepCosts(
        slower * fixed,
        slower * per_stream,
        slower * per_context_token,
        per_prompt_token=batch.costs.stall(1),
        longest=STEP_SHARE * batch.itl_limit(itl_target),
        max_streams=None if tried.ceiling.running == inf else tried.ceiling.running,
        max_context_tokens=POOL_SHARE * pool if pool else None,
    )
