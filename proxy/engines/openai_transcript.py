"""Reads the answers of completions and chats, and keeps what a broken stream is resumed from.

That is the output and its tokens. Token ids are read from `token_ids` and `prompt_token_ids`, which
vLLM and LightLLM's bridge both use. Without ids, a chat's logprobs may still spell its tokens, with
the tags that a parser took out.
"""

import re
from array import array

import msgspec

from controlplane.workers import Worker
from proxy.engines.transcript import (
    FINISH,
    FINISH_WITH_USAGE,
    NO_OUTPUT,
    OUTPUT,
    OUTPUT_WITH_USAGE,
    UNKNOWN_SHAPE,
    USAGE,
    Event,
    TokenId,
    Transcript,
    Usage,
    check_reason,
    decode_event,
    usage_in,
)
from proxy.protocol import outline
from proxy.protocol.chunks import Json
from proxy.protocol.fields import NULL, parse_answer
from proxy.upstream.faults import Cause, WorkerFault

# What ends each piece of output. Neither byte ever occurs in UTF-8.
_TEXT_END, _REASONING_END = b"\xff", b"\xfe"
_PIECE = re.compile(rb"([^\xfe\xff]*)(.)", re.DOTALL)


class _Present(msgspec.Struct, gc=False):
    pass


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[msgspec.Raw] | None = None
    # A resume could neither go on with these nor skip them.
    function_call: _Present | None = None
    audio: _Present | None = None
    refusal: str | None = None


class _Logprobs(msgspec.Struct, gc=False):
    content: msgspec.Raw = NULL


class _Token(msgspec.Struct, gc=False):
    token: str = ""
    bytes: list[int] | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    token_ids: list[TokenId] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] = []
    usage: Usage | None = None
    error: msgspec.Raw = NULL


class _PlainDelta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: tuple[()] | None = None
    function_call: None = None
    audio: None = None
    refusal: None = None


class _PlainChoice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _PlainDelta | None = None
    token_ids: list[TokenId] | None = None
    logprobs: None = None
    finish_reason: None = None


class _PlainChunk(msgspec.Struct, gc=False):
    """A `_Chunk` with only text or reasoning. Its decoder makes sure that the rest is absent."""

    choices: tuple[_PlainChoice]
    usage: None = None
    error: None = None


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
    usage: Usage | None = None
    error: msgspec.Raw = NULL


_CHUNK = msgspec.json.Decoder(_Chunk)
_decode_plain = msgspec.json.Decoder(_PlainChunk).decode
_TOKENS = msgspec.json.Decoder(list[_Token] | None)
_WHOLE_REPLY = msgspec.json.Decoder(_WholeReply)
_WITH_USAGE = {NO_OUTPUT: USAGE, OUTPUT: OUTPUT_WITH_USAGE, FINISH: FINISH_WITH_USAGE}


class OpenAiTranscript(Transcript):
    """For completions and chat. It keeps the reasoning and the text before the first tool call."""

    __slots__ = (
        "_first",
        "_spelled_bytes",
        "_spelled_text",
        "_text",
        "logprob_tokens",
        "reasoning_names",
        "spelled_ids",
        "spelling",
        "token_ids",
    )

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self.resume_blocker, self.is_plain = None, True
        self._first = b""  # The first event names the stream, and may have the prompt's ids.
        self._text = bytearray()
        self.token_ids = array("q")  # If the engine gives them.
        self.spelled_ids = 0  # How many had come by the last text. The rest begin a character.
        self.reasoning_names: tuple[str, ...] = ()  # The fields in which reasoning has come.
        self.logprob_tokens = 0  # How many have come with logprobs.
        self.spelling = bytearray()  # The bytes of those tokens.
        # The lengths of `spelling` and `_text` when tokens last came with, or right after, text.
        self._spelled_bytes = self._spelled_text = 0

    @property
    def held_bytes(self) -> int:
        ids = self.token_ids.itemsize * len(self.token_ids)
        return len(self._first) + len(self._text) + len(self.spelling) + ids

    @property
    def text_bytes(self) -> int:
        return len(self._text)

    @property
    def shown_tokens(self) -> int:
        """How many the stream has shown, by their ids or else by their logprobs."""
        return len(self.token_ids) or self.logprob_tokens

    @property
    def output_tokens(self) -> int:
        return super().output_tokens or self.shown_tokens

    @property
    def has_reasoning(self) -> bool:
        return _REASONING_END in self._text

    @property
    def pieces(self) -> list[str]:
        """The output so far, cut as the events cut it."""
        return [piece for _, piece in self.marked_pieces]

    @property
    def marked_pieces(self) -> list[tuple[bool, str]]:
        """Each piece, and before it whether it is reasoning."""
        return [(end == _REASONING_END, text.decode()) for text, end in _PIECE.findall(self._text)]

    @property
    def spelling_lags(self) -> bool:
        """SGLang may send a token's text first, and its logprobs in the next event."""
        return self._spelled_text < len(self._text)

    @property
    def spelling_of_text(self) -> bytes:
        """Without the tokens that have come since the last text's."""
        return bytes(self.spelling if self.spelling_lags else self.spelling[: self._spelled_bytes])

    def first_chunk(self) -> tuple[Json, list[int] | None]:
        """The first event, and the prompt's token ids if the engine has put them there."""
        first = parse_answer(self._first or b"{}")
        found = (place.get("prompt_token_ids") for place in [first, *(first.get("choices") or [])])
        return first, next(filter(None, found), None)

    @classmethod
    def check_whole(cls, worker: Worker, body: bytes) -> Usage | None:
        reply: _WholeReply | None = decode_event(_WHOLE_REPLY, body, worker)
        if reply is None:
            return None
        if not reply.choices:
            raise WorkerFault(worker, Cause.ERROR, "sent an answer without choices")
        check_reason(worker, reply.choices[0].finish_reason)
        return reply.usage

    def give_up(self, why: str) -> None:
        super().give_up(why)
        self._first, self.token_ids, self._text = b"{}", array("q"), bytearray()
        self.spelling = bytearray()

    def size_of_noting(self, data: bytes) -> int:
        try:
            choices = msgspec.json.decode(data, type=_Outputs).choices
        except (ValueError, RecursionError):
            return outline.decoded_size(data)
        fields = (field for choice in choices for field in msgspec.structs.astuple(choice))
        return sum(outline.decoded_size(bytes(field)) for field in fields)

    def note(self, data: bytes) -> Event:
        chunk: _Chunk | None = decode_event(_CHUNK, data, self.worker)
        if chunk is None:
            self.give_up(UNKNOWN_SHAPE)
            return OUTPUT
        self._first = self._first or data
        event = self._note_choice(chunk.choices[0]) if chunk.choices else NO_OUTPUT
        if chunk.usage is None:
            return event
        self.usage = chunk.usage
        return _WITH_USAGE[event]

    def note_text(self, data: bytes) -> bool:
        try:
            choice: _PlainChoice = _decode_plain(data).choices[0]
        except (ValueError, RecursionError):
            self.is_plain = False  # The stream is at its end, or all its events are like that.
            return False
        text, end = choice.text, _TEXT_END
        if (delta := choice.delta) is not None:
            text = delta.content
            if reasoning := delta.reasoning or delta.reasoning_content:
                if text or not self.reasoning_names:
                    return False
                text, end = reasoning, _REASONING_END
        if not text or self.has_calls or self.resume_blocker:
            return False
        self._text += text.encode() + end
        if choice.token_ids:
            self.token_ids.extend(choice.token_ids)
        self.spelled_ids = len(self.token_ids)
        return True

    def _note_choice(self, choice: _Choice) -> Event:
        event = OUTPUT
        if choice.finish_reason:
            check_reason(self.worker, choice.finish_reason)
            event = FINISH
        text = choice.text
        if (delta := choice.delta) is not None:
            text = delta.content
            if delta.function_call or delta.audio or delta.refusal:
                self.give_up("it has a `function_call`, audio or a refusal")
            parsed = delta.reasoning or delta.reasoning_content or delta.tool_calls
            if parsed or choice.logprobs or self.has_calls or not text:
                return self._note_turn(choice, delta, event)
        if self.resume_blocker is None:
            if choice.token_ids:
                self.token_ids.extend(choice.token_ids)
            if text:
                self._text += text.encode() + _TEXT_END
                self.spelled_ids = len(self.token_ids)
        return event if text or choice.token_ids or event is FINISH else NO_OUTPUT

    def _note_turn(self, choice: _Choice, delta: _Delta, event: Event) -> Event:
        """For an event of a chat that is anything but plain text."""
        had_calls, reasoning = self.has_calls, delta.reasoning or delta.reasoning_content
        self.has_calls = had_calls or bool(delta.tool_calls)
        if reasoning and not self.reasoning_names:
            names = ("reasoning", "reasoning_content")
            self.reasoning_names = tuple(name for name in names if getattr(delta, name))
        if self.resume_blocker is None:
            self.token_ids.extend(choice.token_ids or ())
            if (reasoning or delta.content) and not self.has_calls:
                self._text += reasoning.encode() + _REASONING_END if reasoning else b""
                self._text += delta.content.encode() + _TEXT_END if delta.content else b""
                self.spelled_ids = len(self.token_ids)
            if choice.logprobs is not None:
                self._note_logprobs(choice.logprobs, spell=not had_calls)
        if reasoning or delta.content or delta.tool_calls or event is FINISH:
            return event
        # A tag may open the reasoning, unseen. Until more comes, the chat can simply start again.
        has_begun = self._text or self.has_calls or self.resume_blocker
        return OUTPUT if has_begun and (choice.token_ids or choice.logprobs) else NO_OUTPUT

    def _note_logprobs(self, logprobs: _Logprobs, *, spell: bool) -> None:
        try:
            tokens = _TOKENS.decode(logprobs.content) or []
            spelling = b"".join(bytes(t.bytes) if t.bytes else t.token.encode() for t in tokens)
        except ValueError:  # Whoever uses the spelling checks it against the text.
            return
        self.logprob_tokens += len(tokens)
        if spell:
            self.spelling += spelling
            if tokens and self.spelling_lags and not self.has_calls:
                self._spelled_bytes, self._spelled_text = len(self.spelling), len(self._text)


class PassThroughTranscript(Transcript):
    """For answers that are passed on unread, such as a beam search's, whose beams share a stream.

    We do not know how many sequences to expect, so only `[DONE]` shows that all have ended.
    """

    __slots__ = ()

    @classmethod
    def check_whole(cls, worker: Worker, body: bytes) -> Usage | None:
        return usage_in(body)

    def note(self, data: bytes) -> Event:
        chunk: _WholeReply | None = decode_event(_WHOLE_REPLY, data, self.worker)
        self.usage = (chunk and chunk.usage) or self.usage
        for choice in chunk.choices if chunk else ():
            check_reason(self.worker, choice.finish_reason)
        return OUTPUT
