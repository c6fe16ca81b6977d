"""Housekeeping in the store: writing back what a wipe took, and deleting stale keys."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress

from controlplane.monitor.election import Election
from controlplane.registry import parking, records
from controlplane.registry.membership import GRACE
from controlplane.registry.records import Epoch, Malformed
from controlplane.registry.roster import Roster, address_of
from controlplane.store import Entry, Put, Store, StoreFull, keys
from controlplane.workers import Source

log = logging.getLogger(__name__)

# How long an evicted stock worker may take to recover. A static one is awaited for ever.
RECOVERY_LIMIT = 3600.0

_KEYS_PER_TRANSACTION = 20  # Of the longest records, this many fit in one etcd request.


async def restore_after_wipe(store: Store, roster: Roster) -> None:
    """Write back the unleased keys that a wipe took.

    Every monitor does this, since the one that leads after a wipe may remember nothing.
    """
    store_copy = roster.store_copy
    if keys.EPOCH not in store_copy.entries:
        await _create(store, {keys.EPOCH: Put(records.encode(Epoch(time.time())))})
    elif _is_old(store_copy.entries[keys.EPOCH]):
        store_copy.lost.clear()  # We slept through the wipe. Owners may have deleted these since.
    # Workers come before their states, which would otherwise be cleared as belonging to no one.
    lost = sorted(store_copy.lost.items(), key=lambda item: item[0].startswith(keys.STATES))
    for start in range(0, len(lost), _KEYS_PER_TRANSACTION):
        batch = dict(lost[start : start + _KEYS_PER_TRANSACTION])
        writes = {k: Put(e.value) for k, e in batch.items() if _is_wanted(roster, k, e)}
        if writes and not await _create(store, writes):
            return  # Another monitor is ahead. Its writes will wake us, with less left to do.
        for key in batch:
            store_copy.lost.pop(key, None)
    if lost:
        log.info("Wrote back what a wipe of the store took")


async def delete_stale_keys(election: Election, roster: Roster) -> None:
    entries = roster.store_copy.entries
    for key, value in {key: entries[key].value for key in _stale_keys(roster)}.items():
        await election.commit({key: None}, {key: value})
    for key, value, put in list(parking.upkeep(roster)):
        with suppress(StoreFull):  # Trying again would hold up the deletions above.
            await election.commit({key: put}, {key: value})


async def _create(store: Store, writes: dict[str, Put]) -> bool:
    return await store.commit(writes, expect=dict.fromkeys(writes)) is not None


def _is_old(epoch: Entry) -> bool:
    with suppress(Malformed):
        return time.time() - records.decode(epoch.value, Epoch).time > GRACE
    return False


def _is_wanted(roster: Roster, key: str, lost: Entry) -> bool:
    """Whether to restore a key: not if it is back, oversized, or its worker has a successor."""
    if key not in roster.store_copy.lost or len(lost.value) > records.MAX_RECORD_BYTES:
        return False
    if not key.startswith(keys.WORKERS):
        return True
    try:
        worker = records.decode_worker(key, lost.value)
    except Malformed:
        return True  # It may be for a stock proxy, or for a later version of ours.
    current = roster.worker_at(worker.url)
    return current is None or current.id == worker.id or current.source is not worker.source


def _stale_keys(roster: Roster) -> Iterator[str]:
    """Keys without a lease that no one else would ever delete."""
    for record in roster.records.values():
        if record.worker.source is Source.STOCK and roster.is_outdated(record):
            yield record.key
    for worker_id in _beyond_recovery(roster):
        yield keys.EVICTED + worker_id
    for worker_id in roster.states.keys() - roster.records.keys() - roster.evictions.keys():
        if keys.STATES + worker_id in roster.store_copy.entries:
            yield keys.STATES + worker_id


def _beyond_recovery(roster: Roster) -> Iterator[str]:
    """Evicted workers that have been gone too long, or whose address is now another's."""
    taken = set()
    for worker_id in sorted(roster.restorable, key=lambda id_: -roster.evictions[id_].time):
        worker = roster.restorable[worker_id]
        overdue = time.time() - roster.evictions[worker_id].time > RECOVERY_LIMIT
        address = address_of(worker.url)
        replaced = address in taken or roster.worker_at(worker.url)
        if replaced or (overdue and worker.source is not Source.STATIC):
            yield worker_id
        taken.add(address)
