"""Estimates how fast a rank prefills, when it will be free, and how much work keeps it busy.

Engines report none of this, so it is learned from the time that prefills take. A rank is modelled
as a backlog of uncached tokens that drains at one speed. Sending a request moves the time at which
the rank will be free further out, and each prefill that ends corrects that time.

Each such prefill is also a sample for the rank's `Pace`. The sample is the time since the previous
prefill ended, or since the rank was last idle, and not the request's latency. Time spent queueing
on the worker thus does not count, and the speed can be learned under load. Latency serves two other
ends. The best latencies seen tell how long a request would take alone, and one that takes far
longer shows that the rank queues requests. And if requests take less of a busy rank's time than
they would alone, the engine gains by batching them.

The lead time follows from those. It is how long before the rank is free that it should be sent
more: half of its shortest prefill, to hide the trip there, and more if it needs work to fill its
batches. It is infinite until the rank is known to queue, so nothing is held back until then.
"""

import msgspec

from controlplane.feeds.load import Pace
from proxy.routing.recent_work import RecentWork
from proxy.routing.tuning import (
    ASSUMED_SECONDS_PER_TOKEN,
    BATCH_GAIN,
    BEST_CREEP,
    BUSY_WEIGHT,
    IDLE_WEIGHT,
    MIN_LEAD,
    MIN_UNTIMED_GRACE,
    NO_BATCHING,
    QUEUED_SLOWDOWN,
    SAME_SPEED,
    SLOWEST_SECONDS_PER_TOKEN,
    SLOWEST_SLOWDOWN,
    TIMING_NOISE,
)


class PrefillEstimator:
    """A rank's unfinished prefills from every replica, as work that drains at a learned speed."""

    __slots__ = (
        "_busy_since",
        "_overdue",
        "backlog",
        "free_at",
        "lead_time",
        "pace",
        "per_token",
        "recent",
        "requests",
    )

    def __init__(self) -> None:
        self.requests = 0  # Sent, and not yet prefilled.
        self.backlog = 0  # Their uncached tokens.
        self.pace = Pace()
        self.per_token = ASSUMED_SECONDS_PER_TOKEN  # Seconds.
        self.lead_time = float("inf")  # The seconds of work that are enough to keep the rank busy.
        self._busy_since = 0.0  # When a prefill last ended, or the rank stopped being idle.
        self.free_at = 0.0  # When the work that it has been sent is expected to be done.
        self._overdue = 0.0  # Seconds by which it has run late since a prefill last ended.
        self.recent = RecentWork()

    @property
    def room_at(self) -> float:
        """When the rank has room for more. That time comes even if no prefill is seen to end."""
        return self.free_at - self.lead_time

    @property
    def slowest_per_token(self) -> float:
        """The most seconds for each token that a sound rank could need."""
        return SLOWEST_SLOWDOWN * self.per_token if self.pace.samples else SLOWEST_SECONDS_PER_TOKEN

    def wait(self, now: float) -> float:
        """Seconds before new work would start.

        If the rank is running late, each request ahead is expected to be as late, so that a stuck
        rank looks ever worse. Until some rank has been timed, only the worst case counts as late.
        The first to be sent a request would otherwise seem slow just for having begun earlier.
        """
        if self.requests and not self.pace.tokens:
            worst_case = max(MIN_UNTIMED_GRACE, self.backlog * self.slowest_per_token)
            if now < self._busy_since + worst_case:
                return max(self.backlog * self.per_token, self.free_at - now)
        if now < self.free_at:
            return self.free_at - now + self._overdue * self.requests
        return (self._overdue + now - self.free_at) * self.requests

    def reserve(self, tokens: int, now: float, requests: int = 1) -> None:
        """Set time aside for these tokens. By itself, this is for work whose end we cannot see."""
        self.recent.add(requests, tokens, now)
        if self.requests and now > self.free_at:
            self._overdue += now - self.free_at
        self.free_at = max(self.free_at, now) + tokens * self.per_token

    def unreserve(self, tokens: int, started: float, now: float) -> None:
        """Give back what is left of the time that `reserve` set aside."""
        self.free_at -= max(0.0, started + tokens * self.per_token - now)

    def start(self, requests: int, tokens: int, now: float) -> None:
        """Add to the backlog. The same amounts must later go to `finish` or `abandon`."""
        if not self.requests:
            self._busy_since, self._overdue = now, 0.0
        self.reserve(tokens, now, requests)
        self.requests += requests
        self.backlog += tokens

    def abandon(self, requests: int, tokens: int) -> None:
        self.requests -= requests
        self.backlog -= tokens
        self.free_at = self.free_at - tokens * self.per_token if self.requests else 0.0

    def finish(self, requests: int, tokens: int, now: float) -> None:
        self.requests -= requests
        self.backlog -= tokens
        self._busy_since, self._overdue = now, 0.0
        self.free_at = now + self.backlog * self.per_token

    def learn(self, tokens: int, started: float, found_idle: bool, now: float) -> None:
        """Take a prefill that has just ended as a sample. Call this before `finish`."""
        pace, latency = self.pace, now - started
        if not pace.tokens:
            pace.best_latency, pace.best_per_token = latency, latency / tokens
        creep = BEST_CREEP if found_idle else 1.0
        pace.best_latency = min(pace.best_latency * creep, latency)
        pace.best_per_token = min(pace.best_per_token * creep, latency / tokens)
        alone = max(pace.best_latency, tokens * pace.best_per_token)
        if not found_idle and latency > QUEUED_SLOWDOWN * alone + TIMING_NOISE:
            pace.queues = True
        pace.samples += 1
        weight = max(IDLE_WEIGHT if found_idle else BUSY_WEIGHT, 1 / pace.samples)
        pace.tokens += weight * (tokens - pace.tokens)
        pace.busy += weight * (now - self._busy_since - pace.busy)
        pace.alone += weight * (alone - pace.alone)
        self.adopt(pace)

    def adopt(self, pace: Pace) -> None:
        """Derive the speed and the lead time from `pace`, which may be another replica's."""
        self.pace = pace
        if pace.tokens > 0 and pace.busy > 0:
            self.per_token = pace.busy / pace.tokens
        # Holding requests back only helps on a rank where they would queue anyway.
        if pace.queues:
            saved_by_batching = max(0.0, pace.alone - NO_BATCHING * pace.busy)
            self.lead_time = max(MIN_LEAD, pace.best_latency / 2 + BATCH_GAIN * saved_by_batching)

    def differs_from(self, other: "PrefillEstimator") -> bool:
        """Whether speeds differ by more than fixed costs, or overlapping them, could explain."""
        ours, theirs = self.pace, other.pace
        if self is other or not theirs.tokens or not self._differs(ours.busy, theirs.busy, theirs):
            return False
        # Requests that overlap each add less to a rank's busy time than they would take alone. That
        # shows how many it was sent at once, so the rank would seem faster for being preferred.
        return self._differs(max(ours.busy, ours.alone), max(theirs.busy, theirs.alone), theirs)

    def _differs(self, our_seconds: float, their_seconds: float, theirs: Pace) -> bool:
        """The seconds are those of each rank's mean request."""
        fixed = min(self.pace.best_latency, theirs.best_latency, their_seconds)
        size = self.pace.tokens / theirs.tokens
        # What the other rank would take for our mean request, without a fixed cost and with one.
        low, high = size * their_seconds, fixed + size * (their_seconds - fixed)
        if low > high:
            low, high = high, low
        return not low / SAME_SPEED - TIMING_NOISE < our_seconds < high * SAME_SPEED + TIMING_NOISE

    def borrow_from(self, similar: "PrefillEstimator") -> None:
        """Start from what is known of a similar rank, until this one has a sample of its own."""
        self.adopt(msgspec.structs.replace(similar.pace, samples=0))
