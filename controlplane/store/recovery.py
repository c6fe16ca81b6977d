"""Outlasting a store's failures: calls that are retried, and watches and leases that recover."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from typing import NoReturn, TypeVar

from controlplane.backoff import Backoff
from controlplane.store.interface import Changes, Store, StoreError

T = TypeVar("T")

log = logging.getLogger(__name__)

# The first pause only has to reach the next etcd member. The longest is well under any lease.
_PAUSES = (0.05, 1.0)


async def keep_trying(doing: str, attempt: Callable[[], Awaitable[T]]) -> T:
    """Retry until the store answers. Only the first failure is logged as a warning."""
    backoff, level = Backoff(*_PAUSES), logging.WARNING
    while True:
        try:
            return await attempt()
        except StoreError as error:
            log.log(level, "Still trying to %s: %s", doing, error)
        level = logging.DEBUG
        await asyncio.sleep(backoff.next_delay())


class Watch:
    """Follows some prefixes for ever. There is one way to recover: start over from a listing."""

    def __init__(
        self, store: Store, prefixes: Sequence[str], on_changes: Callable[[Changes], None]
    ) -> None:
        self.error: StoreError | None = None  # Why it is broken. None until it has been tried.
        self._store = store
        self._prefixes = prefixes
        self._on_changes = on_changes
        self._broken_since: float | None = time.monotonic()

    @property
    def healthy(self) -> bool:
        return self._broken_since is None

    @property
    def stale_seconds(self) -> float:
        return 0.0 if self._broken_since is None else time.monotonic() - self._broken_since

    async def run(self) -> NoReturn:
        backoff = Backoff(*_PAUSES)
        while True:
            try:
                await self._follow()
            except StoreError as error:
                if self.healthy:
                    self._broken_since = time.monotonic()
                level = logging.DEBUG if self.error else logging.WARNING
                log.log(level, "Cannot watch %s, and will keep trying: %s", self, error)
                self.error = error.with_traceback(None)
            await asyncio.sleep(backoff.next_delay())

    async def _follow(self) -> None:
        async with aclosing(self._store.watch(self._prefixes)) as steps:
            async for changes in steps:
                if self.error:
                    log.info("Watching %s again after %.1f s", self, self.stale_seconds)
                self._broken_since = self.error = None
                self._on_changes(changes)

    def __str__(self) -> str:
        return ", ".join(self._prefixes)


class Lease:
    """A lease that is replaced when it is lost, which is routine."""

    def __init__(self, store: Store, ttl: int) -> None:
        self.id = 0
        self._store = store
        self._ttl = ttl
        self._renewed = 0.0

    async def acquire(self) -> int:
        """The id of a lease that is alive now: the one we had, if possible."""
        if not await self._renew():
            asked = time.monotonic()
            self.id = await self._store.grant(self._ttl)
            self._renewed = asked
        return self.id

    async def release(self, timeout: float | None = None) -> None:
        """End the lease now. If the store does not hear of that in time, it runs out unrenewed."""
        lease, self.id = self.id, 0
        if lease:
            with suppress(StoreError, TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._store.revoke(lease)

    async def keep_alive(self) -> NoReturn:
        """Renews early enough to survive two failures. A loss shows as its keys being deleted."""
        while True:
            await asyncio.sleep(self._ttl / 3)
            await keep_trying("renew a lease", self._renew)

    async def lapsed(self) -> None:
        """Wait until the lease has gone unrenewed for so long that it may have expired."""
        while (remaining := self._renewed + self._ttl - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(remaining)

    async def _renew(self) -> bool:
        asked = time.monotonic()
        alive = self.id != 0 and await self._store.renew(self.id)
        if alive:
            self._renewed = asked
        return alive
