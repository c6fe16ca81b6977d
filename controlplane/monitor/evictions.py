"""The transactions that evict a worker, and that restore it.

An eviction swaps the worker's key for a notice, which holds the reason and the old record. Each
transaction also checks the leader's key, so a monitor that has lost the lead without knowing it
changes nothing. A full store has no room for the notice: the key is then deleted alone, and the
notice is written once there is room.
"""

import logging
import time
from dataclasses import dataclass, field

from controlplane.monitor.election import Election
from controlplane.registry import records
from controlplane.registry.records import Eviction
from controlplane.registry.registration import NOTICE_TTL
from controlplane.registry.roster import Roster, WorkerRecord
from controlplane.store import LeaseLost, Put, Store, StoreFull, keys
from controlplane.workers import Source

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evictor:
    store: Store
    election: Election
    roster: Roster
    # What a full store had no room for, by the key that was deleted. Nobody can join such a store,
    # so there is at most one entry for each worker that it held.
    _owed: dict[str, dict[str, Put]] = field(default_factory=dict, init=False)

    async def evict(self, worker_id: str, reason: str) -> bool:
        """Evict every record for the worker's address, or the next in rank would take over.

        Fails if any of them has changed unseen, as when its owner has just deleted it.
        """
        rivals = self.roster.records_at_address_of(worker_id)
        expect = {record.key: self._value(record.key) for record in rivals}
        deletions: dict[str, Put | None] = dict.fromkeys(expect)
        # Chosen before the first await, after which the roster may no longer know them.
        current = [record for record in rivals if not self.roster.is_outdated(record)]
        kept = {r.key: self._keys_to_keep(r, reason) for r in current if not _has_agent(r)}
        try:
            notices = {keys.EVICTED + r.worker.id: await self._notice(r, reason) for r in current}
            return await self.election.commit(deletions | notices, expect)
        except StoreFull:
            # Proxies probe a worker whose key has vanished, and so find it dead for themselves.
            if evicted := await self.election.commit(deletions, expect):
                log.warning(
                    "Deleted %s, since %s. The store has no room to say so", worker_id, reason
                )
                self._owed.update(kept)
            return evicted

    async def write_owed_notices(self) -> None:
        """Write the notices that a full store refused. Restoring a worker depends on them."""
        for key, kept in list(self._owed.items()):
            await self.store.commit(kept, expect={key: None})
            del self._owed[key]

    async def restore(self, worker_id: str) -> bool:
        """Put back an evicted key exactly as it was, since its worker writes it only once."""
        eviction, notice_key = self.roster.evictions[worker_id], keys.EVICTED + worker_id
        unchanged = {notice_key: self._value(notice_key)}
        if self._value(eviction.key) is None:
            writes = {notice_key: None, eviction.key: Put(eviction.record.encode(), eviction.lease)}
            try:
                return await self.election.commit(writes, unchanged | {eviction.key: None})
            except LeaseLost:
                pass  # Its heartbeat fails too, and then it registers by itself.
        return await self.election.commit({notice_key: None}, unchanged)

    async def _notice(self, record: WorkerRecord, reason: str) -> Put:
        # Without an agent this is the only copy of the record, so it must not go with a lease.
        lease = await self.store.grant(NOTICE_TTL) if _has_agent(record) else 0
        return Put(_eviction(record, reason), lease)

    def _keys_to_keep(self, record: WorkerRecord, reason: str) -> dict[str, Put]:
        """The record's eviction notice, and its drain state, which is cleared without one."""
        kept = {keys.EVICTED + record.worker.id: Put(_eviction(record, reason))}
        if state := self._value(keys.STATES + record.worker.id):
            kept[keys.STATES + record.worker.id] = Put(state)
        return kept

    def _value(self, key: str) -> bytes | None:
        entry = self.roster.store_copy.entries.get(key)
        return entry.value if entry else None


def _has_agent(record: WorkerRecord) -> bool:
    return record.worker.source is Source.AGENT


def _eviction(record: WorkerRecord, reason: str) -> bytes:
    eviction = Eviction(
        key=record.key,
        record=record.entry.value.decode(),
        lease=record.entry.lease,
        reason=reason,
        time=time.time(),
    )
    return records.encode(eviction)
