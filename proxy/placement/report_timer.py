"""Decides when to send a load report: at once if a peer could act on it, within a rate limit."""

import asyncio
import time
from collections.abc import Callable

# The period for readers other than peers. Drains and the monitor need nothing fresher, and at this
# rate reports cost next to nothing.
SLOW_PERIOD = 0.2
# For peers, a quiet replica reports each change at once. A busy one batches them at this rate.
REPORTS_PER_SECOND = 100.0
BURST_SECONDS = 0.2  # A quiet replica may save up the reports of this long.
# Each replica reads every peer's reports, so with many replicas each must report less often.
MAX_READ_PER_SECOND = 1000.0
# Readers need only one witness that a worker is alive. If each replica with a stream on it said so,
# that would be most of the load feed. A silence of this many reports leaves about a tenth of it.
PROGRESS_PERIODS = 5
MAX_PROGRESS_PERIOD = 0.5  # Far less than any silence that counts against a worker.


def report_period(peers: int) -> float:
    return max(1 / REPORTS_PER_SECOND, peers / MAX_READ_PER_SECOND)


def progress_period(peers: int) -> float:
    """How long after a peer has reported a worker's progress it is not worth reporting again."""
    return min(PROGRESS_PERIODS * report_period(peers), MAX_PROGRESS_PERIOD)


class ReportTimer:
    def __init__(self, send: Callable[[], None]) -> None:
        self._send = send
        self._timer: asyncio.Handle | None = None
        self._urgent = False
        self._spent_until = 0.0  # When the reports so far would have ended, at the full rate.

    def soon(self, peers: int) -> None:
        """Send a report as early as the rate limit allows."""
        if not self._urgent:
            self.cancel()
            self._urgent = True
            now = time.monotonic()
            self._spent_until = max(self._spent_until, now) + report_period(peers)
            delay = self._spent_until - now - BURST_SECONDS
            self._timer = asyncio.get_running_loop().call_later(max(0.0, delay), self._fire)

    def eventually(self) -> None:
        """Send a report within `SLOW_PERIOD`, unless one is scheduled already."""
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(SLOW_PERIOD, self._fire)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._urgent = None, False

    def _fire(self) -> None:
        self._timer, self._urgent = None, False
        self._send()
