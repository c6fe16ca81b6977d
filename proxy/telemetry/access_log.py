"""One line of JSON for each request. A disk that is slow or full costs lines, and never requests.

A thread appends what has gathered, a few times a second, and opens the file anew each time. So the
file may be renamed or truncated at any moment, and several processes may share it.
"""

import asyncio
import logging
import os
import threading
from collections import deque
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic
from typing import NoReturn

import msgspec

from proxy.http.parser import HttpRequest
from proxy.request import CLIENT_LEFT
from proxy.telemetry.goodput import Verdict
from proxy.tenants.usage import Ending

log = logging.getLogger(__name__)

STANDARD_OUTPUT = Path("-")
WRITE_SECONDS = 0.1
MAX_WAITING_LINES = 32_768  # Some 20 MB, and several seconds of a replica at its fastest.
MAX_CLIENTS_TEXT = 128  # Of a path, a request's id, or an adapter that no worker lists.
LAST_WRITE_SECONDS = 2.0  # A disk that hangs holds up a shutdown for no longer.


class AccessLog:
    def __init__(self, path: Path, replica_id: str) -> None:
        self._path = path
        self._replica_id = replica_id
        self._lines: deque[bytes] = deque()
        self._stop = threading.Event()
        self._unqueued = self._unwritten = 0  # The loop counts the first, and the thread the other.
        self._is_failing = False
        self._is_torn = False  # Whether the last write ended in the middle of a line.

    @property
    def dropped(self) -> int:
        return self._unqueued + self._unwritten

    def note(self, http: HttpRequest | None, ending: Ending, verdict: Verdict | None) -> None:
        if len(self._lines) >= MAX_WAITING_LINES:
            self._unqueued += 1
        else:
            line = _line(self._replica_id, http, ending, verdict)
            self._lines.append(msgspec.json.encode(line) + b"\n")

    async def run(self) -> NoReturn:
        writer = threading.Thread(target=self._keep_writing, name="access log", daemon=True)
        writer.start()
        try:
            await asyncio.Future()
        finally:
            self._stop.set()
            writer.join(LAST_WRITE_SECONDS)
        raise AssertionError("nothing completes that future")

    def _keep_writing(self) -> None:
        while not self._stop.wait(WRITE_SECONDS):
            self._write()
        self._write()

    def _write(self) -> None:
        if not self._lines:
            return
        lines = b"".join([self._lines.popleft() for _ in range(len(self._lines))])
        rest = b"\n" + lines if self._is_torn else lines
        try:
            descriptor = open_log(self._path)
            try:
                while rest:
                    written = os.write(descriptor, rest)
                    self._is_torn, rest = not rest.endswith(b"\n", 0, written), rest[written:]
            finally:
                os.close(descriptor)
        except OSError as error:
            self._unwritten += rest.lstrip(b"\n").count(b"\n")
            if not self._is_failing:
                log.warning("The access log %s loses lines: %s", self._path, error.strerror)
        self._is_failing = bool(rest)


def open_log(path: Path) -> int:
    if path == STANDARD_OUTPUT:
        return os.dup(1)
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)


def _line(
    replica_id: str, http: HttpRequest | None, ending: Ending, verdict: Verdict | None
) -> dict[str, object]:
    first = ending.sequences[0] if ending.sequences else None
    timelines = [sequence.timeline for sequence in ending.sequences]
    request_id = http.headers.get(b"x-request-id", b"") if http else b""
    first_token = min((each.first_token for each in timelines if each.first_token), default=None)
    return {
        "time": datetime.now(UTC),
        "replica": replica_id,
        "request_id": request_id[:MAX_CLIENTS_TEXT].decode(errors="replace") or None,
        "method": http and http.method,
        "path": http and http.path[:MAX_CLIENTS_TEXT],
        "tenant": http and http.caller and http.caller.name,
        "model": first and first.request.model.name,
        "adapter": first and (first.routing.lora[:MAX_CLIENTS_TEXT] or None),
        "tier": first and first.routing.share.tier.name.lower(),
        "stream": first and first.request.stream,
        "status": ending.status,
        "outcome": verdict.outcome if verdict else _unjudged(ending.status),
        "error": ending.error and ending.error.code,
        "prefill_workers": sorted({t.prefill_worker.id for t in timelines if t.prefill_worker}),
        "decode_workers": sorted({t.decode_worker.id for t in timelines if t.decode_worker}),
        "prompt_tokens": ending.prompt_tokens,
        "cached_tokens": ending.cached_tokens,
        "output_tokens": ending.output_tokens,
        "queue_seconds": round(max((each.queued_seconds for each in timelines), default=0.0), 4),
        "ttft_seconds": http and first_token and round(first_token - http.arrived, 4),
        "seconds": http and round(monotonic() - http.arrived, 4),
        "retries": sum(each.retries for each in timelines),
        "resumes": sum(each.resumes for each in timelines),
    }


def _unjudged(status: int) -> str:
    if status == CLIENT_LEFT:
        return "abandoned"
    return "good" if status < 400 else "invalid" if status < 500 else "failed"
