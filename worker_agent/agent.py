"""The life of an agent: it finds its engine, registers it, loses it, and finds it again.

`Agent.run` repeats three steps:

- Wait until the engine is well, and learn what it serves. The `EngineLink` does this. The first
  time, a key in the store tells the planner that a worker is starting, unless it runs already.
- Register it under a new id, as one incarnation of the worker. If an operator drained this address
  before, it starts parked.
- Keep the record in the store until a monitor evicts the worker or the engine fails. On a failure
  the agent withdraws the record itself, so that proxies move its requests at once. When the engine
  loads an adapter or other weights, the record is rewritten under the same id.

The drain state and the mirror of the KV cache outlive an incarnation, since an engine that was
evicted may well be the same process when it returns. On SIGTERM the agent drains the worker,
deregisters it, and only then stops the engine if it started it.
"""

import asyncio
import logging
import secrets
import time
from contextlib import nullcontext, suppress
from functools import partial
from typing import NoReturn

import httpx
import msgspec

from controlplane.backoff import Backoff
from controlplane.detection import REFRESH_PERIOD, DetectionError, EngineInfo, NoAnswer, override
from controlplane.detection.info import sources_by_rank
from controlplane.feeds.cache import CACHE_FEED_PATH
from controlplane.health.probes import Prober
from controlplane.health.rules import ProbeResult
from controlplane.kv_events import CacheRelay
from controlplane.net.serving import advertised_host, is_loopback
from controlplane.net.urls import authority, host_and_port
from controlplane.registry import parking
from controlplane.registry.drain import (
    ORDER_WAIT,
    deadline_warning,
    last_of_their_role,
    until_unused,
)
from controlplane.registry.records import Starting
from controlplane.registry.registration import Registration, announce_starting
from controlplane.registry.roster import read_roster
from controlplane.store import Store, StoreError
from controlplane.store.recovery import keep_trying
from controlplane.tasks import alongside, race
from controlplane.workers import ANY_ROLE, State, Worker
from worker_agent.drain import DrainController
from worker_agent.engine import TIMING, EngineLink, OpenClusterView, ReadyEngine
from worker_agent.kv_events import EventReader, has_events
from worker_agent.settings import AgentSettings

log = logging.getLogger(__name__)

# A worker that only its own agent can reach is evicted each time that it returns.
RETURN_PAUSES = (0.2, 30.0)

WARNING_TIMEOUT = 1.0  # A line in the log is not worth holding up a shutdown for longer.


class Agent:
    def __init__(
        self,
        settings: AgentSettings,
        url: str,
        store: Store,
        link: EngineLink,
        client: httpx.AsyncClient,
        open_cluster_view: OpenClusterView,
    ) -> None:
        """`url` is this agent's own, as others reach it. `client` is for calling the engine."""
        self.drain_controller = DrainController(open_cluster_view)
        self.cache = CacheRelay()
        self.registration: Registration | None = None  # While the engine is up.
        self.incarnations = 0
        self.leaving = False
        self._settings = settings
        self._url = url
        self._store = store
        self._link = link
        self._events = EventReader(client, settings.worker_api_key, self.cache, open_cluster_view)
        self._open_cluster_view = open_cluster_view
        self._starting_since: float | None = None  # None beside an engine that was running already.
        self._startup_seconds: float | None = None
        self._has_been_ready = asyncio.Event()

    async def run(self) -> NoReturn:
        """Keep the engine registered whenever it is well. Deregisters it when cancelled."""
        backoff = Backoff(*RETURN_PAUSES)
        async with alongside(self._events.run(), self._announce_start()):
            while True:
                ready = await self._link.up()
                if self._starting_since is not None and not self._has_been_ready.is_set():
                    self._startup_seconds = round(time.monotonic() - self._starting_since, 3)
                self._has_been_ready.set()
                await self._serve(ready)
                await asyncio.sleep(backoff.next_delay())

    async def prepare_to_leave(self) -> None:
        """Drain the worker before the agent exits, for at most the drain timeout."""
        self.leaving = True
        was_serving = self.drain_controller.status.state is State.SERVING
        timeout, within = self._settings.drain_timeout, self._settings.drain_within
        self.drain_controller.wind_down(timeout if within is None else within)
        log.info("Draining for up to %g s before leaving", timeout)
        if was_serving and self.registration:
            await self._warn_of_leaving(self.registration.worker)
        try:
            async with asyncio.timeout(timeout):
                await self._until_drained()
        except TimeoutError:
            log.warning(
                "Waiting no longer for %s", "; ".join(self.drain_controller.status.waiting_for)
            )

    async def _announce_start(self) -> None:
        """An agent that is replaced sees no start, and must not make starts look instant."""
        settings, now = self._settings, time.monotonic()
        with Prober(settings.url, settings.worker_api_key) as prober:
            if await prober.ask(TIMING.timeout) is ProbeResult.WELL:
                return
        self._starting_since = now
        role = ANY_ROLE if settings.any_role else settings.role or ""
        starting = Starting(model=str(settings.overrides.get("model", "")), role=role)
        async with alongside(announce_starting(self._store, starting)):
            await self._has_been_ready.wait()

    async def _warn_of_leaving(self, worker: Worker) -> None:
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(WARNING_TIMEOUT):
                # Others may be leaving at this moment too.
                await self.drain_controller.settled(ORDER_WAIT)
                roster = await read_roster(self._store)
            if warning := deadline_warning(roster.replicas.values()):
                log.warning("%s", warning)
            workers = roster.workers
            # The store has it as draining by now.
            workers[worker.id] = msgspec.structs.replace(worker, state=State.SERVING)
            if warning := last_of_their_role(workers.values()).get(worker.id):
                log.warning("%s", warning)

    async def _until_drained(self) -> None:
        if await self.drain_controller.settled(timeout=None) or self.registration is None:
            return
        log.warning("No proxy can learn of the drain without the store: leaving once idle")
        worker_id = self.registration.worker.id
        async with self._open_cluster_view() as view:
            await until_unused(view, worker_id)

    async def _serve(self, ready: ReadyEngine) -> None:
        role = ANY_ROLE if self._settings.any_role else self._settings.role or ready.info.role
        worker_id = f"{role}-{secrets.token_hex(6)}"
        url = self._settings.advertise_url or self._reachable(ready.url)
        worker = self._record(ready.info, worker_id, url)
        log.info(
            "Registering %s: %s %s for %r at %s",
            *(worker.id, worker.engine, worker.role_name, worker.model, worker.url),
        )
        registration = self.registration = Registration(self._store, worker)
        self.incarnations += 1
        try:
            await race(self._until_evicted(registration), self._until_down(ready, registration))
        except BaseException:
            log.info("Deregistering %s", worker.id)
            await registration.deregister()
            raise
        finally:
            self.registration = None

    async def _until_evicted(self, registration: Registration) -> None:
        read_state = partial(parking.read_state, self._store, registration.worker.url)
        kept = await keep_trying("find out whether the worker is parked", read_state)
        # An order to serve must not undo the drain of an agent that is leaving.
        await self.drain_controller.prepare_record(
            registration, None if self.leaving and kept is State.SERVING else kept
        )
        async with alongside(self.drain_controller.keep(registration)):
            eviction = await registration.run()
        log.warning("%s was evicted: %s", registration.worker.id, eviction.reason)

    async def _until_down(self, ready: ReadyEngine, registration: Registration) -> None:
        worker = registration.worker
        source = ReadyEngine(ready.url, self._with_overrides(ready.info).lasting())
        reading = self._events.serving(source, worker.id)
        with reading if worker.feed_url else nullcontext():
            reason = await race(
                self._link.down(ready, worker.id), self._keep_current(ready, registration)
            )
        log.warning("Withdrawing %s: %s", worker.id, reason)
        await registration.withdraw(str(reason))

    async def _keep_current(self, ready: ReadyEngine, registration: Registration) -> str:
        """Follow the engine's changes, until one makes it another worker. Says which."""
        info, worker, failing = ready.info, registration.worker, False
        while ready.refresh is not None:
            await asyncio.sleep(REFRESH_PERIOD)
            try:
                latest, failing = await ready.refresh(info), False
            except NoAnswer as failure:
                if not failing:
                    log.warning("Keeping the record of %s as it is: %s", worker.id, failure)
                failing = True
                continue
            except DetectionError as refusal:
                return str(refusal)
            if latest.engine is not info.engine:
                return f"its engine turns out to be {latest.engine}"
            if latest.role is not info.role:
                return f"its role is now {latest.role}"
            if latest != info:
                info = latest
                log.info("Updating the record of %s, since its engine has changed", worker.id)
                registration.update(self._record(info, worker.id, worker.url))
        return await asyncio.Future[str]()

    def _with_overrides(self, info: EngineInfo) -> EngineInfo:
        settings = self._settings
        info = override(info, settings.overrides)
        if endpoint := settings.kv_events_endpoint:
            replay = settings.kv_replay_endpoint
            sources = sources_by_rank(endpoint, replay, info.dp_ranks, info.first_rank)
            info = msgspec.structs.replace(info, event_sources=sources)
        return info

    def _record(self, detected: EngineInfo, worker_id: str, url: str) -> Worker:
        settings, info = self._settings, self._with_overrides(detected)
        if failure := info.any_role_failure:
            log.error("%s gets only whole requests, despite --role any: %s", worker_id, failure)
        with_events = settings.kv_events and has_events(info)
        return info.worker(
            id=worker_id,
            url=url,
            role=settings.role,
            state=self.drain_controller.status.state,
            agent_url=self._url,
            feed_url=self._url + CACHE_FEED_PATH if with_events else None,
            labels=dict(settings.labels),
            startup_seconds=self._startup_seconds,
        )

    def _reachable(self, url: str) -> str:
        host, port = host_and_port(url)
        if is_loopback(host) and not is_loopback(host_and_port(self._url)[0]):
            log.warning("Proxies on other hosts cannot reach %s: pass --advertise-url", url)
        return url.replace(authority(host, port), authority(advertised_host(host, None), port))
