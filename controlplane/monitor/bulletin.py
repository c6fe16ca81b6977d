"""A monitor's trouble, posted in the store. `muster status` may not reach the monitor itself."""

from itertools import islice
from typing import NoReturn

from controlplane.monitor.reach import Reach
from controlplane.registry import keys, records
from controlplane.registry.records import Leader, MonitorTrouble
from controlplane.registry.roster import Roster
from controlplane.store import Put, Store
from controlplane.store.persistence import Lease

# Every member reads the key, so it stays small however many workers are out of reach.
MAX_NAMED = 3


class Bulletin:
    """The key exists only while there is trouble."""

    def __init__(self, store: Store, roster: Roster, monitor: Leader, ttl: int) -> None:
        self._store = store
        self._roster = roster
        self._url = monitor.url
        self._key = keys.MONITORS + monitor.id
        self._lease = Lease(store, ttl)

    async def run(self) -> NoReturn:
        await self._lease.keep_alive()

    async def post(self, reach: Reach) -> None:
        if (trouble := reach.trouble) is None:
            await self._lease.release()
            return
        workers = list(islice(reach.cut_off, MAX_NAMED))
        value = records.encode(MonitorTrouble(url=self._url, trouble=trouble, workers=workers))
        posted = self._roster.mirror.entries.get(self._key)
        if posted is None or (posted.value, posted.lease) != (value, self._lease.id):
            await self._store.commit({self._key: Put(value, await self._lease.acquire())})
