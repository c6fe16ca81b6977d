"""Whether each worker's requests are moving, as the proxies' load feeds show it.

Each report is compared with the same proxy's last. A rise in a worker's progress counter shows that
it is alive, however slow its health check is. A request that has ended shows that it may have new
KV events to poll.
"""

import asyncio
import time
from collections.abc import Set
from dataclasses import dataclass, field
from math import inf

from controlplane.feeds.load import LoadReport, WorkerLoad


@dataclass
class WorkerActivity:
    progressed_at: float = -inf  # On the monotonic clock.
    _finished: asyncio.Event = field(default_factory=asyncio.Event)

    async def request_finished(self) -> None:
        """Wait until a request has ended on the worker since this last returned."""
        await self._finished.wait()
        self._finished.clear()

    def compare(self, before: WorkerLoad, now: WorkerLoad) -> None:
        progressed = now.progress > before.progress
        if progressed:
            self.progressed_at = time.monotonic()
        # A short request can come and go between two reports.
        if now.requests < before.requests or (progressed and not now.requests):
            self._finished.set()


class Activity:
    """Give `note` to a `ClusterLoad`."""

    def __init__(self) -> None:
        self._workers: dict[str, WorkerActivity] = {}
        self._loads: dict[str, dict[str, WorkerLoad]] = {}

    def of(self, worker_id: str) -> WorkerActivity:
        """Follow a worker, until it is forgotten."""
        if worker_id not in self._workers:
            self._workers[worker_id] = WorkerActivity()
        return self._workers[worker_id]

    def has_requests(self, worker_id: str) -> bool:
        held = (loads.get(worker_id) for loads in self._loads.values())
        return any(load and load.requests for load in held)

    def forget_all_but(self, worker_ids: Set[str]) -> None:
        for worker_id in self._workers.keys() - worker_ids:
            del self._workers[worker_id]

    def note(self, replica_id: str, report: LoadReport | None) -> None:
        if report is None:
            self._loads.pop(replica_id, None)
            return
        # A snapshot's counters may be hours old, so it is only a base to compare with.
        if (loads := self._loads.get(replica_id)) is None:
            loads = self._loads[replica_id] = dict(report.workers)
        for worker_id, load in report.workers.items():
            if worker := self._workers.get(worker_id):
                worker.compare(loads.get(worker_id) or WorkerLoad(), load)
        loads |= report.workers
        for worker_id in report.gone:
            loads.pop(worker_id, None)
