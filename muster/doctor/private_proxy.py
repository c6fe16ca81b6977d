"""A proxy inside this process that knows only one route's workers, and the client that calls it.

It is the product's own replica, on loopback behind a random key. Its workers come from a store of
its own, so the cluster never hears of it. It retries nothing, so that every failure shows.
"""

import asyncio
import gc
import re
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import httpx
import msgspec
from msgspec.structs import replace

from controlplane.net import serving
from controlplane.overview.reports import STATE_PATH
from controlplane.registry.registration import register_agentless
from controlplane.registry.roster import read_roster
from controlplane.store import BuiltinSettings
from controlplane.store.memory import MemoryStore
from controlplane.store.remote import store_app
from controlplane.tasks import alongside
from controlplane.workers import Replica, Role, Worker
from muster.doctor.answers import Answer, read_answer
from muster.doctor.survey import ModelState, ProxyState, RoutingState, WorkerState
from proxy.app import replica
from proxy.app.settings import ProxySettings
from proxy.http.limits import ClientLimits
from proxy.lifecycle.retries import RetrySettings
from proxy.placement import RoutingSettings
from proxy.upstream.pools import UpstreamSettings

LOOPBACK = "127.0.0.1"
POLL_SECONDS = 0.1  # Of our own proxy, for a change of state that it does not announce.
TOKENIZER_SECONDS = 60.0  # It may have to be downloaded.

_ROUTE_COUNT = re.compile(r"; (predicted-hit|prompt)=(\d+)")


@dataclass(frozen=True)
class Access:
    """What it takes to talk to the cluster's workers and feeds."""

    cluster_secret: str | None = field(repr=False)
    worker_api_key: str | None = field(repr=False)
    handoff_key: str | None = field(repr=False)
    timeout: float  # For each request.


class PrivateProxy:
    def __init__(self, listening: Replica, public: httpx.AsyncClient, admin: httpx.AsyncClient):
        self._replica = listening
        self._public = public
        self._admin = admin

    async def post(self, path: str, body: dict[str, object]) -> Answer:
        """Raises `Failure`."""
        url = self._replica.url + path
        async with self._public.stream("POST", url, json=body, timeout=None) as response:
            answer = await read_answer(response)
        counts = dict(_ROUTE_COUNT.findall(response.headers.get("x-muster-route", "")))
        answer.counted_tokens = int(counts.get("prompt", 0))
        answer.predicted_hit = int(counts.get("predicted-hit", 0))
        return answer

    async def model(self) -> ModelState:
        return next(iter((await self._state()).models.values()), ModelState())

    async def worker(self, worker_id: str) -> WorkerState:
        return (await self._state()).workers[worker_id]

    async def wait_until_ready(self) -> None:
        """Until it serves, and its tokenizer has loaded or has failed to."""
        while not await self._serves():  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(TOKENIZER_SECONDS):
                while (await self.model()).is_loading:  # noqa: ASYNC110
                    await asyncio.sleep(POLL_SECONDS)

    async def _serves(self) -> bool:
        try:
            await self._public.get(f"{self._replica.url}/health", timeout=None)
        except httpx.ConnectError:
            return False
        return True

    async def _state(self) -> RoutingState:
        reply = await self._admin.get(self._replica.admin_url + STATE_PATH, timeout=None)
        return msgspec.json.decode(reply.content, type=ProxyState).routing


@asynccontextmanager
async def private_proxy(
    workers: Sequence[Worker], access: Access, routing: RoutingSettings, *, resumes: bool = False
) -> AsyncIterator[PrivateProxy]:
    """`workers` are a pair, or one worker of any role that is to answer alone."""
    store, key, stop = MemoryStore(), secrets.token_hex(16), asyncio.Event()
    for worker in workers:
        role = worker.role if len(workers) > 1 else Role.AGGREGATED
        await register_agentless(store, in_role(worker, role))
    listener = serving.bind(LOOPBACK, 0)
    own_store = BuiltinSettings(serving.http_url(LOOPBACK, listener.getsockname()[1]), key)
    settings = _settings(own_store, key, access, routing, resumes)
    async with (
        alongside(serving.serve(store_app(store), listener, secret=key)),
        serving.control_client(key) as public,
        serving.control_client(access.cluster_secret) as admin,
        alongside(replica.run(settings, stop)),
    ):
        while not (replicas := (await read_roster(store)).replicas):  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)
        proxy = PrivateProxy(next(iter(replicas.values())), public, admin)
        await proxy.wait_until_ready()
        yield proxy


def in_role(worker: Worker, role: Role) -> Worker:
    """Its record with only this role, so that routing has no choice."""
    return replace(worker, role=role, also_decodes=False, any_role=False)


def reclaim_memory() -> None:
    """A replica expects to last, and so puts its tokenizer beyond the collector's reach."""
    gc.unfreeze()
    gc.collect()


def _settings(
    store: BuiltinSettings, key: str, access: Access, routing: RoutingSettings, resumes: bool
) -> ProxySettings:
    return ProxySettings(
        store=store,
        host=LOOPBACK,
        port=0,
        admin_host=LOOPBACK,
        cluster_secret=access.cluster_secret,
        api_keys=(key,),
        routing=routing,
        clients=ClientLimits(total_timeout=access.timeout),
        upstream=UpstreamSettings(
            worker_api_key=access.worker_api_key,
            handoff_key=access.handoff_key,
            silence_timeout=2 * access.timeout,  # So that its watchdog sends nothing of its own.
        ),
        retries=RetrySettings(max_retries=0, wait_for_worker=0, resume_streams=resumes),
    )
