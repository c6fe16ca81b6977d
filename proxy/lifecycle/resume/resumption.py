"""What is known of a stream that has broken at least once."""

import asyncio
from array import array
from time import monotonic
from typing import Self

import msgspec
from msgspec import Raw

from proxy.budget import RETRY_SECONDS
from proxy.engines import ANY_DIALECT
from proxy.engines.transcript import OpenAiTranscript
from proxy.lifecycle.resume import translation
from proxy.lifecycle.resume.continuation import continuation_fields, token_limit
from proxy.lifecycle.resume.output import Output
from proxy.lifecycle.resume.safety import CannotResume, why_not_resumable
from proxy.lifecycle.resume.stops import StopStrings
from proxy.lifecycle.states import COUNTED, FINISHED, StreamState
from proxy.prompts import Untokenizable
from proxy.prompts.tokenizer import SCRATCH_BYTES
from proxy.protocol.chunks import CHAT, COMPLETIONS, Json, envelope_of, wants_usage
from proxy.protocol.errors import NoRoom, detach
from proxy.protocol.fields import encode, given, parse_answer, read
from proxy.request import Sequence

# What each of the prompt's ids takes: kept in an array and in the continuation, and in a list.
KEPT_BYTES_PER_ID = 12
LISTED_BYTES_PER_ID = 48


class Resumption:
    def __init__(
        self, sequence: Sequence, first: Json, prompt_ids: "array[int] | None", sent: str
    ) -> None:
        stop = read(sequence.fields, "stop", str | list[str]) or []
        keeps_stop = any(given(sequence.fields, name) for name in ANY_DIALECT.keep_stop)
        self._sequence = sequence
        self._envelope = envelope_of(first)
        self._prompt_ids = prompt_ids
        self._output = Output(prompt_ids, sequence.request.model.tokenizer)
        self._has_stops = bool(stop)
        self._stops = StopStrings(
            [stop] if isinstance(stop, str) else stop, sent, include_stop=keeps_stop
        )

    @classmethod
    async def begin(
        cls,
        sequence: Sequence,
        transcript: OpenAiTranscript,
        state: StreamState,
        told_ids: Raw | None,
        deadline: float,
    ) -> Self:
        """`told_ids` are the prompt's, if the hand-off revealed them.

        Until `deadline`, this waits for the model's tokenizer and for memory.
        """
        if state < FINISHED and (reason := why_not_resumable(sequence.fields, transcript)):
            raise CannotResume(reason)
        has_ids = transcript.token_ids and not given(sequence.fields, "stop")
        needs_tokenizer = not (has_ids or state is COUNTED)
        while True:
            may_wait = monotonic() < deadline
            if not (may_wait and needs_tokenizer and sequence.request.model.tokenizer_is_loading):
                try:
                    sequence.request.account.afford(transcript.text_bytes * SCRATCH_BYTES)
                    return await cls._prepare(sequence, transcript, told_ids)
                except NoRoom as shortage:
                    if shortage.final or not may_wait:
                        raise CannotResume(f"it is over the limit of {shortage.limit}") from None
                    detach(shortage)
            await asyncio.sleep(RETRY_SECONDS)

    @classmethod
    async def _prepare(
        cls, sequence: Sequence, transcript: OpenAiTranscript, told_ids: Raw | None
    ) -> Self:
        tokenizer, account = sequence.request.model.tokenizer, sequence.request.account
        first, ids = transcript.first_chunk()
        if told_ids:
            ids = msgspec.json.decode(told_ids)
        try:
            if ids is None and tokenizer is not None:
                ids = await tokenizer.encode_prompt(sequence.fields, account)
            prompt_ids = None if ids is None else array("I", ids)
        except (Untokenizable, TypeError, OverflowError) as error:
            detach(error)
            prompt_ids = None
        count = len(prompt_ids or ())
        account.afford(count * LISTED_BYTES_PER_ID)
        account.hold(count * KEPT_BYTES_PER_ID + len(sequence.fields.get("prompt", b"")))
        return cls(sequence, first, prompt_ids, "".join(transcript.pieces))

    @property
    def stopped(self) -> bool:
        """A stop string has ended the answer, which the worker does not know."""
        return self._stops.stopped

    def after(
        self, transcript: OpenAiTranscript, state: StreamState
    ) -> tuple[Sequence | None, list[bytes]]:
        """Take in a failed attempt. Gives what is left to generate, and events to send at once."""
        if state >= FINISHED:
            return None, self.conclude(transcript, state)
        if not transcript.resumable:
            raise CannotResume(transcript.resume_blocker)
        if not self._can_tokenize(transcript):
            raise CannotResume("the proxy has no memory to tokenize its text")

        unsent = self._output.add(transcript, finished=False, text_may_lag=self._has_stops)
        limit = token_limit(self._sequence, transcript.worker)
        exhausted = limit is not None and self._output.tokens >= limit
        choice = {"index": 0, "text": unsent, "finish_reason": "length" if exhausted else None}
        events = [self._chunk(choices=[self._choice(choice)])] if unsent or exhausted else []
        if exhausted or self.stopped:
            return None, events + self._usage()

        fields = continuation_fields(self._sequence, self._output, transcript.worker)
        sequence = self._sequence
        sequence.timeline.resumes += 1
        sequence.resumes_left -= 1
        return sequence.continued(COMPLETIONS, fields, read(fields, "max_tokens", int)), events

    def splice(self, data: bytes) -> bytes:
        """An event of the continuation, as an event of the client's stream."""
        chunk = parse_answer(data)
        chunk["choices"] = [self._choice(choice) for choice in chunk.get("choices") or []]
        if chunk.get("usage"):
            chunk["usage"] = translation.corrected_usage(chunk["usage"], self._output.tokens)
        return encode(chunk | self._envelope)

    def conclude(self, transcript: OpenAiTranscript, state: StreamState) -> list[bytes]:
        """The events that the last worker still owed after its last token."""
        if state is COUNTED or not (transcript.resumable and self._can_tokenize(transcript)):
            return []
        self._output.add(transcript, finished=True)
        return self._usage()

    def _can_tokenize(self, transcript: OpenAiTranscript) -> bool:
        try:
            self._sequence.request.account.afford(transcript.text_bytes * SCRATCH_BYTES)
        except NoRoom:
            return False
        return True

    def _choice(self, choice: Json) -> Json:
        choice["text"] = self._stops.feed(choice.get("text") or "")
        if self.stopped:
            choice["finish_reason"] = "stop"
        elif choice.get("finish_reason"):
            choice["text"] += self._stops.flush()
        if self._sequence.path == CHAT:
            return translation.chat_choice(choice)
        return translation.completion_choice(choice, len(self._output.text))

    def _usage(self) -> list[bytes]:
        if self._prompt_ids is None or not wants_usage(self._sequence.fields):
            return []
        usage = translation.usage_of(len(self._prompt_ids), self._output.tokens)
        return [self._chunk(choices=[], usage=usage)]

    def _chunk(self, **parts: object) -> bytes:
        return encode(self._envelope | parts)
