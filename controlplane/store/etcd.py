"""The store on etcd.

It sits on aetcd's generated stubs and not on its client, whose watch stays silent when the server
freezes, loses its quorum, rejects a token or restarts empty.
"""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import grpc
from aetcd import rpc

from controlplane.store.etcd_members import CALL_TIMEOUT, EtcdMember, EtcdMembers
from controlplane.store.interface import Changes, Entry, LeaseLost, Put, Store, StoreFull
from controlplane.store.settings import EtcdSettings

# Keys in each reply of a listing: about 250 KB of worker records.
PAGE_SIZE = 500

# Some releases of etcd ignore a request for progress while a watch lags.
_PROGRESS_TIMEOUT = 0.25
_ALL_WATCHES = -1  # The id on the answer to such a request.


class EtcdStore(Store):
    def __init__(self, settings: EtcdSettings) -> None:
        self._members = EtcdMembers(settings)

    async def read(self, prefixes: Sequence[str]) -> Changes:
        return await self._members.call(lambda member: _list(member, prefixes))

    async def watch(self, prefixes: Sequence[str]) -> AsyncGenerator[Changes, None]:
        member = self._members.current
        try:
            await member.log_in()
            # Watching starts before the listing, and not from its revision. A watch that starts
            # in the past can be compacted away, and catches up out of step with the others.
            with _WatchStream(member) as stream:
                await stream.start(prefixes)
                listing = await member.call(lambda member: _list(member, prefixes))
                yield listing
                while True:
                    events = await stream.next_events()
                    if events := [e for e in events if e.kv.mod_revision > listing.revision]:
                        yield _changes(events)
        except grpc.aio.AioRpcError as error:
            raise self._members.failed(member, error.details() or "") from None
        except _WatchEnded as error:
            raise self._members.failed(member, str(error)) from None

    async def commit(
        self, writes: Mapping[str, Put | None], expect: Mapping[str, bytes | None] | None = None
    ) -> int | None:
        request = rpc.TxnRequest(
            compare=[_comparison(key, value) for key, value in (expect or {}).items()],
            success=[_operation(key, put) for key, put in writes.items()],
        )
        try:
            reply = await self._members.call(lambda m: m.send(m.kv.Txn, request))
        except StoreFull:
            if not writes or any(writes.values()):
                raise
            return await self._members.call(lambda m: _delete_each(m, list(writes), expect or {}))
        return int(reply.header.revision) if reply.succeeded else None

    async def grant(self, ttl: int) -> int:
        request = rpc.LeaseGrantRequest(TTL=ttl)
        reply = await self._members.call(lambda m: m.send(m.leases.LeaseGrant, request))
        return int(reply.ID)

    async def renew(self, lease: int) -> bool:
        async def keep_alive(member: EtcdMember) -> bool:
            requests = [rpc.LeaseKeepAliveRequest(ID=lease)]
            replies = member.send(member.leases.LeaseKeepAlive, requests)
            # Renewing a lease that is gone succeeds, with no time to live.
            return any([reply.TTL > 0 async for reply in replies])

        return await self._members.call(keep_alive)

    async def revoke(self, lease: int) -> None:
        request = rpc.LeaseRevokeRequest(ID=lease)
        with suppress(LeaseLost):
            await self._members.call(lambda m: m.send(m.leases.LeaseRevoke, request))

    async def close(self) -> None:
        await self._members.close()


class _WatchEnded(Exception):
    pass


class _WatchStream:
    """One gRPC stream, with a watch for each prefix."""

    def __init__(self, member: EtcdMember) -> None:
        self._call = member.watches.Watch(metadata=member.metadata)
        # Cancelling a read would cancel the stream, so waits with a time limit are on this task.
        self._reading = asyncio.create_task(self._call.read())
        self._events: list[Any] = []

    def __enter__(self) -> "_WatchStream":
        return self

    def __exit__(self, *_: object) -> None:
        self._call.cancel()
        self._reading.cancel()
        # It may end with the call's error even so, which asyncio would log as overlooked.
        self._reading.add_done_callback(lambda read: read.cancelled() or read.exception())

    async def start(self, prefixes: Sequence[str]) -> None:
        try:
            async with asyncio.timeout(CALL_TIMEOUT):
                for prefix in prefixes:
                    create = rpc.WatchCreateRequest(key=prefix.encode(), range_end=_end(prefix))
                    await self._send(create_request=create)
                    while not (await self._receive()).created:
                        pass
        except TimeoutError:
            raise _WatchEnded("no answer") from None

    async def next_events(self) -> list[Any]:
        while not self._events:
            await self._receive()
        if any(event.type == event.DELETE for event in self._events):
            await self._catch_up()
        events, self._events = self._events, []
        return events

    async def _catch_up(self) -> None:
        """Receive whatever etcd has already sent, by making a round trip behind it.

        It reports a transaction once for each prefix that it touches, and what a deletion means
        can depend on the other part.
        """
        await self._send(progress_request={})
        with suppress(TimeoutError):
            async with asyncio.timeout(_PROGRESS_TIMEOUT):
                while (await self._receive()).watch_id != _ALL_WATCHES:
                    pass

    async def _send(self, **request: Any) -> None:
        with suppress(asyncio.InvalidStateError):  # The stream has failed, and a read says why.
            await self._call.write(rpc.WatchRequest(**request))

    async def _receive(self) -> Any:
        await asyncio.wait([self._reading])
        reply = self._reading.result()
        if reply is grpc.aio.EOF:
            raise _WatchEnded("the watch was closed")
        if reply.canceled:
            raise _WatchEnded(f"the watch was cancelled: {reply.cancel_reason}")
        self._reading = asyncio.create_task(self._call.read())
        self._events += reply.events
        return reply


async def _list(member: EtcdMember, prefixes: Sequence[str]) -> Changes:
    entries: dict[str, Entry | None] = {}
    revision = 0  # The latest for the first page, and then the same for all the others.
    for prefix in prefixes:
        request = rpc.RangeRequest(key=prefix.encode(), range_end=_end(prefix), limit=PAGE_SIZE)
        while True:
            request.revision = revision
            page = await member.send(member.kv.Range, request)
            revision = revision or page.header.revision
            entries |= {_key(pair): _entry(pair) for pair in page.kvs}
            if not page.more:
                break
            request.key = page.kvs[-1].key + b"\0"
    return Changes(revision, entries, complete=True)


async def _delete_each(
    member: EtcdMember, keys: Sequence[str], expect: Mapping[str, bytes | None]
) -> int | None:
    """When it is full, etcd 3.4.16 refuses even a transaction that only deletes.

    Comparing first is nearly as good there, since nobody can put a key meanwhile.
    """
    for key, value in expect.items():
        found = await member.send(member.kv.Range, rpc.RangeRequest(key=key.encode()))
        if value != (found.kvs[0].value if found.kvs else None):
            return None
    for key in keys:
        reply = await member.send(member.kv.DeleteRange, rpc.DeleteRangeRequest(key=key.encode()))
    return int(reply.header.revision)


def _changes(events: list[Any]) -> Changes:
    return Changes(
        revision=max(event.kv.mod_revision for event in events),
        entries={_key(e.kv): None if e.type == e.DELETE else _entry(e.kv) for e in events},
    )


def _key(pair: Any) -> str:
    return str(pair.key, "utf-8", "replace")


def _entry(pair: Any) -> Entry:
    return Entry(pair.value, pair.lease, pair.create_revision)


def _end(prefix: str) -> bytes:
    """The first key after all those with this prefix. UTF-8 has no byte 0xff to overflow."""
    start = prefix.encode()
    return start[:-1] + bytes([start[-1] + 1])


def _comparison(key: str, value: bytes | None) -> Any:
    if value is None:
        return rpc.Compare(key=key.encode(), target=rpc.Compare.CREATE, create_revision=0)
    return rpc.Compare(key=key.encode(), target=rpc.Compare.VALUE, value=value)


def _operation(key: str, put: Put | None) -> Any:
    if put is None:
        return rpc.RequestOp(request_delete_range=rpc.DeleteRangeRequest(key=key.encode()))
    request = rpc.PutRequest(key=key.encode(), value=put.value, lease=put.lease)
    return rpc.RequestOp(request_put=request)
