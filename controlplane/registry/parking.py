"""What keeps a drained worker out of service when its agent restarts.

A worker's record goes with its lease, and the next one has a new id. So when an operator drains a
worker, its agent also writes a key without a lease, named for the worker's address. The next agent
there reads that key before it registers, and starts parked. An undrain removes the key.

Nothing expires such a key, so the leading monitor refreshes its time while a drained worker is at
the address, and deletes it once it is older than `KEPT_FOR`.
"""

import logging
import time
from collections.abc import Iterator

from controlplane.net.urls import authority
from controlplane.registry import records
from controlplane.registry.records import Malformed, ParkingRecord
from controlplane.registry.roster import Roster, address_of
from controlplane.store import Put, Store, keys
from controlplane.workers import State

log = logging.getLogger(__name__)

# Once its address has had no drained worker for this long, a key is deleted. That outlasts a repair
# over a long weekend.
KEPT_FOR = 7 * 24 * 3600.0
_RENEW_AFTER = 3600.0  # Every member is sent each write, and an hour is precise enough.


def key_for(url: str) -> str:
    return keys.PARKED + authority(*address_of(url))


def mark(state: State) -> Put:
    return Put(records.encode(ParkingRecord(state, time.time())))


async def read_state(store: Store, url: str) -> State | None:
    """The last order for this address, if one is kept."""
    entry = await store.get(key_for(url))
    try:
        return records.decode(entry.value, ParkingRecord).state if entry else None
    except Malformed as problem:
        log.warning("Skipping %s: %s", key_for(url), problem)
        return None


async def unpark(store: Store, url: str) -> bool:
    """Undrain an address that has no worker now. False if it was not parked.

    The key is not deleted, since an agent that is waiting for its engine must learn of this.
    """
    if await read_state(store, url) is not State.PARKED:
        return False
    await store.commit({key_for(url): mark(State.SERVING)})
    return True


def upkeep(roster: Roster) -> Iterator[tuple[str, bytes, Put | None]]:
    """Yield each key to renew or delete, with its present value and its next (None deletes)."""
    marks = {k: e.value for k, e in roster.store_copy.entries.items() if k.startswith(keys.PARKED)}
    drained = {key_for(w.url) for w in roster.workers.values() if w.state is not State.SERVING}
    for key, value in marks.items():
        try:
            parking = records.decode(value, ParkingRecord)
        except Malformed:
            continue  # It may be for a later version of ours.
        age = time.time() - parking.time
        if age > (_RENEW_AFTER if key in drained else KEPT_FOR):
            yield key, value, mark(parking.state) if key in drained else None
