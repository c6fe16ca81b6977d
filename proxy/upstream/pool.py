"""All of one replica's connections to one worker."""

import asyncio
import math
import socket
from time import monotonic
from urllib.parse import urlsplit

from controlplane.health.probes import OUR_FAULT
from controlplane.workers import Worker
from proxy.descriptors import Descriptors
from proxy.upstream.connection import Connection
from proxy.upstream.exchange import Exchange, Progress
from proxy.upstream.faults import Cause, WorkerFault, in_words

# Every engine closes an idle connection after 5 s. Ours go first, even when the sweep comes late.
IDLE_SECONDS = 4.0
# Enough for a full batch to finish and start again. Busy connections have no limit of their own.
MAX_IDLE_CONNECTIONS = 512

# A dial that finds us out of descriptors waits, since others' requests end meanwhile.
SHORTAGE_PAUSE_SECONDS = 0.05
SHORTAGE_SECONDS = 30.0


class ConnectionPool:
    def __init__(
        self,
        worker: Worker,
        *,
        api_key: str | None,
        connect_timeout: float,
        descriptors: Descriptors | None = None,
    ) -> None:
        url = urlsplit(worker.url)
        self.worker = worker
        self.progress = Progress()
        self.evicted = False  # Someone has declared the worker dead.
        self.refused_fields: set[str] = set()  # Those that this worker's release is too old for.
        self.tokenizes_from = 0.0  # After a failure, it is not asked to tokenize before then.
        self._host = worker.host
        self._tls = url.scheme == "https"
        self._port = url.port or (443 if self._tls else 80)
        self._connect_timeout = connect_timeout
        self.headers = b"host: %b\r\ncontent-type: application/json\r\n" % url.netloc.encode()
        if api_key:
            self.headers += b"authorization: Bearer %b\r\n" % api_key.encode()
        self._connections: set[Connection] = set()
        self._idle: dict[Connection, None] = {}  # A stack, so that a surplus grows old and goes.
        self._descriptors = descriptors or Descriptors()

    @property
    def open_connections(self) -> int:
        return len(self._connections)

    @property
    def exchanges(self) -> list[Exchange]:
        return [each.exchange for each in self._connections if each.exchange]

    @property
    def awaited(self) -> list[Exchange]:
        """What the worker owes us. One that we have paused waits for its client instead."""
        return [exchange for exchange in self.exchanges if not exchange.paused]

    async def connect(self) -> Connection:
        """A connection to `send` on, or else to `give_back`."""
        while self._idle:
            connection, _ = self._idle.popitem()
            if connection.is_open:
                connection.expires = math.inf
                return connection
        return await self._dial()

    def enforce_deadlines(self, now: float) -> None:
        for connection in list(self._connections):
            connection.enforce_deadline(now)
        progress = self.progress
        progress.awaited_since = min(progress.awaited_since, now) if self.awaited else math.inf

    def limit(self, deadline: float) -> None:
        """Bring every open exchange's deadline forward to `deadline`."""
        for connection in self._connections:
            if connection.exchange is not None:
                connection.exchange.deadline = min(connection.exchange.deadline, deadline)

    def evict(self) -> None:
        """Fail whatever is open, so that it can move."""
        for connection in list(self._connections):
            if connection.exchange is not None:
                connection.exchange.fault(Cause.EVICTED, "was evicted")
            connection.close()

    def keep(self, connection: Connection) -> None:
        if len(self._idle) >= MAX_IDLE_CONNECTIONS:
            connection.close()
            return
        connection.expires = monotonic() + IDLE_SECONDS
        self._idle[connection] = None

    def forget(self, connection: Connection) -> None:
        if connection in self._connections:
            self._connections.remove(connection)
            self._descriptors.open -= 1
        self._idle.pop(connection, None)

    def drop_idle(self) -> None:
        while self._idle:
            self._idle.popitem()[0].close()

    async def _dial(self) -> Connection:
        descriptors, give_up = self._descriptors, monotonic() + SHORTAGE_SECONDS
        while True:
            if descriptors.tight:
                descriptors.close_idle()
                await asyncio.sleep(0)  # They close at the loop's next turn.
            descriptors.open += 1
            try:
                return await self._open()
            except (OSError, UnicodeError) as error:  # A timeout is an OSError too.
                if getattr(error, "errno", None) not in OUR_FAULT:
                    detail = f"could not be reached: {in_words(error)}"
                    raise WorkerFault(self.worker, Cause.UNREACHABLE, detail) from None
            finally:
                descriptors.open -= 1
            if monotonic() > give_up:
                raise descriptors.refusal()
            descriptors.close_idle()
            await asyncio.sleep(SHORTAGE_PAUSE_SECONDS)

    async def _open(self) -> Connection:
        connection = Connection(self)
        async with asyncio.timeout(self._connect_timeout):
            await connection.dial(self._host, self._port, tls=self._tls)
        if self.evicted or not connection.is_open:
            connection.close()
            raise WorkerFault(self.worker, Cause.UNREACHABLE, "went away")
        _probe_when_quiet(connection.transport.get_extra_info("socket"))
        self._connections.add(connection)
        self._descriptors.open += 1
        return connection


def _probe_when_quiet(sock: socket.socket) -> None:
    """An answer that is not streamed has no deadline, so TCP must notice a host that is gone."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 15), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, option):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
