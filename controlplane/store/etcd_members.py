"""Reaching etcd: a channel to each member, TLS, logging in, and moving on when a member fails."""

import random
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import grpc
from aetcd import rpc

from controlplane.net.causes import without_addresses
from controlplane.store.interface import LeaseLost, StoreDenied, StoreError, StoreFull, StoreRefusal
from controlplane.store.settings import EtcdSettings

T = TypeVar("T")

# Long enough for an election (1 s by default), short enough to try three members within a lease.
CALL_TIMEOUT = 2.5

_CHANNEL_OPTIONS = (
    # A frozen member closes nothing, so only pings reveal it. etcd hangs up on clients that ping
    # more often than every 5 s. Without `ping_timeout_ms` gRPC waits a minute for the answer.
    ("grpc.keepalive_time_ms", 6000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.http2.ping_timeout_ms", 3000),
    ("grpc.http2.max_pings_without_data", 0),
    # By default the pause between attempts grows to two minutes, which would outlast every lease.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    # The default of 4 MiB would let a few oversized values hide a whole page of good records.
    ("grpc.max_receive_message_length", 256 * 2**20),
)

# etcd has no one status code for a token that must be replaced.
_STALE_TOKEN = ("invalid auth token", "revision of auth store is old", "user name is empty")

# Every member would say the same, so these are not worth asking another.
_REFUSALS: dict[str, type[StoreError]] = {
    "database space exceeded": StoreFull,
    "permission denied": StoreDenied,
    "authentication failed": StoreDenied,
    "user name is empty": StoreDenied,
}


class EtcdMember:
    """One etcd server."""

    def __init__(self, url: str, settings: EtcdSettings) -> None:
        self.address = urlsplit(url).netloc
        self.host = urlsplit(url).hostname or ""
        self.channel = _open_channel(self.address, settings)
        self.kv = rpc.KVStub(self.channel)
        self.leases = rpc.LeaseStub(self.channel)
        self.watches = rpc.WatchStub(self.channel)
        self._settings = settings
        self._token: str | None = None

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        # Without `hasleader`, a member cut off from its quorum leaves our watch open and silent.
        needs_leader = ("hasleader", "true")
        return (needs_leader, ("token", self._token)) if self._token else (needs_leader,)

    def send(self, method: Any, request: Any) -> Any:
        return method(request, timeout=CALL_TIMEOUT, metadata=self.metadata)

    async def log_in(self) -> None:
        if not self._settings.user:
            return
        request = rpc.AuthenticateRequest(
            name=self._settings.user, password=self._settings.password
        )
        try:
            reply = await rpc.AuthStub(self.channel).Authenticate(request, timeout=CALL_TIMEOUT)
        except grpc.aio.AioRpcError as error:
            if not _says(error, "authentication is not enabled"):  # As after a wipe.
                raise
            self._token = ""
        else:
            self._token = reply.token

    async def call(self, request: Callable[["EtcdMember"], Awaitable[T]]) -> T:
        """Make a request, logging in first or again if that is needed."""
        if self._token is None:
            await self.log_in()
        try:
            return await request(self)
        except grpc.aio.AioRpcError as error:
            if not _says(error, *_STALE_TOKEN):
                raise
        await self.log_in()
        return await request(self)


class EtcdMembers:
    """Stays with one member for as long as it works."""

    def __init__(self, settings: EtcdSettings) -> None:
        self._members = [EtcdMember(url, settings) for url in settings.urls]
        random.shuffle(self._members)  # Spreads a large cluster's clients over the members.

    @property
    def current(self) -> EtcdMember:
        return self._members[0]

    async def call(self, request: Callable[[EtcdMember], Awaitable[T]]) -> T:
        """Make a request of each member in turn, until one answers it."""
        failures = []
        for member in list(self._members):
            try:
                return await member.call(request)
            except grpc.aio.AioRpcError as error:
                if _says(error, "requested lease not found"):
                    raise LeaseLost("the lease is gone") from None
                failures.append(self.failed(member, error.details() or ""))
            if isinstance(failures[-1], StoreRefusal):
                raise failures[-1]
        raise StoreError("; ".join(map(str, failures)), public=failures[-1].public)

    def failed(self, member: EtcdMember, reason: str) -> StoreError:
        """Describe a member's failure, and put it last in line if another may do better."""
        kind = next((kind for words, kind in _REFUSALS.items() if words in reason), StoreError)
        if kind is StoreError:
            self._members.remove(member)
            self._members.append(member)
        public = without_addresses(reason, [member.host])
        return kind(f"etcd at {member.address}: {reason}", public=f"etcd: {public}")

    async def close(self) -> None:
        for member in self._members:
            await member.channel.close()


def _open_channel(address: str, settings: EtcdSettings) -> grpc.aio.Channel:
    target = f"dns:///{address}"
    if not settings.tls:
        return grpc.aio.insecure_channel(target, _CHANNEL_OPTIONS)
    credentials = grpc.ssl_channel_credentials(
        _contents(settings.ca_cert), _contents(settings.key), _contents(settings.cert)
    )
    return grpc.aio.secure_channel(target, credentials, _CHANNEL_OPTIONS)


def _contents(path: Path | None) -> bytes | None:
    return path.read_bytes() if path else None


def _says(error: grpc.aio.AioRpcError, *phrases: str) -> bool:
    return any(phrase in (error.details() or "") for phrase in phrases)
