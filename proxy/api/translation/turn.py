"""Reads a chat's answer as a turn: parts of reasoning, text and calls, one after the other.

The agents' APIs open a part, add to it and close it before they open the next. A chat's chunks have
no such order. One chunk may add to several parts, a call's name may come in pieces, and text or
another call may come before a call's arguments are whole. So one part is open and streamed, and any
that begin meanwhile wait until it can be closed: at once if it is text or reasoning, and when its
arguments are a JSON object if it is a call. The end of the stream closes whatever is left.

Engines pass on the line breaks around a model's calls as text. Clients would show those as empty
messages, so white space begins no part in a turn that has calls.
"""

import random
from abc import ABC, abstractmethod
from collections import deque
from enum import Enum, auto

import msgspec
from msgspec import Struct, field

from proxy.api.front_end import ResponseWriter
from proxy.api.translation.chat_answer import CallFunction, CallPiece, Choice, Usage, read_chunk
from proxy.api.translation.request import ChatRequest
from proxy.protocol.fields import encode

PART_BYTES = 1024  # A part's objects, and what a writer makes of it, without its text.


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


REASONING, TEXT, CALL = Kind  # Python 3.11 is slow to find an enum's members.


class _AnyObject(Struct, gc=False):
    pass


_decode_object = msgspec.json.Decoder(_AnyObject).decode


class Part(Struct, gc=False, eq=False):
    kind: Kind
    content: bytearray = field(default_factory=bytearray)  # Its text or arguments, in UTF-8.
    call_id: str = ""
    name: str = ""
    closed: bool = False

    @property
    def is_whole(self) -> bool:
        """Whether it could end here."""
        if self.kind is not CALL:
            return True
        try:
            return self.content.rstrip().endswith(b"}") and bool(_decode_object(self.content))
        except (ValueError, RecursionError):
            return False


def new_id(prefix: str) -> str:
    return f"{prefix}_{random.getrandbits(96):024x}"


class TurnWriter(ResponseWriter, ABC):
    """A subclass gives its API's events for each step of a turn, and its whole answer."""

    keeps_text = True  # Whether a stream's later events repeat its text and reasoning.

    def __init__(self, chat: ChatRequest) -> None:
        self.parts: list[Part] = []
        self.open_part: Part | None = None
        self.usage: Usage | None = None
        self.kept_bytes = 0
        self.max_tokens = chat.max_tokens
        self._single_call = chat.single_call
        self._started = False
        self._waiting: deque[Part] = deque()
        self._calls: dict[int | None, Part] = {}  # The latest with each index.
        self._call_ids: set[str] = set()
        self._finish = Choice()
        self._blank = bytearray()  # White space that may yet prove to be the start of a text.

    @abstractmethod
    def start_events(self) -> bytes: ...

    @abstractmethod
    def open_events(self, part: Part) -> bytes: ...

    @abstractmethod
    def delta_events(self, text: str) -> bytes:
        """For more of the open part. This is called for every token."""

    @abstractmethod
    def close_events(self, part: Part) -> bytes: ...

    @abstractmethod
    def end_events(self) -> bytes: ...

    @abstractmethod
    def answer(self) -> bytes:
        """The body of an answer that is not streamed."""

    @property
    def finish_reason(self) -> str | None:
        return self._finish.finish_reason

    @property
    def stop_string(self) -> str | None:
        stop = self._finish.stop_reason or self._finish.matched_stop
        return stop if isinstance(stop, str) else None

    def started(self) -> bytes:
        """The stream's first events, unless they have been sent."""
        if self._started:
            return b""
        self._started = True
        return self.start_events()

    def whole(self, bodies: list[bytes]) -> bytes:
        reply = read_chunk(bodies[0])
        (self._finish,), self.usage = reply.choices or [], reply.usage
        if (message := self._finish.message) is None:
            raise ValueError("a chat's reply has no message")
        if reasoning := message.reasoning or message.reasoning_content:
            self._wait(Part(REASONING), reasoning)
        text = message.content or message.refusal
        if text and not (message.tool_calls and text.isspace()):
            self._wait(Part(TEXT), text)
        for index, call in enumerate(message.tool_calls or ()):
            call.index = index
            self._add_to_call(call)
        self._complete_calls()
        for part in self.parts:
            self._identify(part)
        return self.answer()

    def event(self, index: int, data: bytes) -> bytes:
        chunk = read_chunk(data)
        if chunk.usage is not None:
            self.usage = chunk.usage
        if not chunk.choices:
            return b""
        choice, events = chunk.choices[0], b""
        if choice.finish_reason:
            self._finish = choice
        if (delta := choice.delta) is None:
            return events
        if reasoning := delta.reasoning or delta.reasoning_content:
            events = self._add_text(REASONING, reasoning)
        if text := delta.content or delta.refusal:
            events += self._add_text(TEXT, text)
        if delta.tool_calls:
            events += b"".join([self._add_to_call(c) + self._advance() for c in delta.tool_calls])
        return events

    def held_bytes(self) -> int:
        return self.kept_bytes

    def ending(self) -> bytes:
        self._complete_calls()
        if self._blank and not self._calls:
            self._wait(Part(TEXT, self._blank), "")
        events = [self.started()]
        while self._waiting:
            events.append(self._open_next())
        return b"".join([*events, self._close(), self.end_events()])

    def _add_text(self, kind: Kind, text: str) -> bytes:
        part, waiting = self.open_part, self._waiting
        if part is not None and part.kind is kind and not waiting:
            if self.keeps_text:
                self._keep(part, text)
            return self.delta_events(text)
        if waiting and waiting[-1].kind is kind:
            self._keep(waiting[-1], text)
        elif kind is REASONING:
            self._wait(Part(kind), text)
        elif text.isspace():
            self._blank += (encoded := text.encode())
            self.kept_bytes += len(encoded)
        else:
            self._wait(Part(kind, self._blank), text)
            self._blank = bytearray()
        return self._advance()

    def _add_to_call(self, piece: CallPiece) -> bytes:
        function = piece.function or CallFunction()
        name, arguments = function.name or "", function.arguments or ""
        if isinstance(arguments, dict):
            arguments = encode(arguments).decode()
        call = self._calls.get(piece.index)
        if call is None or _begins_another(call, piece, name, arguments):
            is_unwanted = self._single_call and bool(self._calls)
            call = self._calls[piece.index] = Part(CALL)
            self.kept_bytes += PART_BYTES
            self._blank.clear()
            if not is_unwanted:
                self.parts.append(call)
                self._waiting.append(call)
        if call.closed:
            if arguments.strip():
                raise ValueError("a call goes on after the end of its arguments")
            return b""
        if call is not self.open_part:
            call.call_id = call.call_id or piece.id or ""
            if name != call.name:  # Some engines repeat it in every chunk.
                call.name += name
            self.kept_bytes += len(name) + len(piece.id or "")
        self._keep(call, arguments if call.content else arguments.lstrip())
        return self.delta_events(arguments) if arguments and call is self.open_part else b""

    def _wait(self, part: Part, text: str) -> None:
        self.parts.append(part)
        self._waiting.append(part)
        self.kept_bytes += PART_BYTES
        self._keep(part, text)

    def _keep(self, part: Part, text: str) -> None:
        part.content += (encoded := text.encode())
        self.kept_bytes += len(encoded)

    def _advance(self) -> bytes:
        """Open the parts whose turn has come. A call's name is whole once its arguments begin."""
        events, waiting = [], self._waiting
        while waiting and waiting[0].content and (waiting[0].name or waiting[0].kind is not CALL):
            if self.open_part is not None and not self.open_part.is_whole:
                break
            events.append(self._open_next())
        return b"".join(events)

    def _open_next(self) -> bytes:
        events = self.started() + self._close()
        part = self.open_part = self._waiting.popleft()
        self._identify(part)
        return events + self.open_events(part) + self.delta_events(part.content.decode())

    def _close(self) -> bytes:
        part, self.open_part = self.open_part, None
        if part is None:
            return b""
        part.closed = True
        return self.close_events(part)

    def _identify(self, part: Part) -> None:
        """The engine's id is kept if it can be, since some templates read their own form back."""
        if part.kind is CALL:
            if not part.call_id or part.call_id in self._call_ids:
                part.call_id = new_id("call")
            self._call_ids.add(part.call_id)

    def _complete_calls(self) -> None:
        """At the end, a call may still lack arguments, and the limit may even have cut its name."""
        tokens = self.usage and self.usage.output
        at_limit = tokens and self.max_tokens and tokens >= self.max_tokens
        if at_limit and self.parts and not self.parts[-1].is_whole:
            self._finish.finish_reason = "length"  # Some engines say `tool_calls` even so.
        if self.finish_reason == "length" and self._waiting and not self._waiting[-1].content:
            self._waiting.pop()
            self.parts.pop()
        for part in self._waiting:
            if part.kind is CALL:
                if not part.name:
                    raise ValueError("a call has no name")
                part.content = part.content or bytearray(b"{}")


def _begins_another(call: Part, piece: CallPiece, name: str, arguments: str) -> bool:
    """Some engines give all calls one index or none, and some give each piece a new id."""
    if not (name and piece.id and call.call_id) or piece.id == call.call_id:
        return False
    has_news = piece.index is not None or bool(arguments.strip())
    return name != call.name or (has_news and call.is_whole)
