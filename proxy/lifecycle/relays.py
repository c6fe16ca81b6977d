"""Delivers a sequence's answer to the client, whole or as a stream.

A relay lasts as long as its sequence, across as many attempts as that takes. So it is the one that
knows how much the client already has when an attempt fails.
"""

from math import inf
from time import monotonic
from typing import Protocol

from proxy.budget import SMALL_BUFFER_BYTES
from proxy.engines.adapter import WorkerResponse
from proxy.engines.openai_transcript import OpenAiTranscript
from proxy.engines.transcript import Transcript
from proxy.lifecycle.attempt import Attempt
from proxy.lifecycle.pump import EventPump
from proxy.lifecycle.resume.breaks import Break, Resumption
from proxy.lifecycle.resume.safety import CannotResume, WentAstray, is_turn, why_not_resumable
from proxy.lifecycle.resume.text import TextResumption
from proxy.lifecycle.resume.turns.resumption import TurnResumption
from proxy.lifecycle.resume.witnesses import Witnesses
from proxy.lifecycle.sink import EventSink
from proxy.lifecycle.states import FINISHED
from proxy.protocol import outline
from proxy.protocol.chunks import MALFORMED
from proxy.protocol.fields import SMALL_BYTES
from proxy.request import Sequence, Timeline
from proxy.upstream.faults import Cause, WorkerFault


class Relay(Protocol):
    @property
    def has_begun(self) -> bool:
        """Whether the client has been sent its 200."""

    async def carry(self, attempt: Attempt, response: WorkerResponse) -> None:
        """Deliver the attempt's answer."""

    async def remainder(
        self, sequence: Sequence, witnesses: Witnesses, deadline: float
    ) -> Sequence | None:
        """What is still to generate after a failure, or None. It may wait until `deadline`."""


class WholeRelay:
    """Keeps an answer that is not streamed, until all of the request's sequences have theirs."""

    __slots__ = ("_transcript_type", "body", "charged", "route_header")

    has_begun = False

    def __init__(self, transcript_type: type[Transcript]) -> None:
        self._transcript_type = transcript_type
        self.body = b""
        self.charged = 0  # To the request's account, for the body.
        self.route_header = b""

    async def carry(self, attempt: Attempt, response: WorkerResponse) -> None:
        exchange, sequence = response.exchange, attempt.sequence
        await exchange.wait()
        body = exchange.result()
        if usage := self._transcript_type.check_whole(exchange.worker, body):
            sequence.timeline.note_usage(usage.prompt_tokens, usage.cached_tokens)
            sequence.timeline.output_tokens = usage.completion_tokens or 0
        if response.rewrite is not None:
            if len(body) > SMALL_BYTES:
                sequence.request.account.afford(outline.decoded_size(body))
            try:
                body = response.rewrite(body)
            except MALFORMED:
                raise WorkerFault(exchange.worker, Cause.ERROR, "sent a malformed answer") from None
        if len(body) > SMALL_BUFFER_BYTES:
            exchange.discard()
            sequence.request.account.hold(len(body))
            self.charged = len(body)
        self.body, self.route_header = body, attempt.route_header

    async def remainder(
        self, sequence: Sequence, witnesses: Witnesses, deadline: float
    ) -> Sequence | None:
        return sequence  # The client has seen nothing, so all of it is still to do.


class ProbeRelay(WholeRelay):
    """For a request that a broken stream makes of its own. It may wait as long as that stream."""

    __slots__ = ()

    has_begun = True


class StreamRelay:
    """Passes events on as they come, and joins the attempts' streams into one."""

    __slots__ = (
        "_break",
        "_charged",
        "_earlier_events",
        "_has_all",
        "_resumption",
        "_transcript_type",
        "pump",
        "sink",
        "transcript",
    )

    def __init__(self, transcript_type: type[Transcript], sink: EventSink) -> None:
        self._transcript_type = transcript_type
        self.sink = sink
        self._resumption: Resumption | None = None  # From the first break on.
        self._break: Break | None = None
        self._charged = 0  # To the request's account, for the transcripts of its attempts.
        self._earlier_events = 0  # Those of the attempts that broke.
        self.pump: EventPump | None = None  # While an attempt's stream is open.
        self._has_all = False  # Whether the client got the failed attempt's whole answer.
        self.transcript: Transcript | None = None  # The client has this much of a failed attempt.

    @property
    def has_begun(self) -> bool:
        return bool(self.sink.reply.status)

    async def carry(self, attempt: Attempt, response: WorkerResponse) -> None:
        transcript, resumption = self._transcript_type(response.exchange.worker), self._resumption
        if resumption is not None and isinstance(transcript, OpenAiTranscript):
            resumption.follow(transcript)
        pump = self.pump = EventPump(attempt, response, transcript, self.sink, resumption)
        try:
            await self._run(attempt, pump)
            if resumption is not None and isinstance(transcript, OpenAiTranscript):
                self.sink.send(resumption.conclude(transcript, attempt.state))
                self._note_total(attempt.sequence.timeline)
        except WentAstray:  # Nothing will be resumed from this attempt's transcript.
            self._free(pump.charged)
            raise

    async def _run(self, attempt: Attempt, pump: EventPump) -> None:
        transcript = pump.transcript
        try:
            await pump.run()
        except WentAstray:
            raise
        except BaseException:
            if attempt.has_output:
                self._note_break(attempt, pump)
            raise
        finally:
            timeline, self.pump = attempt.sequence.timeline, None
            self._charged += pump.charged
            if usage := transcript.usage:
                timeline.note_usage(usage.prompt_tokens, usage.cached_tokens)
            if attempt.has_output:
                timeline.output_tokens += transcript.output_tokens

    def _free(self, size: int) -> None:
        self._charged -= size
        self.sink.reply.account.free(size)

    def _note_total(self, timeline: Timeline) -> None:
        """A broken attempt tells no counts, so only the resume knows those of the whole answer."""
        if total := self.sink.total:
            timeline.counted_tokens = timeline.counted_tokens or total.prompt_tokens
            timeline.output_tokens = total.completion_tokens or timeline.output_tokens

    def _note_break(self, attempt: Attempt, pump: EventPump) -> None:
        self.transcript = transcript = pump.transcript
        self._earlier_events = attempt.sequence.timeline.output_events
        self._has_all = attempt.state >= FINISHED and not pump.has_lost_output
        if isinstance(transcript, OpenAiTranscript):
            calls = pump.holdback.calls
            sent, held = ([], calls) if attempt.holds_calls else (calls, [])
            self._break = Break(transcript, attempt.state, sent, held, pump.prompt_ids)

    async def remainder(
        self, sequence: Sequence, witnesses: Witnesses, deadline: float
    ) -> Sequence | None:
        broken = self._break
        if self.transcript is None:
            return sequence
        if not self._has_all and (why := why_not_resumable(sequence.fields, self.transcript)):
            raise CannotResume(why)
        if broken is None:
            return None
        if self._resumption is None and is_turn(sequence, broken.transcript):
            self._resumption = TurnResumption(sequence, broken, witnesses)
        elif self._resumption is None:
            self._resumption = text = TextResumption(sequence, broken.transcript, witnesses)
            await text.begin(broken, deadline)
        self.transcript = self._break = None
        rest, events = await self._resumption.after(broken)
        self.sink.send(events)
        if rest is None:
            self._note_total(sequence.timeline)
        return rest

    # For a move. `attempt` is the one that is running.

    def fork(
        self, attempt: Attempt, sink: EventSink, timeline: Timeline
    ) -> "tuple[StreamRelay, Sequence]":
        """Copies of the relay and the sequence, as they would be if the attempt broke now."""
        twin, sequence = StreamRelay(self._transcript_type, sink), attempt.sequence.forked(timeline)
        twin._earlier_events = self._earlier_events
        refund = int(attempt.has_output)  # A move uses up no resume.
        sequence.resumes_left += refund
        if self._resumption is not None:
            twin._resumption = sequence.continuation = self._resumption.fork(timeline, refund)
        if attempt.has_output and self.pump is not None:
            twin._note_break(attempt, self.pump)
            timeline.output_tokens += self.pump.transcript.output_tokens
        return twin, sequence

    def discard(self) -> None:
        """For a copy whose move has come to nothing. The next try will charge for its own."""
        self._free(self._charged)
        if self._resumption is not None:
            self._resumption.discard()

    def seconds_left(self, attempt: Attempt) -> float:
        """Until the stream reaches its token limit, at its pace so far. It may well end sooner."""
        timeline, now = attempt.sequence.timeline, monotonic()
        events = timeline.output_events - self._earlier_events
        if self.pump is None or events < 2:
            return inf
        gap = (now - timeline.first_token) / (timeline.output_events - 1)
        tokens = max(events, self.pump.transcript.output_tokens)
        to_come = (attempt.sequence.routing.output_limit - tokens) * events / tokens
        # A stream that has paused may pause as long again.
        return to_come * gap + now - timeline.last_token

    @property
    def is_continuing(self) -> bool:
        """Whether its next attempt goes on from output that the client has."""
        return self._resumption is not None or self.transcript is not None

    @property
    def held_calls_fit(self) -> bool:
        """Whether a continuation has got as far as its calls, and will be let through with them."""
        pump, resumption = self.pump, self._resumption
        if pump is None or not pump.holdback.calls or not isinstance(resumption, TurnResumption):
            return False
        return resumption.would_take(pump.holdback.calls[0])
