"""Keeps batch work to the capacity that interactive requests leave, and takes it back for them.

A long prefill cannot be overtaken, so batch work stays off some ranks altogether: the last ones,
which packing leaves for prefills, and twice as many as interactive prefills have lately kept busy.
That is room for the usual swings. When interactive traffic grows beyond it, its requests begin to
wait, and for each one a batch request in its way is preempted. That request queues again, and a
stream then resumes where it was.
"""

from math import ceil

from proxy.routing.bookings import Placement
from proxy.routing.candidates import ServingRanks
from proxy.routing.errors import Shortage
from proxy.routing.goodput.tuning import (
    FLEX_RESERVE,
    LIGHT_PREFILLS,
    MAX_PREEMPTIONS,
    PREEMPT_SHARE,
)
from proxy.routing.ranks import Rank
from proxy.routing.request_queue import QueuedRequest, RequestQueue
from proxy.routing.requests import RoutingRequest


class SpareCapacity:
    def __init__(self, queue: RequestQueue, ttft: float) -> None:
        self.no_prefill: frozenset[Rank] = frozenset()  # The ranks that batch work stays off.
        self.no_decode: frozenset[Rank] = frozenset()  # The same, unless no others can decode.
        self._queue = queue
        self._patience = PREEMPT_SHARE * ttft
        self._running: dict[Placement, RoutingRequest] = {}  # The oldest first.
        self._preempt_at = 0.0

    def note_sent(self, request: RoutingRequest, placement: Placement) -> None:
        if request.preemptions < MAX_PREEMPTIONS:
            self._running[placement] = request

    def review(self, serving: ServingRanks, now: float) -> None:
        ranks = serving.first_leg.ranks
        busy = sum(rank.batch.total.interactive for rank in ranks)
        spared = min(ceil(FLEX_RESERVE * busy), len(ranks) - 1)
        is_light = busy < LIGHT_PREFILLS  # Then the rank that packing fills first will do.
        self.no_prefill = frozenset(ranks[:spared] if is_light else ranks[len(ranks) - spared :])
        has_others = any(rank.decodes and rank not in self.no_prefill for rank in serving.ranks)
        self.no_decode = self.no_prefill if has_others and not is_light else frozenset()
        if self._running and now >= self._preempt_at:
            self._preempt_at = now + self._patience / 2
            self._running = {each: sent for each, sent in self._running.items() if each.is_held}
            for queued in self._queue.merged_head(()):
                if not queued.lane.uses_spare and now - queued.queued_at > self._patience:
                    self._preempt_for(queued, serving)

    def _preempt_for(self, queued: QueuedRequest, serving: ServingRanks) -> None:
        """The newest goes first, since it has the least to lose."""
        newest = [*reversed(self._running)]
        if queued.request is not None:
            serving = serving.fit_for(queued.request)
        if queued.shortage is Shortage.DECODE:
            usable, prefills = set(serving.ranks), []
        else:
            usable = serving.first_leg.as_set
            prefills = [each for each in newest if each.prefilling_on in usable]
        for placement in prefills or (each for each in newest if each.decode.target in usable):
            if placement.preempt():
                self._running.pop(placement).preemptions += 1
                return
