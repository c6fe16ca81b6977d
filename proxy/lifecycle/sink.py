"""Where a sequence's events go, and what is kept from the client on the way."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol

import msgspec
from msgspec import Raw, Struct

from proxy.engines.transcript import Usage
from proxy.http.reply import Reply
from proxy.protocol.fields import NULL, encode, parse_answer

_PREDICTED_HIT = re.compile(rb"; predicted-hit=\d+")


class EventWriter(Protocol):
    """The part of a front end's `ResponseWriter` that a stream needs."""

    rewrites_events: bool

    def event(self, index: int, data: bytes) -> bytes: ...

    def held_bytes(self) -> int: ...


class _Counted(Struct, gc=False):
    choices: list[Raw] | None = None
    usage: Raw = NULL


_decode_counted = msgspec.json.Decoder(_Counted).decode


class EventSink(Struct):
    """The sequences of a batch share the reply and the writer."""

    reply: Reply
    writer: EventWriter
    index: int  # The sequence's, within its request.
    hides_usage: bool = False
    hides_hits: bool = False
    total: Usage | None = None  # The last usage that a resume has given for the whole answer.

    def begin(self, route_header: bytes) -> None:
        self.reply.begin(without_hit(route_header) if self.hides_hits else route_header)

    def event(self, data: bytes) -> bytes:
        """What the client gets for one event."""
        if self.hides_usage and b'"prompt_tokens"' in data:
            counted = _decode_counted(data)
            if counted.usage != NULL:
                if not counted.choices:
                    return b""
                data = encode({k: v for k, v in parse_answer(data).items() if k != "usage"})
        return self.writer.event(self.index, data)

    def written(self, data: Iterable[bytes]) -> bytes:
        """The same for the events of a stream that has been resumed."""
        events = []
        for each in data:
            if b'"prompt_tokens"' in each:
                with suppress(ValueError):
                    self.total = msgspec.json.decode(_decode_counted(each).usage, type=Usage)
            events.append(self.event(each))
        return b"".join(events)

    def send(self, data: Iterable[bytes]) -> None:
        self.reply.write(self.written(data))


def without_hit(route_header: bytes) -> bytes:
    return _PREDICTED_HIT.sub(b"; predicted-hit=0", route_header)
