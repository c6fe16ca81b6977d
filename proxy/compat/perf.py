"""`/perf_metrics`: for each request, the timings of the proxy and of both workers, on one clock.

A worker gives each record to one reader. So the replica that is asked first takes over what its
peers hold, then reads the workers, and keeps what it cannot join yet for whoever is asked next.

A worker also holds just one clock offset, which cannot suit replicas on several machines. So all
set it to zero, and each corrects the times that it reads by the offset that it measured itself.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from time import monotonic
from typing import NoReturn

import httpx
import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from controlplane.registry.view import Update
from controlplane.tasks import ChangeSignal
from controlplane.workers import Worker
from proxy.compat import clocks
from proxy.compat.clocks import CLOCK_PATH, ClockOffset, Reading
from proxy.compat.timings import Json, ProxyTiming, TimingBatch, TimingStore, WorkerTiming
from proxy.request import Sequence

log = logging.getLogger(__name__)

PERF_PATH = "/perf_metrics"
HANDOVER_PATH = "/perf_metrics/handover"

# A clock that is known less well than this is measured again, which takes a worker 0.2 s.
CLOCK_PRECISION = 0.002
MAX_CALLS = 16  # More at once would delay each other, and that blurs the clocks.
RESET_SPACING = 0.1  # Workers that join together are greeted together.
RESET_PERIOD = 5.0  # A stock worker registers before it listens.


class PerfMetrics:
    """With `max_requests` 0 it follows no one, and so calls no one and reports nothing."""

    def __init__(
        self,
        max_requests: int,
        replica_id: str,
        to_workers: httpx.AsyncClient,
        to_peers: httpx.AsyncClient,
    ) -> None:
        self._enabled = max_requests > 0
        self._timings = TimingStore(max_requests)
        self._replica_id = replica_id
        self._to_workers = to_workers
        self._to_peers = to_peers
        self._workers: dict[str, Worker] = {}
        self._peers: list[str] = []  # Their admin URLs.
        self._offsets: dict[str, ClockOffset] = {}  # By URL.
        self._unreset: set[str] = set()
        self._joins = ChangeSignal()
        self._reading = asyncio.Lock()
        self._calls = asyncio.Semaphore(MAX_CALLS)
        self.public_routes = [Route(PERF_PATH, self._report)]
        self.admin_routes = [
            Route(HANDOVER_PATH, self._hand_over, methods=["POST"]),
            Route(CLOCK_PATH, _tell_time),
        ]

    async def run(self) -> NoReturn:
        await self._joins.run_on_change(
            self._reset_clocks, spacing=RESET_SPACING, period=RESET_PERIOD
        )

    def apply(self, update: Update) -> None:
        if not self._enabled:
            return
        for worker_id in update.departures:
            self._unreset.discard(worker_id)
            if worker := self._workers.pop(worker_id, None):
                self._offsets.pop(worker.url, None)
        for worker in update.workers:
            if worker.engine.can.keep_perf_metrics and worker.hands_off:
                self._workers[worker.id] = worker
                self._unreset.add(worker.id)
                self._joins.notify()
        if update.replicas is not None:
            peers = [peer.admin_url for peer in update.replicas if peer.id != self._replica_id]
            for url in set(self._peers).difference(peers):
                self._offsets.pop(url, None)
            self._peers = peers

    def after(self, on_end: Callable[[Sequence], None]) -> Callable[[Sequence], None]:
        """A hook for ended sequences that also records their timings, if any are kept."""

        def both(sequence: Sequence) -> None:
            on_end(sequence)
            self._note(sequence)

        return both if self._enabled else on_end

    def _note(self, sequence: Sequence) -> None:
        """A sequence that was resumed has no single pair of workers."""
        line = sequence.timeline
        if (
            line.prefill_worker
            and line.decode_worker
            and line.handoff_id is not None
            and not line.resumes
        ):
            addresses = line.prefill_worker.address, line.decode_worker.address
            moments = line.arrived, line.prefilled, line.first_token or line.ended
            self._timings.own.append(ProxyTiming(*addresses, line.handoff_id, *moments))

    async def _report(self, request: Request) -> Response:
        async with self._reading:
            await self._each(self._take_over, self._peers, logging.WARNING)
            self._timings.offer_own()
            await self._each(self._read, self._workers, logging.WARNING)
            return _json(self._timings.join(monotonic()))

    async def _hand_over(self, request: Request) -> Response:
        return _json(self._timings.hand_over())

    async def _take_over(self, url: str) -> None:
        offset = await self._offset(self._to_peers, url)
        reply = await self._to_peers.post(url + HANDOVER_PATH)
        self._timings.add(
            msgspec.json.decode(reply.raise_for_status().content, type=TimingBatch), offset
        )

    async def _read(self, worker_id: str) -> None:
        if worker := self._workers.get(worker_id):
            # The offset comes first, since reading the records removes them from the worker.
            offset = await self._offset(self._to_workers, worker.url)
            reply = await self._to_workers.get(worker.url + PERF_PATH)
            items = msgspec.json.decode(reply.raise_for_status().content, type=list[Json])
            legs = [leg for item in items if (leg := WorkerTiming.parse(worker.address, item))]
            self._timings.add(TimingBatch(legs=legs), offset)

    async def _reset_clocks(self) -> None:
        await self._each(self._reset_clock, self._unreset, logging.DEBUG)

    async def _reset_clock(self, worker_id: str) -> None:
        """Undo the offset that another proxy may have left."""
        if worker := self._workers.get(worker_id):
            await self._to_workers.post(worker.url + CLOCK_PATH, json={"offset": 0.0})
            self._unreset.discard(worker_id)
            await self._offset(self._to_workers, worker.url)

    async def _offset(self, client: httpx.AsyncClient, url: str) -> float:
        offset = self._offsets.get(url, ClockOffset())
        if offset.doubt(monotonic()) > CLOCK_PRECISION:
            offset = self._offsets[url] = await clocks.measure(client, url, offset)
        return offset.seconds

    async def _each(
        self, call: Callable[[str], Awaitable[None]], names: Iterable[str], log_level: int
    ) -> None:
        """One that fails does not keep the others' timings from being reported."""

        async def attempt(name: str) -> None:
            try:
                async with self._calls:
                    await call(name)
            except (httpx.HTTPError, msgspec.DecodeError) as error:
                log.log(log_level, "No timings from %s: %r", name, error)

        await asyncio.gather(*map(attempt, names))


async def _tell_time(request: Request) -> Response:
    now = monotonic()
    return _json(Reading(now, now))


def _json(body: object) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")
