"""The state of a stream that has broken at least once."""

import asyncio
import dataclasses
from array import array
from time import monotonic
from typing import Self

import msgspec
from msgspec import Raw

from proxy.budget import RETRY_SECONDS
from proxy.engines.transcript import OpenAiTranscript
from proxy.lifecycle.resume import seam
from proxy.lifecycle.resume.continuation import continuation_fields, token_limit
from proxy.lifecycle.resume.output import Output
from proxy.lifecycle.resume.safety import CannotResume, obstacle
from proxy.lifecycle.resume.stops import StopStrings
from proxy.prompts import Untokenizable
from proxy.prompts.tokenizer import SCRATCH_BYTES
from proxy.protocol.chunks import Json, envelope_of, wants_usage
from proxy.protocol.errors import NoRoom, detach
from proxy.protocol.fields import encode, given, parse_answer, read
from proxy.request import CHAT, COMPLETIONS, Job
from proxy.routing.requests import UNREAD

_KEEP_STOP_FIELDS = ("include_stop_str_in_output", "no_stop_trim")

# What each of the prompt's ids takes: kept in an array and in the continuation, and in a list.
KEPT_BYTES_PER_ID = 12
LISTED_BYTES_PER_ID = 48


class Resumption:
    def __init__(self, job: Job, first: Json, prompt_ids: "array[int] | None", sent: str) -> None:
        stop = read(job.fields, "stop", str | list[str]) or []
        keeps_stop = any(given(job.fields, name) for name in _KEEP_STOP_FIELDS)
        self._job = job
        self._envelope = envelope_of(first)
        self._prompt_ids = prompt_ids
        self._output = Output(prompt_ids, job.model.tokenizer)
        self._has_stops = bool(stop)
        self._stops = StopStrings(
            [stop] if isinstance(stop, str) else stop, sent, include_stop=keeps_stop
        )

    @classmethod
    async def begin(
        cls, job: Job, transcript: OpenAiTranscript, told_ids: Raw | None, deadline: float
    ) -> Self:
        """`told_ids` are the prompt's, if the hand-off revealed them.

        Until `deadline`, this waits for the model's tokenizer and for memory.
        """
        if not transcript.finished and (reason := obstacle(job.fields, transcript)):
            raise CannotResume(reason)
        has_ids = transcript.token_ids and not given(job.fields, "stop")
        needs_tokenizer = not (has_ids or transcript.counted)
        while True:
            may_wait = monotonic() < deadline
            if not (may_wait and needs_tokenizer and job.model.tokenizer_is_loading):
                try:
                    job.account.afford(transcript.text_bytes * SCRATCH_BYTES)
                    return await cls._prepare(job, transcript, told_ids)
                except NoRoom as shortage:
                    if shortage.final or not may_wait:
                        raise CannotResume(f"it is over the limit of {shortage.limit}") from None
                    detach(shortage)
            await asyncio.sleep(RETRY_SECONDS)

    @classmethod
    async def _prepare(cls, job: Job, transcript: OpenAiTranscript, told_ids: Raw | None) -> Self:
        first = parse_answer(transcript.first or b"{}")
        ids = msgspec.json.decode(told_ids) if told_ids else _ids_in(first)
        try:
            if ids is None and job.model.tokenizer is not None:
                ids = await job.model.tokenizer.encode_prompt(job.fields, job.account)
            prompt_ids = None if ids is None else array("I", ids)
        except (Untokenizable, TypeError, OverflowError) as error:
            detach(error)
            prompt_ids = None
        count = len(prompt_ids or ())
        job.account.afford(count * LISTED_BYTES_PER_ID)
        job.account.hold(count * KEPT_BYTES_PER_ID + len(job.fields.get("prompt", b"")))
        return cls(job, first, prompt_ids, "".join(transcript.pieces))

    @property
    def stopped(self) -> bool:
        """A stop string has ended the answer, which the worker does not know."""
        return self._stops.stopped

    def after(self, transcript: OpenAiTranscript) -> tuple[Job | None, list[bytes]]:
        """Take in a failed attempt. Gives the job that remains, and events to send meanwhile."""
        if transcript.finished:
            return None, self.conclude(transcript)
        if not transcript.resumable:
            raise CannotResume(transcript.hindrance)
        if not self._can_tokenize(transcript):
            raise CannotResume("the proxy has no memory to tokenize its text")

        unsent = self._output.add(transcript, text_may_lag=self._has_stops)
        limit = token_limit(self._job, transcript.worker)
        exhausted = limit is not None and self._output.tokens >= limit
        choice = {"index": 0, "text": unsent, "finish_reason": "length" if exhausted else None}
        events = [self._chunk(choices=[self._choice(choice)])] if unsent or exhausted else []
        if exhausted or self.stopped:
            return None, events + self._usage()

        fields = continuation_fields(self._job, self._output, transcript.worker)
        # It is still the same request: it keeps its place in the queue, and its restrictions.
        job, max_tokens = self._job, read(fields, "max_tokens", int)
        ask = dataclasses.replace(job.ask, fields=fields, max_tokens=max_tokens, prompt=UNREAD)
        job.timeline.resumes += 1
        job.resumes_left -= 1
        return msgspec.structs.replace(job, path=COMPLETIONS, fields=fields, ask=ask), events

    def splice(self, data: bytes) -> bytes:
        """An event of the continuation, as an event of the client's stream."""
        chunk = parse_answer(data)
        chunk["choices"] = [self._choice(choice) for choice in chunk.get("choices") or []]
        if chunk.get("usage"):
            chunk["usage"] = seam.corrected_usage(chunk["usage"], self._output.tokens)
        return encode(chunk | self._envelope)

    def conclude(self, transcript: OpenAiTranscript) -> list[bytes]:
        """The events that the last worker still owed after its last token."""
        if transcript.counted or not (transcript.resumable and self._can_tokenize(transcript)):
            return []
        self._output.add(transcript, text_may_lag=False)
        return self._usage()

    def _can_tokenize(self, transcript: OpenAiTranscript) -> bool:
        try:
            self._job.account.afford(transcript.text_bytes * SCRATCH_BYTES)
        except NoRoom:
            return False
        return True

    def _choice(self, choice: Json) -> Json:
        choice["text"] = self._stops.feed(choice.get("text") or "")
        if self.stopped:
            choice["finish_reason"] = "stop"
        elif choice.get("finish_reason"):
            choice["text"] += self._stops.flush()
        if self._job.path == CHAT:
            return seam.chat_choice(choice)
        return seam.completion_choice(choice, len(self._output.text))

    def _usage(self) -> list[bytes]:
        if self._prompt_ids is None or not wants_usage(self._job.fields):
            return []
        usage = seam.usage_of(len(self._prompt_ids), self._output.tokens)
        return [self._chunk(choices=[], usage=usage)]

    def _chunk(self, **parts: object) -> bytes:
        return encode(self._envelope | parts)


def _ids_in(first: Json) -> list[int] | None:
    """Asked for token ids, vLLM has the prompt's in the first event."""
    found = (place.get("prompt_token_ids") for place in [first, *(first.get("choices") or [])])
    return next(filter(None, found), None)
