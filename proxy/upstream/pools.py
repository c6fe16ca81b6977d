"""A connection pool for every worker in the view, and the sweep that enforces their deadlines."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from math import inf
from time import monotonic
from typing import NoReturn

from controlplane.registry.view import Departure, Update
from controlplane.workers import Worker
from proxy.descriptors import Descriptors
from proxy.protocol.errors import ApiError, detach
from proxy.upstream.faults import Cause, WorkerFault
from proxy.upstream.pool import ConnectionPool

# Deadlines are this coarse. One sweep for everyone is far cheaper than a timer for each token.
SWEEP_SECONDS = 0.25
# Nobody will evict a worker that has left, so the answers that it still owes need a deadline.
DEPARTED_SECONDS = 600.0
# An eviction is one observer's word. A worker's open requests go on while their tokens come this
# close together, whatever was said of it.
EVICTED_SILENCE_SECONDS = 2.0
# Background tasks are courtesies to a worker, such as an abort. They must not pile up on it.
BACKGROUND_SECONDS = 5.0
MAX_BACKGROUND_TASKS = 10_000


@dataclass(frozen=True, slots=True, kw_only=True)
class UpstreamSettings:
    worker_api_key: str | None = field(default=None, repr=False)
    handoff_key: str | None = field(default=None, repr=False)  # Signs TensorRT-LLM's hand-offs.
    connect_timeout: float = 3.0  # Long enough for one lost SYN.
    first_token_timeout: float = 180.0  # Queueing in the engine, and a very long prefill.
    silence_timeout: float = 10.0  # Leaves time to move a frozen worker's streams within 15 s.


class WorkerPools:
    def __init__(
        self,
        settings: UpstreamSettings,
        on_progress: Callable[[str], None],
        peers_saw_progress: Callable[[str], float] = lambda _worker_id: -inf,
        descriptors: Descriptors | None = None,
    ) -> None:
        """Both callbacks take a worker's id. The second says when, on the monotonic clock."""
        self.settings = settings
        self._on_progress = on_progress
        self._peers_saw_progress = peers_saw_progress
        self._descriptors = descriptors or Descriptors()
        self._descriptors.close_idle = self._close_idle
        self._pools: dict[str, ConnectionPool] = {}
        # When each may be forgotten, if it is idle.
        self._departed: dict[ConnectionPool, float] = {}
        self._background_tasks: set[asyncio.Task[None]] = set()

    def __iter__(self) -> Iterator[ConnectionPool]:
        """This includes the pools of workers that have left, while they may have something open."""
        return iter((*self._pools.values(), *self._departed))

    @property
    def open_connections(self) -> int:
        return sum(pool.open_connections for pool in self)

    def is_present(self, pool: ConnectionPool) -> bool:
        return self._pools.get(pool.worker.id) is pool

    def of(self, worker: Worker) -> ConnectionPool | None:
        """None if the worker has left."""
        return self._pools.get(worker.id)

    def to(self, worker: Worker) -> ConnectionPool:
        try:
            return self._pools[worker.id]
        except KeyError:
            raise WorkerFault(worker, Cause.UNREACHABLE, "has left") from None

    def apply(self, update: Update) -> None:
        for worker_id, departure in update.departures.items():
            if worker_id in self._pools:
                self._retire(self._pools.pop(worker_id), departure)
            else:  # It had left, and has now been found dead as well.
                for former in [each for each in self._departed if each.worker.id == worker_id]:
                    self._retire(former, departure)
        for worker in update.workers:
            pool = self._pools.get(worker.id)
            if pool is not None and pool.worker.url == worker.url:
                pool.worker = worker
                continue
            if pool is not None:
                self._retire(pool, Departure.REPLACED)
            self._pools[worker.id] = ConnectionPool(
                worker,
                api_key=self.settings.worker_api_key,
                connect_timeout=self.settings.connect_timeout,
                descriptors=self._descriptors,
            )

    def run_in_background(self, work: Coroutine[None, None, None]) -> None:
        """Do something that no client waits for. It may fail without a word."""
        if len(self._background_tasks) >= MAX_BACKGROUND_TASKS:
            work.close()
            return
        task = asyncio.create_task(_briefly(work))
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)

    async def run(self) -> NoReturn:
        while True:
            asleep = monotonic()
            await asyncio.sleep(SWEEP_SECONDS)
            # After a stall of our own, first read what the workers sent meanwhile.
            if (now := monotonic()) - asleep < 4 * SWEEP_SECONDS:
                self._sweep(now)

    def _retire(self, pool: ConnectionPool, departure: Departure) -> None:
        now = monotonic()
        pool.limit(now + DEPARTED_SECONDS)
        pool.evicted |= departure is Departure.EVICTED
        _cut_if_evicted(pool, now)
        self._departed[pool] = now + 2 * self.settings.connect_timeout  # It may be dialling.

    def _sweep(self, now: float) -> None:
        for pool in self:
            progress = pool.progress
            if progress.made:
                progress.made, progress.made_at = False, now
                self._on_progress(pool.worker.id)
            if pool.open_connections:
                progress.made_at = max(progress.made_at, self._peers_saw_progress(pool.worker.id))
                pool.enforce_deadlines(now)
            else:
                progress.awaited_since = inf
        for pool, until in list(self._departed.items()):
            _cut_if_evicted(pool, now)
            if now > until and not pool.open_connections:
                del self._departed[pool]

    def _close_idle(self) -> None:
        for pool in self:
            pool.drop_idle()


def _cut_if_evicted(pool: ConnectionPool, now: float) -> None:
    if pool.evicted and not pool.progress.is_recent(now, EVICTED_SILENCE_SECONDS):
        pool.evict()


async def _briefly(work: Coroutine[None, None, None]) -> None:
    try:
        async with asyncio.timeout(BACKGROUND_SECONDS):
            await work
    except (WorkerFault, ApiError, TimeoutError) as error:
        detach(error)
