"""What the registry needs of a store: keys, leases, transactions and a watch."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import ClassVar, Self

import msgspec

_CHECK_BYTES = 1024  # Room for a worker's record.


class StoreError(Exception):
    """The store could not be reached, or refused. A write may or may not have happened."""

    reason: ClassVar[str] = "unavailable"  # The label in metrics.

    def __init__(self, *args: object, public: str | None = None) -> None:
        super().__init__(*args)
        self.public = public or str(self)  # The same without addresses, for clients to see.


class StoreRefusal(StoreError):
    """The store answered no, and will go on doing so until an operator steps in."""


class StoreFull(StoreRefusal):
    """There is no room for a key or a lease. Reads, renewals and deletions still work."""

    reason = "full"


class StoreDenied(StoreRefusal):
    """Our login or our secret does not allow this."""

    reason = "denied"


class LeaseLost(StoreError):
    """A write named a lease that has expired or was revoked."""


class Entry(msgspec.Struct, frozen=True):
    value: bytes
    lease: int  # 0 if the key stays until it is deleted.
    created: int  # The revision at which the key appeared.


class Changes(msgspec.Struct, frozen=True):
    """One step in the history of some keys."""

    revision: int
    entries: dict[str, Entry | None]  # None for a key that was deleted.
    complete: bool = False  # A listing: any key that it does not name is absent.


class Put(msgspec.Struct, frozen=True):
    value: bytes
    lease: int = 0


class Store(ABC):
    """Every call has a deadline, and every failure is a StoreError."""

    @abstractmethod
    async def read(self, prefixes: Sequence[str]) -> Changes:
        """List the keys under these prefixes, all as of one revision."""

    @abstractmethod
    def watch(self, prefixes: Sequence[str]) -> AsyncGenerator[Changes, None]:
        """A listing, then every change after it. It ends only by raising, and cannot be resumed."""

    @abstractmethod
    async def commit(
        self, writes: Mapping[str, Put | None], expect: Mapping[str, bytes | None] | None = None
    ) -> int | None:
        """Put and delete (None) keys in one step, and return the revision.

        Returns None, and writes nothing, unless each key in `expect` has that value, or is absent
        (None). Values are compared, not revisions, since those start again when a store is wiped.
        """

    @abstractmethod
    async def grant(self, ttl: int) -> int:
        """A lease, whose keys are deleted once it goes `ttl` seconds without being renewed."""

    @abstractmethod
    async def renew(self, lease: int) -> bool:
        """False if the lease is gone."""

    @abstractmethod
    async def revoke(self, lease: int) -> None:
        """End a lease now, if it still exists."""

    @abstractmethod
    async def close(self) -> None: ...

    async def get(self, key: str) -> Entry | None:
        return (await self.read([key])).entries.get(key)

    async def check_writes(self, prefixes: Sequence[str]) -> None:
        """Raise what a write under each prefix would raise, but change nothing.

        A store checks room and permission before it compares, and this comparison fails.
        """
        writes = {f"{prefix}write-check": Put(bytes(_CHECK_BYTES)) for prefix in prefixes}
        await self.commit(writes, expect=dict.fromkeys(writes, b"never stored"))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
