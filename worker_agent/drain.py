"""An agent's side of draining: the state that its worker should have, and getting it there.

`drain`, `wind_down` and `undrain` give an order, which changes `status` at once. While the worker
is registered, `keep` carries out the latest order and cancels any before it. For a drain it writes
the record as draining, waits until no proxy holds a request on the worker, and writes it as parked.
`status.waiting_for` says what is still awaited, and is empty when the order is done. An order for a
worker that is not registered is done at once, since no proxy routes to it.

A drain's deadline is kept here, on this host's clock. A later order can only bring it forward.
"""

import asyncio
import logging
import time
from contextlib import suppress
from math import inf
from typing import NoReturn

from controlplane.registry.drain import AWAITING_STORE, DrainStatus, until_idle
from controlplane.registry.registration import Registration
from controlplane.tasks import alongside
from controlplane.workers import State
from worker_agent.engine import OpenClusterView

log = logging.getLogger(__name__)

# Outlasts an etcd election. Without the store, no proxy can learn of a drain however long it takes.
STORE_PATIENCE = 10.0


class DrainController:
    """Outlives incarnations, so that an engine which restarts while parked comes back parked."""

    def __init__(self, open_cluster_view: OpenClusterView) -> None:
        self.status = DrainStatus(State.SERVING)
        self.deadline: float | None = None  # Of the drain that is under way, if it has one.
        self._open_cluster_view = open_cluster_view
        self._stay_parked: bool | None = None  # Whether an operator wants it parked, once we know.
        self._registered = False
        self._ordered = asyncio.Event()
        self._advanced = asyncio.Event()

    def drain(self, within: float | None = None) -> None:
        """Drain on an operator's order, which holds for later agents at this address too."""
        self._stay_parked = True
        self.wind_down(within)

    def wind_down(self, within: float | None = None) -> None:
        """Drain because this agent is leaving. That does not keep the next agent parked."""
        deadline = inf if within is None else time.monotonic() + within
        is_sooner = deadline < (self.deadline or inf) and self.status.state is not State.PARKED
        if is_sooner:
            self.deadline = deadline
        if is_sooner or self.status.state is State.SERVING:
            self._order(State.DRAINING)

    def undrain(self) -> None:
        self._stay_parked, self.deadline = False, None
        if self.status.state is not State.SERVING:
            self._order(State.SERVING)

    async def prepare_record(self, registration: Registration, kept: State | None) -> None:
        """Prepare a record that has yet to be written. `kept` is the order that the store has."""
        if kept is State.PARKED and self._stay_parked is None:
            log.warning("This worker was drained before, and stays parked until `muster undrain`")
            self.drain()
        elif kept is State.SERVING:
            self.undrain()
        await self._write(registration, self.status.state)

    async def settled(self, timeout: float | None) -> bool:
        """Wait until the last order is carried out, unless time runs out or the store is away."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self.status.waiting_for:
                    for_store = self.status.waiting_for == AWAITING_STORE
                    async with asyncio.timeout(STORE_PATIENCE if for_store else None):
                        await self._advanced.wait()
        return not self.status.waiting_for

    async def keep(self, registration: Registration) -> NoReturn:
        """Carry out orders on this incarnation's record, until cancelled."""
        self._registered = True
        try:
            while True:
                self._ordered.clear()
                async with alongside(self._apply_order(registration)):
                    await self._ordered.wait()
        finally:
            self._registered = False
            self._settle()

    def _order(self, state: State) -> None:
        self._advance(DrainStatus(state, AWAITING_STORE))
        self._ordered.set()
        if not self._registered:
            self._settle()

    async def _apply_order(self, registration: Registration) -> None:
        state = self.status.state
        if self.status.waiting_for or state is not registration.worker.state:
            revision = await self._write(registration, state)
            if state is State.DRAINING:
                async with self._open_cluster_view() as view:
                    await until_idle(view, registration.worker.id, revision, self._note_waiting)
                self._note_waiting(AWAITING_STORE)
                await self._write(registration, State.PARKED)
            if not self._ordered.is_set():
                self._settle()
                log.info("%s is %s", registration.worker.id, self.status.state)

    async def _write(self, registration: Registration, state: State) -> int:
        registration.keep_parked(bool(self._stay_parked))
        return await registration.set_state(
            state, self.deadline if state is State.DRAINING else None
        )

    def _note_waiting(self, waiting_for: list[str]) -> None:
        if not self._ordered.is_set():  # A newer order stands, and is about to cancel this one.
            self._advance(DrainStatus(State.DRAINING, waiting_for))

    def _settle(self) -> None:
        serving, self.deadline = self.status.state is State.SERVING, None
        self._advance(DrainStatus(State.SERVING if serving else State.PARKED))

    def _advance(self, status: DrainStatus) -> None:
        self.status = status
        self._advanced.set()  # Wakes everyone who waits now.
        self._advanced.clear()
