"""Moves one worker's events to the client.

They go from socket to socket inside one callback: the request's task sleeps from the hand-off to
the end of the stream.

A stream that has been silent for `--silence-timeout` moves to another worker. That costs a prefill
and proves nothing against its worker, which may only have preempted it. A stream that cannot move
would be lost instead, so it waits longer, and longer still while its worker serves others.
"""

from time import monotonic

from controlplane.capabilities import Engine
from proxy.budget import SMALL_BUFFER_BYTES
from proxy.engines.adapter import Answer
from proxy.engines.transcript import MALFORMED, UNKNOWN_SHAPE, Transcript
from proxy.lifecycle.attempt import TAIL_SECONDS, Attempt
from proxy.lifecycle.resume.resumption import Resumption
from proxy.lifecycle.resume.safety import can_move
from proxy.protocol import outline
from proxy.protocol.errors import ApiError, NoRoom
from proxy.protocol.fields import SMALL_BYTES
from proxy.protocol.sse import DONE, EventScanner, EventTooLarge, data_of
from proxy.relay.outlet import Outlet
from proxy.upstream.faults import Cause, WorkerFault

# Events without output, such as a chat's role, are held back so that a retry stays invisible.
MAX_HELD_EVENTS = 16
# In silence timeouts: for a stream that cannot move, or whose worker sends only comments. A tool
# call may be buffered for that long.
LONG_PATIENCE = 6


class Pump:
    __slots__ = (
        "_attempt",
        "_charged",
        "_due",
        "_exchange",
        "_has_prompt_ids",
        "_outgoing",
        "_outlet",
        "_over",
        "_resumption",
        "_rewrite",
        "_rewrites",
        "_scanner",
        "_silence",
        "_uncharged",
        "transcript",
    )

    def __init__(
        self,
        attempt: Attempt,
        answer: Answer,
        transcript: Transcript,
        outlet: Outlet,
        resumption: Resumption | None,
    ) -> None:
        self.transcript = transcript
        self._attempt = attempt
        self._exchange = answer.exchange
        self._rewrite = answer.rewrite
        self._outlet = outlet
        self._resumption = resumption
        self._rewrites = bool(answer.rewrite or resumption or outlet.present)
        self._has_prompt_ids = answer.prompt_ids is not None or resumption is not None
        self._scanner = EventScanner()
        self._outgoing: list[bytes] = []
        self._silence = attempt.links.settings.silence_timeout
        self._due = answer.exchange.deadline  # When the next event is, before any extension.
        self._charged = 0  # To the request's account, for what is kept of the stream.
        self._uncharged = 0  # Bytes read or noted since then.
        self._over = False

    async def run(self) -> None:
        """Until the stream has ended well."""
        exchange = self._exchange
        try:
            exchange.stream_to(self._feed)
            await exchange.wait()
        finally:
            if self._charged:  # Only a resume keeps anything, and only the transcript.
                kept = self.transcript.held_bytes if self._attempt.started else 0
                self._charge(min(self._charged, kept))
        if not self._over:
            exchange.result()
        if not (exchange.is_event_stream and self._is_complete()):
            raise WorkerFault(exchange.worker, Cause.ERROR, "did not finish its stream")
        if not self._attempt.started:
            self._start()
            self._flush()

    def _is_complete(self) -> bool:
        transcript = self.transcript
        if transcript.finished or (self._resumption and self._resumption.stopped):
            return True
        # `[DONE]` must do where we cannot count on seeing a finish reason.
        unreadable = not transcript.resumable or self._exchange.worker.engine is Engine.OPENAI
        return self._over and self._attempt.started and unreadable and transcript.ends_at_done

    def _feed(self, data: bytes) -> None:
        try:
            for event in self._scanner.feed(data):
                self._take(event)
                if self._over:
                    break
            self._uncharged += len(data)
            if self._uncharged > SMALL_BUFFER_BYTES:
                self._count_memory()
        except EventTooLarge as error:
            raise WorkerFault(self._exchange.worker, Cause.ERROR, f"failed: {error}") from None
        except ApiError as error:
            if not self._attempt.started or isinstance(error, NoRoom):
                raise
            detail = "refused a request that it had begun to answer"
            raise WorkerFault(self._exchange.worker, Cause.DISPUTED, detail, error) from None
        finally:  # What the transcript has must reach the client, even if an error came next.
            if self._attempt.started:
                self._flush()
        if self._outlet.reply.congested:
            self._exchange.pause()
            self._outlet.reply.when_drained(self._read_on)

    def _take(self, event: bytes) -> None:
        if len(event) > SMALL_BUFFER_BYTES:
            self._uncharged += len(event)  # The read that ended it may have been short.
            if len(event) > SMALL_BYTES:
                self._afford_copies(event)
        data = data_of(event)
        if data == DONE:
            self._over = True
            self._exchange.close(within=TAIL_SECONDS)
        elif data:
            if self.transcript.note(data) or len(self._outgoing) >= MAX_HELD_EVENTS:
                if not self._attempt.started:
                    self._start()
                self._attempt.job.timeline.output_events += 1
            if self._rewrites:
                self._outgoing.append(rewritten := self._rewritten(data))
                # Events that grow, as by prompt logprobs, must not pile up here uncounted.
                if len(rewritten) > 2 * len(event) and self._attempt.started:
                    self._flush()
            else:
                self._outgoing.append(event + b"\n\n")
        elif event.lstrip(b"\n").startswith(b":"):
            self._pass_comment(event)

    def _afford_copies(self, event: bytes) -> None:
        """Two, for its data and for what is sent, and whatever decoding it takes."""
        account, copies = self._attempt.job.account, 2 * len(event)
        account.afford(copies)  # Measuring the rest takes as much.
        measure = outline.decoded_size if self._rewrites else self.transcript.size_of_noting
        account.afford(copies + measure(data_of(event)))

    def _pass_comment(self, comment: bytes) -> None:
        if self._attempt.started:
            self._flush()
        if self._outlet.reply.ping(comment + b"\n\n"):
            latest = self._due + (LONG_PATIENCE - 1) * self._silence
            extended = min(monotonic() + self._silence, latest)
            self._exchange.deadline = max(self._exchange.deadline, extended)

    def _rewritten(self, data: bytes) -> bytes:
        try:
            if self._rewrite is not None:
                data = self._rewrite(data)
            if self._resumption is not None:
                data = self._resumption.splice(data)
                if self._resumption.stopped:
                    self._over = True
                    self._exchange.close()
            return self._outlet.event(data)
        except MALFORMED:
            self.transcript.give_up(UNKNOWN_SHAPE)
            raise WorkerFault(
                self._exchange.worker, Cause.ERROR, "sent a malformed event"
            ) from None

    def _start(self) -> None:
        self._attempt.note_first_token()
        self._outlet.reply.begin(self._attempt.route_header)
        if not self._exchange.done:
            self._exchange.on_overdue = self._on_silence

    def _flush(self) -> None:
        if self._outgoing:  # Any event is a sign of life, though a token may have no text.
            exchange = self._exchange
            exchange.deadline = self._due = monotonic() + self._silence
            exchange.progress.made = True
            self._outlet.reply.write(b"".join(self._outgoing))
            self._outgoing.clear()

    def _read_on(self) -> None:
        self._exchange.deadline = self._due = monotonic() + self._silence
        self._exchange.resume()

    def _on_silence(self, now: float) -> None:
        exchange, since = self._exchange, self._due - self._silence
        if not can_move(self._attempt.job, self.transcript, has_prompt_ids=self._has_prompt_ids):
            patience = LONG_PATIENCE * self._silence
            # On a worker that serves others, it is probably in the engine's queue again.
            if exchange.progress.is_recent(now, self._silence):
                patience = max(patience, self._attempt.links.settings.first_token_timeout)
            if now < since + patience:
                exchange.deadline = min(now + self._silence, since + patience)
                return
        exchange.time_out(Cause.SILENT, "fell silent", since, now)

    def _count_memory(self) -> None:
        """Without room for the transcript a stream still goes on. It only cannot be resumed."""
        self._uncharged = 0
        buffered = self._scanner.held_bytes
        if not self._attempt.started:
            buffered += sum(map(len, self._outgoing))
        needed = buffered + self._outlet.held_bytes()
        kept = self.transcript.held_bytes
        if not (
            kept > max(self._charged, SMALL_BUFFER_BYTES) and self._attempt.job.account.is_greedy
        ):
            try:
                self._charge(needed + kept)
                return
            except NoRoom:
                if kept < buffered:
                    raise
        self.transcript.give_up("the proxy had no memory to keep its text")
        self._charge(needed if needed > SMALL_BUFFER_BYTES else 0)

    def _charge(self, size: int) -> None:
        self._attempt.job.account.hold(size - self._charged)
        self._charged = size
