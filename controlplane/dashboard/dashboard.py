"""What the page asks of the monitor. These routes serve the page alone, and change with it."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import NoReturn, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from controlplane.dashboard.page import page_routes
from controlplane.dashboard.prompt import PromptError, PromptRequest, send_prompt
from controlplane.dashboard.series import SAMPLE_SECONDS, SPAN_SECONDS, Series
from controlplane.feeds.figures import FIGURES_PATH, Figures
from controlplane.monitor import Monitor
from controlplane.net.serving import control_client
from controlplane.overview import Overview, gather
from controlplane.overview.reports import ask_all
from controlplane.planning.plan import NoPlan, Plan, fetch_plan
from controlplane.registry.drain import DRAIN_TIMEOUT, DrainClient, DrainError, last_of_their_role
from controlplane.store import Store, StoreError
from controlplane.workers import Worker

T = TypeVar("T")


log = logging.getLogger(__name__)

MAX_BODY_BYTES = 1024 * 1024  # More than anyone pastes into a box.


class _WorkerChoice(msgspec.Struct, frozen=True):
    worker: str


class Dashboard:
    """Any monitor serves the page, leader or not."""

    def __init__(self, monitor: Monitor, store: Store) -> None:
        settings = monitor.settings
        self._election = monitor.election
        self._membership = monitor.membership
        self._history = monitor.history
        self._planning = monitor.planning
        self._client = control_client(settings.secret)
        self._drains = BackgroundDrains(DrainClient(store, settings.secret, settings.cluster_name))
        self._series = Series(time.monotonic())
        self._viewed_at = -math.inf
        self.routes = [
            *page_routes(),
            Route("/dashboard/state", self._state),
            _action(
                "/dashboard/drain", _WorkerChoice, lambda c: self._drains.begin(self._worker(c))
            ),
            _action(
                "/dashboard/undrain", _WorkerChoice, lambda c: self._drains.undo(self._worker(c))
            ),
            _action("/dashboard/prompt", PromptRequest, self._send_prompt),
        ]

    async def run(self) -> NoReturn:
        async with self._client, aclosing(self._drains):
            while True:
                await asyncio.sleep(SAMPLE_SECONDS)
                await self._sample()

    async def _sample(self) -> None:
        """Add a point to the charts. To save CPU, only the leader does so with no viewer."""
        wanted = self._election.leading or time.monotonic() - self._viewed_at < SPAN_SECONDS
        if not wanted:
            self._series = Series(time.monotonic())
            return
        replicas = list(self._membership.replicas.values())
        responses = await ask_all(self._client, replicas, FIGURES_PATH, Figures)
        self._series.note(responses.given, responses.failures, time.monotonic(), time.time())

    async def _state(self, _: Request) -> Response:
        self._viewed_at = time.monotonic()
        return _json(
            {
                "overview": await self._overview(),
                "stale_seconds": self._membership.stale_seconds,
                "store_error": self._membership.store_error,
                "plan": await self._plan(),
                "points": list(self._series.points),
                "events": list(self._history.events),
                "drains": self._drains.waiting_for,
                "drain_warnings": last_of_their_role(self._membership.workers.values()),
            }
        )

    async def _plan(self) -> Plan | str:
        """The leader's, or why there is none."""
        try:
            return self._planning.plan() or await fetch_plan(self._client, self._membership.roster)
        except NoPlan as problem:
            return f"There is no plan: {problem}."

    async def _overview(self) -> Overview:
        # A broken watch has a notice of its own, and that writes fail too would add nothing.
        membership = self._membership
        write_error = None if membership.watch_error else membership.write_error
        return await gather(self._client, membership.roster, write_error)

    async def _send_prompt(self, request: PromptRequest) -> object:
        proxies = (await self._overview()).proxies
        if not (ready := [proxy for proxy in proxies if not proxy.unready_reason]):
            raise PromptError("No proxy is ready.")
        return await send_prompt(request, random.choice(ready).url)

    def _worker(self, choice: _WorkerChoice) -> Worker:
        if worker := self._membership.workers.get(choice.worker):
            return worker
        raise DrainError("That worker is no longer in the cluster.")


def _action(path: str, kind: type[T], act: Callable[[T], Awaitable[object]]) -> Route:
    async def answer(request: Request) -> Response:
        body = b""
        async for piece in request.stream():
            if len(body := body + piece) > MAX_BODY_BYTES:
                return _json({"error": f"The request exceeds {MAX_BODY_BYTES} bytes."}, 413)
        try:
            order = msgspec.json.decode(body, type=kind)
        except (ValueError, RecursionError) as error:
            return _json({"error": str(error)}, 400)
        try:
            return _json(await act(order))
        except (DrainError, StoreError, PromptError) as error:
            return _json({"error": str(error)}, 409)

    return Route(path, answer, methods=["POST"])


def _json(body: object, status: int = 200) -> Response:
    headers = {"cache-control": "no-store"}
    return Response(msgspec.json.encode(body), status, headers, "application/json")


class BackgroundDrains:
    """Drains that were begun from the page, which go on when the page is closed.

    Each worker has at most one task, which ends after `DRAIN_TIMEOUT` at the latest.
    """

    def __init__(self, drain_client: DrainClient) -> None:
        self.waiting_for: dict[str, list[str]] = {}  # By worker id.
        self._drain_client = drain_client
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def begin(self, worker: Worker) -> None:
        """Returns once the worker takes no new work. Raises `DrainError` or `StoreError`."""
        if worker.id not in self._tasks:
            begun = asyncio.get_running_loop().create_future()
            self._tasks[worker.id] = asyncio.create_task(self._drain(worker, begun))
            await begun

    async def undo(self, worker: Worker) -> None:
        if task := self._tasks.get(worker.id):
            task.cancel()
            await asyncio.wait([task])
        await self._drain_client.undrain(worker)

    async def aclose(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _drain(self, worker: Worker, begun: asyncio.Future[None]) -> None:
        def report(waiting_for: list[str]) -> None:
            self.waiting_for[worker.id] = waiting_for
            if not begun.done():
                begun.set_result(None)

        try:
            async with asyncio.timeout(DRAIN_TIMEOUT):
                await self._drain_client.drain(worker, report)
        except TimeoutError:
            log.warning("%s is still draining after %g s", worker.id, DRAIN_TIMEOUT)
        except (DrainError, StoreError) as error:
            log.warning("Draining failed: %s", error)
            if not begun.done():
                begun.set_exception(error)
        finally:
            report([])
            del self._tasks[worker.id], self.waiting_for[worker.id]
