"""Which workers this monitor cannot reach through no fault of theirs, and its report of that.

A worker is cut off when our probe fails although proxies can use it, or although no proxy can be
reached either. A monitor that is cut off from some workers and answered by none is isolated, and
gives up the lead. It reports either trouble in the store, since `muster status` may not be able to
reach the monitor itself.
"""

import logging
from collections.abc import Callable, Sized
from itertools import islice
from typing import NoReturn

from controlplane.health.rules import Finding
from controlplane.registry import records
from controlplane.registry.records import Leader, MonitorTrouble
from controlplane.registry.roster import Roster
from controlplane.store import Put, Store, keys
from controlplane.store.recovery import Lease

log = logging.getLogger(__name__)

# Every member reads the key, so it stays small however many workers are out of reach.
MAX_NAMED = 3


class Reachability:
    """A monitor is isolated while no worker answers it, and it is cut off from some of them."""

    def __init__(self, workers: Sized, on_change: Callable[[], None]) -> None:
        self.isolated = False
        self.cut_off: dict[str, Finding] = {}  # With what our own probe found, by worker id.
        self._workers = workers
        self._on_change = on_change
        self._answering: set[str] = set()
        self._missed: set[str] = set()

    @property
    def trouble(self) -> str | None:
        """A clause for an operator. It names no worker, since `/health` needs no secret."""
        if not self.cut_off:
            return None
        example = f"its probe finds: {next(iter(self.cut_off.values()))}"
        if self.isolated:
            return f"it reaches no worker, and has stepped down ({example})"
        return f"it cannot reach {len(self.cut_off)} of {len(self._workers)} workers ({example})"

    def note(self, worker_id: str, own: Finding, *, our_fault: bool) -> None:
        answered = own.is_reply
        (self._answering if answered else self._missed).add(worker_id)
        (self._missed if answered else self._answering).discard(worker_id)
        self._settle(worker_id, own if our_fault and not answered else None)

    def forget(self, worker_id: str) -> None:
        self._answering.discard(worker_id)
        self._missed.discard(worker_id)
        self._settle(worker_id, None)

    def _settle(self, worker_id: str, cut_off_by: Finding | None) -> None:
        before = self.isolated, len(self.cut_off)
        if cut_off_by is None:
            self.cut_off.pop(worker_id, None)
        else:
            if worker_id not in self.cut_off:
                log.warning("Keeping %s, although from here %s", worker_id, cut_off_by)
            self.cut_off[worker_id] = cut_off_by
        # Once isolated, a newcomer that has yet to be probed is no reason to stand again.
        all_tried = self.isolated or len(self._missed) >= len(self._workers)
        isolated = bool(self.cut_off) and all_tried and not self._answering
        if isolated and not self.isolated:
            log.error("This monitor reaches no worker, and steps down. Check its network")
        elif self.isolated and not isolated:
            log.info("This monitor stands for election again")
        self.isolated = isolated
        if before != (self.isolated, len(self.cut_off)):
            self._on_change()


class TroubleReporter:
    """Keeps a key in the store that describes this monitor's trouble, for as long as it has any."""

    def __init__(self, store: Store, roster: Roster, monitor: Leader, ttl: int) -> None:
        self._store = store
        self._roster = roster
        self._url = monitor.url
        self._key = keys.MONITORS + monitor.id
        self._lease = Lease(store, ttl)

    async def run(self) -> NoReturn:
        await self._lease.keep_alive()

    async def post(self, reachability: Reachability) -> None:
        if (trouble := reachability.trouble) is None:
            await self._lease.release()
            return
        workers = list(islice(reachability.cut_off, MAX_NAMED))
        value = records.encode(MonitorTrouble(url=self._url, trouble=trouble, workers=workers))
        posted = self._roster.store_copy.entries.get(self._key)
        if posted is None or (posted.value, posted.lease) != (value, self._lease.id):
            await self._store.commit({self._key: Put(value, await self._lease.acquire())})
