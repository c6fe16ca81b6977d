"""The streams of OpenAI's Responses API, which end with an event that says how they ended."""

import time
from contextlib import suppress

import msgspec

from controlplane.workers import Worker
from proxy.engines.transcript import Transcript, decode_event
from proxy.protocol.errors import ApiError
from proxy.protocol.fields import NULL, Fields, decode_fields, encode, is_object, raw
from proxy.protocol.sse import frame
from proxy.upstream.errors import WorkerError

_OPENING = ("response.created", "response.queued", "response.in_progress")
_FINAL = ("response.completed", "response.incomplete")


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    sequence_number: int | None = None
    response: msgspec.Raw = NULL
    error: msgspec.Raw = NULL


_EVENT = msgspec.json.Decoder(_Event)


class ResponsesTranscript(Transcript):
    __slots__ = ("next_number", "response")

    ends_at_done = False

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self.next_number = 0
        self.response = b"{}"  # As the stream last described it.

    @property
    def held_bytes(self) -> int:
        return len(self.response)

    def give_up(self, why: str) -> None:
        self.response = b"{}"

    def size_of_noting(self, data: bytes) -> int:
        return len(data)  # The response may be copied.

    def note(self, data: bytes) -> bool:
        event: _Event | None = decode_event(_EVENT, data, self.worker)
        if event is None:
            return True
        if event.type == "error":
            raise WorkerError.from_body(None, data).blame(self.worker)
        if event.type == "response.failed":
            raise WorkerError.from_body(None, bytes(event.response)).blame(self.worker)
        number = self.next_number if event.sequence_number is None else event.sequence_number
        self.next_number = number + 1
        self.finished = self.finished or event.type in _FINAL
        if event.type in _OPENING and is_object(event.response):
            self.response = bytes(event.response)
        return event.type not in _OPENING


def failure_events(error: ApiError, transcript: Transcript | None) -> bytes:
    """As OpenAI ends a failed stream. Its SDKs raise on the first event; agents read the last."""
    response: Fields = {
        "id": raw("resp_failed"),
        "object": raw("response"),
        "created_at": raw(int(time.time())),
        "output": raw([]),
    }
    number = 0
    if isinstance(transcript, ResponsesTranscript):
        with suppress(ValueError):
            response |= decode_fields(transcript.response)
        number = transcript.next_number
    reason = {"code": error.code or "server_error", "message": error.message}
    response |= {"status": raw("failed"), "error": raw(reason)}
    details = reason | {"param": error.param, "error": error.fields}
    return _event("error", number, **details) + _event(
        "response.failed", number + 1, response=response
    )


def _event(kind: str, number: int, **fields: object) -> bytes:
    data = encode({"type": kind, **fields, "sequence_number": number})
    return b"event: %b\n%b" % (kind.encode(), frame(data))
