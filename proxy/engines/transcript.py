"""Reads what a worker says, as far as the proxy needs to know.

A transcript is shown the data of each event of one worker's stream. It raises if that is an error,
and otherwise says what kind of `Event` it is, by which the stream's state then moves. Each
family of routes has a subclass, and `openai_transcript` has that of completions and chats.

Decoding only these few fields costs little beside the system calls that move an event.
"""

from contextlib import suppress
from enum import IntEnum, auto
from typing import Annotated, Any, Self

import msgspec

from controlplane.workers import Worker
from proxy.protocol.fields import NULL, SMALL_BYTES, parse_answer
from proxy.upstream.errors import WorkerError
from proxy.upstream.faults import Cause, WorkerFault

FAILED_REASONS = ("error", "abort")  # Finish reasons.
UNKNOWN_SHAPE = "its worker sent an event of an unknown shape"

TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class Event(IntEnum):
    """What a worker has just told us."""

    PREFILLED = auto()  # The prefill leg has answered. All the others are events of the stream.
    NO_OUTPUT = auto()  # Such as a chat's role.
    OUTPUT = auto()
    OUTPUT_WITH_USAGE = auto()  # Before the finish, such counts are only running ones.
    FINISH = auto()  # The last output: a finish reason, or whatever the route has in its place.
    FINISH_WITH_USAGE = auto()
    USAGE = auto()  # Token counts, and no output.


# Python 3.11 is slow to find an enum's members, and these are needed for every token.
PREFILLED, NO_OUTPUT, OUTPUT, OUTPUT_WITH_USAGE, FINISH, FINISH_WITH_USAGE, USAGE = Event


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class Usage(msgspec.Struct, gc=False):
    """What a worker says of the prompt and of the answer's length."""

    prompt_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None
    completion_tokens: int | None = None

    @classmethod
    def of(
        cls,
        prompt_tokens: int | None,
        cached_tokens: int | None,
        completion_tokens: int | None = None,
    ) -> Self:
        return cls(prompt_tokens, _PromptDetails(cached_tokens), completion_tokens)

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class Transcript:
    """For a route whose events we do not read. Its stream is complete if it ends with `[DONE]`."""

    __slots__ = ("has_calls", "is_plain", "resume_blocker", "usage", "worker")

    ends_at_done = True  # Whether `[DONE]` may stand in for a final event that we did not see.

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        # Why the stream cannot be resumed, or None if it can.
        self.resume_blocker: str | None = "only completions and chat can be continued"
        self.usage: Usage | None = None
        self.has_calls = False  # Whether a tool call has begun.
        self.is_plain = False  # Whether `note_text` is worth trying.

    @property
    def resumable(self) -> bool:
        return self.resume_blocker is None

    @property
    def held_bytes(self) -> int:
        return 0

    @property
    def output_tokens(self) -> int:
        """The engine's count of the stream's tokens so far, or 0 if it gives none."""
        return (self.usage and self.usage.completion_tokens) or 0

    @classmethod
    def check_whole(cls, worker: Worker, body: bytes) -> Usage | None:
        """Raise if a reply that was not streamed is an error."""
        return None

    def size_of_noting(self, data: bytes) -> int:
        """About the most memory that `note` takes. It skips large fields, as prompt logprobs."""
        return 0

    def note(self, data: bytes) -> Event:
        """Take one event's data, and say what kind it is. Raises if it is an error."""
        decode_event(_ANY_EVENT, data, self.worker)
        return OUTPUT

    def note_text(self, data: bytes) -> bool:
        """A quicker `note`, for mere output in mid-stream. False if it has not taken the event."""
        return False

    def give_up(self, why: str) -> None:
        """Keep nothing more for a resume."""
        self.resume_blocker = self.resume_blocker or why


class _AnyEvent(msgspec.Struct, gc=False):
    error: msgspec.Raw = NULL


_ANY_EVENT = msgspec.json.Decoder(_AnyEvent)


class _AnyUsage(Usage):
    """With the names that the Responses API has."""

    input_tokens: int | None = None
    input_tokens_details: _PromptDetails | None = None
    output_tokens: int | None = None


class _AnyReply(msgspec.Struct, gc=False):
    usage: _AnyUsage | None = None


def usage_in(body: bytes | msgspec.Raw) -> Usage | None:
    """Of a reply that is passed on, whose shape is for its client to judge."""
    try:
        usage = msgspec.json.decode(body, type=_AnyReply).usage
    except (ValueError, RecursionError):
        return None
    if usage is None or usage.input_tokens is None:
        return usage
    return Usage(usage.input_tokens, usage.input_tokens_details, usage.output_tokens)


def decode_event(decoder: msgspec.json.Decoder[Any], data: bytes, worker: Worker) -> Any:
    """None for a shape that we do not know, which is no reason to fail the request."""
    try:
        message = decoder.decode(data)
    except (ValueError, RecursionError):
        with suppress(ValueError, RecursionError):
            if _is_object(data, worker):
                return None
        # `null`, for one, is TensorRT-LLM's last word after a fatal error.
        raise WorkerFault(worker, Cause.ERROR, "sent something that is no JSON object") from None
    if message.error is not NULL and (error := WorkerError.from_field(message.error)):
        raise error.classify(worker)
    return message


def _is_object(data: bytes, worker: Worker) -> bool:
    if len(data) > SMALL_BYTES:  # Too large to decode only for this.
        return data[:64].lstrip().startswith(b"{") and data[-64:].rstrip().endswith(b"}")
    message = parse_answer(data)
    if isinstance(message, dict) and message.get("error"):
        raise WorkerError.from_json(message).classify(worker)
    return isinstance(message, dict)


def check_reason(worker: Worker, finish_reason: str | None) -> None:
    if finish_reason in FAILED_REASONS:
        detail = f"ended its answer with the reason `{finish_reason}`"
        raise WorkerFault(worker, Cause.ERROR, detail)
