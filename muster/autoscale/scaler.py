"""One pool's loop: take its lock, and then look, decide, record and act, over and over.

Every decision is in the store before it is acted on, and that write fails once the lock is lost.
So an autoscaler that was replaced begins nothing more, and its successor finds all that it began.
A start or a stop that is already running is left to finish, since half of one is worse than either.

Before each look, the loop waits until its view of the cluster includes its own last write. It would
otherwise take a drain that it has just undone for someone else's. And it begins with a plan that
was asked for after it took the lock, since an older one may undo what its predecessor just did.
"""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from typing import NoReturn

import httpx
from msgspec.structs import replace

from controlplane.overview import gather
from controlplane.planning.plan import Advice, Plan
from controlplane.registry import parking, records
from controlplane.registry.drain import DRAIN_TIMEOUT, DrainClient
from controlplane.registry.membership import Membership
from controlplane.registry.records import Autoscaler, Malformed, ParkingRecord
from controlplane.store import Put, Store, StoreError
from controlplane.store.recovery import keep_trying
from controlplane.tasks import ChangeSignal, alongside, race
from controlplane.workers import State
from muster.autoscale import phases
from muster.autoscale.drivers.driver import Driver, DriverError
from muster.autoscale.jobs import Jobs
from muster.autoscale.ledger import Instance, Ledger, Phase, changes, decode_ledger, read_ledger
from muster.autoscale.lock import LockLost, PoolLock
from muster.autoscale.phases import START_TIMEOUT, Books, Job, Situation
from muster.autoscale.pools import Pool, Scope
from muster.autoscale.sizing import Decision, decide

log = logging.getLogger(__name__)

PERIOD = 1.0  # Small beside any start-up, and beside the planner's own delay.
_SPACING = 0.05  # Jobs that end together share one step.


@dataclass(frozen=True)
class Settings:
    scope: Scope
    dry_run: bool = False
    start_timeout: float = START_TIMEOUT
    drain_timeout: float = DRAIN_TIMEOUT


@dataclass
class Cluster:
    """What the pools' loops share."""

    store: Store
    membership: Membership
    client: httpx.AsyncClient
    drains: DrainClient
    plan: Plan | None = None  # None while none can be had.
    plan_asked_at: float = -inf  # When the fetch that gave `plan` began, by the monotonic clock.
    plan_wanted: asyncio.Event = field(default_factory=asyncio.Event)
    plan_fetched: asyncio.Condition = field(default_factory=asyncio.Condition)
    changed: ChangeSignal = field(default_factory=ChangeSignal)

    async def renew_plan(self) -> None:
        """Wait until a fetch that began after this call has ended, with a plan or without."""
        since = time.monotonic()
        self.plan_wanted.set()
        async with self.plan_fetched:
            await self.plan_fetched.wait_for(lambda: self.plan_asked_at >= since)


class PoolScaler:
    def __init__(self, pool: Pool, settings: Settings, cluster: Cluster, driver: Driver) -> None:
        self._pool, self._settings, self._cluster, self._driver = pool, settings, cluster, driver
        holder = Autoscaler(
            id=secrets.token_hex(6), host=socket.gethostname(), model=pool.model, role=pool.role
        )
        self._lock = PoolLock(cluster.store, holder)
        self._ledger = Ledger()
        self._stored: Ledger | None = None
        self._written = 0  # The revision of our last write.
        self._acting_since: float | None = None
        self._jobs = Jobs(
            pool, driver, cluster.drains, settings.drain_timeout, cluster.changed.notify
        )
        self._said: object = None

    async def run(self) -> NoReturn:
        if self._settings.dry_run:
            await self._repeat(self._rehearse)
        try:
            async with self._jobs.tasks, alongside(self._lock.lease.keep_alive()):
                while True:
                    await self._lock.acquire()
                    with suppress(LockLost):
                        await race(self._act(), self._lock.lease.lapsed())
                    self._log(
                        logging.WARNING, "This autoscaler has lost its lock, and stops acting"
                    )
                    self._jobs.cancel_all_but({})
        finally:
            await self._lock.release()
        raise AssertionError("unreachable")

    async def _act(self) -> NoReturn:
        self._written = await self._lock.commit({})
        await keep_trying("check a pool's lock", self._catch_up)
        await self._cluster.renew_plan()
        self._stored = await keep_trying("read a pool's state", self._read)
        self._ledger, self._acting_since = self._recovered(), None
        least, most = self._settings.scope.bounds(self._pool)
        self._log(logging.INFO, f"Keeping from {least} to {most} workers")
        await self._repeat(self._step)

    async def _read(self) -> Ledger | None:
        return await read_ledger(self._cluster.store, self._pool)

    def _recovered(self) -> Ledger:
        """The stored ledger, with whatever a wipe took that no monitor has written back yet."""
        store_copy, stored = self._cluster.membership.roster.store_copy, self._stored
        known = decode_ledger(self._pool, store_copy.with_lost())
        if known and stored:
            return Ledger(known.instances | stored.instances, stored.history)
        return stored or known or self._ledger

    async def _catch_up(self) -> None:
        while self._cluster.membership.revision < self._written:
            await asyncio.sleep(_SPACING)
            await self._lock.check()  # A wiped store counts from 1 again.

    async def _repeat(self, step: Callable[[], Awaitable[None]]) -> NoReturn:
        async def attempt() -> None:
            try:
                await step()
            except (DriverError, StoreError) as error:
                self._say_once([(logging.WARNING, f"Doing nothing for now: {error}")])

        await self._cluster.changed.run_on_change(attempt, spacing=_SPACING, period=PERIOD)

    async def _rehearse(self) -> None:
        self._ledger = await self._read() or Ledger()
        seen = await self._look()
        decision = decide(self._ledger, seen)
        lines = [text for _, text in decision.notes]
        if decision.starts:
            lines.append(_starting(decision))
        lines = lines or [f"Nothing to do: {decision.obstacle or decision.reason}"]
        # The figures in a reason change all the time, and what would be done does not.
        doing = {name: instance.phase for name, instance in decision.ledger.instances.items()}
        summary = (decision.starts, doing, decision.obstacle, seen.advice is None)
        self._say_once([(logging.INFO, f"(dry run) {line}") for line in lines], summary)

    async def _step(self) -> None:
        await self._lock.check()
        books = Books(self._ledger, time.time())
        while self._jobs.outcomes:
            phases.record(books, self._jobs.outcomes.pop(0))
        await self._record(books.ledger, books.notes)
        await self._catch_up()

        seen = await self._look()
        if self._jobs.outcomes:  # They came meanwhile, and have asked for another step.
            return
        decision = decide(self._ledger, seen)
        await self._record(decision.ledger, decision.notes)
        self._say_once([(logging.WARNING, decision.obstacle)] if decision.obstacle else [])
        self._jobs.cancel_all_but(decision.jobs)
        for name, job in decision.jobs.items():
            instance = self._ledger.instances[name]
            worker = seen.workers.get(instance.worker_id)
            self._jobs.begin(job, instance, worker and seen.survey.reachable(worker))
        if decision.starts:
            await self._order_starts(decision, len(phases.strangers(self._ledger, seen)))

    async def _look(self) -> Situation:
        cluster, roster = self._cluster, self._cluster.membership.roster
        if error := cluster.membership.watch_error:
            raise error.with_traceback(None)
        workers = {w.id: w for w in self._pool.with_one_name(roster.workers.values())}
        busy = self._jobs.busy()
        survey = await self._driver.survey(self._pool, workers.values(), self._ledger.instances)
        advice, bounds = self._advice(), self._settings.scope.bounds(self._pool)
        serving = sum(self._pool.has(w) and w.state is State.SERVING for w in workers.values())
        may_drain = advice and serving > max(min(advice.desired, bounds.most), bounds.least)
        rows = (await gather(cluster.client, roster)).workers if may_drain else []
        now = time.time()
        self._acting_since = self._acting_since or now
        return Situation(
            pool=self._pool,
            bounds=bounds,
            now=now,
            acting_since=self._acting_since,
            advice=advice,
            workers=workers,
            survey=survey,
            parked_urls={i.url for i in self._ledger.instances.values() if self._is_parked(i.url)},
            loads={row.id: row for row in rows},
            busy=busy,
            start_timeout=self._settings.start_timeout,
        )

    def _advice(self) -> Advice | None:
        plan = self._cluster.plan
        return plan.models.get(self._pool.model, {}).get(self._pool.role) if plan else None

    def _is_parked(self, url: str) -> bool:
        entries = self._cluster.membership.roster.store_copy.entries
        entry = entries.get(parking.key_for(url)) if url else None
        try:
            return bool(entry and records.decode(entry.value, ParkingRecord).state is State.PARKED)
        except Malformed:
            return True  # Someone has a claim on the address.

    async def _record(self, ledger: Ledger, notes: list[tuple[int, str]]) -> None:
        """Make this the ledger, here and in the store."""
        writes = changes(self._pool, self._stored, ledger) | self._marks_to_clear(ledger)
        holder = replace(
            self._lock.holder,
            starting=len(ledger.in_phase(Phase.STARTING)),
            startup_seconds=list(ledger.history.startup_seconds),
        )
        if writes or holder != self._lock.holder:
            self._lock.holder = holder
            self._written = await self._lock.commit(writes)
        self._ledger = self._stored = ledger
        for level, text in notes:
            self._log(level, text)

    def _marks_to_clear(self, ledger: Ledger) -> dict[str, Put | None]:
        """A drain's mark would park the next worker at the address.

        It goes before the stop, since the next worker may come at once, and again afterwards,
        since an agent writes it anew along with its record.
        """
        before = {i.name: i for i in self._ledger.in_phase(Phase.STOPPING)}
        after = {i.name: i for i in ledger.in_phase(Phase.STOPPING)}
        marks: dict[str, Put | None] = {}
        for name in before.keys() ^ after.keys():
            instance = after.get(name) or before[name]
            if instance.url:
                worker = self._cluster.membership.roster.worker_at(instance.url)
                if worker is None or (name in after and worker.id == instance.worker_id):
                    marks[parking.key_for(instance.url)] = None
        return marks

    async def _order_starts(self, decision: Decision, strangers: int) -> None:
        books = Books(self._ledger, time.time())
        names = []
        try:
            names = await self._driver.reserve(self._pool, decision.starts, self._ledger.instances)
            books.note(_starting(decision))
        except DriverError as error:
            books.start_failed(f"Cannot start workers: {error}")
        for name in names:
            books.put(
                Instance(name=name, phase=Phase.STARTING, since=books.now, strangers=strangers)
            )
        await self._record(books.ledger, books.notes)
        for name in names:
            self._jobs.begin(Job.START, self._ledger.instances[name])

    def _say_once(self, lines: list[tuple[int, str]], summary: object = None) -> None:
        if (summary or lines) != self._said:
            self._said = summary or lines
            for level, text in lines:
                self._log(level, text)

    def _log(self, level: int, text: str) -> None:
        log.log(level, "%s: %s", self._pool, text)


def _starting(decision: Decision) -> str:
    return f"Starting {decision.starts} worker{'s' * (decision.starts > 1)}: {decision.reason}"
