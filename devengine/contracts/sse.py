"""Writing server-sent events, well or badly."""

import asyncio
from typing import Any

import msgspec

from devengine.core.errors import Cut
from devengine.core.faults import Faults
from devengine.server import Exchange


class EventStream:
    def __init__(self, exchange: Exchange, faults: Faults) -> None:
        self._exchange = exchange
        self._faults = faults
        self._padding = faults.pad_first_event
        self._events_sent = 0
        self._newline = b"\r\n" if faults.crlf else b"\n"

    def start(self) -> None:
        """Send the headers now; otherwise they go with the first event."""
        if not self._exchange.streaming:
            self._exchange.start_stream("text/event-stream; charset=utf-8")

    async def send(self, event: dict[str, Any], *, name: str | None = None) -> None:
        if self._padding:
            event, self._padding = event | {"padding": "x" * self._padding}, 0
        label = b"event: %b%b" % (name.encode(), self._newline) if name else b""
        await self._write(label + b"data: " + msgspec.json.encode(event))

    async def done(self) -> None:
        if not self._faults.no_done:
            await self._write(b"data: [DONE]")

    async def _write(self, lines: bytes) -> None:
        self.start()
        if self._events_sent == self._faults.cut_after_events:
            raise Cut
        self._events_sent += 1
        event = lines + self._newline * 2
        if not self._faults.byte_at_a_time:
            await self._exchange.write(event)
            return
        for position in range(len(event)):
            await self._exchange.write(event[position : position + 1])
            await asyncio.sleep(0)  # Or the loop would gather the bytes into one packet.
