"""Reading an engine's KV events for as long as its process lives.

An engine that is evicted or withdrawn may well keep its cache, and it never announces a block a
second time. So the reader and its mirror outlive the worker's incarnations.
"""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import httpx

from controlplane.detection import EngineInfo
from controlplane.feeds.activity import Activity
from controlplane.health.probes import Prober
from controlplane.health.rules import ProbeResult, Timing
from controlplane.kv_events import CacheRelay, read_trtllm_events
from controlplane.kv_events.subscriber import read_zmq_events
from controlplane.net.urls import host_and_port
from controlplane.tasks import ChangeSignal, alongside, race
from worker_agent.engine import OpenClusterView, ReadyEngine

log = logging.getLogger(__name__)

# No engine restarts so fast that it would never be seen to refuse.
_EXIT_CHECK = Timing(interval=0.5)


def has_events(info: EngineInfo) -> bool:
    """Whether the engine may send KV events. One that is polled does not say in advance."""
    return info.engine.can.poll_kv_events or bool(info.event_sources)


class EventReader:
    def __init__(
        self,
        client: httpx.AsyncClient,
        api_key: str | None,
        relay: CacheRelay,
        open_cluster_view: OpenClusterView,
    ) -> None:
        self._client = client
        self._api_key = api_key
        self._relay = relay
        self._open_cluster_view = open_cluster_view
        self._serving: ReadyEngine | None = None  # While the engine is known to be up.
        self._worker_id = ""  # Of the latest incarnation.
        self._changed = ChangeSignal()

    @contextmanager
    def serving(self, ready: ReadyEngine, worker_id: str) -> Iterator[None]:
        """For as long as this engine is registered under this id."""
        self._serving, self._worker_id = ready, worker_id
        self._changed.notify()
        try:
            yield
        finally:
            self._serving = None
            self._changed.notify()

    async def run(self) -> NoReturn:
        while True:
            if (ready := self._serving) is None:
                await self._changed.wait()
                continue
            async with alongside(self._read(ready)):
                await self._until_replaced(ready)
            self._relay.reset()

    async def _until_replaced(self, ready: ReadyEngine) -> None:
        """Until the engine's process has ended, or it has come back set up differently."""
        while self._serving in (ready, None):
            if self._serving is not None:
                await self._changed.wait()
            elif await self._ends_before_it_returns(ready.url):
                return

    async def _ends_before_it_returns(self, url: str) -> bool:
        with Prober(url, self._api_key) as prober:
            while self._serving is None:
                if await prober.ask(_EXIT_CHECK.timeout) is ProbeResult.REFUSED:
                    return True
                await prober.rest(_EXIT_CHECK.interval)
        return False

    async def _read(self, ready: ReadyEngine) -> None:
        info = ready.info
        try:
            if info.engine.can.poll_kv_events:
                await self._poll(ready.url)
            else:
                host, _ = host_and_port(ready.url)
                await read_zmq_events(info.event_sources, info.engine, host, self._relay)
        except Exception:  # Better routing is never worth an engine.
            log.exception("Stopped reading KV events; routing will use its history")
        self._relay.reset()

    async def _poll(self, url: str) -> None:
        traffic = _Traffic(self._open_cluster_view)

        async def request_finished() -> None:
            activity = await traffic.activity()
            activity.forget_all_but({self._worker_id})
            await race(activity.of(self._worker_id).request_finished(), self._changed.wait())

        async with alongside(traffic.follow()):
            await read_trtllm_events(self._client, url, self._relay, request_finished)


class _Traffic:
    """Follows the load feeds from the first time that it is asked.

    Only the reader of an older engine asks, since that one stalls if polled with no events waiting.
    """

    def __init__(self, open_cluster_view: OpenClusterView) -> None:
        self._open_cluster_view = open_cluster_view
        self._needed = asyncio.Event()
        self._activity: asyncio.Future[Activity] = asyncio.Future()

    async def follow(self) -> None:
        await self._needed.wait()
        async with self._open_cluster_view() as view:
            self._activity.set_result(view.activity)
            await asyncio.Future()

    async def activity(self) -> Activity:
        self._needed.set()
        return await asyncio.shield(self._activity)
