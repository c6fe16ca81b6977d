"""Any other server that has OpenAI's routes, and the stream of the Responses API."""

import msgspec

from controlplane.workers import Worker
from proxy.engines.adapter import Dialect, EngineAdapter
from proxy.engines.transcript import (
    FINISH,
    NO_OUTPUT,
    OUTPUT,
    Event,
    Transcript,
    Usage,
    decode_event,
    usage_in,
)
from proxy.protocol.fields import NULL, is_object
from proxy.upstream.errors import WorkerError

_OPENING = ("response.created", "response.queued", "response.in_progress")
_FINAL = ("response.completed", "response.incomplete")


class Adapter(EngineAdapter):
    dialect = Dialect(grammar={"grammar"})  # As llama.cpp's server has it.


class _ResponsesEvent(msgspec.Struct, gc=False):
    type: str = ""
    sequence_number: int | None = None
    response: msgspec.Raw = NULL
    error: msgspec.Raw = NULL


_RESPONSES_EVENT = msgspec.json.Decoder(_ResponsesEvent)


class ResponsesTranscript(Transcript):
    """Such a stream ends with an event that says how it ended. This keeps what that needs."""

    __slots__ = ("next_number", "response")

    ends_at_done = False

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self.next_number = 0
        self.response = b"{}"  # As the stream last described it.

    @property
    def held_bytes(self) -> int:
        return len(self.response)

    @classmethod
    def check_whole(cls, worker: Worker, body: bytes) -> Usage | None:
        return usage_in(body)

    def give_up(self, why: str) -> None:
        self.response = b"{}"

    def size_of_noting(self, data: bytes) -> int:
        return len(data)  # The response may be copied.

    def note(self, data: bytes) -> Event:
        event: _ResponsesEvent | None = decode_event(_RESPONSES_EVENT, data, self.worker)
        if event is None:
            return OUTPUT
        if event.type == "error":
            raise WorkerError.from_body(None, data).classify(self.worker)
        if event.type == "response.failed":
            raise WorkerError.from_body(None, bytes(event.response)).classify(self.worker)
        number = self.next_number if event.sequence_number is None else event.sequence_number
        self.next_number = number + 1
        if event.type in _FINAL:
            self.usage = usage_in(event.response)
            return FINISH
        if event.type not in _OPENING:
            return OUTPUT
        if is_object(event.response):
            self.response = bytes(event.response)
        return NO_OUTPUT
