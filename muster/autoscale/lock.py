"""The leased key that lets one autoscaler act on a pool, and tells the planner what is starting."""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial

from controlplane.registry import records
from controlplane.registry.records import Autoscaler, Malformed
from controlplane.registry.registration import LEASE_TTL, LEAVE_TIMEOUT
from controlplane.store import Put, Store, keys
from controlplane.store.recovery import Lease, keep_trying

log = logging.getLogger(__name__)

STANDBY_PERIOD = 1.0  # Small beside the lease that a standby may have to wait out.
_KEYS_PER_TRANSACTION = 64  # etcd takes 128.


class LockLost(Exception):
    """The key has expired, or another autoscaler has it."""


class PoolLock:
    def __init__(self, store: Store, holder: Autoscaler) -> None:
        self.holder = holder  # The next commit writes it.
        self.lease = Lease(store, LEASE_TTL)
        self._store = store
        self._key = f"{keys.AUTOSCALERS}{holder.role}/{holder.model}"

    async def acquire(self) -> None:
        known = None
        while rival := await keep_trying("take a pool's lock", self._claim):
            if rival != known:
                known, ours = rival, self.holder
                log.info("%s:%s: Standing by, since %s acts", ours.model, ours.role, rival)
            await asyncio.sleep(STANDBY_PERIOD)

    async def commit(self, writes: Mapping[str, Put | None]) -> int:
        """Write while the lock is ours, or raise `LockLost`. Returns the revision."""
        items, revision = list(writes.items()), 0
        for start in range(0, len(items) or 1, _KEYS_PER_TRANSACTION):
            batch = dict(items[start : start + _KEYS_PER_TRANSACTION])
            revision = await keep_trying("record a pool's state", partial(self._commit, batch))
        return revision

    async def check(self) -> bytes:
        """The key's value, or `LockLost`. A write that seemed to fail may have changed it."""
        entry = await self._store.get(self._key)
        if entry is None or entry.lease != self.lease.id:
            raise LockLost
        return entry.value

    async def release(self) -> None:
        """So that a standby need not wait for the lease to run out."""
        await self.lease.release(LEAVE_TIMEOUT)

    async def _commit(self, writes: Mapping[str, Put | None]) -> int:
        own = {self._key: Put(records.encode(self.holder), self.lease.id)}
        revision = None
        while revision is None:
            revision = await self._store.commit({**writes, **own}, {self._key: await self.check()})
        return revision

    async def _claim(self) -> str | None:
        """Who has the lock, or None once we do."""
        lease = await self.lease.acquire()
        claim = {self._key: Put(records.encode(self.holder), lease)}
        while (entry := await self._store.get(self._key)) is None:
            await self._store.commit(claim, {self._key: None})
        if entry.lease == lease:
            return None
        try:
            rival = records.decode(entry.value, Autoscaler)
        except Malformed:
            return "an autoscaler of another release"
        return f"the autoscaler {rival.id} on {rival.host}"
