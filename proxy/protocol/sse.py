"""Server-sent events: bytes in, whole events out."""

import re
from io import BytesIO

DONE = b"[DONE]"

# Room for the prompt logprobs of a very long prompt, which come as one event.
MAX_EVENT_BYTES = 64 * 1024 * 1024

# Matches a read that is exactly one short event, as nearly every token's is. The group is its data.
lone_event = re.compile(rb"data: ([^\r\n]{1,4096})\n\n").fullmatch


class EventTooLarge(ValueError):
    pass


class EventScanner:
    """Cuts a stream into events, however the network happened to cut it."""

    __slots__ = ("_at_line_start", "_partial")

    def __init__(self) -> None:
        self._partial: BytesIO | None = None  # It gives up its bytes without a copy.
        self._at_line_start = False

    @property
    def held_bytes(self) -> int:
        return 0 if self._partial is None else self._partial.tell()

    def feed(self, data: bytes) -> list[bytes]:
        """The events that `data` completes, with LF line ends and without their blank line."""
        data = data.replace(b"\r", b"")  # Inside JSON text a CR is always escaped.
        if self._partial is not None:
            return self._continue(self._partial, data) if data else []
        events = data.split(b"\n\n")
        if rest := events.pop():
            self._partial = BytesIO()
            self._keep(self._partial, rest)
        return events

    def _continue(self, partial: BytesIO, data: bytes) -> list[bytes]:
        if self._at_line_start and data.startswith(b"\n"):
            partial.truncate(partial.tell() - 1)
            rest = data[1:]
        else:
            end, blank_line, rest = data.partition(b"\n\n")
            self._keep(partial, end)
            if not blank_line:
                return []
        self._partial = None
        return [partial.getvalue(), *self.feed(rest)]

    def _keep(self, partial: BytesIO, data: bytes) -> None:
        partial.write(data)
        self._at_line_start = data.endswith(b"\n")
        if partial.tell() > MAX_EVENT_BYTES:
            raise EventTooLarge(f"an event exceeds {MAX_EVENT_BYTES} bytes")


def data_of(event: bytes) -> bytes:
    """An event's data. A comment has none."""
    if event.startswith(b"data: ") and b"\n" not in event:
        return event[6:]
    lines = (line[5:] for line in event.split(b"\n") if line.startswith(b"data:"))
    return b"\n".join(line.removeprefix(b" ") for line in lines)


def frame(data: bytes) -> bytes:
    """The event that carries `data`, a JSON document."""
    return b"data: %b\n\n" % data.replace(b"\n", b" ").replace(b"\r", b" ")


def named_frame(name: str, data: bytes) -> bytes:
    """The same, for an API whose events each say what kind they are."""
    return b"event: %b\n%b" % (name.encode(), frame(data))
