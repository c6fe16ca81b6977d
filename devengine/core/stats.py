"""What a worker has seen and done, for tests to check."""

import asyncio
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import msgspec

# Enough to follow one request's retries, and little enough for 1,000 workers in a process.
REQUESTS_KEPT = 16
LARGEST_BODY_KEPT = 32 * 1024


@dataclass(slots=True)
class Stats:
    received: int = 0
    open: int = 0
    finished: int = 0
    aborted: int = 0
    abort_calls: int = 0
    misused: int = 0
    expired: int = 0
    tokens_computed: int = 0
    tokens_cached: int = 0
    tokens_received: int = 0
    bytes_received: int = 0
    tokens_generated: int = 0
    prefills: int = 0
    preemptions: int = 0
    steps: int = 0
    late_seconds: float = 0

    def count_step(self, *, late: float) -> None:
        self.steps += 1
        self.late_seconds += max(0, late)

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Counts one inference request, for as long as the block runs."""
        self.received += 1
        self.open += 1
        try:
            yield
        except asyncio.CancelledError:
            self.aborted += 1
            raise
        finally:
            self.open -= 1
            self.finished = self.received - self.open - self.aborted

    def report(self) -> dict[str, float]:
        return asdict(self)


class RequestLog:
    """The last few requests, oldest first."""

    def __init__(self) -> None:
        self._entries: deque[tuple[str, Mapping[str, str], int, bytes]] = deque(
            maxlen=REQUESTS_KEPT
        )

    def add(self, path: str, headers: Mapping[str, str], body: bytes) -> None:
        kept = body if len(body) <= LARGEST_BODY_KEPT else b""
        self._entries.append((path, headers, len(body), kept))

    def report(self) -> list[dict[str, Any]]:
        return [
            {"path": path, "headers": headers, "size": size, "body": _json_or_none(body)}
            for path, headers, size, body in self._entries
        ]


def _json_or_none(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except (ValueError, RecursionError):
        return None
