"""One request to a worker and its response, and the progress that responses show."""

import asyncio
import math
from collections.abc import Callable
from io import BytesIO
from time import monotonic
from typing import Protocol, Self

from controlplane.workers import Worker
from proxy.budget import SMALL_BUFFER_BYTES, Account
from proxy.protocol.errors import ApiError, NoRoom, detach
from proxy.upstream.errors import WorkerError
from proxy.upstream.faults import Cause, WorkerFault

# A response that is not streamed is held whole. Large batches of embeddings come closest.
MAX_RESPONSE_BYTES = 256 * 1024 * 1024


class Progress:
    """When a worker last made progress on a real request.

    Progress is output on a stream, or a whole answer with the status 200.

    Headers, comments, errors and health checks are not: an engine's HTTP server goes on sending
    those after the engine behind it has hung.
    """

    __slots__ = ("awaited_since", "made", "made_at")

    def __init__(self) -> None:
        self.made = False  # Since the last sweep. Setting it is all that a token costs.
        self.made_at = -math.inf  # As this replica saw it, or any of its peers.
        self.awaited_since = math.inf  # Since when some request has been waiting for the worker.

    def stalled_for(self, now: float) -> float:
        """For how long the worker has had work to do, and has shown none."""
        return 0.0 if self.made else max(0.0, now - max(self.made_at, self.awaited_since))

    def is_recent(self, now: float, within: float) -> bool:
        return self.made or now - self.made_at < within


class Wire(Protocol):
    """The connection under an exchange."""

    def hang_up(self, within: float) -> None: ...
    def pause_reading(self) -> None: ...
    def resume_reading(self) -> None: ...


class Exchange:
    """Whoever sent the request must `close` this, and may do so more than once."""

    # Most exchanges never change these, and two are made for every request.
    retry_after: bytes | None = None
    paused = False
    owner: object = None  # Whoever sent it, if it is a client's.
    deadline = math.inf
    charged = 0  # To the account, for what is kept of the response.
    on_overdue: Callable[[float], None] | None = None  # A stream's, once it has begun.
    _more: BytesIO | None = None  # All of a response that came in several pieces.

    def __init__(
        self, worker: Worker, wire: Wire | None, progress: Progress, account: Account | None
    ) -> None:
        """What is kept of the response is charged to `account`, until `discard`."""
        self.worker = worker
        self.progress = progress
        self.sent_at = monotonic()
        self.status = 0
        self.is_event_stream = False
        self.done = False
        # Makes the exception for a bad status. An engine's adapter may know better.
        self.classify: Callable[[WorkerError, Worker], Exception] = WorkerError.classify
        self._on_done: Callable[[], None] | None = None
        self._wire = wire
        self._reader: Callable[[bytes], None] | None = None
        self._body = b""
        self._account = account
        self._failure: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    @classmethod
    def answered(cls, worker: Worker, body: bytes, *, is_event_stream: bool) -> Self:
        """An exchange whose successful response is at hand already."""
        exchange = cls(worker, None, Progress(), None)
        exchange.status, exchange.is_event_stream, exchange.done = 200, is_event_stream, True
        exchange.receive(body)
        return exchange

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    async def wait(self) -> None:
        """Until the response has ended, for whatever reason."""
        if not self.done:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter

    def when_done(self, callback: Callable[[], None]) -> None:
        """Call back when the response has ended, unless it is closed first."""
        if self.done:
            callback()
        else:
            self._on_done = callback

    def result(self) -> bytes:
        """What was not streamed of the ended response. Raises unless that was a whole 200."""
        if self._failure is not None:
            raise self._failure
        body = self._body if self._more is None else self._more.getvalue()
        if self.status != 200:
            raise self.classify(
                WorkerError.from_body(self.status, body, self.retry_after), self.worker
            )
        return body

    def stream_to(self, reader: Callable[[bytes], None]) -> None:
        """If the response is an event stream, pass it to `reader` straight from the socket.

        No task wakes for this. An exception from `reader` fails the exchange.
        """
        self._reader = reader
        if (self._body or self._more) and self.is_event_stream:
            early = self._body if self._more is None else self._more.getvalue()
            self.discard()
            self.receive(early)

    def discard(self) -> None:
        """Let go of what has been kept of the response."""
        if self._account is not None:
            self._account.free(self.charged)
        self._body, self._more, self.charged = b"", None, 0

    def pause_reading(self) -> None:
        self.paused = True
        if self._wire is not None:
            self._wire.pause_reading()

    def resume_reading(self) -> None:
        self.paused = False
        if self._wire is not None:
            self._wire.resume_reading()

    def close(self, within: float = 0.0) -> None:
        """Want no more. Hanging up aborts the worker's request, unless it ends `within` seconds."""
        self._on_done = None
        if self._wire is not None:
            self._wire.hang_up(within)
        self.end()

    def fail(self, failure: Exception) -> None:
        """End with `failure`, whatever the worker has sent or will send."""
        if isinstance(failure, ApiError | WorkerFault):  # Anything else is a bug, to be logged.
            detach(failure)
        self._failure = self._failure or failure
        if self._wire is not None:
            self._wire.hang_up(0.0)
        self.end()

    def fault(self, cause: Cause, detail: str) -> None:
        self.fail(WorkerFault(self.worker, cause, detail))

    def time_out(self, cause: Cause, detail: str, since: float, now: float) -> None:
        """Give up on a request that has had nothing from its worker `since` then."""
        fault = WorkerFault(self.worker, cause, detail)
        fault.others_progress = self.progress.is_recent(now, (now - since) / 2)
        self.fail(fault)

    # The connection's side

    def enforce_deadline(self, now: float) -> None:
        if now <= self.deadline or self.paused:
            return
        if self.on_overdue is None:
            self.time_out(Cause.LATE, "did not start its answer in time", self.sent_at, now)
            return
        try:
            self.on_overdue(now)
        except Exception as failure:  # One sweep serves every request, so it must not end.
            self.fail(failure)

    def receive(self, data: bytes) -> None:
        try:
            if self._reader is not None and self.is_event_stream:
                self._reader(data)
            elif self._body or self._more or len(data) > SMALL_BUFFER_BYTES:
                self._keep(data)
            else:
                self._body = data
        except NoRoom as shortage:
            # Where several sequences share the request's account, no one worker has filled it.
            if shortage.final and self._account is not None and self._account.sequences <= 1:
                too_much = f"sent more than this proxy's limit of {shortage.limit} can hold"
                self.fault(Cause.ERROR, too_much)
            else:
                self.fail(shortage)
        except Exception as failure:
            self.fail(failure)

    def _keep(self, data: bytes) -> None:
        if self._more is None:
            self._more = BytesIO()  # It grows in place, and gives up its bytes without a copy.
            self._more.write(self._body)
        self._more.write(data)
        size = self._more.tell()
        if size > MAX_RESPONSE_BYTES:
            detail = f"sent a response of more than {MAX_RESPONSE_BYTES} bytes"
            raise WorkerFault(self.worker, Cause.ERROR, detail)
        if self._account is not None:
            self._account.hold(size - self.charged)
            self.charged = size

    def end(self) -> None:
        self.done = True
        on_done = self._on_done
        self._on_done = self._wire = self.owner = None
        if self._reader is not None:
            self._reader = self.on_overdue = None
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
        if on_done is not None:
            on_done()
