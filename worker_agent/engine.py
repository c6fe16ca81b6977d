"""How an agent finds the engine beside it, and notices that it has failed.

`EngineLink` is the interface, and `HttpEngine` implements it with the engine's own HTTP API. The
supervisor and the LightLLM bridge each wrap a link and add their own signs of failure.

`HttpEngine` probes once a second. A refused connection that no proxy contradicts ends the worker at
once. After any other failure it opens a view of the proxies' load, so that the health rules can
tell a busy engine from a stuck one.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Protocol

import httpx
from starlette.routing import BaseRoute

from controlplane.backoff import Backoff
from controlplane.capabilities import Engine
from controlplane.detection import Detector, EngineInfo, Hints, NoAnswer
from controlplane.health import rules as health
from controlplane.health.probes import Prober
from controlplane.health.rules import Finding, ProbeResult
from controlplane.health.witness import Witnesses
from controlplane.registry.cluster_view import ClusterView

log = logging.getLogger(__name__)

# Opens a view of the cluster's load. It is costly, so an agent keeps one only while it must.
OpenClusterView = Callable[[], AbstractAsyncContextManager[ClusterView]]

TIMING = health.Timing(interval=1.0)  # One engine is cheap to check, and a kill shows at once.
START_PAUSES = (0.05, 0.5)  # An engine that has loaded for minutes should not then stand idle.
REMINDER_PERIOD = 30.0  # Between log lines about an engine that is still starting.


@dataclass(frozen=True)
class ReadyEngine:
    """An engine that is ready for requests."""

    url: str  # As the agent reaches it.
    info: EngineInfo
    # Brings `info` up to date, if it can change. Raises as `detect` does.
    refresh: Callable[[EngineInfo], Awaitable[EngineInfo]] | None = field(
        default=None, compare=False
    )


class EngineLink(Protocol):
    """An agent calls `up` and `down` in turn. Either may be cancelled."""

    @property
    def routes(self) -> Sequence[BaseRoute]:
        """Routes to add to the agent's listener, behind the cluster secret."""

    async def up(self) -> ReadyEngine:
        """Wait until the engine is well. Raises `DetectionError` if it cannot be used."""

    async def down(self, ready: ReadyEngine, worker_id: str) -> str:
        """Wait until the engine that was found has failed, and say how."""


class HttpEngine:
    routes: Sequence[BaseRoute] = ()

    def __init__(
        self,
        client: httpx.AsyncClient,
        url: str,
        engine: Engine | None,
        api_key: str | None,
        open_cluster_view: OpenClusterView,
        witnesses: Witnesses | None = None,
        hints: Hints | None = None,
    ) -> None:
        self._url = url
        self._api_key = api_key
        self._open_cluster_view = open_cluster_view
        self._witnesses = witnesses or Witnesses(None, candidates=list)
        self._detector = Detector(client, url, engine, hints or Hints())

    async def up(self) -> ReadyEngine:
        backoff, reminded = Backoff(*START_PAUSES), -math.inf
        while True:
            try:
                return await self._find()
            except NoAnswer as reason:
                if time.monotonic() - reminded > REMINDER_PERIOD:
                    log.info("Waiting for the engine: %s", reason)
                    reminded = time.monotonic()
            await asyncio.sleep(backoff.next_delay())

    async def down(self, ready: ReadyEngine, worker_id: str) -> str:
        """Wait until the engine has failed, and say how. Proxies that reach it overrule us."""
        with Prober(self._url, self._api_key) as prober:
            while True:
                seen = await self._witnesses.cross_check(
                    prober, worker_id, TIMING.timeout, suspect=False
                )
                if seen.finding.result is ProbeResult.REFUSED:
                    return str(seen.finding)
                failing = seen.own.result is not ProbeResult.WELL
                if failing and (verdict := await self._judge(prober, worker_id)):
                    return str(verdict)
                await prober.rest(TIMING.interval)

    async def _find(self) -> ReadyEngine:
        with Prober(self._url, self._api_key) as prober:
            if await prober.ask(TIMING.timeout) is not ProbeResult.WELL:
                raise NoAnswer(f"{self._url}: {prober.finding}")
        info = await self._detector.detect()
        if info.open_question:
            log.warning("Going ahead, and asking again later: %s", info.open_question)
        return ReadyEngine(self._url, info, self._detector.refresh)

    async def _judge(self, prober: Prober, worker_id: str) -> Finding | None:
        """Probe an engine that has failed a check, until it is well (None) or counts as dead."""
        state, overruled = health.Health(), False
        async with self._open_cluster_view() as view:
            requests = view.activity.of(worker_id)
            while True:
                asked_at = time.monotonic()
                seen = await self._witnesses.cross_check(
                    prober, worker_id, TIMING.timeout, suspect=True
                )
                if seen.own.result is ProbeResult.WELL:
                    return None
                if seen.finding.result is ProbeResult.WELL and not overruled:
                    log.warning("Proxies reach the engine, although from here %s", seen.own)
                    overruled = True
                # Only a monitor can see whether the others are silent too, so it rules first.
                observation = health.Observation(
                    seen.finding.result, asked_at, requests.progressed_at, doubtful=True
                )
                state = health.step(state, observation, time.monotonic(), TIMING)
                if not state.alive:
                    return seen.finding
                await prober.rest(TIMING.interval)
