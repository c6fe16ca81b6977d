"""Resumes a stream of plain text: a completion, or a chat that no parser or grammar touches."""

import asyncio
from copy import copy
from time import monotonic

from controlplane.workers import Worker
from proxy.budget import RETRY_SECONDS
from proxy.engines import ANY_DIALECT
from proxy.engines.openai_transcript import OpenAiTranscript
from proxy.lifecycle.resume import translation
from proxy.lifecycle.resume.authority import KEPT_BYTES_PER_ID, LISTED_BYTES_PER_ID, Authority
from proxy.lifecycle.resume.breaks import Break
from proxy.lifecycle.resume.continuation import Continuation, token_limit
from proxy.lifecycle.resume.output import Output
from proxy.lifecycle.resume.safety import CannotResume, needs_token_ids, wait_for_room
from proxy.lifecycle.resume.stops import StopStrings, stops_in
from proxy.lifecycle.resume.witnesses import Witnesses
from proxy.lifecycle.states import COUNTED, FINISHED, StreamState
from proxy.prompts.tokenizer import SCRATCH_BYTES
from proxy.protocol.chunks import CHAT, COMPLETIONS, Json, envelope_of, wants_usage
from proxy.protocol.errors import NoRoom
from proxy.protocol.fields import Fields, encode, given, parse_answer
from proxy.request import Sequence, Timeline


class TextResumption:
    def __init__(
        self, sequence: Sequence, transcript: OpenAiTranscript, witnesses: Witnesses
    ) -> None:
        """`transcript` is that of the first attempt that broke."""
        stops = stops_in(sequence.fields)
        keeps_stop = any(given(sequence.fields, name) for name in ANY_DIALECT.keep_stop)
        sent = "".join(transcript.pieces)
        self._sequence = sequence
        self._began_on = transcript.worker
        self._authority = Authority(witnesses, sequence, transcript.worker)
        self._limit = token_limit(sequence, transcript)
        self._envelope: Json = {}
        self._prompt_tokens: int | None = None
        self._output = Output(None)
        self._continuation: Continuation | None = None  # The latest.
        self._charged = 0  # To the request's account, for the prompt.
        self._has_stops = bool(stops)
        self._stops = StopStrings(stops, sent, include_stop=keeps_stop)

    async def begin(self, broken: Break, deadline: float) -> None:
        """Find out the prompt. Until `deadline`, this waits for the tokenizer and for memory."""
        transcript, request = broken.transcript, self._sequence.request
        if broken.state is COUNTED:
            return None
        needs_tokenizer = not transcript.token_ids or self._has_stops
        while True:
            if needs_tokenizer and request.model.tokenizer_is_loading and monotonic() < deadline:
                await asyncio.sleep(RETRY_SECONDS)
                continue
            try:
                request.account.afford(transcript.text_bytes * SCRATCH_BYTES)
                return await self._read_prompt(broken)
            except NoRoom as shortage:
                await wait_for_room(shortage, deadline)

    async def _read_prompt(self, broken: Break) -> None:
        sequence, account = self._sequence, self._sequence.request.account
        transcript, (first, told) = broken.transcript, broken.opening()
        self._envelope = envelope_of(first)
        goes_on_from_ids = broken.state < FINISHED and (
            needs_token_ids(sequence) or transcript.worker.engine.can.take_token_ids
        )
        ids = await self._authority.prompt_ids(told) if goes_on_from_ids else None
        count = len(ids or ())
        account.afford(count * LISTED_BYTES_PER_ID)
        if wants_usage(sequence.fields):
            self._prompt_tokens = count or await self._authority.prompt_tokens(told)
        account.hold(size := count * KEPT_BYTES_PER_ID + len(sequence.fields.get("prompt", b"")))
        self._output, self._charged = Output(ids), size

    @property
    def stopped(self) -> bool:
        """A stop string has ended the answer, which the worker does not know."""
        return self._stops.stopped

    async def after(self, broken: Break) -> tuple[Sequence | None, list[bytes]]:
        transcript = broken.transcript
        if broken.state >= FINISHED:
            return None, self.conclude(transcript, broken.state)
        if not self._can_tokenize(transcript):
            raise CannotResume("the proxy has no memory to tokenize its text")

        pieces = transcript.pieces
        ids, unsent = await self._output_ids(transcript, pieces)
        self._output.add([*pieces, unsent] if unsent else pieces, ids)
        exhausted = self._limit is not None and self._output.tokens >= self._limit
        choice = {"index": 0, "text": unsent, "finish_reason": "length" if exhausted else None}
        events = [self._chunk(choices=[self._choice(choice)])] if unsent or exhausted else []
        if exhausted or self.stopped:
            return None, events + self._usage()

        sequence = self._sequence
        continuation = Continuation(sequence, self._output, self._limit, self._began_on)
        self._continuation = continuation
        fields = continuation.routed_fields
        rest = sequence.resumed(COMPLETIONS, fields, continuation.max_tokens, self)
        rest.routing.other_weights = self._authority.workers_with_other_weights()
        return rest, events

    def fork(self, timeline: Timeline, more_resumes: int) -> "TextResumption":
        twin = copy(self)
        twin._sequence = self._sequence.forked(timeline)
        twin._sequence.resumes_left += more_resumes
        twin._output, twin._stops = copy(self._output), copy(self._stops)
        twin._continuation, twin._charged = copy(self._continuation), 0
        return twin

    def discard(self) -> None:
        self._sequence.request.account.free(self._charged)
        self._charged = 0

    # The dispatcher's side, which `Continues` describes

    def suits(self, worker: Worker) -> bool:
        return self._output.prompt_ids is None or self._authority.trusts(worker)

    async def prepare_for(self, worker: Worker, deadline: float) -> None:
        sequence, authority = self._sequence, self._authority
        if await authority.vet(worker):
            return
        if not needs_token_ids(sequence):
            self._output.prompt_ids = None  # From here on, it goes on from its text.
            self._continuation = Continuation(sequence, self._output, self._limit, self._began_on)
            return
        trusted, avoid = authority.trusted_workers(), sequence.routing.avoid
        can_decode = not all(each.only_prefills for each in trusted)
        # A worker that has failed the stream is still a better choice than this one.
        wanted = (avoid | {worker.id}) - {each.id for each in trusted}
        if not can_decode or (wanted == avoid and monotonic() > deadline):
            raise CannotResume("no worker is left that is known to have its vocabulary")
        if wanted == avoid:
            await asyncio.sleep(RETRY_SECONDS)
        else:
            avoid.clear()  # The sequence and its continuations share this set.
            avoid |= wanted

    def request_for(self, worker: Worker) -> tuple[bytes, Fields]:
        assert self._continuation is not None
        return self._continuation.request_for(worker)

    def drop_way(self, why: str) -> bool:
        return False

    async def _output_ids(
        self, transcript: OpenAiTranscript, pieces: list[str]
    ) -> tuple[list[int] | None, str]:
        """The ids of an attempt's output, and any text that its worker made but never sent."""
        output, told, text = self._output, transcript.token_ids, "".join(pieces)
        if told and not self._has_stops:
            return told[: transcript.spelled_ids].tolist(), ""
        if output.prompt_ids is None and self._authority.vocabulary_agrees is None:
            # It goes on from its text, so the ids are only counted.
            tokenizer = self._sequence.request.model.tokenizer
        else:
            tokenizer = await self._authority.tokenizer(text)
        if tokenizer is None:
            return await self._authority.output_ids(text), ""
        if told:
            return output.catch_up(tokenizer, told.tolist(), text)
        return output.tokenize(tokenizer, pieces), ""

    def follow(self, transcript: OpenAiTranscript) -> None:
        pass

    def splice(self, data: bytes) -> list[bytes]:
        chunk = parse_answer(data)
        choices = chunk.get("choices") or []
        assert self._continuation is not None
        if any(map(translation.only_opens, choices)) or not self._continuation.review(chunk):
            return []
        chunk["choices"] = [self._choice(choice) for choice in choices]
        if chunk.get("usage"):
            chunk["usage"] = translation.corrected_usage(chunk["usage"], self._output.tokens)
        return [encode(chunk | self._envelope)]

    def conclude(self, transcript: OpenAiTranscript, state: StreamState) -> list[bytes]:
        if state is COUNTED or not (transcript.resumable and self._can_tokenize(transcript)):
            return []
        pieces, tokenizer = transcript.pieces, self._sequence.request.model.tokenizer
        ids = transcript.token_ids.tolist() or None
        if ids is None and tokenizer is not None:
            ids = self._output.tokenize(tokenizer, pieces)
        self._output.add(pieces, ids)
        return self._usage()

    def _can_tokenize(self, transcript: OpenAiTranscript) -> bool:
        try:
            self._sequence.request.account.afford(transcript.text_bytes * SCRATCH_BYTES)
        except NoRoom:
            return False
        return True

    def _choice(self, choice: Json) -> Json:
        text = self._stops.feed(translation.text_of(choice))
        if self.stopped:
            choice["finish_reason"] = "stop"
        elif choice.get("finish_reason"):
            text += self._stops.flush()
        if self._sequence.path == CHAT:
            return translation.chat_choice(choice, text)
        return translation.completion_choice(choice, text, len(self._output.text))

    def _usage(self) -> list[bytes]:
        if self._prompt_tokens is None:
            return []
        usage = translation.usage_of(self._prompt_tokens, self._output.tokens)
        return [self._chunk(choices=[], usage=usage)]

    def _chunk(self, **parts: object) -> bytes:
        return encode(self._envelope | parts)
