"""Workers that a flag or a file lists: each is put in the store once it answers."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import httpx
from msgspec.structs import replace

from controlplane.backoff import Backoff
from controlplane.capabilities import Engine, Handoff
from controlplane.detection import (
    REFRESH_PERIOD,
    DetectionError,
    Detector,
    EngineInfo,
    Hints,
    NoAnswer,
)
from controlplane.net.urls import authority, host_and_port
from controlplane.registry import records
from controlplane.registry.registration import register_agentless
from controlplane.registry.roster import address_of
from controlplane.registry.view import Update
from controlplane.store import Store
from controlplane.store.recovery import keep_trying
from controlplane.tasks import alongside, race
from controlplane.workers import Role, Source, Worker

log = logging.getLogger(__name__)

_PAUSES = (0.1, 3.0)  # An engine takes minutes to load, and TensorRT-LLM's proxy asks every 3 s.
MAX_REFRESHES_PER_SECOND = 5  # Each takes a millisecond or two of the loop that serves requests.


class WorkersMissing(Exception):
    """Too few of the listed workers came up in time to serve anything."""


@dataclass(frozen=True, slots=True)
class StaticWorker:
    url: str
    role: Role
    bootstrap_port: int | None = None
    also_decodes: bool = False

    @property
    def id(self) -> str:
        """The same in every replica, so that those which share a store share the record."""
        return f"{self.role}-{authority(*host_and_port(self.url))}"


@dataclass(frozen=True, slots=True, kw_only=True)
class StaticList:
    workers: tuple[StaticWorker, ...]
    engine: Engine | None = None  # Detected for each worker, if None.
    start_timeout: float
    # As TensorRT-LLM's proxy has it: they serve one model, and readiness waits for them all.
    one_pool: bool = False


class StaticWorkers:
    """The monitor evicts and restores them. This finds out what they are, and what changes."""

    def __init__(self, listing: StaticList, store: Store, client: httpx.AsyncClient) -> None:
        self._listing = listing
        self._store = store
        self._client = client
        self._missing = {address_of(listed.url): listed for listed in listing.workers}
        self._problems: dict[StaticWorker, str] = {}
        self._seen = {listed.id: asyncio.Event() for listed in listing.workers}
        self._stored: dict[str, Worker] = {}  # The listed workers' records, as last seen.
        self._roles: set[Role] = set()
        self._overdue = False

    @property
    def all_tried(self) -> bool:
        return all(listed in self._problems for listed in self._missing.values())

    def unready_reason(self) -> str | None:
        waiting = self._missing if self._listing.one_pool else not self.all_tried
        if self._overdue or not waiting:
            return None
        return f"{len(self._missing)} of the {len(self._seen)} listed workers are not up yet"

    def apply(self, update: Update) -> None:
        for worker in update.workers:
            if self._missing.pop(address_of(worker.url), None):
                self._roles.update(worker.roles)
            if seen := self._seen.get(worker.id):
                self._stored[worker.id] = worker
                seen.set()

    async def run(self, await_store: Callable[[], Awaitable[None]]) -> NoReturn:
        """No worker is put in the store before `await_store` has returned."""
        async with alongside(*(self._keep(each, await_store) for each in self._listing.workers)):
            await asyncio.sleep(self._listing.start_timeout)
            self._stop_waiting()
            never: asyncio.Future[NoReturn] = asyncio.Future()
            await never

    def _stop_waiting(self) -> None:
        self._overdue = True
        if not self._missing:
            return
        problems = "; ".join(self._problems.get(w, w.url) for w in self._missing.values())
        report = f"not up after {self._listing.start_timeout:g} s: {problems}"
        if Role.AGGREGATED not in self._roles and len(self._roles) < 2:
            raise WorkersMissing(f"no request can be served, as these workers are {report}")
        log.warning("Serving without the workers that are %s", report)

    async def _keep(
        self, listed: StaticWorker, await_store: Callable[[], Awaitable[None]]
    ) -> NoReturn:
        """Look again each time that it returns, since it may have been started differently."""
        await await_store()
        enlisted, seen = None, self._seen[listed.id]
        port = listed.bootstrap_port
        hints = Hints(role=listed.role, overrides={"bootstrap_port": port} if port else {})
        detector = Detector(self._client, listed.url, self._listing.engine, hints)
        while True:
            info, worker = await self._await_answer(listed, detector)
            # A monitor may have restored its record from before it loaded an adapter.
            stored = self._stored.get(listed.id, worker)
            if worker != enlisted or _changeable(stored) != _changeable(records.fitted(worker)):
                await keep_trying(
                    f"enlist {worker.id}", partial(register_agentless, self._store, worker)
                )
                enlisted = worker
            await race(seen.wait(), self._until_changed(detector, info))
            seen.clear()

    async def _until_changed(self, detector: Detector, info: EngineInfo) -> None:
        """Wait until the engine has other names or weights or another role, or answers at last."""
        if info.engine.can.ignore_model_name:  # Then it has no adapters by name either.
            await asyncio.Future()
        period = max(REFRESH_PERIOD, len(self._seen) / MAX_REFRESHES_PER_SECOND)
        while True:
            await asyncio.sleep(period)
            with suppress(DetectionError):
                if await detector.refresh(info) != info:
                    return

    async def _await_answer(
        self, listed: StaticWorker, detector: Detector
    ) -> tuple[EngineInfo, Worker]:
        backoff = Backoff(*_PAUSES)
        while True:
            try:
                await self._check_health(listed.url)
                info = await detector.detect()
                worker = _as_worker(listed, info)
            except DetectionError as problem:
                if str(problem) != self._problems.get(listed):
                    level = logging.INFO if isinstance(problem, NoAnswer) else logging.ERROR
                    log.log(level, "Waiting for a listed worker: %s", problem)
                self._problems[listed] = str(problem)
                await asyncio.sleep(backoff.next_delay())
            else:
                self._problems.pop(listed, None)
                unnamed = self._listing.one_pool and worker.engine.can.ignore_model_name
                return info, replace(worker, model="") if unnamed else worker

    async def _check_health(self, url: str) -> None:
        with suppress(httpx.HTTPError):
            status = (await self._client.get(f"{url}/health")).status_code
            if status < 500:  # A plain OpenAI server need not have the route.
                return
            raise NoAnswer(f"{url}/health answers {status}")
        raise NoAnswer(f"{url} does not answer")


def _changeable(worker: Worker) -> object:
    return worker.aliases, worker.adapters, worker.kv_traits


def _as_worker(listed: StaticWorker, info: EngineInfo) -> Worker:
    role = listed.role
    if role is Role.AGGREGATED:
        role = info.role or role
    elif info.engine.can.handoff is Handoff.NONE:
        raise DetectionError(
            f"{listed.url} is listed as a {role} worker, but no engine that hands off was "
            "recognized there: give --engine, or list it under --worker-urls"
        )
    elif info.engine.can.report_role and info.role is not role:
        raise DetectionError(f"{listed.url} is listed as {role}, but was started as {info.role}")
    port = listed.bootstrap_port or info.bootstrap_port
    worker = info.worker(
        id=listed.id, url=listed.url, role=role, source=Source.STATIC, bootstrap_port=port
    )
    return replace(worker, also_decodes=listed.also_decodes)
