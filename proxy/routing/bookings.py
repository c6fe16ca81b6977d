"""The load that this replica has put on ranks.

A `Placement` is routing's answer to a request, and has a `Booking` for each leg. A booking adds to
its rank's load from the moment of the decision, so that the next decision sees it. The request path
then tells it what happens: `prefilled`, `started`, `succeeded` or `failed`. Those calls teach the
rank's speed, wake the scheduler and move the breakers. Whatever happens, the booking must be
released, and releasing it again does nothing.
"""

from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import Protocol

from proxy.routing.breakers import Breakers, LegInfo, TripReason
from proxy.routing.goodput.legs import Limits, Progress, Stream
from proxy.routing.ranks import Rank, TrackedWorker
from proxy.routing.tracked_legs import TrackedLeg

# Load reports go out every few milliseconds, so only a stuck runtime lets this many pile up.
MAX_UNSHARED_PROMPTS = 1024


class Runtime(Protocol):
    """What routing needs from whoever runs it: an event loop, or a simulation."""

    def now(self) -> float: ...

    def wake_at(self, when: float) -> None:
        """Call `Router.wake` at this time, or earlier."""

    def load_changed(self) -> None:
        """Note that the next load report has something to tell."""


class BookingLedger:
    """The state that all of a replica's bookings share, with the changes not yet reported."""

    def __init__(self, runtime: Runtime, on_room: Callable[[Rank], None]) -> None:
        self.runtime = runtime
        self.on_room = on_room  # Called when a prefill leaves a rank's backlog.
        self.breakers = Breakers()
        self.changed: set[TrackedWorker] = set()  # Those whose load the next report must give.
        self.routed: list[tuple[Rank, list[int], int]] = []  # Its block keys and sessions.
        self.runtime_notified = False  # It is told of changes only once for each report.
        self.replicas = 1  # Those that share load, this one included.
        self.prefilling_by_model: dict[str, int] = defaultdict(int)  # Timed prefills.

    def clear_changes(self) -> None:
        self.changed.clear()
        self.routed.clear()
        self.runtime_notified = False

    def mark_changed(self, worker: TrackedWorker) -> None:
        self.changed.add(worker)
        if not self.runtime_notified:
            self.runtime_notified = True
            self.runtime.load_changed()


class Booking:
    """The load of one leg of a request on one rank, which is its `target`."""

    __slots__ = (
        "_active",
        "_ahead",
        "_credited",
        "_decodes",
        "_earlier_output",
        "_found_idle",
        "_guessed",
        "_held",
        "_ledger",
        "_model",
        "_progress",
        "_started",
        "_tracked",
        "_uncached",
        "pair",
        "predicted_hit",
        "rank",
        "settle",
        "target",
        "tokens",
        "worker",
    )

    def __init__(
        self, ledger: BookingLedger, target: Rank, tokens: int, now: float, hands_off: bool = False
    ) -> None:
        """`hands_off` says that it is a prefill leg, which a rank of any role does not show."""
        owner = target.owner
        self.target = target
        self.worker = owner.worker
        self.rank = target.index if owner.worker.dp_ranks > 1 else None  # To tell the engine.
        self.predicted_hit = 0  # The prompt tokens that the rank is believed to have cached.
        self.pair: tuple[str, str] | None = None  # The ids of the prefill and decode workers.
        self._ledger = ledger
        self.tokens = tokens
        self._started = now
        self._active = True  # It counts in the rank's active requests and tokens.
        self._held = True  # It has not been released.
        self._uncached = 0  # Its tokens in the rank's prefill backlog, while it is there.
        self._guessed = 0  # The tokens for which `guess_prefill` has reserved time.
        self._found_idle = False
        self._credited: list[int] | None = None  # Keys to withdraw if it is never prefilled.
        self._decodes = target.decodes and not hands_off
        self._ahead = target.active_requests
        self._progress: Progress | None = None
        self._earlier_output = 0  # Of the sequence's failed attempts.
        self.settle: Callable[[int], None] | None = None  # Is given its output, when it ends.
        self._tracked: TrackedLeg | None = None  # Only where the model has targets.
        target.active_requests += 1
        target.active_tokens += tokens
        owner.bookings += 1
        ledger.mark_changed(owner)

    def credit(self, keys: list[int], renewed: int, session: int = 0) -> None:
        """Let every replica count on the blocks that this request is about to compute."""
        ledger = self._ledger
        self.target.cache.credit(keys, renewed)
        self._credited = keys[renewed:]
        if session:
            self.target.cache.credit_session(session)
            self._credited.append(session)
        if ledger.replicas > 1 and len(ledger.routed) < MAX_UNSHARED_PROMPTS:
            ledger.routed.append((self.target, keys, session))

    def time_prefill(self, prompt_tokens: int, model: str | None = None) -> None:
        """Count in the rank's prefill backlog until `prefilled` or `release`."""
        self._uncached = max(1, prompt_tokens - self.predicted_hit)
        self._found_idle = not self.target.prefill.requests
        self.target.prefill.start(1, self._uncached, self._started)
        # Meanwhile it counts against this model's queue limit.
        self._model = self.worker.model if model is None else model
        self._ledger.prefilling_by_model[self._model] += 1

    def guess_prefill(self, prompt_tokens: int) -> None:
        """Assume that the prefill takes its expected time, for no first token will be seen."""
        self._guessed = prompt_tokens - self.predicted_hit
        self.target.prefill.reserve(self._guessed, self._started)

    def track(self, limits: Limits) -> TrackedLeg:
        """Have the rank's `BatchEstimator` follow this leg."""
        self._tracked = TrackedLeg(self.target.batch, self.tokens, limits, self._started)
        return self._tracked

    def watch(self, progress: Progress) -> None:
        self._progress, self._earlier_output = progress, _output(progress)
        if self._tracked is not None:
            self._tracked.watch(progress)

    def prefilled(self, cached_tokens: int | None = None) -> None:
        """Note that a prefill leg has answered, or that a lone leg has sent its first token."""
        rank = self.target
        self._credited = None
        if not self._decodes:
            self._deactivate()
        missed = 0 if cached_tokens is None else self.predicted_hit - cached_tokens
        if self._tracked is not None:
            self._tracked.prefilled(missed, self._ledger.runtime.now())
        if self._uncached:
            uncached = self._leave_backlog()
            now = self._ledger.runtime.now()
            rank.prefill.learn(max(1, uncached + missed), self._started, self._found_idle, now)
            rank.prefill.finish(1, uncached, now)
            rank.finished_prefills += 1
            self._ledger.on_room(rank)
        self._ledger.mark_changed(rank.owner)

    def release(self) -> None:
        if not self._held:
            return
        rank = self.target
        self._held = False
        rank.owner.bookings -= 1
        self._deactivate()
        if self.settle is not None:
            self.settle(_output(self._progress) - self._earlier_output if self._progress else 0)
        if self._tracked is not None:
            self._tracked.release(self._ledger.runtime.now())
        if self._uncached:
            uncached = self._leave_backlog()
            # Where there are KV events, they will tell if the blocks were computed after all.
            if self._credited and rank.cache.stored_blocks:
                rank.cache.withdraw(self._credited)
            rank.prefill.abandon(1, uncached)
            self._ledger.on_room(rank)
        elif self._guessed:
            rank.prefill.unreserve(self._guessed, self._started, self._ledger.runtime.now())
            self._ledger.on_room(rank)
        elif self._tracked is not None and self._tracked.stream is not None:
            self._ledger.on_room(rank)
        self._ledger.mark_changed(rank.owner)

    def started(self) -> None:
        """Note the first token, which ends the trial of a half-open breaker."""
        if self._tracked is not None:
            self._tracked.started(self._ledger.runtime.now())
        if self._ledger.breakers.troubled:
            self._ledger.breakers.started(self.leg)

    def paused(self) -> None:
        """Note that its stream fell silent, while the worker made progress on others."""
        if self.target.owner.present:
            self._ledger.breakers.paused(self.leg, self._ledger.runtime.now())

    def succeeded(self) -> None:
        """For the leg that decodes, this comes after `release`."""
        if self._tracked is not None and self._tracked.stream is not None:
            self._tracked.stream.note_success()
        elif self._guessed > 0 and self._progress and (output := self._progress.output_tokens):
            now = self._ledger.runtime.now()
            self.target.lateness.learn(now - self._started, self._guessed, output, self._ahead, now)
        if self._ledger.breakers.troubled:
            self._ledger.breakers.succeeded(self.leg)

    def note_fault(self, detail: str) -> None:
        """Keep a fault for status pages. `detail` completes the sentence "The worker ..."."""
        self.target.owner.last_fault = detail

    def failed(self, *, certain: bool, stalled: bool = False) -> None:
        """Count a failure against the worker's breaker.

        It is `certain` if the connection failed or a deadline passed, and in the second case also
        `stalled`. Otherwise the worker answered with an error, which may not be its own fault.
        """
        if self.target.owner.present:
            if stalled:
                reason = TripReason.STALL
            else:
                reason = TripReason.UNREACHABLE if certain else TripReason.ERROR
            self._ledger.breakers.failed(self.leg, reason, self._ledger.runtime.now())

    @property
    def is_held(self) -> bool:
        return self._held

    @property
    def leg(self) -> LegInfo:
        return LegInfo(self.worker.id, self.pair, self._started)

    def _deactivate(self) -> None:
        if self._active:
            self._active = False
            self.target.active_requests -= 1
            self.target.active_tokens -= self.tokens
            if self._tracked is not None:
                self._tracked.deactivate()

    def _leave_backlog(self) -> int:
        uncached, self._uncached = self._uncached, 0
        self._ledger.prefilling_by_model[self._model] -= 1
        return uncached


def _output(progress: Progress) -> int:
    return max(progress.output_tokens, progress.output_events)


class Placement:
    """The bookings of one attempt at a request."""

    __slots__ = ("_book_partner", "_preempt", "decode", "prefill", "prompt_tokens", "queued")

    def __init__(
        self,
        context: Booking | None,
        generation: Booking,
        prompt_tokens: int,
        queued: float,
        _book_partner: Callable[[Booking], Booking | None] | None = None,
    ) -> None:
        self.prefill = context  # None when `decode` serves the request alone.
        self.decode = generation
        # Exact with a tokenizer and a policy that reads prompts. Otherwise it is an estimate.
        self.prompt_tokens = prompt_tokens
        self.queued = queued  # Seconds waited in the proxy.
        self._book_partner = _book_partner
        self._preempt: Callable[[], bool] | None = None

    @property
    def is_held(self) -> bool:
        return self.decode._held

    @property
    def prefilling_on(self) -> Rank | None:
        """Only for one that is tracked."""
        first = self.prefill or self.decode
        return first.target if first._tracked and first._tracked.is_prefilling else None

    def track(self, stream: Stream, limits: Limits, uses_spare: bool) -> None:
        """Have the ranks' `BatchEstimator`s follow both legs."""
        first, seen = self.prefill or self.decode, stream.seen or self.prefill is not None
        first_leg = first.track(limits)
        first_leg.add_prefill(self.prompt_tokens, first.predicted_hit, seen, uses_spare)
        last_leg = self.decode.track(limits) if self.prefill else first_leg
        last_leg.add_stream(stream, first_leg)

    def watch(self, progress: Progress, preempt: Callable[[], bool]) -> None:
        """Say where the answer's progress shows, and how the attempt can be made to give way."""
        self.decode.watch(progress)
        self._preempt = preempt

    def preempt(self) -> bool:
        """End the attempt, so that its sequence queues again. False if its answer would be lost."""
        return self._preempt is not None and self._preempt()

    def move_decode(self) -> bool:
        """Book another decode worker, which the request does not avoid. False if there is none."""
        if self.prefill is None or self._book_partner is None:
            return False
        partner = self._book_partner(self.prefill)
        if partner is None:
            return False
        partner.settle, self.decode.settle = self.decode.settle, None
        if self.decode._progress is not None:
            partner.watch(self.decode._progress)
        self.decode.release()
        self.decode = partner
        return True

    def release(self) -> None:
        self._preempt = None  # It refers to the attempt, which refers to this.
        if self.prefill is not None:
            self.prefill.release()
        self.decode.release()

    # The names of release 0.1.0.
    context = property(attrgetter("prefill"), lambda self, new: setattr(self, "prefill", new))
    generation = property(attrgetter("decode"), lambda self, new: setattr(self, "decode", new))
    move_generation = move_decode
