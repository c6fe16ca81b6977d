"""Refuses the requests that could not have their first token in time, before any work is spent.

A queued request is refused when its time is up, which is the last moment at which its prefill could
have begun. That is sure, but late. So a new one is refused at once if either of two forecasts says
that it would wait that long:

- The prefills ahead of it would take too long even with every rank at work on them. This holds from
  the first moment of a burst.
- Its lane has lately moved too slowly for its place in it. This needs no model, so it also holds
  when the shortage is of room to decode, or when other tenants or replicas take the capacity.

Both look only at the request's own lane, so one tenant's flood gets no other tenant refused, and
new conversations get no running one refused. `Retry-After` is the time for that lane to empty,
which is no longer than its requests may wait.
"""

from collections.abc import Callable
from math import inf

from proxy.routing.errors import Overloaded, Shortage
from proxy.routing.ranks import RankSet
from proxy.routing.request_queue import QueuedRequest, RequestQueue
from proxy.routing.tuning import EVIDENCE_SHARE, QUEUE_SHARE, TURN_ALLOWANCE


class Admission:
    def __init__(
        self,
        queue: RequestQueue,
        budget: float,
        on_refusal: Callable[[Shortage], None] = lambda _: None,
    ) -> None:
        self.budget = budget  # Seconds from a request's arrival to its first token.
        self._queue = queue
        self._on_refusal = on_refusal
        self._refused_at = -inf

    def is_overloaded(self, now: float) -> bool:
        return now < self._refused_at + self.budget

    def judge(self, queued: QueuedRequest, ranks: RankSet, per_token: float, now: float) -> None:
        """Refuse a request that has just been queued, if it is new and would wait in vain."""
        request, lane = queued.request, self._queue.lane_of(queued)
        if request is None or request.is_admitted or queued.expires_at == inf:
            return
        ahead: float = lane.tokens - queued.uncached.on(queued.preferred)
        # Peers' queues are taken to be made up like ours.
        sample = ranks.sample()
        everyones = sum(rank.waiting_tokens for rank in sample) * len(ranks) / len(sample)
        ahead *= max(1.0, everyones / max(1, self._queue.interactive_tokens))
        allowed = (queued.expires_at - now) * (1.0 if queued.lane.is_new else TURN_ALLOWANCE)
        if (wait := ahead * per_token / len(ranks)) > allowed:
            self._refuse(queued, Shortage.PREFILL, wait, now)
        elif (wait := self._wait_in_lane(queued, now)) > QUEUE_SHARE * allowed:
            self._refuse(queued, lane.requests[0].shortage, wait, now)

    def expire(self, now: float) -> None:
        """Refuse the requests whose time is up."""
        for queued in self._queue.expired(now):
            if queued.request is not None and queued.request.is_admitted:  # Since it was queued.
                self._queue.remove(queued)
                queued.expires_at = queued.deadline = inf
                self._queue.add(queued)
            else:
                shortage = self._queue.lane_of(queued).requests[0].shortage
                self._refuse(queued, shortage, self._wait_in_lane(queued, now), now)

    def _wait_in_lane(self, queued: QueuedRequest, now: float) -> float:
        """For one that joins its end, at the rate at which it has moved while its first waited."""
        lane = self._queue.lane_of(queued)
        first = lane.requests[0]
        if (waited := now - first.queued_at) < EVIDENCE_SHARE * self.budget:
            return 0.0
        return (len(lane.requests) - 1) * waited / (lane.served - first.served_before + 1)

    def _refuse(self, queued: QueuedRequest, shortage: Shortage, wait: float, now: float) -> None:
        self._refused_at = now
        self._on_refusal(shortage)
        self._queue.resolve(queued, Overloaded(shortage, min(wait, self.budget)))
