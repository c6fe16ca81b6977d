"""When to send a load report: at once if a peer could act on it, but never at any price."""

import asyncio
import time
from collections.abc import Callable

# Drains and the monitor need no fresher news, and at this pace reports cost next to nothing.
SLOW_PERIOD = 0.2
# For peers, a quiet replica reports each change at once. A busy one batches them at this rate.
REPORTS_PER_SECOND = 100.0
BURST_SECONDS = 0.2
# Each replica reads them all, so many replicas must each report less often.
MAX_READ_PER_SECOND = 1000.0


def report_period(peers: int) -> float:
    return max(1 / REPORTS_PER_SECOND, peers / MAX_READ_PER_SECOND)


class ReportTimer:
    def __init__(self, send: Callable[[], None]) -> None:
        self._send = send
        self._timer: asyncio.Handle | None = None
        self._hurrying = False
        self._paid_until = 0.0

    def soon(self, peers: int) -> None:
        if not self._hurrying:
            self.cancel()
            self._hurrying = True
            now = time.monotonic()
            self._paid_until = max(self._paid_until, now) + report_period(peers)
            delay = self._paid_until - now - BURST_SECONDS
            self._timer = asyncio.get_running_loop().call_later(max(0.0, delay), self._fire)

    def eventually(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(SLOW_PERIOD, self._fire)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._hurrying = None, False

    def _fire(self) -> None:
        self._timer, self._hurrying = None, False
        self._send()
