"""Where one sequence's events go."""

from collections.abc import Callable, Iterable

from msgspec import Struct

from proxy.http.reply import Reply


class Outlet(Struct):
    """The sequences of a batch each have one, on the same reply."""

    reply: Reply
    present: Callable[[bytes], bytes] | None  # Rewrites an event's data; empty drops it.
    frame: Callable[[bytes], bytes]
    held_bytes: Callable[[], int]  # What `present` has kept of the events.

    def event(self, data: bytes) -> bytes:
        """What the client is to get for `data`."""
        if self.present is not None:
            data = self.present(data)
        return self.frame(data) if data else b""

    def send(self, data: Iterable[bytes]) -> None:
        self.reply.write(b"".join(map(self.event, data)))
