"""Keeps what a stream's worker sends while a move is tried, so that the stream can go on there."""

from collections.abc import Callable
from math import inf

from proxy.budget import Account
from proxy.protocol.errors import NoRoom, detach
from proxy.upstream.exchange import Exchange

# About 4,000 events, which is a minute of a fast stream. The rest waits in the worker.
MAX_BYTES = 1 << 20


class Standby:
    def __init__(
        self,
        exchange: Exchange,
        account: Account,
        feed: Callable[[bytes], None],
        read_on: Callable[[], None],
    ) -> None:
        """`feed` and `read_on` are the pump's."""
        self._exchange = exchange
        self._account = account
        self._feed = feed
        self._read_on = read_on
        self._kept = bytearray()
        self._charged = 0
        exchange.deadline = inf  # The stream is on its way elsewhere, so silence changes nothing.
        exchange.stream_to(self._keep)

    def when_answered(self, callback: Callable[[], None]) -> None:
        """Call back if the worker ends its response, before the pump can take that for the end."""
        self._exchange.when_done(lambda: None if self._exchange.has_failed else callback())

    def go_on(self) -> None:
        """Give the client what has been kept, and whatever follows."""
        exchange, kept = self._exchange, bytes(self._kept)
        self.discard()
        if exchange.has_failed:
            return
        exchange.stream_to(self._feed)
        self._read_on()
        if kept:
            exchange.receive(kept)
        if exchange.done:
            exchange.end()  # So that it lets go of the pump again.

    def discard(self) -> None:
        self._account.free(self._charged)
        self._kept, self._charged = bytearray(), 0

    def _keep(self, data: bytes) -> None:
        exchange = self._exchange
        exchange.deadline, exchange.progress.made = inf, True
        self._kept += data
        try:
            self._account.hold(len(data))
            self._charged += len(data)
        except NoRoom as shortage:
            detach(shortage)
        if not self._charged == len(self._kept) <= MAX_BYTES:
            exchange.pause_reading()
