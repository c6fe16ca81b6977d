"""Drains that were begun from the page. They go on when the page is closed."""

import asyncio
import logging

from controlplane.registry.drain import DRAIN_TIMEOUT, DrainError, Operator
from controlplane.store import StoreError
from controlplane.workers import Worker

log = logging.getLogger(__name__)


class Drains:
    """At most one task for each worker, and each for at most `DRAIN_TIMEOUT`."""

    def __init__(self, operator: Operator) -> None:
        self.waiting_for: dict[str, list[str]] = {}  # By worker id.
        self._operator = operator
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
        await self._operator.undrain(worker)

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
                await self._operator.drain(worker, report)
        except TimeoutError:
            log.warning("%s is still draining after %g s", worker.id, DRAIN_TIMEOUT)
        except (DrainError, StoreError) as error:
            log.warning("Draining failed: %s", error)
            if not begun.done():
                begun.set_exception(error)
        finally:
            report([])
            del self._tasks[worker.id], self.waiting_for[worker.id]
