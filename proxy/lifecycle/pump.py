"""Moves one attempt's events from its worker to the client.

They go from socket to socket inside one callback: the request's task sleeps from the hand-off to
the end of the stream. Each whole event is shown to the transcript, moves the attempt's state, is
rewritten if anyone needs that, and is sent. While the client does not read, neither do we.
Some events first wait in the `Holdback`. A token of text that needs none of that takes a short cut.

A stream that has been silent for `--silence-timeout` moves to another worker. That costs a prefill
and proves nothing against its worker, which may only have preempted it. A stream that cannot move
would be lost instead, so it waits longer, and longer still while its worker serves others.
"""

from time import monotonic

from proxy.budget import SMALL_BUFFER_BYTES
from proxy.engines.adapter import WorkerResponse
from proxy.engines.transcript import (
    FINISH,
    NO_OUTPUT,
    OUTPUT,
    OUTPUT_WITH_USAGE,
    UNKNOWN_SHAPE,
    USAGE,
    Event,
    Transcript,
)
from proxy.lifecycle.attempt import TAIL_SECONDS, Attempt
from proxy.lifecycle.holdback import Holdback
from proxy.lifecycle.moves.standby import Standby
from proxy.lifecycle.resume.breaks import Resumption
from proxy.lifecycle.resume.safety import CannotResume, WentAstray, can_move
from proxy.lifecycle.sink import EventSink
from proxy.lifecycle.states import DECODING, FINISHED
from proxy.protocol import outline
from proxy.protocol.chunks import MALFORMED
from proxy.protocol.errors import ApiError, NoRoom
from proxy.protocol.fields import SMALL_BYTES
from proxy.protocol.sse import DONE, EventScanner, EventTooLarge, data_of, lone_event
from proxy.upstream.faults import Cause, WorkerFault

# In silence timeouts: for a stream that cannot move, or whose worker sends only comments. A tool
# call may be buffered for that long.
LONG_SILENCE = 6

_TOKENS = (OUTPUT, OUTPUT_WITH_USAGE)


class EventPump:
    __slots__ = (
        "_attempt",
        "_event_deadline",
        "_exchange",
        "_is_flowing",
        "_outgoing",
        "_resumption",
        "_rewrite",
        "_rewrites",
        "_scanner",
        "_silence",
        "_sink",
        "_uncharged",
        "charged",
        "has_lost_output",
        "holdback",
        "prompt_ids",
        "transcript",
    )

    def __init__(
        self,
        attempt: Attempt,
        response: WorkerResponse,
        transcript: Transcript,
        sink: EventSink,
        resumption: Resumption | None,
    ) -> None:
        self._attempt = attempt
        self._exchange = response.exchange
        self._rewrite = response.rewrite
        self.transcript = transcript
        self._sink = sink
        self._resumption = resumption
        self._rewrites = bool(response.rewrite or resumption or sink.writer.rewrites_events)
        self.prompt_ids = response.prompt_ids
        self._scanner = EventScanner()
        self._outgoing: list[bytes] = []
        self._is_flowing = False  # Whether the next event, if it is text, can go out as it came.
        self.holdback = Holdback(attempt, transcript)
        self.has_lost_output = False  # An event could not be written, perhaps after the finish.
        self._silence = attempt.pools.settings.silence_timeout
        # When the next event is due, before any extension.
        self._event_deadline = response.exchange.deadline
        self.charged = 0  # To the request's account, for what is kept of the stream.
        self._uncharged = 0  # Bytes read or noted since then.

    async def run(self) -> None:
        """Return when the stream has ended well, and raise if it ends in any other way."""
        exchange = self._exchange
        try:
            exchange.stream_to(self._feed)
            await exchange.wait()
        finally:
            if self.charged:  # Only a resume keeps anything, and only the transcript.
                kept = self.transcript.held_bytes if self._attempt.has_output else 0
                self._charge(min(self.charged, kept))
        exchange.result()
        if self.holdback.events:
            self._release_if_finished()
            self._flush()
        if self._attempt.state < FINISHED:
            raise WorkerFault(exchange.worker, Cause.ERROR, "did not finish its stream")

    def stand_by(self) -> Standby:
        """Send the client nothing more until the result is told to `go_on`."""
        account = self._attempt.sequence.request.account
        return Standby(self._exchange, account, self._feed, self._read_on)

    def _feed(self, data: bytes) -> None:
        if not (
            self._is_flowing and (lone := lone_event(data)) and self.transcript.note_text(lone[1])
        ):
            self._take_all(data)
            return
        self._attempt.sequence.timeline.output_events += 1
        self._send(data)
        self._uncharged += len(data)
        if self._uncharged > SMALL_BUFFER_BYTES or self._sink.reply.congested:
            self._take_all(b"")

    def _take_all(self, data: bytes) -> None:
        self._is_flowing = False
        try:
            for event in self._scanner.feed(data):
                if self._take(event):
                    return
            self._uncharged += len(data)
            if self._uncharged > SMALL_BUFFER_BYTES:
                self._count_memory()
        except EventTooLarge as error:
            raise WorkerFault(self._exchange.worker, Cause.ERROR, f"failed: {error}") from None
        except ApiError as error:
            if not self._attempt.has_output or isinstance(error, NoRoom):
                raise
            detail = "refused a request that it had begun to answer"
            raise WorkerFault(self._exchange.worker, Cause.DISPUTED, detail, error) from None
        finally:  # What the transcript has must reach the client, even if an error came next.
            self._flush()
        if not self._rewrites and self.transcript.is_plain and self._attempt.state is DECODING:
            self._is_flowing = not (self.holdback.events or self._scanner.held_bytes)
        if self._sink.reply.congested:
            self._exchange.pause_reading()
            self._sink.reply.when_drained(self._read_on)

    def _take(self, event: bytes) -> bool:
        """Deal with one event, and say whether it is the last that we want."""
        if len(event) > SMALL_BUFFER_BYTES:
            self._uncharged += len(event)  # The read that ended it may have been short.
            if len(event) > SMALL_BYTES:
                self._afford_copies(event)
        data = data_of(event)
        if data == DONE:
            self._end_at_done()
            return True
        if not data:
            self._pass_comment(event)
            return False
        kind, attempt = self.transcript.note(data), self._attempt
        if kind in _TOKENS and attempt.state is DECODING:
            attempt.sequence.timeline.output_events += 1
        else:
            self._advance(kind)
        if self.holdback.events or self.transcript.has_calls or attempt.state < DECODING:
            if attempt.has_output:
                self._outgoing.append(b"")  # Its worker is alive, even if the client gets nothing.
            ready = self.holdback.take(event)
            if self.holdback.events:
                self._send_held(ready)
                return False
            self._send_held(ready[:-1])
        if self._rewrites:
            return self._send_rewritten(event, data)
        self._outgoing.append(event + b"\n\n")
        return False

    def _send_rewritten(self, event: bytes, data: bytes) -> bool:
        """True if that has ended the answer."""
        self._outgoing.append(rewritten := self._rewritten(data))
        # Events that grow, as by prompt logprobs, must not pile up here uncounted.
        if len(rewritten) > 2 * len(event):
            self._flush()
        if self._resumption is not None and self._resumption.stopped:
            self._exchange.close()  # The worker does not know that a stop string has come.
            self._attempt.advance(FINISH)
            return True
        return False

    def _send_held(self, events: list[bytes]) -> None:
        for event in events:
            written = self._rewritten(data_of(event)) if self._rewrites else event + b"\n\n"
            self._outgoing.append(written)

    def _release_if_finished(self) -> None:
        """At the end of a stream, whose usage has not come."""
        self.holdback.stop_awaiting_usage()
        if self._attempt.state >= FINISHED:
            self._send_held(self.holdback.release())

    def _advance(self, kind: Event) -> None:
        """Move the attempt's state. The client's stream begins when that reaches DECODING."""
        attempt, had_output = self._attempt, self._attempt.has_output
        # Usage that the client has not asked for is taken out. It is mostly in one last event.
        if self._sink.hides_usage and (self.transcript.usage or not self.transcript.resumable):
            self._rewrites = True
        if self.holdback.advance(kind) in (NO_OUTPUT, USAGE):
            return
        attempt.sequence.timeline.output_events += 1
        if not had_output:
            self._sink.begin(attempt.route_header)
            attempt.can_move = self._can_move
            if not self._exchange.done:
                self._exchange.on_overdue = self._on_silence

    def _end_at_done(self) -> None:
        """`[DONE]` stands in for a finish reason only where we cannot count on seeing one."""
        transcript = self.transcript
        if self._attempt.state is DECODING and transcript.ends_at_done:
            reads_reasons = transcript.resumable and transcript.worker.engine.can.send_finish_reason
            if not reads_reasons:
                self._attempt.advance(FINISH)
            self._release_if_finished()
        self._exchange.close(within=TAIL_SECONDS)

    def _pass_comment(self, event: bytes) -> None:
        """A comment shows that the worker's server is alive, which buys it a bounded time."""
        if not event.lstrip(b"\n").startswith(b":"):
            return
        self._flush()
        if self._sink.reply.ping(event + b"\n\n"):
            latest = self._event_deadline + (LONG_SILENCE - 1) * self._silence
            extended = min(monotonic() + self._silence, latest)
            self._exchange.deadline = max(self._exchange.deadline, extended)

    def _rewritten(self, data: bytes) -> bytes:
        """By the engine's adapter, then by a resume, and last by the client's front end."""
        try:
            if self._rewrite is not None:
                data = self._rewrite(data)
            if data and self._resumption is not None:
                return self._sink.written(self._resumption.splice(data))
            return self._sink.event(data) if data else b""
        except WentAstray:
            raise
        except CannotResume as reason:
            raise self._lose_output(str(reason), "went astray") from None
        except MALFORMED:
            raise self._lose_output(UNKNOWN_SHAPE, "sent a malformed event") from None

    def _lose_output(self, why: str, detail: str) -> WorkerFault:
        self.transcript.give_up(why)
        self.has_lost_output = True
        return WorkerFault(self._exchange.worker, Cause.ERROR, detail)

    def _flush(self) -> None:
        if self._outgoing:
            self._send(b"".join(self._outgoing))
            self._outgoing.clear()

    def _send(self, data: bytes) -> None:
        exchange = self._exchange  # Any event is a sign of life, even a token without text.
        self._attempt.sequence.timeline.last_token = now = monotonic()
        exchange.deadline = self._event_deadline = now + self._silence
        exchange.progress.made = True
        if data:  # Otherwise the client still needs its pings.
            self._sink.reply.write(data)

    def _read_on(self) -> None:
        self._exchange.deadline = self._event_deadline = monotonic() + self._silence
        self._exchange.resume_reading()

    def _can_move(self, is_queued: bool = True) -> bool:
        has_ids = self.prompt_ids is not None or self._resumption is not None
        return can_move(self._attempt, self.transcript, has_prompt_ids=has_ids, is_queued=is_queued)

    def _on_silence(self, now: float) -> None:
        attempt, exchange = self._attempt, self._exchange
        since = self._event_deadline - self._silence
        # On a worker that has served others since, it is probably in the engine's queue again.
        if not self._can_move(is_queued=exchange.progress.is_recent(now, self._silence / 2)):
            allowed = LONG_SILENCE * self._silence
            if exchange.progress.is_recent(now, self._silence):
                allowed = max(allowed, attempt.pools.settings.first_token_timeout)
            if now < since + allowed:
                exchange.deadline = min(now + self._silence, since + allowed)
                return
        exchange.time_out(Cause.SILENT, "fell silent", since, now)

    # Memory

    def _afford_copies(self, event: bytes) -> None:
        """Raise unless there is room for a large event's data, its copy to send, and decoding."""
        account, copies = self._attempt.sequence.request.account, 2 * len(event)
        account.afford(copies)  # Measuring the rest takes as much.
        measure = outline.decoded_size if self._rewrites else self.transcript.size_of_noting
        account.afford(copies + measure(data_of(event)))

    def _count_memory(self) -> None:
        """Without room for what a resume needs, a stream goes on, and holds no calls back."""
        self._uncharged = 0
        buffered = self._scanner.held_bytes
        if not self._attempt.has_output:
            buffered += sum(map(len, self.holdback.events))
        needed = buffered + self._sink.writer.held_bytes()
        call_bytes = self.holdback.call_bytes
        kept = self.transcript.held_bytes + call_bytes
        account = self._attempt.sequence.request.account
        if not (kept > max(self.charged, SMALL_BUFFER_BYTES) and account.is_greedy):
            try:
                self._charge(needed + kept)
                if call_bytes > SMALL_BYTES:  # Letting them go copies them all at once.
                    account.afford(3 * call_bytes)
                return
            except NoRoom:
                if kept < buffered:
                    raise
        self.transcript.give_up("the proxy had no memory to keep its text")
        self.holdback.forget_calls()
        self._charge(needed if needed > SMALL_BUFFER_BYTES else 0)

    def _charge(self, size: int) -> None:
        self._attempt.sequence.request.account.hold(size - self.charged)
        self.charged = size
