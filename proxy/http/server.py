"""The listener, and the limits that all of its connections share."""

import asyncio
import logging
import math
import socket
import ssl
from collections.abc import Callable
from email.utils import formatdate
from time import monotonic
from typing import NoReturn, Protocol

from proxy import allocator
from proxy.budget import Budget
from proxy.http.client import ClientConnection
from proxy.http.cors import Cors, is_preflight
from proxy.http.limits import (
    MAX_FREE_BODY_BYTES,
    PLAIN,
    SWEEP_SECONDS,
    TLS,
    ClientLimits,
    too_large,
)
from proxy.http.parser import HttpRequest
from proxy.http.reply import Reply
from proxy.http.waiting_room import WaitingRoom
from proxy.protocol.errors import ApiError, NoRoom

log = logging.getLogger(__name__)

ACCEPTS_AT_ONCE = 64  # So that a flood of connections does not hold up tokens.
ACCEPT_PAUSE_SECONDS = 0.02  # While there is no space, newcomers wait in the kernel's backlog.
# A limit that was reached is logged this seldom, and shown in status for this long.
TROUBLE_SECONDS = 30.0

_SHUTTING_DOWN = "This proxy shut down before the answer was complete."


class App(Protocol):
    def admit(self, request: HttpRequest) -> bool:
        """Whether the request is work, and so counts against the limits.

        Raise `ApiError` to refuse it before its body is read.
        """

    def refused(self, error: ApiError, request: HttpRequest | None) -> None:
        """Learn of a request that never reached `handle`. It is None if its head has not come."""

    def error_shape(self, request: HttpRequest | None) -> Callable[[ApiError], bytes]:
        """What writes errors as the request's API does. It is None if its head has not come."""

    async def handle(self, request: HttpRequest, reply: Reply, /) -> None:
        """Answer. This is cancelled if the client leaves first."""


class Server:
    # A connection that is idle at shutdown may have a request on the wire.
    LAST_CALL_SECONDS = 1.0

    def __init__(
        self, app: App, limits: ClientLimits, budget: Budget, cors: Cors | None = None
    ) -> None:
        self.app = app
        self.cors = cors
        self.limits = limits
        self.budget = budget
        self.loop = asyncio.get_running_loop()
        self.connections: set[ClientConnection] = set()
        self.waiting_room = WaitingRoom(budget, self.connections)
        self.transport_costs = PLAIN
        self.requests = 0
        self.body_limits = {  # By whether the request counts.
            True: min(limits.max_body_bytes, budget.limit),
            False: min(limits.max_body_bytes, MAX_FREE_BODY_BYTES),
        }
        self.leaving = False  # Once set, every answer closes its connection.
        self.date_header = _date_header()
        self.sweeps_per_ping = limits.ping_interval / SWEEP_SECONDS or math.inf
        self._listener: socket.socket | None = None
        self._tls: ssl.SSLContext | None = None
        self._troubles: dict[str, float] = {}  # When each was logged. There are only a few.

    @property
    def troubles(self) -> list[str]:
        """Why requests have lately been turned away."""
        now = monotonic()
        return [trouble for trouble, at in self._troubles.items() if now - at < TROUBLE_SECONDS]

    async def serve(self, sock: socket.socket, tls: ssl.SSLContext | None = None) -> NoReturn:
        self._listener, self._tls = sock, tls
        self.transport_costs = TLS if tls else PLAIN
        sock.setblocking(False)
        self._listen()
        heap = allocator.Heap()
        try:
            while True:
                now, self.date_header = monotonic(), _date_header()
                self.budget.descriptors.measure(now)
                self.waiting_room.give_back(self.requests, self.transport_costs)
                heap.follow(self.budget.used)
                for connection in list(self.connections):
                    connection.sweep(now)
                await asyncio.sleep(SWEEP_SECONDS)
        finally:
            self._stop_listening()
            for connection in list(self.connections):
                connection.dismiss(ApiError(503, _SHUTTING_DOWN, code="shutting_down"))

    async def finish(self) -> None:
        """Stop listening, and return when the last client has had its answer."""
        self.leaving = True
        self._accept()
        self._stop_listening()
        for connection in self.connections:
            connection.wind_down(monotonic() + self.LAST_CALL_SECONDS)
        while self.connections:  # noqa: ASYNC110 (once in a process's life)
            await asyncio.sleep(0.05)

    # The connections' side

    def admit(self, request: HttpRequest) -> bool:
        """Count a request in, and say so, or raise. Probes, listings and preflights are free."""
        counted = not (self.cors and is_preflight(request)) and self.app.admit(request)
        length = int(request.headers.get(b"content-length", 0))
        if length > self.body_limits[counted]:
            raise too_large(self.body_limits[counted])
        if counted:
            if self.requests >= self.limits.max_requests:
                raise NoRoom(f"{self.limits.max_requests} requests")
            if self.budget.bodies + length > self.budget.limit:  # Before any of it is read.
                raise self.budget.refusal()
            self.requests += 1
        return counted

    def note_shortage(self, limit: str) -> None:
        self._note_trouble(f"it is refusing requests at its limit of {limit}")

    def forget(self, connection: ClientConnection) -> None:
        if connection in self.connections:
            self.connections.remove(connection)
            self.budget.descriptors.open -= 1

    # Accepting. This is ours and not asyncio's, which can neither pause nor count handshakes.

    def _listen(self) -> None:
        if self._listener is not None:
            self.loop.add_reader(self._listener, self._accept)

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self.loop.remove_reader(self._listener)
            self._listener.close()
            self._listener = None

    def _accept(self) -> None:
        if (listener := self._listener) is None:
            return
        descriptors = self.budget.descriptors
        if descriptors.tight:
            descriptors.close_idle()
        if not self.waiting_room.has_space(self.requests, self.transport_costs):
            self._make_space(listener)
            return
        for _ in range(ACCEPTS_AT_ONCE):
            try:
                sock, _ = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                self._note_trouble(f"it cannot accept connections: {error.strerror}")
                self._make_space(listener)
                return
            descriptors.open += 1
            self.connections.add(ClientConnection(self, sock, self._tls))
            if not self.waiting_room.has_space(self.requests, self.transport_costs):
                return

    def _make_space(self, listener: socket.socket) -> None:
        self.waiting_room.make_space(self.requests, self.transport_costs)
        self.loop.remove_reader(listener)
        self.loop.call_later(ACCEPT_PAUSE_SECONDS, self._listen)

    def _note_trouble(self, trouble: str) -> None:
        now = monotonic()
        if now - self._troubles.get(trouble, -math.inf) >= TROUBLE_SECONDS:
            self._troubles[trouble] = now
            log.warning("This proxy is overloaded: %s", trouble)


def _date_header() -> bytes:
    return b"date: %b\r\n" % formatdate(usegmt=True).encode()
