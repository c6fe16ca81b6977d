"""Follows what a worker says: whether it is output, an error or the end, and what a resume needs.

Decoding only these few fields costs little beside the system calls that move an event.
"""

from array import array
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from controlplane.workers import Worker
from proxy.protocol import outline
from proxy.protocol.fields import NULL, SMALL_BYTES, parse_answer
from proxy.upstream.errors import WorkerError
from proxy.upstream.faults import Cause, WorkerFault

_FAILED = ("error", "abort")  # Finish reasons.
_SEPARATOR = b"\xff"  # It never occurs in UTF-8.
_TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]

# What editing a worker's JSON raises if that has another shape than its API prescribes.
MALFORMED = (ValueError, TypeError, AttributeError, RecursionError)
UNKNOWN_SHAPE = "its worker sent an event of an unknown shape"


class Transcript:
    """What every route's has. A stream of this kind is complete only if it ends with `[DONE]`."""

    __slots__ = ("cached_tokens", "finished", "hindrance", "worker")

    ends_at_done = True  # Whether `[DONE]` may stand in for a final event that we did not see.

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.finished = False  # Whether the stream may end now, even without `[DONE]`.
        self.hindrance: str | None = "only completions and chat can be continued"
        self.cached_tokens: int | None = None

    @property
    def resumable(self) -> bool:
        return self.hindrance is None

    @property
    def held_bytes(self) -> int:
        return 0

    @classmethod
    def check_whole(cls, worker: Worker, body: bytes) -> int | None:
        """Raise if a reply that was not streamed is an error. Gives its count of cached tokens."""
        return None

    def size_of_noting(self, data: bytes) -> int:
        """About the most memory that `note` takes. Fields that it skips, as logprobs, take none."""
        return 0

    def note(self, data: bytes) -> bool:
        """Take one event's data, and say whether it has output. Raises if it is an error."""
        decode_event(_ANY_EVENT, data, self.worker)
        return True

    def give_up(self, why: str) -> None:
        """Keep nothing more for a resume."""
        self.hindrance = self.hindrance or why


class _AnyEvent(msgspec.Struct, gc=False):
    error: msgspec.Raw = NULL


_ANY_EVENT = msgspec.json.Decoder(_AnyEvent)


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
    if message.error is not NULL and (complaint := WorkerError.from_field(message.error)):
        raise complaint.blame(worker)
    return message


def _is_object(data: bytes, worker: Worker) -> bool:
    if len(data) > SMALL_BYTES:  # Too large to decode only for this.
        return data[:64].lstrip().startswith(b"{") and data[-64:].rstrip().endswith(b"}")
    message = parse_answer(data)
    if isinstance(message, dict) and message.get("error"):
        raise WorkerError.from_json(message).blame(worker)
    return isinstance(message, dict)


def _failed(worker: Worker, finish_reason: str) -> WorkerFault:
    return WorkerFault(worker, Cause.ERROR, f"ended its answer with the reason `{finish_reason}`")


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    # Made by a parser, whose state does not survive a move.
    tool_calls: Any = None
    reasoning: Any = None
    reasoning_content: Any = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    token_ids: list[_TokenId] | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: msgspec.Raw = NULL


class _Output(msgspec.Struct, gc=False):
    """The fields of a `_Choice` that may be large."""

    text: msgspec.Raw = NULL
    delta: msgspec.Raw = NULL
    token_ids: msgspec.Raw = NULL


class _Outputs(msgspec.Struct, gc=False):
    choices: list[_Output] = []


class _Ending(msgspec.Struct, gc=False):
    finish_reason: str | None = None


class _WholeReply(msgspec.Struct, gc=False):
    choices: list[_Ending] = []
    usage: _Usage | None = None
    error: msgspec.Raw = NULL


_CHUNK = msgspec.json.Decoder(_Chunk)
_WHOLE_REPLY = msgspec.json.Decoder(_WholeReply)


class OpenAiTranscript(Transcript):
    """For completions and chat."""

    __slots__ = ("_text", "counted", "first", "spelled_ids", "token_ids")

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self.hindrance = None
        self.first = b""  # The first event names the stream, and may have the prompt's ids.
        self.token_ids = array("q")  # If the engine gives them.
        self.spelled_ids = 0  # How many had come by the last text. The rest begin a character.
        self.counted = False  # The final usage has come.
        self._text = bytearray()

    @property
    def held_bytes(self) -> int:
        return len(self.first) + len(self._text) + self.token_ids.itemsize * len(self.token_ids)

    @property
    def text_bytes(self) -> int:
        return len(self._text)

    @property
    def pieces(self) -> list[str]:
        """The text so far, cut as the events cut it."""
        return [piece.decode() for piece in self._text.split(_SEPARATOR)[:-1]]

    @classmethod
    def check_whole(cls, worker: Worker, body: bytes) -> int | None:
        reply: _WholeReply | None = decode_event(_WHOLE_REPLY, body, worker)
        if reply is None:
            return None
        if not reply.choices:
            raise WorkerFault(worker, Cause.ERROR, "sent an answer without choices")
        if (reason := reply.choices[0].finish_reason) in _FAILED:
            raise _failed(worker, reason)
        details = reply.usage and reply.usage.prompt_tokens_details
        return details.cached_tokens if details else None

    def give_up(self, why: str) -> None:
        super().give_up(why)
        self.first, self.token_ids, self._text = b"{}", array("q"), bytearray()

    def size_of_noting(self, data: bytes) -> int:
        try:
            choices = msgspec.json.decode(data, type=_Outputs).choices
        except (ValueError, RecursionError):
            return outline.decoded_size(data)
        fields = (field for choice in choices for field in msgspec.structs.astuple(choice))
        return sum(outline.decoded_size(bytes(field)) for field in fields)

    def note(self, data: bytes) -> bool:
        chunk: _Chunk | None = decode_event(_CHUNK, data, self.worker)
        if chunk is None:
            self.give_up(UNKNOWN_SHAPE)
            return True
        self.first = self.first or data
        has_output = bool(chunk.choices) and self._note_choice(chunk.choices[0])
        if chunk.usage is not None:
            self.counted = self.finished
            if chunk.usage.prompt_tokens_details is not None:
                self.cached_tokens = chunk.usage.prompt_tokens_details.cached_tokens
        return has_output

    def _note_choice(self, choice: _Choice) -> bool:
        if choice.finish_reason:
            if choice.finish_reason in _FAILED:
                raise _failed(self.worker, choice.finish_reason)
            self.finished = True
        text = choice.text
        if (delta := choice.delta) is not None:
            text = delta.content
            if delta.tool_calls or delta.reasoning or delta.reasoning_content:
                self.give_up("reasoning or tool calls are being parsed")
                return True
        if self.hindrance is None:
            if choice.token_ids:
                self.token_ids.extend(choice.token_ids)
            if text:
                self._text += text.encode() + _SEPARATOR
                self.spelled_ids = len(self.token_ids)
        return bool(text or choice.token_ids or self.finished)


class BeamTranscript(Transcript):
    """For completions and chats whose sequences share one stream, and are passed on unread.

    We do not know how many sequences to expect, so only `[DONE]` shows that all have ended.
    """

    __slots__ = ()

    def note(self, data: bytes) -> bool:
        chunk: _WholeReply | None = decode_event(_WHOLE_REPLY, data, self.worker)
        for choice in chunk.choices if chunk else ():
            if choice.finish_reason in _FAILED:
                raise _failed(self.worker, choice.finish_reason)
        return True


class _MetaInfo(msgspec.Struct, gc=False):
    cached_tokens: int | None = None
    finish_reason: dict[str, Any] | None = None


class _NativeReply(msgspec.Struct, gc=False):
    meta_info: _MetaInfo = msgspec.field(default_factory=_MetaInfo)
    error: msgspec.Raw = NULL


_NATIVE_REPLY = msgspec.json.Decoder(_NativeReply)


class NativeTranscript(Transcript):
    """For SGLang's `/generate`."""

    __slots__ = ()

    @classmethod
    def check_whole(cls, worker: Worker, body: bytes) -> int | None:
        transcript = cls(worker)
        transcript.note(body)
        return transcript.cached_tokens

    def note(self, data: bytes) -> bool:
        reply: _NativeReply | None = decode_event(_NATIVE_REPLY, data, self.worker)
        if reply is not None:
            self.cached_tokens = reply.meta_info.cached_tokens
            if reason := reply.meta_info.finish_reason:
                if reason.get("type") in _FAILED:
                    raise WorkerError.from_json(reason).blame(self.worker)
                self.finished = True
        return True


class _LightLlmEvent(msgspec.Struct, gc=False):
    finished: bool = False
    finish_reason: str | None = None
    generated_text: msgspec.Raw = NULL  # TGI's last event has all of it.
    error: msgspec.Raw = NULL


_LIGHTLLM_EVENT = msgspec.json.Decoder(_LightLlmEvent)


class LightLlmTranscript(Transcript):
    """For a LightLLM server's `/generate_stream`, which has no `[DONE]`."""

    __slots__ = ()

    def note(self, data: bytes) -> bool:
        if event := decode_event(_LIGHTLLM_EVENT, data, self.worker):
            if event.finish_reason in _FAILED:
                raise _failed(self.worker, event.finish_reason)
            self.finished = event.finished or event.generated_text != NULL
        return True
