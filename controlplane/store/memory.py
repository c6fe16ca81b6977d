"""The built-in store: one process's memory, with etcd's leases, transactions and watches."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field

from controlplane.store.interface import (
    Changes,
    Entry,
    LeaseLost,
    Put,
    Store,
    StoreError,
    StoreFull,
)

# Stock workers write without logging in, so what they can make us hold is bounded. The limits
# leave room for over 10,000 workers.
MAX_BYTES = 64 * 2**20
MAX_LEASES = 100_000
MAX_TTL = 365 * 24 * 3600
_ENTRY_OVERHEAD = 300  # Bytes that Python needs for an entry, beyond its key and value.

# A watcher this many steps behind is cut off, and lists again.
MAX_BACKLOG = 10_000


@dataclass
class _Lease:
    ttl: int
    expiry: asyncio.TimerHandle
    keys: set[str] = field(default_factory=set)


class MemoryStore(Store):
    """No call but `watch` ever suspends, so a caller's several calls are one step."""

    def __init__(self) -> None:
        self._revision = 1
        self._entries: dict[str, Entry] = {}
        self._bytes = 0
        self._leases: dict[int, _Lease] = {}
        self._watchers: dict[asyncio.Queue[Changes], tuple[str, ...]] = {}

    async def get(self, key: str) -> Entry | None:
        return self._entries.get(key)

    async def read(self, prefixes: Sequence[str]) -> Changes:
        return Changes(self._revision, _under(tuple(prefixes), self._entries), complete=True)

    async def watch(
        self, prefixes: Sequence[str], heartbeat: float | None = None
    ) -> AsyncGenerator[Changes, None]:
        """With `heartbeat`, that many seconds without a change yield an empty step."""
        backlog: asyncio.Queue[Changes] = asyncio.Queue(MAX_BACKLOG)
        self._watchers[backlog] = tuple(prefixes)
        try:
            yield await self.read(prefixes)
            while backlog in self._watchers:
                try:
                    async with asyncio.timeout(heartbeat):
                        changes = await backlog.get()
                except TimeoutError:
                    changes = Changes(self._revision, {})
                yield changes
            raise StoreError("the watch fell too far behind")
        finally:
            self._watchers.pop(backlog, None)

    async def commit(
        self, writes: Mapping[str, Put | None], expect: Mapping[str, bytes | None] | None = None
    ) -> int | None:
        if self._bytes + self._growth(writes) > MAX_BYTES:
            raise StoreFull(f"the store is full: it holds {MAX_BYTES // 2**20} MiB")
        for key, value in (expect or {}).items():
            entry = self._entries.get(key)
            if value != (entry.value if entry else None):
                return None
        if any(put and put.lease and put.lease not in self._leases for put in writes.values()):
            raise LeaseLost("the lease is gone")
        self._write(writes)
        return self._revision

    async def check_writes(self, prefixes: Sequence[str]) -> None:
        await super().check_writes(prefixes)
        self._check_room_for_lease()

    async def grant(self, ttl: int) -> int:
        self._check_room_for_lease()
        lease = secrets.randbits(62) + 1  # Never one that a client kept from before a restart.
        self._leases[lease] = _Lease(ttl, self._expire_later(lease, ttl))
        return lease

    async def renew(self, lease: int, ttl: int | None = None) -> bool:
        """Unlike etcd's leases, ours can be given a new `ttl`, as stock workers expect."""
        if held := self._leases.get(lease):
            expiry = self._expire_later(lease, ttl or held.ttl)
            held.expiry.cancel()
            held.ttl, held.expiry = ttl or held.ttl, expiry
        return held is not None

    async def revoke(self, lease: int) -> None:
        self._end_lease(lease)

    async def close(self) -> None:
        for lease in self._leases.values():
            lease.expiry.cancel()

    def _check_room_for_lease(self) -> None:
        if len(self._leases) >= MAX_LEASES:
            raise StoreFull(f"the store is full: it holds {MAX_LEASES} leases")

    def _growth(self, writes: Mapping[str, Put | None]) -> int:
        return sum(_size(k, put) - _size(k, self._entries.get(k)) for k, put in writes.items())

    def _expire_later(self, lease: int, ttl: int) -> asyncio.TimerHandle:
        if not 0 < ttl <= MAX_TTL:
            raise StoreError(f"a time to live is from 1 to {MAX_TTL} seconds")
        return asyncio.get_running_loop().call_later(ttl, self._end_lease, lease)

    def _end_lease(self, lease: int) -> None:
        if held := self._leases.get(lease):
            held.expiry.cancel()
            self._write(dict.fromkeys(held.keys))
            del self._leases[lease]

    def _write(self, writes: Mapping[str, Put | None]) -> None:
        writes = {key: put for key, put in writes.items() if put or key in self._entries}
        if not writes:
            return
        self._bytes += self._growth(writes)
        self._revision += 1
        self._notify({key: self._replace(key, put) for key, put in writes.items()})

    def _replace(self, key: str, put: Put | None) -> Entry | None:
        old = self._entries.pop(key, None)
        if old and old.lease:
            self._leases[old.lease].keys.remove(key)
        if put is None:
            return None
        if put.lease:
            self._leases[put.lease].keys.add(key)
        self._entries[key] = Entry(put.value, put.lease, old.created if old else self._revision)
        return self._entries[key]

    def _notify(self, changed: dict[str, Entry | None]) -> None:
        for backlog, prefixes in list(self._watchers.items()):
            if backlog.full():
                del self._watchers[backlog]
            elif entries := _under(prefixes, changed):
                backlog.put_nowait(Changes(self._revision, entries))


def _under(
    prefixes: tuple[str, ...], entries: Mapping[str, Entry | None]
) -> dict[str, Entry | None]:
    return {key: entry for key, entry in entries.items() if key.startswith(prefixes)}


def _size(key: str, stored: Put | Entry | None) -> int:
    return _ENTRY_OVERHEAD + len(key) + len(stored.value) if stored else 0
