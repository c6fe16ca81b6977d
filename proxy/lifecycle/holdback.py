"""Which of an attempt's events must wait before they go to the client.

Those before the first output wait for it, so that a retry stays invisible. Those from the first
tool call on wait for the turn's end, so that a resume can make the calls again with nothing to
retract. If the client wants the usage, that is the end: only the worker can count a call's tokens.
The server pings the client meanwhile.
"""

from proxy.engines.transcript import FINISH, NO_OUTPUT, OUTPUT, USAGE, Event, Transcript
from proxy.lifecycle.attempt import Attempt
from proxy.protocol.chunks import wants_usage

MAX_OPENING_EVENTS = 16  # Those without output, such as a chat's role, that are held back.
BYTES_PER_EVENT = 48  # What keeping one takes beside its bytes.


class Holdback:
    __slots__ = ("_attempt", "_has_finish", "_transcript", "call_bytes", "calls", "events")

    def __init__(self, attempt: Attempt, transcript: Transcript) -> None:
        self._attempt = attempt
        self._transcript = transcript
        self.events: list[bytes] = []  # Those that wait, as the worker sent them.
        self.calls: list[bytes] = []  # All from the first call on, sent or not, for a resume.
        self.call_bytes = 0
        self._has_finish = False  # Whether the finish reason waits for the usage.

    def advance(self, kind: Event) -> Event:
        """Move the attempt's state as far as the client will be, and say what the event was."""
        attempt = self._attempt
        if kind is NO_OUTPUT or kind is USAGE:
            if not attempt.has_output and len(self.events) >= MAX_OPENING_EVENTS:
                kind = OUTPUT  # No more can be held back.
            elif kind is USAGE:
                self.stop_awaiting_usage()
        elif self._has_finish:
            self.stop_awaiting_usage()
        elif kind is FINISH and self._keeps_calls and attempt.holds_calls:
            self._has_finish = wants_usage(attempt.sequence.fields)
            kind = OUTPUT if self._has_finish else FINISH
        attempt.advance(kind)
        return kind

    def stop_awaiting_usage(self) -> None:
        if self._has_finish:
            self._has_finish = False
            self._attempt.advance(FINISH)

    def take(self, event: bytes) -> list[bytes]:
        """The events that may go now, perhaps with this one as the last."""
        must_wait, ready = not self._attempt.has_output, []
        if self._keeps_calls:
            if not self.calls:
                ready = self.release()  # The chat's role.
            self.calls.append(event)
            self.call_bytes += len(event) + BYTES_PER_EVENT
            must_wait = self._attempt.holds_calls
        self.events.append(event)
        return ready if must_wait else ready + self.release()

    def release(self) -> list[bytes]:
        events, self.events = self.events, []
        return events

    def forget_calls(self) -> None:
        """For a stream that can no longer be resumed. The next event takes the held ones along."""
        self.calls, self.call_bytes = [], 0

    @property
    def _keeps_calls(self) -> bool:
        transcript, resumes_left = self._transcript, self._attempt.sequence.resumes_left
        return transcript.has_calls and transcript.resumable and resumes_left > 0
