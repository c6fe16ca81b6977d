"""The ways to ask a worker for the rest of a turn, and the order in which they are tried."""

from array import array
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from math import inf
from typing import Self

import msgspec
from msgspec import Raw, Struct

from controlplane.workers import Worker
from proxy.engines import ADAPTERS
from proxy.engines.openai_transcript import OpenAiTranscript
from proxy.lifecycle.resume import safety
from proxy.lifecycle.resume.authority import KEPT_BYTES_PER_ID, LISTED_BYTES_PER_ID, Authority
from proxy.lifecycle.resume.continuation import for_the_rest
from proxy.lifecycle.resume.output import Output
from proxy.lifecycle.resume.turns.turn import REASONING, TEXT, Channel, Turn
from proxy.lifecycle.resume.witnesses import IsWitness, Witnesses
from proxy.prompts import ChatStyle
from proxy.protocol.chunks import CHAT
from proxy.protocol.fields import Fields, decode_fields, given, is_text, raw, without
from proxy.request import Sequence


class Way(Enum):
    IDS = auto()  # The prompt's token ids, and then the output's.
    MESSAGE = auto()  # The raw output as the chat's last message, which the engine continues.
    REPLAY = auto()  # The request as it was.


class Plan(Struct):
    way: Way
    fields: Fields
    raw_output: str = ""  # What has moved into the prompt, and below as token ids.
    ids: list[int] = []
    prompt_ids: "array[int] | None" = None  # All that the worker is to confirm, if its engine does.
    size: int = 0  # The bytes that it holds beyond the client's request.
    reasoning_tokens: int = 0  # Among `ids`, as the engine counts them.
    channel: Channel = TEXT  # That of the client's last piece.
    drops_format: bool = False  # Its rest must then be checked against the `response_format`.


class Trace(Struct, frozen=True):
    """A turn's tokens as far as the client's last piece, by their ids or else by their bytes."""

    ids: list[int] | None = None
    spelling: bytes | None = None
    lags: bool = False  # The last piece's own tokens may be missing.

    @classmethod
    def of(cls, plan: Plan | None, transcript: OpenAiTranscript) -> Self:
        """`plan` is how the attempt was asked for, unless it was the first."""
        if transcript.token_ids:
            ids = transcript.token_ids[: transcript.spelled_ids].tolist()
            return cls(ids=(plan.ids if plan else []) + ids)
        if transcript.logprob_tokens or transcript.worker.reasoning_logprobs:
            spelling = (plan.raw_output if plan else "").encode() + transcript.spelling_of_text
            return cls(spelling=spelling, lags=transcript.spelling_lags)
        return cls()


class _Cut(Struct):
    """The raw output up to the client's last character."""

    text: str
    ids: list[int] | None  # If the engine's own end there.
    is_exact: bool  # As far as we know, it ends with one of the model's tokens.

    @classmethod
    def of(
        cls, sent: Turn, whole: str, ids: list[int] | None = None, *, lags: bool = False
    ) -> Self | None:
        if (text := sent.cut(whole, lags=lags)) is None:
            return None
        return cls(text, ids if text == whole else None, len(text) >= len(whole))


class Ways:
    def __init__(
        self,
        sequence: Sequence,
        witnesses: Witnesses,
        authority: Authority,
        limit: int | None,
        told_ids: list[int] | None,
    ) -> None:
        """`told_ids` are the prompt's, if the first worker told them."""
        self._sequence = sequence
        self._witnesses = witnesses
        self._authority = authority
        self._limit = limit
        self._told_ids = array("q", told_ids or ())
        self.lacked_witness = False  # The last plan needed a worker's tokenizer, and none answered.

    async def plan(
        self, worker: Worker, sent: Turn, trace: Trace, tried: set[Way], tokens: int | None
    ) -> Plan | None:
        """The first way that is open to this worker, and has not been tried.

        If the client gets tokens beside its text, a join must carry exactly those `tokens`.
        """
        fields, self.lacked_witness = self._sequence.fields, False
        replay = None if Way.REPLAY in tried else Plan(Way.REPLAY, fields)
        # A grammar waits for the reasoning's end. Once it has begun, it can only be left out.
        drops_format = safety.is_constrained(fields) and bool(sent.text_of(TEXT))
        if (drops_format and replay) or not self._can_join(sent, trace, drops_format):
            return replay
        cut = await self._cut(worker, sent, trace)
        # From a cut that is not exact a model goes on well, but perhaps not as it would have.
        if cut is None or (replay and not cut.is_exact):
            return replay
        if drops_format:
            fields = without(fields, "response_format")
        builders: dict[Way, Callable[[Worker, Fields, _Cut], Awaitable[Plan | None]]] = {
            Way.IDS: self._by_ids,
            Way.MESSAGE: self._by_message,
        }
        for way, build in builders.items():
            plan = None if way in tried else await build(worker, fields, cut)
            if plan and tokens in (None, len(plan.ids)) and len(plan.ids) < (self._limit or inf):
                plan.channel, plan.drops_format = sent.last_channel, drops_format
                plan.reasoning_tokens = await self._count_reasoning(worker, sent, cut)
                return plan
        return replay

    async def reasoning_tokens(self, worker: Worker, sent: Turn, trace: Trace) -> int:
        """Of a turn that has ended, as this worker would have counted them."""
        return await self._count_reasoning(worker, sent, await self._cut(worker, sent, trace))

    async def _count_reasoning(self, worker: Worker, sent: Turn, cut: _Cut | None) -> int:
        reasoning = sent.text_of(REASONING)
        if cut is not None:
            with_tags = worker.engine.can.count_reasoning_tags
            reasoning = sent.reasoning_in(cut.text, with_tags=with_tags)
        return len(await self._encode(reasoning) or ()) if reasoning else 0

    def _can_join(self, sent: Turn, trace: Trace, drops_format: bool) -> bool:
        fields = self._sequence.fields
        if self._sequence.path != CHAT or sent.call_names or not sent.pieces:
            return False
        if drops_format:
            return not safety.has_other_grammar(fields)
        # Some grammars cover the reasoning too, and would begin it again. Only tokens show that.
        return trace != Trace() or not safety.is_constrained(fields)

    async def _cut(self, worker: Worker, sent: Turn, trace: Trace) -> _Cut | None:
        if trace.ids is not None:
            return await self._cut_ids(worker, sent, trace.ids)
        if trace.spelling is not None:
            return _Cut.of(sent, trace.spelling.decode(errors="ignore"), lags=trace.lags)
        if safety.hides_reasoning(self._sequence.fields):
            return None
        return self._cut_without_tokens(sent)

    def _cut_without_tokens(self, sent: Turn) -> _Cut | None:
        text, is_exact = sent.text_of(TEXT), not given(self._sequence.fields, "stop")
        if sent.text_of(REASONING):
            if (tags := self._authority.reasoning_tags()) is None:
                return None
            # A parser starts inside the reasoning only where the prompt opens that itself.
            is_exact &= sent.last_channel == TEXT or not tags[0]
            text = sent.tagged(*tags)
        # A token hardly ever ends in a space, so a parser has kept back the rest of that one.
        return _Cut(text, None, is_exact and not text.endswith(" "))

    async def _cut_ids(self, worker: Worker, sent: Turn, ids: list[int]) -> _Cut | None:
        """A worker that spells them as the client's text has the first one's vocabulary."""
        whole = await self._witnesses.text(self._sequence, ids, _like(worker))
        self.lacked_witness |= whole is None and worker.engine.can.tokenize
        return None if whole is None else _Cut.of(sent, whole, ids)

    async def _by_ids(self, worker: Worker, fields: Fields, cut: _Cut) -> Plan | None:
        adapter, authority = ADAPTERS[worker.engine], self._authority
        if not adapter.turn_from_ids(raw([])) or safety.has_media(fields):
            return None
        self._sequence.request.account.afford(len(self._told_ids) * LISTED_BYTES_PER_ID)
        prompt = await authority.prompt_ids(self._told_ids.tolist())
        if prompt is None or not await authority.vet(worker):
            return None
        if (ids := cut.ids or await self._encode(cut.text)) is None:
            return None
        whole = prompt + array(prompt.typecode, ids)
        fields = without(for_the_rest(fields, self._limit, len(ids)), "truncate_prompt_tokens")
        fields |= adapter.turn_from_ids(raw(whole.tolist()))
        confirmed = whole if _tells_ids(worker) else None
        return Plan(Way.IDS, fields, cut.text, ids, confirmed, len(whole) * KEPT_BYTES_PER_ID)

    async def _encode(self, text: str) -> list[int] | None:
        ids = await self._authority.output_ids(text)
        if ids is None and (tokenizer := await self._authority.tokenizer(text)) is not None:
            return Output(None).tokenize(tokenizer, [text])
        return ids

    async def _by_message(self, worker: Worker, fields: Fields, cut: _Cut) -> Plan | None:
        """A template may change what it takes for a finished message, so the engine is asked."""
        sequence, witnesses, alike = self._sequence, self._witnesses, _like(worker)
        switches = ADAPTERS[worker.engine].turn_from_message()
        if not switches or given(fields, "truncate_prompt_tokens"):
            return None
        size = len(fields["messages"]) + len(cut.text)
        sequence.request.account.afford(size)
        fields = fields | switches | {"messages": _ending_in(cut.text, fields)}
        before = await witnesses.ids(sequence, sequence.fields, alike)
        after = before and await witnesses.ids(sequence, fields, alike)
        self.lacked_witness |= not after
        if not (before and after) or after[: len(before)] != before:
            return None
        spelled = await witnesses.text(sequence, ids := after[len(before) :], alike)
        self.lacked_witness |= spelled is None
        if spelled is None or spelled.lstrip() != cut.text.lstrip():
            return None
        rest = for_the_rest(fields, self._limit, len(ids))
        return Plan(Way.MESSAGE, rest, cut.text, ids, size=size)


def _like(worker: Worker) -> IsWitness:
    return lambda other: are_alike(worker, other)


def are_alike(one: Worker, other: Worker) -> bool:
    """Whether they make the same tokens of a chat."""
    same_template = ChatStyle.of(one) == ChatStyle.of(other)
    return one.engine == other.engine and one.has_weights_of(other) and same_template


def _tells_ids(worker: Worker) -> bool:
    return "return_token_ids" in worker.engine.can.extra_fields


def _ending_in(raw_output: str, fields: Fields) -> Raw:
    """The chat's messages and the output. If the client began the answer, that is added to."""
    messages = msgspec.json.decode(fields["messages"], type=list[Raw])
    last = decode_fields(messages[-1]) if given(fields, "continue_final_message") else {}
    if "content" in last and is_text(last["content"]):
        begun = msgspec.json.decode(last["content"], type=str)
        return raw([*messages[:-1], last | {"content": raw(begun + raw_output)}])
    return raw([*messages, {"role": "assistant", "content": raw_output}])
