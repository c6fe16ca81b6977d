"""One client's connection: its deadlines, and the request that it has open.

A connection is idle, reads a head, reads a body, answers, and is idle again or closes. Until a head
has been admitted it has no claim on the replica, and counts against the waiting room alone. From
then on its request has an account, which `_release` closes whichever way the request ends.
"""

import asyncio
import logging
import math
import socket
import ssl
from collections.abc import Iterator
from enum import Enum, auto
from io import BytesIO
from time import monotonic
from typing import TYPE_CHECKING, cast

from proxy.budget import SEQUENCE_BYTES, Account
from proxy.http import limits, sockets
from proxy.http.cors import is_preflight
from proxy.http.parser import HttpRequest, RequestParser
from proxy.http.reply import Reply
from proxy.protocol.errors import ApiError, detach

if TYPE_CHECKING:
    from proxy.http.server import Server

log = logging.getLogger(__name__)

# A client that has closed and one that has only finished sending look alike, until we write to it.
# These are the pauses before each probe. A quick answer comes first, and a balancer takes two.
PROBE_PAUSES = (0.05, 0.05, 0.05, 0.35, 1.0, 3.0, 10.0, 30.0, 60.0)
# asyncio would cut a TLS client that is still reading 30 s after we close. Our sweep knows better.
TLS_SHUTDOWN_SECONDS = 24 * 3600.0


class Phase(Enum):
    IDLE = auto()
    HEAD = auto()
    BODY = auto()
    ANSWERING = auto()
    CLOSING = auto()


IDLE, HEAD, BODY, ANSWERING, CLOSING = Phase  # Python 3.11 is slow to find an enum's members.


class ClientConnection(asyncio.Protocol):
    _transport: asyncio.Transport
    _request: HttpRequest
    _account: Account

    def __init__(self, server: "Server", sock: socket.socket, tls: ssl.SSLContext | None) -> None:
        self._server = server
        self._timeout = server.limits.client_timeout
        self._parser: RequestParser | None = RequestParser(self)
        self._body_bytes = 0
        self._long_body: BytesIO | None = None  # It grows in place, and is never copied.
        self._reply: Reply | None = None
        self._task: asyncio.Task[None] | None = None
        self._opening: asyncio.Task[object] | None = server.loop.create_task(
            server.loop.connect_accepted_socket(
                lambda: self,
                sock,
                ssl=tls,
                ssl_shutdown_timeout=TLS_SHUTDOWN_SECONDS if tls else None,
            )
        )
        self._opening.add_done_callback(self._opened)
        self._tls = tls is not None
        self._unsent = 0  # At the last sweep.
        self._read_at = 0.0  # When the client was last seen to read, or had nothing to.
        self._half_closed = False
        self._in_waiting_room = False  # Whether that has been charged for an unfinished request.
        self._upload_bytes = 0  # Charged to the account for one, beside its body.
        self._counted = False  # Whether the open request counts against the limits.
        self.known = False  # Whether any request of this client's has.
        self.phase: Phase = IDLE
        self.since = monotonic()  # When it connected, or was last answered.
        self._deadline = self.since + self._timeout

    # The server's side

    @property
    def is_waiting(self) -> bool:
        """Whether closing it would cut no work."""
        if self._counted or not (self._reply is None or self._reply.ended):
            return False
        return not (self.known and (self._unsent or self._measure_unsent()))

    def sweep(self, now: float) -> None:
        if self._opening is not None:
            if now > self._deadline:
                self.abort()
        elif self._has_stopped_reading(now):
            self.abort()
        elif (reply := self._reply) is not None:
            reply.quiet_sweeps += 1
            if reply.quiet_sweeps > self._server.sweeps_per_ping:
                reply.ping()
            if self._half_closed:
                self._has_left()
        elif now > self._deadline and self.phase in (HEAD, BODY):
            self._refuse(ApiError(408, "The request arrived too slowly.", code="request_timeout"))
        elif now > self._deadline and self.phase is IDLE:
            self._close()
        elif now > self._deadline and not self._unsent:
            self.abort()

    def wind_down(self, deadline: float) -> None:
        """Close after the current answer, or at `deadline` if no request has come by then."""
        if self.phase is IDLE:
            self._deadline = min(self._deadline, deadline)

    def dismiss(self, error: ApiError) -> None:
        """Close now, and say why to a client that is waiting to hear something."""
        if self._opening or self.phase is CLOSING or self._transport.get_write_buffer_size():
            self.abort()
            return
        if self._reply is not None:
            self._reply.refuse(error)
        elif self.phase in (HEAD, BODY) or (self.phase is IDLE and not self.known):
            self._refuse(error)
        self._close()

    def abort(self) -> None:
        if self._opening is not None:
            self._opening.cancel()
        else:
            self._transport.abort()

    # asyncio's side

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._opening, self.since = None, monotonic()
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(limits.WRITE_BUFFER_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_parsing()
        if self._task is not None:
            self._task.cancel()
        self._release()
        self._server.forget(self)

    def eof_received(self) -> bool:
        """True keeps the connection open for our answer."""
        if self.phase is BODY:
            self._refuse(ApiError(400, "The request's body ends before its stated length."))
        if (reply := self._reply) is None or self._tls:
            return False
        reply.keep_alive = False
        self._half_closed = True
        self._probe_later(iter(PROBE_PAUSES))
        return True

    def pause_writing(self) -> None:
        if self._reply is not None:
            self._reply.congested = True

    def resume_writing(self) -> None:
        self._read_at = monotonic()
        if self._reply is not None:
            self._reply.drained()

    def data_received(self, data: bytes) -> None:
        if (parser := self._parser) is None:
            return
        try:
            parser.feed(data)
            if self.phase is HEAD or self.phase is BODY:
                self._charge_unfinished(parser)
        except ApiError as error:
            detach(error)
            self._refuse(error)

    # The parser's side

    def request_began(self) -> None:
        if self.phase is not IDLE:
            raise ApiError(400, "Pipelined requests are not supported.")
        self.phase = HEAD
        self._deadline = monotonic() + self._timeout

    def head_received(self, request: HttpRequest) -> None:
        server = self._server
        self._request, self._account, self.phase = request, Account(server.budget), BODY
        if server.admit(request):
            self._counted = True
            if not self.known:
                self.known, server.waiting_room.admitted_at = True, request.arrived
        expect = request.headers.get(b"expect")
        if expect and expect.lower() == b"100-continue" and not request.is_http_1_0:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def body_received(self, piece: bytes) -> None:
        self._body_bytes += len(piece)
        if self._body_bytes > (limit := self._server.body_limits[self._counted]):
            raise limits.too_large(limit)
        if self._counted:
            self._account.take_body(len(piece))
        request = self._request
        if not request.body:  # Most bodies come in one piece.
            request.body = piece
            return
        if self._long_body is None:
            self._long_body = BytesIO()
            self._long_body.write(request.body)
        self._long_body.write(piece)

    def request_received(self) -> None:
        assert self._parser is not None
        server, request = self._server, self._request
        if self._counted:
            size = SEQUENCE_BYTES + server.transport_costs.memory + self._parser.head_size
            self._account.admit(size - self._upload_bytes, 1)
            if self._in_waiting_room:
                self._leave_waiting_room()
        if self._long_body is not None:
            request.body, self._long_body = self._long_body.getvalue(), None
        del self._request  # Or an idle connection would keep the body alive.
        self.phase, self._deadline = ANSWERING, math.inf
        self._reply = Reply(
            self._transport,
            self._answered,
            self._account,
            server.date_header,
            server.app.error_shape(request),
            keep_alive=request.keep_alive and not server.leaving,
            chunked=not request.is_http_1_0,
            head_only=request.method == "HEAD",
            early_pings=server.limits.early_pings,
        )
        if cors := server.cors:
            self._reply.headers += cors.headers_for(request)
        self._task = server.loop.create_task(self._answer(request, self._reply))

    async def _answer(self, request: HttpRequest, reply: Reply) -> None:
        try:
            if (cors := self._server.cors) and is_preflight(request):
                cors.answer_preflight(request, reply)
            else:
                await self._server.app.handle(request, reply)
        except asyncio.CancelledError as cancellation:
            detach(cancellation)  # Only we cancel this task, and nobody awaits it.
        except Exception as error:
            log.exception("Answering %s %r failed", request.method, request.path)
            detach(error)
            reply.refuse(ApiError(500, "The proxy failed on this request."))
        finally:
            if not reply.ended:
                self.abort()

    def _answered(self) -> None:
        keep_alive = self._reply is not None and self._reply.keep_alive
        self._release()
        if keep_alive:
            # A client that was promised this connection may come back for a `close`.
            server, self.phase, self.since = self._server, IDLE, monotonic()
            idle = server.LAST_CALL_SECONDS if server.leaving else limits.KEEP_ALIVE_SECONDS
            self._deadline = self.since + idle
        else:
            self._close()

    def _close(self) -> None:
        self.phase, self._deadline = CLOSING, monotonic() + limits.LINGER_SECONDS
        self._transport.close()

    def _release(self) -> None:
        task, reply = self._task, self._reply
        if task is not None and task.cancelling():  # It holds its memory until it has unwound.
            account = self._account
            task.add_done_callback(lambda _: account.close())
        elif self.phase is ANSWERING or self.phase is BODY:
            self._account.close()
        if reply is not None:
            reply.close()
            if reply.shortage:
                self._server.note_shortage(reply.shortage)
        if self.phase is BODY:
            self._long_body = None
            del self._request
        if self._in_waiting_room:
            self._leave_waiting_room()
        self._server.requests -= self._counted
        self.phase, self._counted = CLOSING, False
        self._body_bytes = self._upload_bytes = 0
        self._reply = self._task = None

    def _charge_unfinished(self, parser: RequestParser) -> None:
        """A request that takes several reads is held meanwhile, and must keep coming."""
        server, size = self._server, parser.held_bytes
        if self.phase is BODY:
            pace = self._request.arrived + self._body_bytes / limits.MIN_UPLOAD_BYTES_PER_SECOND
            self._deadline = min(pace, monotonic()) + self._timeout
        if not self._counted:
            self._in_waiting_room = True
            server.waiting_room.charge(self, size + self._body_bytes)
        elif (more := size + server.transport_costs.memory - self._upload_bytes) > 0:
            self._leave_waiting_room()
            self._account.admit(more, 0)
            self._upload_bytes += more

    def _leave_waiting_room(self) -> None:
        self._in_waiting_room = False
        self._server.waiting_room.charge(self, 0)

    def _refuse(self, error: ApiError) -> None:
        """Parse no more, and say why unless an answer is under way."""
        request = self._request if self.phase is BODY else None  # Unknown until the head has come.
        self._stop_parsing()
        if self._reply is not None:
            self._reply.keep_alive = False
        elif self.phase is not CLOSING:
            server = self._server
            self._release()
            self._deadline = monotonic() + limits.LINGER_SECONDS
            server.app.refused(error, request)
            self._reply = Reply(
                self._transport,
                self._half_close,
                Account(server.budget),
                server.date_header + (server.cors.headers_for(request) if server.cors else b""),
                server.app.error_shape(request),
                keep_alive=False,
                head_only=request is not None and request.method == "HEAD",
            )
            self._reply.refuse(error)
            self._release()

    def _stop_parsing(self) -> None:
        if self._parser is not None:
            self._parser.close()
            self._parser = None

    def _half_close(self) -> None:
        if self._transport.can_write_eof() and not self._transport.is_closing():
            self._transport.write_eof()

    def _opened(self, opening: asyncio.Task[object]) -> None:
        """If a TLS handshake fails or is given up, asyncio tells the protocol nothing."""
        failed = opening.cancelled() or opening.exception()
        if failed and self._opening is not None:
            self.connection_lost(None)

    def _measure_unsent(self) -> int:
        """The kernel's buffer holds megabytes, so a slow reader shows there long before in ours."""
        unsent = self._transport.get_write_buffer_size()
        if unsent or (self._tls and self.phase is not ANSWERING):  # TLS hides a buffer of its own.
            unsent += sockets.unacknowledged_bytes(self._transport)
        return unsent

    def _has_stopped_reading(self, now: float) -> bool:
        unsent = self._measure_unsent()
        if not self._unsent or unsent < self._unsent:
            self._read_at = now
        self._unsent = unsent
        return now - self._read_at > self._timeout

    def _probe_later(self, pauses: Iterator[float]) -> None:
        def probe() -> None:
            if self._reply is not None and not self._has_left():
                self._reply.probe()
                self._probe_later(pauses)

        if (pause := next(pauses, None)) is not None:
            self._server.loop.call_later(pause, probe)

    def _has_left(self) -> bool:
        """For a client that has stopped sending. If it has left, so do we."""
        if not self._transport.is_closing() and sockets.was_reset(self._transport):
            self.abort()
        return self._transport.is_closing()
