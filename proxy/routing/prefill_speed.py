"""How fast a rank prefills, when it will be free, and how much work keeps it busy."""

from math import exp

import msgspec

from controlplane.feeds.load import Pace

ASSUMED_SECONDS_PER_TOKEN = 1e-4  # Until a request has finished. Equal for all, so it ranks none.
SLOWEST_SECONDS_PER_TOKEN = 0.01  # A CPU's pace.
SLOWEST_SLOWDOWN = 10.0  # Attention makes a very long prompt this much dearer for each token.
MIN_LEAD = 0.005  # Timers and load feeds cannot act faster than this.
TIMING_NOISE = 0.015  # Seconds. A shorter delay may be the network's or our own.
SAME_SPEED = 1.25  # Equal hardware measures this far apart on different prompts.

# An idle rank shows its speed in one request. A batch finishes all at once, and needs averaging.
IDLE_WEIGHT = 0.2
BUSY_WEIGHT = 0.04
BEST_CREEP = 1.02  # Lets a best case be forgotten, but only by requests that waited for nobody.
# A fixed cost plus a cost for each token is at most twice the larger of the two.
QUEUED_SLOWDOWN = 2.5
# Batching shares a fixed cost between requests. At eight times that cost, a batch wastes 12%.
BATCH_GAIN = 8.0
NO_BATCHING = 1.05  # Up to here, requests that seem to overlap are noise in the timing.
MEMORY = 12.0  # In prefills: for how long work counts towards a rank's utilization.


class PrefillClock:
    """A rank's unfinished prefills from every replica, as work that drains at a learned speed."""

    __slots__ = (
        "_busy_since",
        "_free_at",
        "_overdue",
        "_utilization",
        "_utilization_at",
        "backlog",
        "lead",
        "pace",
        "per_token",
        "requests",
    )

    def __init__(self) -> None:
        self.requests = 0
        self.backlog = 0  # Uncached tokens.
        self.pace = Pace()
        self.per_token = ASSUMED_SECONDS_PER_TOKEN
        self.lead = float("inf")  # Seconds of work that keep the rank busy; more can wait with us.
        self._busy_since = 0.0  # The last finish, or the end of the last idle spell.
        self._free_at = 0.0
        self._overdue = 0.0
        self._utilization = self._utilization_at = 0.0

    @property
    def opens_at(self) -> float:
        """From when the rank should be sent more. It always comes, even if nothing finishes."""
        return self._free_at - self.lead

    @property
    def slowest_per_token(self) -> float:
        return SLOWEST_SLOWDOWN * self.per_token if self.pace.samples else SLOWEST_SECONDS_PER_TOKEN

    def wait(self, now: float) -> float:
        """Seconds before new work would start. Lateness is expected of each request ahead, too."""
        if now < self._free_at:
            return self._free_at - now + self._overdue * self.requests
        return (self._overdue + now - self._free_at) * self.requests

    def utilization(self, now: float) -> float:
        """The work that the rank has lately been given, as a share of its time."""
        if self.pace.busy <= 0:
            return 0.0
        return self._utilization * exp((self._utilization_at - now) / (MEMORY * self.pace.busy))

    def expect(self, tokens: int, now: float) -> None:
        """Allow time for work whose end we will not see."""
        if self.pace.busy > 0:
            share = tokens * self.per_token / (MEMORY * self.pace.busy)
            self._utilization, self._utilization_at = self.utilization(now) + share, now
        if self.requests and now > self._free_at:
            self._overdue += now - self._free_at
        self._free_at = max(self._free_at, now) + tokens * self.per_token

    def refund(self, tokens: int, started: float, now: float) -> None:
        """Expected work is over. If that is early, the rest of its time is free again."""
        self._free_at -= max(0.0, started + tokens * self.per_token - now)

    def start(self, requests: int, tokens: int, now: float) -> None:
        if not self.requests:
            self._busy_since, self._overdue = now, 0.0
        self.expect(tokens, now)
        self.requests += requests
        self.backlog += tokens

    def abandon(self, requests: int, tokens: int) -> None:
        self.requests -= requests
        self.backlog -= tokens
        self._free_at = self._free_at - tokens * self.per_token if self.requests else 0.0

    def finish(self, requests: int, tokens: int, now: float) -> None:
        self.requests -= requests
        self.backlog -= tokens
        self._busy_since, self._overdue = now, 0.0
        self._free_at = now + self.backlog * self.per_token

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
        self.pace = pace
        if pace.tokens > 0 and pace.busy > 0:
            self.per_token = pace.busy / pace.tokens
        # Holding requests back only helps on a rank where they would queue anyway.
        if pace.queues:
            saved_by_batching = max(0.0, pace.alone - NO_BATCHING * pace.busy)
            self.lead = max(MIN_LEAD, pace.best_latency / 2 + BATCH_GAIN * saved_by_batching)

    def unlike(self, other: "PrefillClock") -> bool:
        """Whether speeds differ by more than a fixed cost for each request could explain."""
        ours, theirs = self.pace, other.pace
        if self is other or not theirs.tokens:
            return False
        fixed = min(ours.best_latency, theirs.best_latency, theirs.busy)
        size = ours.tokens / theirs.tokens
        low, high = sorted((size * theirs.busy, fixed + size * (theirs.busy - fixed)))
        return not low / SAME_SPEED - TIMING_NOISE < ours.busy < high * SAME_SPEED + TIMING_NOISE

    def resemble(self, sibling: "PrefillClock") -> None:
        """Start from what is known of a similar rank, until this one has a sample of its own."""
        self.adopt(msgspec.structs.replace(sibling.pace, samples=0))
