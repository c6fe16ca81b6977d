"""Follows a broken turn through its attempts, and makes their chunks one stream."""

import asyncio
from collections.abc import Iterator
from math import inf
from time import monotonic

from controlplane.workers import Worker
from proxy.budget import RETRY_SECONDS
from proxy.engines.openai_transcript import OpenAiTranscript
from proxy.engines.tokenizer import REST_SECONDS
from proxy.lifecycle.resume import translation
from proxy.lifecycle.resume.authority import Authority
from proxy.lifecycle.resume.breaks import Break
from proxy.lifecycle.resume.continuation import token_limit
from proxy.lifecycle.resume.safety import CannotResume, wait_for_room
from proxy.lifecycle.resume.stops import stops_in
from proxy.lifecycle.resume.turns.seams import (
    Join,
    Replay,
    Seam,
    SplitStops,
    TokenCount,
    check_json,
)
from proxy.lifecycle.resume.turns.turn import REASONING, TEXT, Turn, pieces_of
from proxy.lifecycle.resume.turns.ways import Plan, Trace, Way, Ways, are_alike
from proxy.lifecycle.resume.witnesses import Witnesses
from proxy.lifecycle.states import COUNTED, FINISHED, StreamState
from proxy.prompts.tokenizer import SCRATCH_BYTES
from proxy.protocol.chunks import CHAT, Json, envelope_of, wants_usage
from proxy.protocol.errors import NoRoom
from proxy.protocol.fields import Fields, encode, given, parse_answer, read
from proxy.protocol.sse import data_of
from proxy.request import Sequence

DECODED_BYTES_PER_BYTE = 6  # Of a chunk.
# A worker's death sends all of its streams to the others' tokenizers at once, and one that is slow
# is left alone for a while. A turn that needs one asks again, for this long.
WITNESS_PATIENCE, WITNESS_PAUSE = 3 * REST_SECONDS, 0.5


class TurnResumption:
    stopped = False  # The worker matches the stop strings, and `SplitStops` guards the seam.

    def __init__(self, sequence: Sequence, first: Break, witnesses: Witnesses) -> None:
        transcript, (opening, told_ids) = first.transcript, first.opening()
        self._sequence = sequence
        self._authority = Authority(witnesses, sequence, transcript.worker)
        self._limit = token_limit(sequence, transcript)
        self._ways = Ways(sequence, witnesses, self._authority, self._limit, told_ids)
        self._envelope = envelope_of(opening)
        self._prompt_tokens = len(told_ids or ()) or None
        self._sent = Turn(transcript.marked_pieces)
        self._trace = Trace.of(None, transcript)
        for choice in _choices_in(first.sent_calls):
            self._sent.add(choice)
        self._tokens: TokenCount | None = None
        if any(given(sequence.fields, name) for name in ("logprobs", "return_token_ids")):
            held = sum(map(TokenCount.of, _choices_in(first.held_calls)))
            self._tokens = TokenCount(
                (len(transcript.token_ids) or transcript.logprob_tokens) - held
            )
        self._reasoning_names = transcript.reasoning_names
        # Only a first chunk that had a call can have been held back.
        has_call = any(c.get("delta", {}).get("tool_calls") for c in opening.get("choices") or ())
        self._has_role = bool(first.sent_calls) or not has_call
        self._has_finished = first.state >= FINISHED
        # These are for the latest break.
        self._tried: set[Way] = set()
        self._why_not = ""
        self._patient_until = inf
        self._plans: list[tuple[Worker, Plan]] = []  # One for each kind of worker that was picked.
        # And these for the latest attempt.
        self._plan: Plan | None = None
        self._seam: Seam | None = None
        self._unchecked: list[Json] = []  # Chunks that wait for a check.
        self._stops: SplitStops | None = None
        self._unchecked_bytes = 0
        self._has_sent_more = False

    async def after(self, broken: Break) -> tuple[Sequence | None, list[bytes]]:
        sequence, transcript = self._sequence, broken.transcript
        if self._has_sent_more:
            self._trace, self._tried = Trace.of(self._plan, transcript), set()
        if broken.state >= FINISHED:
            return None, [] if broken.state is COUNTED else await self._usage(transcript)
        if self._is_exhausted(transcript):
            output: Json = {"delta": {}} if sequence.path == CHAT else {"text": ""}
            choice = {"index": 0, **output, "finish_reason": "length"}
            return None, [self._send({"choices": [choice]}), *await self._usage(transcript)]
        self._drop_plans()
        self._patient_until = inf
        sequence.timeline.resumes += 1
        sequence.resumes_left -= 1
        rest = sequence.continued(sequence.path, sequence.fields, self._limit)
        rest.continuation = self
        rest.routing.other_weights = self._authority.workers_with_other_weights()
        return rest, []

    def _is_exhausted(self, transcript: OpenAiTranscript) -> bool:
        """Whether the client has every token that it may have, and lacks only the finish reason."""
        has_all = (self._plan is None or self._has_sent_more) and not transcript.has_calls
        carried = len(self._plan.ids) if self._plan else 0
        tokens = carried + (_counted_tokens(transcript) or len(transcript.pieces))
        return has_all and self._limit is not None and tokens >= self._limit

    async def _usage(self, transcript: OpenAiTranscript) -> list[bytes]:
        """For a worker that died between its last token and its counts."""
        if not (wants_usage(self._sequence.fields) and transcript.resumable):
            return []
        if (prompt := self._prompt_tokens or await self._authority.prompt_tokens(None)) is None:
            return []
        if counted := _counted_tokens(transcript):
            output = counted + (len(self._plan.ids) if self._plan else 0)
        else:
            output = self._estimated_tokens()
        usage = translation.usage_of(prompt, output)
        if counted and self._sent.text_of(REASONING):
            count = await self._ways.reasoning_tokens(transcript.worker, self._sent, self._trace)
            usage["completion_tokens_details"] = {"reasoning_tokens": min(count, output)}
        return [self._send({"choices": [], "usage": usage})]

    def _estimated_tokens(self) -> int:
        """It falls short by a stop string and by the markup of calls, which no stream shows."""
        request, sent = self._sequence.request, self._sent
        if request.model.tokenizer is None:
            return sent.pieces
        tags = self._authority.reasoning_tags() if sent.text_of(REASONING) else None
        calls = (name + sent.text_of(index) for index, name in sent.call_names.items())
        text = "".join((sent.tagged(*tags or ("", "")), *calls))
        request.account.afford(len(text) * SCRATCH_BYTES)
        tokens = len(request.model.tokenizer.encode(text)) + 1  # The last one ends the turn.
        return min(tokens, self._limit or tokens)

    # The dispatcher's side, which `Continues` describes

    def suits(self, worker: Worker) -> bool:
        return self._plan_for(worker) is not None

    async def prepare_for(self, worker: Worker, deadline: float) -> None:
        request = self._sequence.request
        lacks_tokenizer = request.model.tokenizer_is_loading and not worker.engine.can.tokenize
        if lacks_tokenizer and monotonic() < deadline:
            await asyncio.sleep(RETRY_SECONDS)
            return
        tokens = self._tokens.sent if self._tokens else None
        try:
            plan = await self._ways.plan(worker, self._sent, self._trace, self._tried, tokens)
            if plan is not None:
                request.account.hold(plan.size)
                self._plans.append((worker, plan))
                return
        except NoRoom as shortage:
            await wait_for_room(shortage, deadline)
            return
        if not self._ways.lacked_witness:
            raise CannotResume(self._why_not)
        self._patient_until = min(self._patient_until, deadline, monotonic() + WITNESS_PATIENCE)
        if monotonic() > self._patient_until:
            raise CannotResume(f"no worker would tokenize it, and {self._why_not}")
        await asyncio.sleep(WITNESS_PAUSE)

    def request_for(self, worker: Worker) -> tuple[bytes, Fields]:
        self._plan = self._plan_for(worker)
        assert self._plan is not None
        return self._sequence.path, self._plan.fields

    def drop_way(self, why: str) -> bool:
        assert self._plan is not None
        self._tried.add(self._plan.way)
        self._why_not = why
        self._drop_plans()
        return True

    def _drop_plans(self) -> None:
        self._sequence.request.account.free(sum(plan.size for _, plan in self._plans))
        self._plans = []

    def _plan_for(self, worker: Worker) -> Plan | None:
        return next((plan for each, plan in self._plans if are_alike(each, worker)), None)

    # The relay's side, which `Resumption` describes

    def follow(self, transcript: OpenAiTranscript) -> None:
        plan = self._plan
        assert plan is not None
        self._stops = None
        if plan.way is Way.REPLAY:
            self._seam = Replay(self._sent)
        else:
            validated = plan.drops_format
            self._seam = Join(plan.channel, transcript, plan.prompt_ids, is_validated=validated)
            if stops := stops_in(self._sequence.fields):
                self._stops = SplitStops(stops, self._sent)
        if self._tokens is not None:
            self._tokens.to_skip = self._tokens.sent - len(plan.ids)
        self._take_unchecked()
        self._has_sent_more = False

    def splice(self, data: bytes) -> list[bytes]:
        assert self._plan is not None
        chunk = parse_answer(data)
        choices = chunk.get("choices") or []
        if not all(map(self._fit, choices)):
            return []
        chunk.pop("prompt_token_ids", None)
        if chunk.get("usage"):
            self._correct_usage(chunk, self._plan)
        if self._awaits_json:
            is_due = any(choice.get("finish_reason") for choice in choices)
        elif self._stops is not None:
            is_due = any(map(self._stops.has_enough, choices))
        else:
            return [self._send(chunk)]
        self._sequence.request.account.hold(size := DECODED_BYTES_PER_BYTE * len(data))
        self._unchecked_bytes += size
        self._unchecked.append(chunk)
        return self._checked() if is_due else []

    @property
    def _awaits_json(self) -> bool:
        """Whether the answer goes on without its grammar, and so must be validated as a whole."""
        return self._plan is not None and self._plan.drops_format and not self._has_finished

    def conclude(self, transcript: OpenAiTranscript, state: StreamState) -> list[bytes]:
        """A stream may end with `[DONE]` alone, and then these checks are still to do."""
        assert self._seam is not None
        self._seam.close()
        return self._checked() if self._unchecked else []

    def _correct_usage(self, chunk: Json, plan: Plan) -> None:
        if plan.way is not Way.REPLAY:
            usage = chunk["usage"] = translation.corrected_usage(chunk["usage"], len(plan.ids))
            translation.correct_reasoning_usage(
                usage, plan.reasoning_tokens, has_ended=plan.channel != REASONING
            )

    def _fit(self, choice: Json) -> bool:
        """Whether anything is left of the choice for the client."""
        assert self._seam is not None
        if self._tokens is not None:
            self._tokens.skip(choice)
        has_tokens = self._tokens is not None and TokenCount.of(choice) > 0
        return (self._seam.fit(choice) or has_tokens) and (self._tidy(choice) or has_tokens)

    def _tidy(self, choice: Json) -> bool:
        """Take out what only the proxy has asked for, and a second role. False if that was all."""
        choice.pop("prompt_token_ids", None)
        first = next(pieces_of(choice), None)
        if first and first.channel == REASONING and self._reasoning_names:
            first.rename(self._reasoning_names)  # Another engine may have another name for it.
        if choice.get("logprobs") and not given(self._sequence.fields, "logprobs"):
            choice["logprobs"] = None
        if not (self._has_role and (choice.get("delta") or {}).pop("role", None)):
            return True
        return any(pieces_of(choice)) or bool(choice.get("finish_reason"))

    def _checked(self) -> list[bytes]:
        chunks = self._take_unchecked()
        pieces = (p for chunk in chunks for c in chunk.get("choices") or () for p in pieces_of(c))
        added = list(pieces)
        if self._stops is not None:
            self._stops.check(added)
            self._stops = None
        if self._awaits_json:
            text = self._sent.text_of(TEXT) + "".join(p.text for p in added if p.channel == TEXT)
            check_json(text, read(self._sequence.fields, "response_format", dict) or {})
        return list(map(self._send, chunks))

    def _take_unchecked(self) -> list[Json]:
        self._sequence.request.account.free(self._unchecked_bytes)
        chunks, self._unchecked, self._unchecked_bytes = self._unchecked, [], 0
        return chunks

    def _send(self, chunk: Json) -> bytes:
        count = self._sent.pieces
        for choice in chunk.get("choices") or ():
            self._sent.add(choice)
            self._has_role = True
            self._has_finished |= bool(choice.get("finish_reason"))
            if self._tokens is not None:
                self._tokens.sent += TokenCount.of(choice)
        self._has_sent_more |= self._sent.pieces > count
        return encode(chunk | self._envelope)


def _choices_in(events: list[bytes]) -> Iterator[Json]:
    for event in events:
        yield from parse_answer(data_of(event)).get("choices") or ()


def _counted_tokens(transcript: OpenAiTranscript) -> int:
    """0 if the stream does not show them."""
    spelled = transcript.logprob_tokens
    return len(transcript.token_ids) or (spelled and spelled + transcript.spelling_lags)
