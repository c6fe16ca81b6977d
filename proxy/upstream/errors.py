"""Reads a worker's error, in any engine's shape, and decides whose fault it is."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from typing import Any, Self

import msgspec

from controlplane.workers import Worker
from proxy.protocol.errors import ApiError
from proxy.upstream.addresses import hide_addresses
from proxy.upstream.faults import Cause, WorkerFault

# A schema error may quote the whole request.
MAX_MESSAGE_CHARACTERS = 2000
MAX_DECODED_BYTES = 256 * 1024  # Of a longer error, the start is passed on as text.
MAX_RETRY_AFTER = 3600.0

# Other 4xx statuses concern our key, our pace or the worker's routes, which no client can mend.
_CLIENT_STATUSES = frozenset({400, 404, 413, 415, 417, 422})
_BUSY_STATUSES = frozenset({429, 503})
_KEY_STATUSES = frozenset({401, 403})  # Their messages may quote our key.


class _Codes(msgspec.Struct):
    code: int | None = None
    status_code: int | None = None


@dataclass(frozen=True, slots=True)
class WorkerError:
    """What a worker said was wrong, before we have judged whose fault that is."""

    status: int
    message: str = ""
    code: str | None = None
    param: str | None = None
    retry_after: float | None = None

    @classmethod
    def from_body(cls, status: int | None, body: bytes, retry_after: bytes | None = None) -> Self:
        body = body[:MAX_DECODED_BYTES]
        try:
            error = cls.from_json(msgspec.json.decode(body), status)
        except (ValueError, RecursionError):
            error = cls(status or 500, body.decode(errors="replace"))
        return replace(error, retry_after=_seconds(retry_after)) if retry_after else error

    @classmethod
    def from_field(cls, error: msgspec.Raw) -> Self | None:
        """From the `error` inside a 200. None if it is empty, as it may be in a success."""
        codes = _Codes()
        with suppress(ValueError, RecursionError):  # What cannot be decoded is an error still.
            if len(error) <= MAX_DECODED_BYTES:
                value = msgspec.json.decode(error)
                return cls.from_json(value) if value else None
            codes = msgspec.json.decode(error, type=_Codes)
        start = bytes(memoryview(error)[:MAX_DECODED_BYTES])
        return cls.from_body(codes.code or codes.status_code, start)

    @classmethod
    def from_json(cls, error: Any, status: int | None = None) -> Self:
        """Inside a 200 there is no `status`, and the error's own code stands in for it."""
        if isinstance(error, dict) and error.get("error"):
            error = error["error"]
        if not isinstance(error, dict):
            return cls(status or 500, str(error))
        code, param = error.get("code", error.get("status_code")), error.get("param")
        return cls(
            status or (code if isinstance(code, int) else 500),
            str(error.get("message") or error.get("detail") or ""),
            _name(code),
            _name(param),
        )

    def classify(self, worker: Worker) -> ApiError | WorkerFault:
        """The client's mistake, which is passed on, or the worker's, which is retried."""
        # Cut once the addresses are gone, or half of one could be left.
        said = hide_addresses(self.message[: 2 * MAX_MESSAGE_CHARACTERS], worker)
        said = said[:MAX_MESSAGE_CHARACTERS].strip().encode(errors="replace").decode()
        if self.status not in _CLIENT_STATUSES:
            return self._fault(worker, said)
        # LightLLM says 417 for a bad request.
        status = 400 if self.status == 417 else self.status
        message = said or "The worker refused the request."
        refusal = ApiError(status, message, code=self.code, param=self.param)
        if status == 404 and worker.model:  # We chose the model's name, by the worker's record.
            return WorkerFault(worker, Cause.DISPUTED, "lacks its model or the route", refusal)
        return refusal

    def _fault(self, worker: Worker, said: str) -> WorkerFault:
        cause = Cause.BUSY if self.status in _BUSY_STATUSES else Cause.ERROR
        detail = f"reported an error with status {self.status}"
        if self.status in _KEY_STATUSES:
            detail, said = f"refused this proxy's --worker-api-key with status {self.status}", ""
        client_error = ApiError(
            self.status if cause is Cause.BUSY else 502,
            f"The {worker.title} {detail}" + (f": {said}" if said else "."),
            code=f"worker_{cause}",
            retry_after=self.retry_after or (1 if cause is Cause.BUSY else None),
        )
        return WorkerFault(worker, cause, detail, client_error)


def _name(value: object) -> str | None:
    return value if isinstance(value, str) and value.isascii() and len(value) <= 256 else None


def _seconds(retry_after: bytes) -> float | None:
    """The header has a number of seconds, or a date."""
    text = retry_after.decode("latin-1").strip()
    try:
        is_date = text[:1].isalpha()
        seconds = parsedate_to_datetime(text).timestamp() - time.time() if is_date else float(text)
    except (ValueError, OverflowError):
        return None
    return min(seconds, MAX_RETRY_AFTER) if seconds > 0 else None
