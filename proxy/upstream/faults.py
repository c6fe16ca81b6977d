"""The ways in which a worker fails a request. A client's own mistake is an `ApiError` instead."""

import os
import socket
import ssl
from enum import StrEnum

from controlplane.workers import Worker
from proxy.protocol.errors import ApiError


class Cause(StrEnum):
    UNREACHABLE = "unreachable"  # Nothing was delivered.
    STALE = "stale"  # A reused connection closed unanswered, as idle ones do.
    CUT = "cut"
    SILENT = "silent"  # Between tokens, or on everything that it was given.
    LATE = "late"  # With the first token.
    EVICTED = "evicted"
    BUSY = "busy"
    ERROR = "error"  # It answered, but not with what was asked for.
    DISPUTED = "disputed"  # It blames the client, and may well be wrong.
    PREEMPTED = "preempted"  # It is sound. The proxy took batch work back from it.
    MOVED = "moved"  # It is sound, but has to leave before the request would end.


OUR_DOING = frozenset({Cause.PREEMPTED, Cause.MOVED})
_STATUSES = {Cause.SILENT: 504, Cause.LATE: 504, Cause.BUSY: 503}


class WorkerFault(Exception):
    """`detail` completes "The worker ...". It is ours: a worker's words may quote a prompt."""

    def __init__(
        self, worker: Worker, cause: Cause, detail: str, client_error: ApiError | None = None
    ) -> None:
        super().__init__(f"{worker.title} {worker.id} {detail}")
        self.worker = worker
        self.role = worker.role  # For a worker of any role, the timeline puts its leg's here.
        self.cause = cause
        self.detail = detail
        self.worker_is_away = cause is Cause.UNREACHABLE  # As far as we can tell, it saw nothing.
        self.others_progress = False  # The worker has left only this request waiting.
        self._client_error = client_error

    @property
    def client_error(self) -> ApiError:
        """What the client is told if this fault is the last word. It names no address."""
        return self._client_error or ApiError(
            _STATUSES.get(self.cause, 502),
            f"The {self.worker.title} {self.detail}.",
            code=f"worker_{self.cause}",
        )


def in_words(error: BaseException) -> str:
    """What the kernel or TLS said of a connection, without the address that asyncio adds."""
    match error:
        case ssl.SSLCertVerificationError():
            return f"its certificate is not trusted ({error.verify_message.partition(',')[0]})"
        case ssl.SSLError():
            return f"TLS failed ({error.reason or 'no reason was given'})"
        case socket.gaierror() | UnicodeError():
            return "its host name does not resolve"
        case OSError(errno=int(number)):
            return os.strerror(number).lower()
        case TimeoutError():
            return "the connection timed out"
        case _:
            return "the connection failed"
