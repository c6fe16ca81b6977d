"""Large data on its way to a socket."""

import asyncio
from collections import deque
from collections.abc import Iterable

# A transport may copy what it is given, and TLS does so twice. So it is given this much at a time.
SLICE_BYTES = 128 * 1024

Piece = bytes | memoryview


class SendQueue:
    """Refers to the pieces and copies none, so any number of sockets can send the same body."""

    def __init__(self) -> None:
        self._pieces: deque[memoryview] = deque()

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def add(self, pieces: Iterable[Piece]) -> None:
        self._pieces.extend(map(memoryview, pieces))

    def send(self, transport: asyncio.Transport) -> None:
        """Write until the transport asks for a pause. Call this again when it resumes."""
        pieces, (_, high_water) = self._pieces, transport.get_write_buffer_limits()
        while pieces and not transport.is_closing():
            if transport.get_write_buffer_size() > high_water:
                return
            piece = pieces.popleft()
            if len(piece) > SLICE_BYTES:
                pieces.appendleft(piece[SLICE_BYTES:])
            transport.write(piece[:SLICE_BYTES])
        pieces.clear()
