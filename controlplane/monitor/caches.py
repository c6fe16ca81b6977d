"""The leader reads the KV events of TensorRT-LLM workers without an agent, and serves the feeds."""

import asyncio
import time
from collections.abc import Set
from functools import partial
from typing import NoReturn

import httpx
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from controlplane.feeds.activity import Activity, WorkerActivity
from controlplane.kv_events import CacheRelay, read_trtllm_events
from controlplane.net.serving import control_client
from controlplane.tasks import race

# A poll costs a millisecond or two. Unchecked, a thousand readers would starve the probes and the
# lease that share their event loop.
_POLLS_PER_SECOND = 200
_IDLE_POLLS_PER_SECOND = 10  # Shared by the workers that no proxy has heard from lately.
_IDLE_AFTER = 3.0  # Events follow their request within a second.
_READER_START = 0.5  # A proxy can learn of a worker, or of a new leader, before the reader runs.


class CacheReaders:
    def __init__(self, activity: Activity, worker_api_key: str | None) -> None:
        self._activity = activity
        self._worker_api_key = worker_api_key
        self._relays: dict[str, CacheRelay] = {}  # Those that are being fed, by worker id.
        # Also those of evicted workers, by id and URL. Their events cannot be read a second time.
        self._kept: dict[tuple[str, str], CacheRelay] = {}
        self._polls = _RateLimiter(_POLLS_PER_SECOND)
        self._idle_polls = _RateLimiter(_IDLE_POLLS_PER_SECOND)
        self._past_gaps = 0  # Those of relays that are forgotten.

    @property
    def gaps(self) -> int:
        """Times that some worker's events were lost for good."""
        return self._past_gaps + sum(relay.stats.gaps for relay in self._kept.values())

    def forget_all_but(self, worker_keys: Set[tuple[str, str]]) -> None:
        for worker_key in self._kept.keys() - worker_keys:
            self._past_gaps += self._kept.pop(worker_key).stats.gaps

    async def feed(self, request: Request) -> Response:
        worker_id = request.path_params["worker_id"]
        if worker_id not in self._relays:
            await asyncio.sleep(_READER_START)
        if relay := self._relays.get(worker_id):
            return relay.feed.response()
        return JSONResponse({"error": "this monitor does not read that worker's events"}, 404)

    async def read(self, worker_key: tuple[str, str]) -> NoReturn:
        """Read the events of the worker with this id and URL, from where the last reader stopped.

        If the engine has restarted or dropped events meanwhile, their numbers show it.
        """
        worker_id, url = worker_key
        activity = self._activity.of(worker_id)
        relay = self._relays[worker_id] = self._kept.setdefault(worker_key, CacheRelay())
        try:
            # A client each, since polls can block for seconds and a shared pool is quadratic.
            async with control_client(self._worker_api_key) as client:
                client.event_hooks["request"].append(partial(self._await_turn, activity))
                await read_trtllm_events(client, url, relay, activity.request_finished)
        finally:
            relay.feed.disconnect()
            if self._relays.get(worker_id) is relay:
                del self._relays[worker_id]

    async def _await_turn(self, activity: WorkerActivity, _: httpx.Request) -> None:
        if time.monotonic() - activity.progressed_at > _IDLE_AFTER:
            await race(self._idle_polls.wait(), activity.request_finished())
        await self._polls.wait()


class _RateLimiter:
    """Lets `rate` callers through each second, in the order in which they came."""

    def __init__(self, rate: float) -> None:
        self._spacing = 1 / rate
        self._next = 0.0
        self._line = asyncio.Lock()

    async def wait(self) -> None:
        async with self._line:
            await asyncio.sleep(self._next - time.monotonic())
            self._next = time.monotonic() + self._spacing
