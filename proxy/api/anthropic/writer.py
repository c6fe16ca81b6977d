"""Writes a turn as a message of Anthropic's, or as the events of one."""

from msgspec import Raw

from proxy.api.anthropic.errors import error_body
from proxy.api.front_end import ResponseWriter
from proxy.api.translation.chat_answer import Usage, read_chunk
from proxy.api.translation.overflow import overflow_in
from proxy.api.translation.request import ChatRequest
from proxy.api.translation.turn import CALL, REASONING, TEXT, Part, TurnWriter, new_id
from proxy.engines.transcript import Transcript
from proxy.protocol.chunks import Json
from proxy.protocol.errors import ApiError
from proxy.protocol.fields import encode
from proxy.protocol.sse import named_frame

# Clients drop thinking that has none. It proves nothing, and is not checked when it comes back.
SIGNATURE = "unsigned"

_DELTA = (
    b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,'
    b'"delta":{"type":%b:%%b}}\n\n'
)
_DELTA_FIELDS = {
    REASONING: b'"thinking_delta","thinking"',
    TEXT: b'"text_delta","text"',
    CALL: b'"input_json_delta","partial_json"',
}
_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}


class MessageWriter(TurnWriter):
    keeps_text = False

    def __init__(self, chat: ChatRequest, limit: int, stop_sequences: list[str]) -> None:
        """`limit` is the client's `max_tokens`, which the worker may not have been given."""
        super().__init__(chat)
        self._limit = limit
        self._model = chat.model_name
        self._stop_sequences = stop_sequences
        self._index = -1  # Of the open block.
        self._delta = b""  # Its event, with a place for the text.

    def answer(self) -> bytes:
        stop = self._stop()
        blocks = [_block(part, whole=True) for part in self.parts]
        return encode(self._message(blocks) | stop)

    def start_events(self) -> bytes:
        return _event("message_start", message=self._message([]))

    def open_events(self, part: Part) -> bytes:
        self._index += 1
        self._delta = _DELTA % (self._index, _DELTA_FIELDS[part.kind])
        block = _block(part, whole=False)
        return _event("content_block_start", index=self._index, content_block=block)

    def delta_events(self, text: str) -> bytes:
        return self._delta % encode(text)

    def close_events(self, part: Part) -> bytes:
        stop = _event("content_block_stop", index=self._index)
        if part.kind is not REASONING:
            return stop
        signature = {"type": "signature_delta", "signature": SIGNATURE}
        return _event("content_block_delta", index=self._index, delta=signature) + stop

    def end_events(self) -> bytes:
        return _event("message_delta", delta=self._stop(), usage=self._usage()) + _MESSAGE_STOP

    def ping(self, comment: bytes) -> bytes:
        return self.started() + _PING

    def failure(self, error: ApiError, transcript: Transcript | None) -> bytes:
        return named_frame("error", error_body(error))

    def reworded(self, error: ApiError) -> ApiError:
        return _in_anthropics_words(error, self.max_tokens)

    def _message(self, blocks: list[Json]) -> Json:
        return {
            "id": new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        calls = [part for part in self.parts if part.kind is CALL]
        reason, sequence = _STOP_REASONS.get(self.finish_reason or ""), None
        if reason is None and calls:
            if not all(call.is_whole for call in calls):  # A client would run it with a part of it.
                message = "The model called a tool with an input that is not a JSON object."
                raise ApiError(502, message, code="worker_error")
            reason = "tool_use"
        elif reason is None and self.stop_string in self._stop_sequences:
            reason, sequence = "stop_sequence", self.stop_string
        elif reason == "max_tokens" and self.usage and 0 < self.usage.output < self._limit:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason or "end_turn", "stop_sequence": sequence}

    def _usage(self) -> Json:
        usage = self.usage or Usage()
        return {
            "input_tokens": (usage.prompt_tokens or 0) - usage.cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached,
            "output_tokens": usage.output,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


class CountWriter(ResponseWriter):
    """Answers `count_tokens` with what a worker has charged for the prompt."""

    def whole(self, bodies: list[bytes]) -> bytes:
        usage = read_chunk(bodies[0]).usage
        if usage is None or not usage.prompt_tokens:
            raise ApiError(502, "The worker did not count the prompt.", code="worker_error")
        return token_count(usage.prompt_tokens)

    def reworded(self, error: ApiError) -> ApiError:
        return _in_anthropics_words(error, None)


def token_count(tokens: int) -> bytes:
    return encode({"input_tokens": tokens})


def _block(part: Part, *, whole: bool) -> Json:
    """All of a part, or its empty start. A call that the limit has cut has no input."""
    if part.kind is CALL:
        arguments = Raw(part.content) if whole and part.is_whole else {}
        return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": arguments}
    text = part.content.decode() if whole else ""
    if part.kind is TEXT:
        return {"type": "text", "text": text}
    return {"type": "thinking", "thinking": text, "signature": SIGNATURE if whole else ""}


def _in_anthropics_words(error: ApiError, max_tokens: int | None) -> ApiError:
    """On the first of these Claude Code asks for fewer tokens, and on the others it compacts."""
    if (overflow := overflow_in(error)) is None:
        return error
    prompt, limit = overflow
    if not (prompt and limit):
        words = "prompt is too long"
    elif max_tokens and prompt < limit < prompt + max_tokens:
        words = "input length and `max_tokens` exceed context limit: "
        words += f"{prompt} + {max_tokens} > {limit}"
    else:
        words = f"prompt is too long: {prompt} tokens > {limit} maximum"
    return error.saying(f"{words}. {error.message}")


def _event(kind: str, **fields: object) -> bytes:
    return named_frame(kind, encode({"type": kind, **fields}))


_PING, _MESSAGE_STOP = _event("ping"), _event("message_stop")
