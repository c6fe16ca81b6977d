"""Keeps a move's events from the client, until it is sure that the stream can go on with them."""

from collections.abc import Callable, Iterable

from msgspec import field

from proxy.lifecycle.resume.turns.turn import pieces_of
from proxy.lifecycle.sink import EventSink
from proxy.protocol.fields import parse_answer


class Gate(EventSink, kw_only=True):
    """A continuation's output gets here only after every check of its seam, so the first decides.

    If the client has nothing yet, there is no seam, and the first token decides.
    """

    # Asks that the old leg be given up, and the gate opened. False if the move has been called off.
    take_over: Callable[[], bool] | None
    has_seam: bool = False
    kept: list[bytes] = field(default_factory=list)
    charged: int = 0

    @property
    def is_open(self) -> bool:
        return self.take_over is None

    def open(self) -> None:
        kept, self.take_over = self.kept, None
        self.discard()
        if kept:
            self.send(kept)

    def discard(self) -> None:
        self.reply.account.free(self.charged)
        self.kept, self.charged = [], 0

    def begin(self, route_header: bytes) -> None:
        if self.take_over is None or self.has_seam or self.take_over():
            EventSink.begin(self, route_header)
        else:
            raise CalledOff

    def written(self, data: Iterable[bytes]) -> bytes:
        if self.take_over is None:
            return EventSink.written(self, data)
        self._keep(data := list(data))
        if any(map(_has_output, data)):
            self.take_over()
        return b""

    def send(self, data: Iterable[bytes]) -> None:
        """What a resume makes up itself says nothing about the new worker."""
        if self.take_over is None:
            EventSink.send(self, data)
        else:
            self._keep(list(data))

    def _keep(self, data: list[bytes]) -> None:
        self.reply.account.hold(size := sum(map(len, data)))
        self.charged += size
        self.kept += data


class CalledOff(Exception):
    """Ends the new leg of a move whose task has been cancelled, but has yet to wake up."""


def _has_output(data: bytes) -> bool:
    choices = parse_answer(data).get("choices") or ()
    return any(choice.get("finish_reason") or any(pieces_of(choice)) for choice in choices)
