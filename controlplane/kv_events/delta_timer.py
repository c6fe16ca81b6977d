"""Decides when a cache feed sends its next delta.

An engine reports at nearly every step, and each delta wakes every replica. Yet replicas seldom need
it soon, because they tell each other which prompts they have routed. So the more replicas read a
feed, the longer it gathers changes between two deltas. A cluster gains replicas as it gains busy
workers, and so the deltas that one replica reads in a second stay about the same.
"""

import asyncio
import time
from collections.abc import Callable
from math import inf

from controlplane.feeds.wire import HEARTBEAT_PERIOD

BATCH_DELAY = 0.005  # The least wait, in which the rest of a step's events arrive.
MIN_PERIOD = 0.05  # Even a lone reader is not woken for each step.
PERIOD_PER_PEER = 0.25  # With a dozen busy workers for each replica, it reads 50 deltas a second.
MAX_PERIOD = 0.9 * HEARTBEAT_PERIOD  # A longer one would only add heartbeats.


def delta_period(readers: int) -> float:
    return min(max(MIN_PERIOD, PERIOD_PER_PEER * (readers - 1)), MAX_PERIOD)


class DeltaTimer:
    def __init__(self, publish: Callable[[], None]) -> None:
        self._publish = publish
        self._timer: asyncio.TimerHandle | None = None
        self._due = self._fired_at = -inf

    def soon(self, readers: int) -> None:
        """Publish a period after the last delta. A worker that has been quiet does not wait."""
        self._publish_by(self._fired_at + delta_period(readers))

    def urgently(self) -> None:
        self._publish_by(0.0)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _publish_by(self, due: float) -> None:
        now = time.monotonic()
        due = max(due, now + BATCH_DELAY)
        if self._timer is None or due < self._due:
            self.cancel()
            self._due = due
            self._timer = asyncio.get_running_loop().call_later(due - now, self._fire)

    def _fire(self) -> None:
        self._timer, self._fired_at = None, time.monotonic()
        self._publish()
