"""A proxy's side: probing the workers that it is asked about."""

import asyncio
import resource
from collections.abc import AsyncIterator

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from controlplane.health.probes import Prober
from controlplane.health.rules import Finding, ProbeResult
from controlplane.health.witness.wire import PROBES_PATH, Question, Reply
from controlplane.registry.roster import Roster
from controlplane.store.bodies import read_body
from controlplane.workers import Worker

MAX_PROBES = 1024  # At once: enough for the largest cluster that is tested to freeze as a whole.
DESCRIPTOR_SHARE = 16  # Probes take no more than one in so many. Requests need the rest.
MAX_TIMEOUT = 60.0  # Bounds how long a question is held. The default probe takes 4 s.

_WATCH_LAG = 0.25  # Whoever asks may have heard of a new worker before we have.


class Witness:
    def __init__(self, roster: Roster, worker_api_key: str | None) -> None:
        self.route = Route(PROBES_PATH, self._answer, methods=["POST"])
        self._roster = roster
        self._api_key = worker_api_key
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._turns = asyncio.Semaphore(min(MAX_PROBES, descriptors // DESCRIPTOR_SHARE))

    async def _answer(self, request: Request) -> Response:
        questions = await read_body(request, list[Question])
        return StreamingResponse(self._lines(questions), media_type="application/x-ndjson")

    async def _lines(self, questions: list[Question]) -> AsyncIterator[bytes]:
        """A killed worker's line does not wait for a frozen one's."""
        replies = [asyncio.create_task(self._reply(question)) for question in questions]
        try:
            for reply in asyncio.as_completed(replies):
                yield msgspec.json.encode(await reply) + b"\n"
        finally:
            for task in replies:
                task.cancel()

    async def _reply(self, question: Question) -> Reply:
        if self._find(question.worker) is None:
            await asyncio.sleep(_WATCH_LAG)
        worker, timeout = self._find(question.worker), min(question.timeout, MAX_TIMEOUT)
        return Reply(question.worker, await self._probe(worker, timeout) if worker else None)

    def _find(self, worker_id: str) -> Worker | None:
        return self._roster.workers.get(worker_id) or self._roster.restorable.get(worker_id)

    async def _probe(self, worker: Worker, timeout: float) -> Finding:
        try:
            async with asyncio.timeout(timeout):
                await self._turns.acquire()
        except TimeoutError:
            return Finding(ProbeResult.UNASKED, "the proxy has too many probes open")
        try:
            with Prober(worker.url, self._api_key) as prober:
                await prober.ask(timeout)
            return prober.finding
        finally:
            self._turns.release()
