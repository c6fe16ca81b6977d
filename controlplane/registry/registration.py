"""Joining and leaving the registry: a worker's record, and a proxy's record of itself.

A member writes its key under a lease, watches it, and writes it again whenever it is lost or
altered. Only an eviction notice stops that. To leave, it swaps the key for a notice in one
transaction, so that readers can tell a departure from a lease that ran out. A worker without an
agent has no lease, and others write its keys for it.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Mapping
from typing import NoReturn

from msgspec.structs import replace

from controlplane.registry import parking, records
from controlplane.registry.records import Eviction, Malformed, Starting, StateRecord
from controlplane.store import Changes, Entry, Put, Store, StoreError, StoreFull, keys
from controlplane.store.recovery import Lease, Watch, keep_trying
from controlplane.tasks import alongside
from controlplane.workers import Replica, State, Worker

log = logging.getLogger(__name__)

LEASE_TTL = 10  # Outlasts an etcd election and a switch of members, with a failed renewal to spare.

# How long a notice of leaving or eviction stays, for readers whose watch was broken at the time.
NOTICE_TTL = 300

# A process that is leaving does not wait longer for the store. Its lease runs out by itself.
LEAVE_TIMEOUT = 3.0
# The same for the key of a worker that is starting. A store that is well answers far sooner.
RELEASE_TIMEOUT = 0.25


class _LeasedKey:
    """Keeps one key in the store under a lease, through every failure of the store."""

    def __init__(self, store: Store, key: str, value: bytes, ttl: int, barred_by: str) -> None:
        self.key = key
        self.value = value
        self.companions: dict[str, Put | None] = {}  # Written in the same step as the key.
        self.write_error: StoreError | None = None  # Of the latest attempt.
        self.watch = Watch(store, [key, keys.MANIFEST], self._note)
        self._store = store
        self._barred_by = barred_by
        self._lease = Lease(store, ttl)
        self._stored: Entry | None = None
        self._manifest: Entry | None = None  # The last that was seen.
        self._changed = asyncio.Event()
        # Writes reach the store in the order in which they were meant.
        self._write_lock = asyncio.Lock()
        self._wanted = False

    @property
    def present(self) -> bool:
        return self._wanted and self._stored is not None

    async def keep(self) -> Entry:
        """Write the key, and again whenever it is lost, until a notice bars it. Returns that."""
        self._wanted = True
        self._stored = None
        await keep_trying(f"write {self.key}", self._enter)
        async with alongside(self.watch.run(), self._lease.keep_alive()):
            while True:
                await self._changed.wait()
                self._changed.clear()
                if notice := await keep_trying(f"write {self.key} again", self._repair):
                    self._wanted = False
                    return notice

    def change(self, value: bytes) -> None:
        """Have `keep` write another value."""
        self.value = value
        self._changed.set()

    async def write(self) -> int | None:
        """Returns the revision, or None if the key is barred or no longer wanted."""
        return await self._put({}, expect={self._barred_by: None})

    async def end(self, notice_key: str, notice: bytes) -> None:
        """Swap the key for a notice that says why it went."""
        self._wanted = False
        try:
            async with asyncio.timeout(LEAVE_TIMEOUT), self._write_lock:
                await self._swap(notice_key, notice)
        except (StoreError, TimeoutError) as error:
            log.warning("Leaving %s to expire: %s", self.key, str(error) or "the store is silent")

    async def release(self) -> None:
        """Remove the key without a notice, or else leave it to expire."""
        self._wanted = False
        await self._lease.release(RELEASE_TIMEOUT)

    async def _swap(self, notice_key: str, notice: bytes) -> None:
        try:
            lease = await self._store.grant(NOTICE_TTL)
            await self._store.commit({self.key: None, notice_key: Put(notice, lease)})
        except StoreFull as error:
            log.warning("Deleting %s without a notice: %s", self.key, error)
            await self._store.commit({self.key: None})

    async def _enter(self) -> None:
        await self._put({self._barred_by: None, keys.LEFT + self.key: None}, expect={})

    async def _repair(self) -> Entry | None:
        while self._wanted and not self._intact() and await self.write() is None:
            if notice := await self._store.get(self._barred_by):
                return notice
        return None

    async def _put(self, also: Mapping[str, None], expect: Mapping[str, None]) -> int | None:
        async with self._write_lock:
            if not self._wanted:
                return None
            try:
                await self._restore_manifest()
                lease = await self._lease.acquire()
                writes = {self.key: Put(self.value, lease), **self.companions, **also}
                revision = await self._store.commit(writes, expect)
            except StoreError as error:
                self.write_error = error.with_traceback(None)
                raise
            self.write_error = None
            return revision

    async def _restore_manifest(self) -> None:
        """A proxy that starts after a wipe must learn that there are keys before it has workers."""
        if self._manifest:
            restored = {keys.MANIFEST: Put(self._manifest.value)}
            await self._store.commit(restored, expect={keys.MANIFEST: None})

    def _intact(self) -> bool:
        stored = self._stored
        return stored is not None and (stored.value, stored.lease) == (self.value, self._lease.id)

    def _note(self, changes: Changes) -> None:
        self._manifest = changes.entries.get(keys.MANIFEST) or self._manifest
        if changes.complete or self.key in changes.entries:
            self._stored = changes.entries.get(self.key)
            self._changed.set()


class Registration:
    """One worker's record."""

    def __init__(self, store: Store, worker: Worker, ttl: int = LEASE_TTL) -> None:
        self.worker = worker = records.fitted(worker)
        self._eviction_key = keys.EVICTED + worker.id
        self._record = _LeasedKey(
            store, keys.WORKERS + worker.id, records.encode_worker(worker), ttl, self._eviction_key
        )

    @property
    def registered(self) -> bool:
        """Whether the record was in the store when we last heard from it."""
        return self._record.present

    @property
    def stale_seconds(self) -> float:
        """How long it is since then, or 0 while the store answers."""
        return self._record.watch.stale_seconds

    @property
    def write_error(self) -> StoreError | None:
        """Why the record cannot be written, while that is being tried."""
        return self._record.write_error

    def keep_parked(self, lasting: bool) -> None:
        """From the next write on, tell later agents at this address whether to start parked."""
        mark = parking.mark(State.PARKED) if lasting else None
        self._record.companions = {parking.key_for(self.worker.url): mark}

    async def run(self) -> Eviction:
        """Stay registered until evicted. Running it again lifts the eviction."""
        notice = await self._record.keep()
        try:
            return records.decode(notice.value, Eviction)
        except Malformed:
            return self._eviction("no reason was given")

    def update(self, worker: Worker) -> None:
        """Rewrite the record of the same worker, as soon as the store allows. Its state stays."""
        state, within = self.worker.state, self.worker.drain_within
        self.worker = records.fitted(replace(worker, state=state, drain_within=within))
        self._record.change(records.encode_worker(self.worker))

    async def set_state(self, state: State, deadline: float | None = None) -> int:
        """Wait until the store has the new state, and return the revision from which it does.

        Returns 0 at once for a worker that is not registered, since no proxy routes to it. A
        drain's `deadline` is on the monotonic clock.
        """

        async def write() -> int | None:
            self.worker = replace(self.worker, state=state, drain_within=seconds_until(deadline))
            self._record.value = records.encode_worker(self.worker)
            return await self._record.write()

        return await keep_trying(f"mark {self.worker.id} {state}", write) or 0

    async def deregister(self) -> None:
        """Leave on purpose. Proxies let the worker finish what it has."""
        await self._record.end(keys.LEFT + self._record.key, records.LEAVE_NOTICE)

    async def withdraw(self, reason: str) -> None:
        """Report the engine dead. Proxies move its requests elsewhere."""
        await self._record.end(self._eviction_key, records.encode(self._eviction(reason)))

    def _eviction(self, reason: str) -> Eviction:
        record = self._record.value.decode()
        return Eviction(key=self._record.key, record=record, reason=reason, time=time.time())


async def announce(store: Store, replica: Replica, ttl: int = LEASE_TTL) -> NoReturn:
    """Keep a proxy in the registry until cancelled, and then take it out."""
    key = keys.REPLICAS + replica.id
    record = _LeasedKey(store, key, records.encode(replica), ttl, barred_by=keys.LEFT + key)
    try:
        while True:  # Only the proxy itself can say that it has left.
            await record.keep()
    finally:
        await record.end(keys.LEFT + key, records.LEAVE_NOTICE)


async def announce_starting(store: Store, starting: Starting, ttl: int = LEASE_TTL) -> NoReturn:
    """Tell the planner of a worker that is on its way, until cancelled."""
    key = keys.STARTING + secrets.token_hex(6)
    record = _LeasedKey(store, key, records.encode(starting), ttl, barred_by=keys.LEFT + key)
    try:
        while True:
            await record.keep()
    finally:
        await record.release()


def seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else round(max(0.0, deadline - time.monotonic()), 3)


async def register_agentless(store: Store, worker: Worker) -> None:
    """Add a worker that a flag or a file names. A monitor evicts and restores it from then on."""
    record = records.encode_worker(records.fitted(worker))
    await store.commit({keys.WORKERS + worker.id: Put(record)})


async def set_agentless_state(
    store: Store, worker_id: str, state: State, within: float | None = None
) -> int:
    """Drain, park or undrain a worker, and return the revision from which that holds.

    The state has a key of its own, since a stock record may be signed, or on its worker's lease.
    """
    revision = await store.commit(
        {keys.STATES + worker_id: Put(records.encode(StateRecord(state, within)))}
    )
    assert revision is not None  # Nothing was expected.
    return revision
