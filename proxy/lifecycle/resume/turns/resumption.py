"""Follows a broken turn through its attempts, and decides after each how it is to go on."""

import asyncio
from copy import copy, deepcopy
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
from proxy.lifecycle.resume.turns.splicer import ClientStream, Splicer
from proxy.lifecycle.resume.turns.turn import REASONING
from proxy.lifecycle.resume.turns.ways import Plan, Trace, Way, Ways, are_alike
from proxy.lifecycle.resume.witnesses import Witnesses
from proxy.lifecycle.states import COUNTED, FINISHED, StreamState
from proxy.prompts.tokenizer import SCRATCH_BYTES
from proxy.protocol.chunks import CHAT, Json, wants_usage
from proxy.protocol.errors import NoRoom
from proxy.protocol.fields import Fields
from proxy.request import Sequence, Timeline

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
        self._prompt_tokens = len(told_ids or ()) or None
        self._client = ClientStream(sequence.fields, first, opening)
        self._trace = Trace.of(None, transcript)
        # These are for the latest break.
        self._tried: set[Way] = set()
        self._why_not = ""
        self._patient_until = inf
        self._plans: list[tuple[Worker, Plan]] = []  # One for each kind of worker that was picked.
        # And these for the latest attempt.
        self._plan: Plan | None = None
        self._splicer: Splicer | None = None

    async def after(self, broken: Break) -> tuple[Sequence | None, list[bytes]]:
        sequence, transcript = self._sequence, broken.transcript
        if self._splicer is not None and self._splicer.has_sent_output:
            self._trace, self._tried = Trace.of(self._plan, transcript), set()
        if broken.state >= FINISHED:
            return None, [] if broken.state is COUNTED else await self._usage(transcript)
        if self._is_exhausted(transcript):
            output: Json = {"delta": {}} if sequence.path == CHAT else {"text": ""}
            choice = {"index": 0, **output, "finish_reason": "length"}
            return None, [self._client.add({"choices": [choice]}), *await self._usage(transcript)]
        self._drop_plans()
        self._patient_until = inf
        rest = sequence.resumed(sequence.path, sequence.fields, self._limit, self)
        rest.routing.other_weights = self._authority.workers_with_other_weights()
        return rest, []

    def fork(self, timeline: Timeline, more_resumes: int) -> "TurnResumption":
        twin = copy(self)
        twin._sequence = self._sequence.forked(timeline)
        twin._sequence.resumes_left += more_resumes
        twin._client, twin._tried, twin._plans = deepcopy(self._client), set(self._tried), []
        twin._splicer = self._splicer and self._splicer.without_unchecked()
        return twin

    def discard(self) -> None:
        self._drop_plans()
        if self._splicer is not None:
            self._splicer.take_unchecked()

    def would_take(self, first_call: bytes) -> bool:
        """Whether the continuation will pass its seam, when the calls that are held are let go."""
        return self._splicer is not None and self._splicer.would_take(first_call)

    def _is_exhausted(self, transcript: OpenAiTranscript) -> bool:
        """Whether the client has every token that it may have, and lacks only the finish reason."""
        is_level = self._splicer is None or self._splicer.has_sent_output
        has_all = is_level and not transcript.has_calls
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
        if counted and (sent := self._client.turn).text_of(REASONING):
            count = await self._ways.reasoning_tokens(transcript.worker, sent, self._trace)
            usage["completion_tokens_details"] = {"reasoning_tokens": min(count, output)}
        return [self._client.add({"choices": [], "usage": usage})]

    def _estimated_tokens(self) -> int:
        """It falls short by a stop string and by the markup of calls, which no stream shows."""
        request, sent = self._sequence.request, self._client.turn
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
        sent, tokens = self._client.turn, self._client.tokens.sent if self._client.tokens else None
        try:
            plan = await self._ways.plan(worker, sent, self._trace, self._tried, tokens)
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
        assert self._plan is not None
        if self._splicer is not None:
            self._splicer.take_unchecked()  # They are lost with their attempt.
        self._splicer = Splicer(self._sequence, self._client, self._plan, transcript)

    def splice(self, data: bytes) -> list[bytes]:
        assert self._splicer is not None
        return self._splicer.splice(data)

    def conclude(self, transcript: OpenAiTranscript, state: StreamState) -> list[bytes]:
        assert self._splicer is not None
        return self._splicer.conclude()


def _counted_tokens(transcript: OpenAiTranscript) -> int:
    """0 if the stream does not show them."""
    spelled = transcript.logprob_tokens
    return len(transcript.token_ids) or (spelled and spelled + transcript.spelling_lags)
