"""One request's move: a second run of the dispatcher's loop, which may take the first one's place.

The run works on copies of the sequence, the timeline and the relay. It sits in the old attempt's
`hedge`, so the dispatcher waits for it if that attempt fails, and cancels it if the attempt ends in
any other way. One of three things happens:

- The new leg proves itself, and `take_over` ends the old attempt with a fault that blames nobody.
  From then on the run is the request's, like any resume or retry.
- The old leg finishes first, or sends the first token that the request was waiting for.
- The run fails, because no worker takes it or because a turn does not go on rightly.

In the last two cases the old leg goes on, and the client has seen at most a pause.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from time import monotonic

from msgspec import structs

from proxy.budget import Account
from proxy.lifecycle.attempt import Attempt
from proxy.lifecycle.moves.gate import Gate
from proxy.lifecycle.moves.standby import Standby
from proxy.lifecycle.relays import Relay, StreamRelay
from proxy.lifecycle.resume.safety import CannotResume, why_not_resumable
from proxy.lifecycle.resume.witnesses import Witnesses
from proxy.lifecycle.retries import RetryBudget, RetrySettings, RetryState
from proxy.lifecycle.sink import EventSink
from proxy.lifecycle.states import PREFILLING
from proxy.protocol.errors import ApiError, detach
from proxy.request import Sequence, Timeline
from proxy.upstream.faults import Cause, WorkerFault

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Mover:
    """What moves need of the dispatcher."""

    settings: RetrySettings
    witnesses: Witnesses
    try_until_done: Callable[[Sequence | None, Relay, RetryState], Awaitable[None]]
    # For faults that the new legs meet. They must not use up the retries of other requests.
    budget: RetryBudget = field(default_factory=lambda: RetryBudget(monotonic()))


def why_not_movable(attempt: Attempt) -> str | None:
    """Whether it is worth a try. Only the try itself shows that a stream can go on elsewhere."""
    relay = attempt.relay
    if not (attempt.has_output and isinstance(relay, StreamRelay) and relay.pump):
        return None
    if not attempt.sequence.resumes_left:
        return "it may not be resumed"
    return why_not_resumable(attempt.sequence.fields, relay.pump.transcript)


def is_on_trial(attempt: Attempt) -> bool:
    """Whether it is the new leg of a stream's move, which has yet to take over."""
    relay = attempt.relay
    return (
        isinstance(relay, StreamRelay) and isinstance(relay.sink, Gate) and not relay.sink.is_open
    )


class Move:
    def __init__(self, mover: Mover, old: Attempt, reason: WorkerFault, room: Account) -> None:
        """Starts it. `room` pays for the second leg, and is closed once there is only one."""
        self.failure: str | None = None
        self.has_taken_over = False
        self._mover = mover
        self._old = old
        self._reason = reason
        self._room = room
        before = old.sequence.timeline
        self.timeline = structs.replace(before, faults=[*before.faults], moves=before.moves + 1)
        self.timeline.note_fault(reason)
        if not before.first_token:
            self.timeline.prefilled, self.timeline.cached_tokens = 0.0, None
        self._gate: Gate | None = None
        self._standby: Standby | None = None
        self._relay, self._sequence = old.relay, old.sequence.forked(self.timeline)
        if isinstance(old.relay, StreamRelay):
            self._fork_stream(old.relay)
        self._task = old.hedge = asyncio.create_task(self._run())
        self._task.add_done_callback(lambda _: self._clean_up())
        if old.has_output and isinstance(old.relay, StreamRelay) and old.relay.pump:
            self._standby = old.relay.pump.stand_by()
            self._standby.when_answered(self.call_off)

    @property
    def is_undecided(self) -> bool:
        return not (self.has_taken_over or self._task.done() or self._task.cancelling())

    def take_over(self) -> bool:
        """Give up the old leg. False if it is too late for that."""
        if self.is_undecided:
            self.has_taken_over = True
            self._old.fail(self._reason)
            if self._gate is not None:
                self._gate.open()
            self._clean_up()
        return self.has_taken_over

    def is_safe(self, new: Attempt) -> bool:
        """Whether it may take over with nothing to show yet. `new` has been accepted by a worker.

        A request of which the client has nothing can be served by anyone. A turn whose calls are
        held shows nothing until it ends, but its seam can be checked beforehand.
        """
        if isinstance(self._relay, StreamRelay) and self._relay.is_continuing:
            return self._relay.held_calls_fit
        return new.placement.prefill is None or new.state is not PREFILLING

    def call_off(self) -> None:
        """Let the old leg go on, unless it has failed and the move is what the request has left."""
        if not self.has_taken_over and self._old.hedge is self._task:
            self._old.drop_hedge()
            self._go_back()

    def _fork_stream(self, relay: StreamRelay) -> None:
        own = {name: getattr(relay.sink, name) for name in EventSink.__struct_fields__}
        gate = self._gate = Gate(**own, take_over=self.take_over)
        twin, self._sequence = relay.fork(self._old, gate, self.timeline)
        self._relay, gate.has_seam = twin, twin.is_continuing

    async def _run(self) -> bool:
        mover, relay = self._mover, self._relay

        def has_begun() -> bool:  # Until then it has a worker, and need not wait long for another.
            return self.has_taken_over and relay.has_begun

        retry_state = RetryState(mover.settings, mover.budget, has_begun, monotonic())
        try:
            rest = await relay.remainder(self._sequence, mover.witnesses, retry_state.deadline)
            await mover.try_until_done(rest, relay, retry_state)
            return self.take_over()
        except Exception as error:
            if self.has_taken_over:
                raise
            if not isinstance(error, ApiError | CannotResume):  # A bug must not cost the answer.
                log.exception("A move failed")
            self.failure = _in_our_words(error)
            detach(error)
            self._go_back()
            return False
        finally:
            self._hand_back_records()
            if not self.has_taken_over and isinstance(relay, StreamRelay):
                relay.discard()

    def _go_back(self) -> None:
        standby, self._standby = self._standby, None
        if standby is not None:
            standby.go_on()

    def _hand_back_records(self) -> None:
        """The request's owner knows only the first timeline and the first relay."""
        old, theirs, ours = self._old, self._old.sequence.timeline, self._sequence.timeline
        if not self.has_taken_over:
            _add_faults(ours, to=theirs)
            return
        _add_faults(theirs, to=ours)
        ours.status = theirs.status  # The owner sets it, as at --total-timeout.
        for name in Timeline.__struct_fields__:
            setattr(theirs, name, getattr(ours, name))
        if isinstance(old.relay, StreamRelay) and isinstance(self._relay, StreamRelay):
            old.relay.transcript = self._relay.transcript

    def _clean_up(self) -> None:
        self._room.close()
        if self._standby is not None:
            self._standby.discard()
            self._standby = None
        if self._gate is not None and not self._gate.is_open:
            self._gate.discard()
            self._gate.take_over = lambda: False  # It referred to this, which refers to it.


def _in_our_words(error: Exception) -> str:
    """For the log. A worker's own words may quote a prompt."""
    if isinstance(error, ApiError) and error.code != f"worker_{Cause.MOVED}":
        return f"the move ended with status {error.status} ({error.code})"
    return str(error)


def _add_faults(timeline: Timeline, *, to: Timeline) -> None:
    for fault in timeline.workers_faults:
        if fault not in to.faults:
            to.note_fault(fault)
