"""The feeds' wire format. Bytes in, frames out: the caller owns the socket and the clock.

A frame is a 4-byte big-endian length and then a msgpack array whose first item names its kind.
"""

from collections.abc import Iterator
from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")

VERSION = 1  # Covers the framing, the bodies and the recipe of block keys.
MEDIA_TYPE = "application/vnd.muster.feed"
HEARTBEAT_PERIOD = 2.0  # 1,000 idle feeds then wake a proxy 500 times a second.
SILENCE_LIMIT = 3 * HEARTBEAT_PERIOD  # Two heartbeats may be late on a busy host.
MAX_FRAME_BYTES = 64 << 20  # A snapshot of eight million block keys.

_LENGTH_BYTES = 4


class FeedBroken(Exception):
    """What follows on this connection cannot be trusted. Start again from a snapshot."""


class Snapshot(msgspec.Struct, tag="snapshot", array_like=True):
    version: int
    sequence: int  # Of the last delta that it includes.
    body: msgspec.Raw


class Delta(msgspec.Struct, tag="delta", array_like=True):
    sequence: int
    body: msgspec.Raw


class Heartbeat(msgspec.Struct, tag="heartbeat", array_like=True):
    sequence: int  # Of the last delta sent.


Frame = Snapshot | Delta | Heartbeat

_frames: msgspec.msgpack.Decoder[Frame] = msgspec.msgpack.Decoder(Frame)


def encode_body(body: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.msgpack.encode(body))


def encode_frame(frame: Frame) -> bytes:
    packed = msgspec.msgpack.encode(frame)
    return len(packed).to_bytes(_LENGTH_BYTES) + packed


class FeedDecoder(Generic[T]):
    """Decodes one connection, however its bytes are cut. The first body is the snapshot."""

    def __init__(self, body_type: type[T], max_frame_bytes: int = MAX_FRAME_BYTES) -> None:
        self._limit = max_frame_bytes
        self._bodies = msgspec.msgpack.Decoder(body_type)
        self._buffer = bytearray()
        self._sequence: int | None = None

    def decode(self, data: bytes) -> Iterator[T]:
        """Yield each body that `data` completes, or raise `FeedBroken` where the feed does."""
        self._buffer += data
        while (packed := self._next_frame()) is not None:
            try:
                frame = _frames.decode(packed)
                self._check_order(frame)
                if not isinstance(frame, Heartbeat):
                    yield self._bodies.decode(frame.body)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise FeedBroken(f"malformed frame: {error}") from error

    def _next_frame(self) -> bytearray | None:
        size = int.from_bytes(self._buffer[:_LENGTH_BYTES])
        if size > self._limit:
            raise FeedBroken(f"a frame of {size} bytes is over the limit of {self._limit}")
        end = _LENGTH_BYTES + size
        if len(self._buffer) < end:
            return None
        packed = self._buffer[_LENGTH_BYTES:end]
        del self._buffer[:end]
        return packed

    def _check_order(self, frame: Frame) -> None:
        match frame, self._sequence:
            case Snapshot(version=version), None:
                if version != VERSION:
                    raise FeedBroken(f"the feed has version {version}; this Muster reads {VERSION}")
            case Delta(), int(last) if frame.sequence == last + 1:
                pass
            case Heartbeat(), int(last) if frame.sequence == last:
                pass
            case _, last:
                raise FeedBroken(f"{type(frame).__name__} {frame.sequence} cannot follow {last}")
        self._sequence = frame.sequence
