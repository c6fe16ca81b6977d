"""The jobs that are running for a pool's instances, and the outcomes of those that have ended."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping

from controlplane.registry.drain import DrainClient, DrainError
from controlplane.store import StoreError
from controlplane.workers import Worker
from muster.autoscale.drivers.driver import Driver, DriverError
from muster.autoscale.ledger import Instance
from muster.autoscale.phases import Job, Outcome
from muster.autoscale.pools import Pool

log = logging.getLogger(__name__)

LATE_WARNING_PERIOD = 60.0  # Often enough to be seen in a log, without filling it.


class Jobs:
    def __init__(
        self,
        pool: Pool,
        driver: Driver,
        drains: DrainClient,
        drain_timeout: float,
        on_outcome: Callable[[], None],
    ) -> None:
        self.tasks = asyncio.TaskGroup()  # The owner enters it.
        self.outcomes: list[Outcome] = []  # At most one for each instance. The owner takes them.
        self._pool, self._driver, self._drains = pool, driver, drains
        self._drain_timeout, self._on_outcome = drain_timeout, on_outcome
        self._running: dict[str, tuple[Job, asyncio.Task[None]]] = {}  # By instance.

    def busy(self) -> set[str]:
        """The instances whose start or stop is running. Neither is ever cancelled."""
        return {name for name, (job, _) in self._running.items() if job in (Job.START, Job.STOP)}

    def cancel_all_but(self, wanted: Mapping[str, Job]) -> None:
        for name in self._running.keys() - self.busy():
            if wanted.get(name) is not self._running[name][0]:
                self._running.pop(name)[1].cancel()

    def begin(self, job: Job, instance: Instance, worker: Worker | None = None) -> None:
        """Does nothing while the instance has a job, or an outcome that has not been taken."""
        name = instance.name
        if name not in self._running and all(outcome.name != name for outcome in self.outcomes):
            self._running[name] = job, self.tasks.create_task(self._do(job, instance, worker))

    async def _do(self, job: Job, instance: Instance, worker: Worker | None) -> None:
        outcome = Outcome(instance.name, job)
        try:
            if job is Job.START:
                address = await self._driver.start(self._pool, instance.name)
                outcome = Outcome(instance.name, job, address=address)
            elif job is Job.STOP:
                await self._driver.stop(self._pool, instance)
            elif worker and job is Job.DRAIN:
                await self._drain(worker, instance.since + self._drain_timeout)
            elif worker:
                await self._drains.undrain(worker)
        except (DrainError, DriverError, StoreError) as error:
            outcome = Outcome(instance.name, job, str(error))
        del self._running[instance.name]
        self.outcomes.append(outcome)
        self._on_outcome()

    async def _drain(self, worker: Worker, deadline: float) -> None:
        """A late drain is waited for, since a stop would cut what could not be moved."""
        warn_at = deadline + LATE_WARNING_PERIOD

        def warn_if_late(waiting_for: list[str]) -> None:
            nonlocal warn_at
            if (now := time.time()) >= warn_at:
                warn_at = now + LATE_WARNING_PERIOD
                late = f"The drain of {worker.id} is {now - deadline:.0f} s late"
                log.warning("%s: %s, and waits for %s", self._pool, late, "; ".join(waiting_for))

        await self._drains.drain(worker, warn_if_late, within=self._drain_timeout)
