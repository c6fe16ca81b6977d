"""Names the model of TensorRT-LLM workers whose records do not.

Its proxy pairs any two workers of a `disagg_cluster` or of a file's lists, whatever each calls
its model. So they all take the name that the first of them gives.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NoReturn

import httpx
from msgspec.structs import replace

from controlplane.backoff import Backoff
from controlplane.detection import DetectionError
from controlplane.detection.client import InfoClient
from controlplane.registry.view import Update
from controlplane.workers import Source, State, Worker

# Workers are held back for one question, so that no request is routed under a name that is about
# to change. If that fails they serve unnamed, but only while the cluster has no other model.
ASKING_SECONDS = 1.0
_PAUSES = (0.5, 30.0)


class ModelNamer:
    """Passes each update on, with the name filled in."""

    def __init__(self, client: httpx.AsyncClient, on_update: Callable[[Update], None]) -> None:
        self._client = client
        self._on_update = on_update
        self._nameless: dict[str, Worker] = {}
        self._name: str | None = None  # None until someone has been asked.
        self._has_failed = False  # The last question got no answer.
        self._named: set[str] = set()  # The ids of the workers whose records name a model.
        self._revision = 0
        self._wanted = asyncio.Event()

    @property
    def holding(self) -> bool:
        return self._name is None and bool(self._nameless)

    def apply(self, update: Update) -> None:
        self._revision, was_in_doubt = update.revision, self._is_in_doubt
        for worker_id in (*update.departures, *(worker.id for worker in update.workers)):
            self._named.discard(worker_id)
        for worker_id in update.departures:
            self._nameless.pop(worker_id, None)
        if not self._nameless:
            self._name, self._has_failed = None, False  # The next ones may serve another model.
        others, nameless = [], []
        for worker in update.workers:
            if _is_nameless(worker):
                self._nameless[worker.id] = worker
                self._wanted.set()
                nameless.append(worker)
            else:
                self._nameless.pop(worker.id, None)
                self._named.update([worker.id] if worker.model else [])
                others.append(worker)
        if self._is_in_doubt != was_in_doubt:
            nameless = list(self._nameless.values())
        self._on_update(replace(update, workers=(*others, *self._with_name(nameless))))

    async def run(self) -> NoReturn:
        while True:
            await self._wanted.wait()
            self._wanted.clear()
            backoff, turn = Backoff(*_PAUSES), 0
            while self._nameless and not self._name:
                workers = list(self._nameless.values())
                self._adopt(await self._ask(workers[turn % len(workers)]))
                turn += 1
                if not self._name:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(backoff.next_delay()):
                            await self._wanted.wait()
                    self._wanted.clear()

    @property
    def _is_in_doubt(self) -> bool:
        """Without a name, they would be sent the requests of the other models."""
        return self._has_failed and bool(self._named)

    def _with_name(self, workers: Iterable[Worker]) -> tuple[Worker, ...]:
        if self._name is None:
            return ()
        if self._is_in_doubt:
            return tuple(replace(worker, state=State.DRAINING) for worker in workers)
        return tuple(replace(worker, model=self._name) for worker in workers)

    async def _ask(self, worker: Worker) -> str | None:
        """Empty if it names no model, and None if it does not answer."""
        try:
            async with asyncio.timeout(ASKING_SECONDS):
                return (await InfoClient(self._client, worker.url).model_card()).id
        except (DetectionError, TimeoutError):
            return None

    def _adopt(self, answer: str | None) -> None:
        if (outcome := (answer or "", answer is None)) != (self._name, self._has_failed):
            self._name, self._has_failed = outcome
            workers = self._with_name(self._nameless.values())
            self._on_update(Update(revision=self._revision, workers=workers))


def _is_nameless(worker: Worker) -> bool:
    unregistered = worker.source in (Source.CLUSTER, Source.STATIC)
    return unregistered and worker.engine.can.ignore_model_name and not worker.model
