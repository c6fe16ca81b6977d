"""Choosing one leader among the monitors: whoever holds a leased key."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from typing import NoReturn

from controlplane.registry import records
from controlplane.registry.records import Leader
from controlplane.registry.registration import LEAVE_TIMEOUT
from controlplane.store import Put, Store, keys
from controlplane.store.recovery import Lease, Watch, keep_trying
from controlplane.tasks import Coro, alongside, race

log = logging.getLogger(__name__)


class Election:
    def __init__(self, store: Store, candidate: Leader, ttl: int) -> None:
        self.leading = False
        self._aside = False
        self._store = store
        self._own_record = records.encode(candidate)
        self._lease = Lease(store, ttl)
        self._changed = asyncio.Event()

    async def run(self, lead: Callable[[], Coro]) -> NoReturn:
        """Run `lead` for as long as we are the leader, each time that we are."""
        watch = Watch(self._store, [keys.LEADER], lambda _: self._changed.set())
        try:
            async with alongside(watch.run(), self._lease.keep_alive()):
                while True:
                    await self._until(won=True)
                    await self._serve_term(lead)
        finally:
            await self._resign()

    def stand_aside(self, aside: bool) -> None:
        """Give up the lead and stay out of elections, or take part in them again."""
        if aside != self._aside:
            self._aside = aside
            self._changed.set()

    async def commit(
        self, writes: Mapping[str, Put | None], expect: Mapping[str, bytes | None]
    ) -> bool:
        """A fenced transaction: it fails if another monitor leads, even without our knowing."""
        holder = self._own_record if self.leading else None
        return await self._store.commit(writes, {**expect, keys.LEADER: holder}) is not None

    async def _serve_term(self, lead: Callable[[], Coro]) -> None:
        log.info("This monitor leads")
        self.leading = True
        try:
            # Cut off from the store, a leader must stop by itself: it would go on draining
            # workers' KV events that its successor needs.
            await race(lead(), self._until(won=False), self._lease.lapsed())
        finally:
            self.leading = False
        log.warning("This monitor no longer leads")

    async def _until(self, *, won: bool) -> None:
        while True:
            self._changed.clear()
            if await keep_trying("stand for election", self._stand) == won:
                return
            await self._changed.wait()

    async def _stand(self) -> bool:
        if self._aside:
            await self._lease.release()
            return False
        lease = await self._lease.acquire()
        if holder := await self._store.get(keys.LEADER):
            return holder.value == self._own_record
        claim = {keys.LEADER: Put(self._own_record, lease)}
        return await self._store.commit(claim, {keys.LEADER: None}) is not None

    async def _resign(self) -> None:
        """Release our lease, so that the next leader need not wait for it to run out."""
        await self._lease.release(LEAVE_TIMEOUT)
