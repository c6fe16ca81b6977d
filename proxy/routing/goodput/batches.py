"""What each rank is prefilling and decoding, over all replicas, and how much more it can take.

A replica keeps a `Prefill` or a `Stream` for each leg that it has sent, and sums them into its own
`BatchLoad`. The peers' sums come from the load feed. Tokens cost nothing here: every few steps,
`review` reads how far the streams have come, and from that it gets three things.

- The KV tokens that the rank holds, and those that it will hold as its answers grow.
- A sample of its step time, from one stream's tokens and the mean load while they came.
- Its slack. ITL is a mean over an answer, so a stream that runs ahead of the target can afford a
  pause. The slack is the longest pause that every stream of the rank can afford, and a prefill
  beside streams must fit into it.

An answer that is not streamed shows nothing until it ends. It is taken to advance as the costs
predict, and its whole duration is then one sample.
"""

from dataclasses import dataclass
from math import exp, inf
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from controlplane.feeds.load import BatchLoad
from proxy.routing.goodput.answers import RecentAnswers
from proxy.routing.goodput.ceiling import Ceiling
from proxy.routing.goodput.costs import Costs
from proxy.routing.goodput.tuning import (
    COLD_STREAMS,
    INTERACTIVE_WINDOW,
    MIN_STEP_RATIO,
    MIN_WORK_SHARE,
    POOL_SHARE,
    SAMPLE_STEPS,
    STEP_SHARE,
    WAITING_SHARE,
    WAITING_TTFTS,
)

NO_LIMIT = 1e9  # Seconds. Feeds carry no infinity.
_SUMMED = (
    *("bookings", "booked_tokens", "streams", "planned", "shared", "running", "kv_tokens"),
    *("prefills", "backlog", "work", "interactive"),
)


class Progress(Protocol):
    """How far a sequence's answer has come, over all its attempts."""

    output_events: int
    last_token: float  # When the latest event came.
    output_tokens: int  # By the engine's count. 0 until it has told.
    counted_tokens: int | None  # Its count of the prompt.


class Limits(NamedTuple):
    """A model's targets, with a value for one that was left out."""

    ttft: float
    itl: float


class _Mark(NamedTuple):
    """A moment of a stream, with the rank's running totals then."""

    tokens: float
    time: float
    clock: float
    stream_seconds: float
    kv_seconds: float
    prefilled: int
    backlog: int


@dataclass(slots=True, eq=False)
class Prefill:
    tokens: int  # Uncached.
    context: float  # What they attend to, on average.
    seen: bool  # Whether its end will show.
    sent_at: float
    step: float  # Of the streams beside it.
    waited: float  # For the prefills ahead, as expected.
    seconds: float  # That it adds to the rank's work.
    due_at: float


@dataclass(slots=True, eq=False)
class Stream:
    answers: RecentAnswers
    prompt: int
    shared: int  # Of the prompt's tokens, those that other streams probably hold too.
    max_tokens: float
    seen: bool  # Whether its tokens will show.
    promised_at: float  # The forecast for its first token, when it was sent.
    planned: int = 0  # Its part of the load's sums, like `kv_tokens`.
    kv_tokens: int = 0
    prefill: Prefill | None = None  # Its own, if that is on the same rank.
    progress: Progress | None = None
    earlier_events: int = 0  # Those of the sequence's failed attempts.
    handed_at: float = 0.0  # When its prefill on another rank ended.
    due_at: float = inf  # For its first token.
    has_waited: bool = False  # Long after that.
    began_at: float = 0.0
    began_step: float = 0.0  # The rank's count of steps then.
    mark: _Mark | None = None

    @property
    def events(self) -> int:
        return self.progress.output_events - self.earlier_events if self.progress else 0


class BatchEstimator:
    def __init__(self) -> None:
        self.costs = Costs()
        self.own = BatchLoad()
        self.total = BatchLoad()
        self.ceiling = Ceiling()
        self.prefills: dict[Prefill, None] = {}
        self.streams: dict[Stream, None] = {}  # The oldest first.
        self._peers: dict[str, BatchLoad] = {}
        self._free_at = 0.0  # When the prefills that it has been sent should have ended.
        self._sent_at = 0.0  # When it was last sent one.
        self._late_since = inf  # If it has been sent one while overdue, and none has ended since.
        self._probe: Stream | None = None  # The stream that gives the next sample.
        # Running totals, of which only differences are used.
        self._clock = self._stream_seconds = self._kv_seconds = self._steps = 0.0
        self._prefilled = 0
        self._reviewed_at = 0.0

    # What the planner asks

    @property
    def step(self) -> float:
        """The step time of the streams that it has been given, or 0 if there are none."""
        total = self.total
        return self.costs.step(total.streams, total.planned) if total.streams else 0.0

    def wait(self, now: float) -> float:
        """Seconds before a new prefill would start.

        One prefill that is late may be waiting for something of its own, such as an image. So the
        rank is tried with another. While that gets no answer either, the pauses double.
        """
        if not self.total.prefills:
            return 0.0
        return max(0.0, self._free_at - now, 2 * self._sent_at - self._late_since - now)

    def lateness(self, now: float) -> float:
        """By how much its prefills are overdue."""
        return max(0.0, now - min(self._free_at, self._late_since)) if self.total.prefills else 0.0

    def itl_limit(self, target: float) -> float:
        least = min(self.costs.step(1, 0), self.costs.fastest_step)
        return max(target, MIN_STEP_RATIO * least / STEP_SHARE)

    def fullness(
        self, streams: int, kv_tokens: float, shared: int, pool: int | None, itl: float, bias: float
    ) -> float:
        """With these streams added: 1 is as full as the target, the pool and the engine allow.

        `bias` is the standard deviations to add to the step time.
        """
        total, costs = self.total, self.costs
        streams += total.streams
        kv_tokens += max(total.planned, total.kv_tokens + total.planned - self._planned_running())
        fullness = 0.0 if streams <= self.ceiling.streams else streams / self.ceiling.streams
        if pool:
            fullness = max(fullness, (kv_tokens - shared - total.shared) / (POOL_SHARE * pool))
        if not costs.knows_steps:
            return max(fullness, streams / (COLD_STREAMS if bias > 0 else NO_LIMIT))
        step, least = costs.step(streams, kv_tokens), min(costs.step(0, 0), costs.fastest_step)
        if bias:
            step += bias * costs.doubt_of_step(streams, kv_tokens)
        return max(fullness, (step - least) / (STEP_SHARE * self.itl_limit(itl) - least))

    def _planned_running(self) -> float:
        total = self.total
        return total.planned * total.running / total.streams if total.streams else 0.0

    # What this replica's bookings tell

    def add_booking(self, bookings: int, tokens: int) -> None:
        for load in (self.own, self.total):
            load.bookings += bookings
            load.booked_tokens += tokens

    def start_prefill(
        self, tokens: int, prompt: int, seen: bool, interactive: float, now: float
    ) -> Prefill:
        """`interactive` is what each of its seconds adds to that share of the rank's time."""
        costs, step, waited, context = self.costs, self.step, self.wait(now), prompt - tokens / 2
        latency = costs.prefill(tokens, context, step)
        seconds = latency - (costs.prefill(0, 0, step) if self.total.prefills else 0.0)
        seconds = max(seconds, MIN_WORK_SHARE * latency)
        prefill = Prefill(tokens, context, seen, now, step, waited, seconds, now + waited + latency)
        self.prefills[prefill] = None
        self._extend(seconds, costs.stall(tokens, context), now)
        for load in (self.own, self.total):
            load.prefills += 1
            load.backlog += tokens
            load.work += seconds
            load.interactive += interactive * seconds
        self.own.sent += tokens
        return prefill

    def end_prefill(self, prefill: Prefill, computed: int | None, now: float) -> None:
        """`computed` is its uncached tokens if it was seen to end, and otherwise None."""
        if prefill not in self.prefills:
            return
        del self.prefills[prefill]
        for load in (self.own, self.total):
            load.prefills -= 1
            load.backlog -= prefill.tokens
            load.work = load.work - prefill.seconds if load.prefills else 0.0
        self._prefilled += prefill.tokens
        if computed is not None:
            self._learn_prefill(prefill, computed, now)
        if prefill.seen or now < prefill.due_at:
            self._free_at = now + self.total.work
        self._late_since = inf

    def _learn_prefill(self, prefill: Prefill, computed: int, now: float) -> None:
        if not (prefill.step and self.total.waiting):  # It may have waited for a place.
            seconds, context = now - prefill.sent_at, prefill.context
            self.costs.learn_prefill(seconds, computed, context, prefill.step, prefill.waited)

    def add_stream(self, stream: Stream, limits: Limits, now: float) -> None:
        self._advance(now)
        self.streams[stream] = None
        stream.planned = stream.prompt + int(min(stream.answers.growth, stream.max_tokens / 2))
        for load in (self.own, self.total):
            load.streams += 1
            load.planned += stream.planned
            load.shared += stream.shared
        if stream.prefill is not None:
            stream.due_at = 2 * stream.prefill.due_at - now  # Prefills are predicted roughly.
            stream.mark = None if stream.seen else self._mark(0, now)
        horizon = min(stream.answers.shortest, stream.max_tokens)
        slack = horizon * (self.itl_limit(limits.itl) - self.step)
        for load in (self.own, self.total):
            load.slack = min(load.slack, slack)

    def hand_over(self, stream: Stream, now: float) -> None:
        """Its prefill on another rank has ended."""
        if stream in self.streams:
            stream.handed_at = now
            stream.due_at = now + self.costs.handoff(stream.prompt, self.step)
            if not stream.seen:
                self.begin(stream, now)

    def begin(self, stream: Stream, now: float) -> None:
        """It has its first token."""
        if stream.began_at or stream not in self.streams:
            return
        self._advance(now)
        # A wait behind a prefill, or for a place in the batch, is no cost of the hand-off.
        if stream.seen and stream.handed_at > self._free_at and not stream.has_waited:
            self.costs.learn_handoff(now - stream.handed_at, stream.prompt, self.step)
        if stream.seen:
            stream.answers.note_beginning(now - stream.promised_at)
        stream.began_at, stream.began_step, stream.kv_tokens = now, self._steps, stream.prompt
        for load in (self.own, self.total):
            load.running += 1
            load.kv_tokens += stream.prompt
        if not stream.seen:
            stream.mark = stream.mark or self._mark(0, now)
        elif self._probe is None:
            self._probe, stream.mark = stream, self._mark(1, now)

    def remove_stream(self, stream: Stream, now: float) -> None:
        self._advance(now)
        if stream is self._probe:
            self._sample_probe(stream, least_steps=2)
            self._probe = None
        del self.streams[stream]
        for load in (self.own, self.total):
            load.streams -= 1
            load.planned -= stream.planned
            load.shared -= stream.shared
            load.running -= bool(stream.began_at)
            load.kv_tokens -= stream.kv_tokens
        if not self.streams:
            self.own.slack, self.own.waiting = NO_LIMIT, False
            self._sum_up()

    def finish(self, stream: Stream, now: float) -> None:
        """It has ended well, and has been removed."""
        counted = stream.progress.output_tokens if stream.progress else 0
        only_prefilled = stream.progress and stream.progress.counted_tokens and counted <= 1
        if (prefill := stream.prefill) and not stream.seen and only_prefilled:
            self._learn_prefill(prefill, prefill.tokens, now)
        if stream.earlier_events or not (counted or stream.events):
            return
        tokens = counted or round(stream.events * stream.answers.tokens_per_event)
        stream.answers.note_end(tokens, stream.events if counted else 0)
        if not stream.seen and stream.mark is not None and tokens > 1:
            self._sample(stream.mark, tokens, now)

    # What replicas tell each other

    def report(self, *, whole: bool) -> BatchLoad | None:
        """This replica's part, if it has ever had one. Only a snapshot repeats the costs."""
        if not (self.own.sent or self.own.streams or self.costs.knows_steps):
            return None
        if not (whole or self.costs.unshared):
            return self.own
        self.costs.unshared &= whole
        return replace(self.own, learned=self.costs.as_learned())

    def set_peer_load(self, replica: str, load: BatchLoad | None, now: float) -> None:
        before = self._peers.pop(replica, None)
        if load is None and before is None:
            return
        self._advance(now)
        if load is not None:
            before = before or BatchLoad(sent=load.sent - load.backlog)
            if (sent := load.sent - before.sent) > 0:
                self._extend(max(0.0, load.work - before.work), self.costs.stall(sent), now)
            self._peers[replica] = load  # Its slack has allowed for its own prefills.
            if load.learned is not None:
                self.costs.adopt(load.learned)
        self._sum_up()
        if (
            load
            and before
            and (ended := load.sent - load.backlog - before.sent + before.backlog) > 0
        ):
            self._prefilled += ended
            self._free_at, self._late_since = now + self.total.work, inf

    # Every few steps

    def review(self, limits: Limits, answers: RecentAnswers, now: float) -> None:
        self._advance(now)
        for prefill in [each for each in self.prefills if not each.seen and each.due_at <= now]:
            self.end_prefill(prefill, None, now)
        self._review_streams(limits, now)
        own, elapsed = self.own, now - self._reviewed_at
        own.interactive *= exp(-elapsed / (INTERACTIVE_WINDOW * limits.ttft))
        if own.interactive < 1e-3:
            own.interactive = 0.0
        self._reviewed_at = now
        self.costs.review()
        self._sum_up()
        lifetime = answers.mean * self.step
        turnover = min(1.0, WAITING_SHARE * limits.ttft / lifetime) if lifetime > 0 else 0.0
        self.ceiling.review(self.total, turnover)

    def _review_streams(self, limits: Limits, now: float) -> None:
        own, itl, step = self.own, self.itl_limit(limits.itl), self.step
        own.kv_tokens = own.planned = 0
        slack, newest, overdue = NO_LIMIT, None, False
        late_after = WAITING_SHARE * limits.ttft
        for stream in self.streams:
            answers, generated, ahead = stream.answers, 1.0, 0.0
            if not stream.seen and stream.prefill and stream.prefill not in self.prefills:
                self.begin(stream, now)
            if stream.began_at:
                if stream.seen:
                    generated, newest = stream.events * answers.tokens_per_event, stream
                else:
                    generated += self._steps - stream.began_step
                ahead = (generated - 1) * itl - (now - stream.began_at)
                stream.kv_tokens = stream.prompt + int(min(generated, stream.max_tokens))
            else:
                late_by = now - stream.due_at
                if stream.seen and late_after < late_by < WAITING_TTFTS * limits.ttft:
                    overdue, stream.has_waited = True, self.costs.handoffs.samples > 1
                if stream.prefill is not None:  # Its own prefill is not a pause to it.
                    ahead = self.costs.stall(stream.prefill.tokens, stream.prefill.context)
            stream.planned = stream.prompt + int(min(answers.growth, stream.max_tokens / 2))
            left = max(0.0, min(answers.shortest, stream.max_tokens) - generated)
            # One that is far behind has a slow reader or was preempted, and is past helping.
            if -limits.ttft < (affords := ahead + left * (itl - step)) < slack:
                slack = affords
        own.kv_tokens = sum(stream.kv_tokens for stream in self.streams)
        own.planned = sum(stream.planned for stream in self.streams)
        total = self.total
        unfinished = min(1.0, self.wait(now) / total.work) if total.work > 0 else 0.0
        own.slack = slack - unfinished * self.costs.stall(total.backlog)
        latest = newest.progress.last_token if newest and newest.progress else -inf
        own.waiting = overdue and now - latest < late_after / 2
        if newest is not None:
            self._next_probe(newest, latest, limits)

    def _next_probe(self, newest: Stream, latest: float, limits: Limits) -> None:
        """Take the probe's sample if it is ready. It is also replaced if it alone has stopped."""
        probe = self._probe
        if (
            probe is None
            or self._sample_probe(probe, SAMPLE_STEPS if self.costs.steps.samples else 2)
            or not probe.progress
            or probe.progress.last_token < latest - WAITING_SHARE * limits.ttft
        ):
            tokens = newest.events * newest.answers.tokens_per_event
            self._probe, newest.mark = newest, self._mark(tokens, latest)

    def _sample_probe(self, probe: Stream, least_steps: int) -> bool:
        tokens = probe.events * probe.answers.tokens_per_event
        if not (probe.mark and probe.progress) or tokens - probe.mark.tokens < least_steps:
            return False
        self._sample(probe.mark, tokens, probe.progress.last_token)
        return True

    def _sample(self, start: _Mark, tokens: float, time: float) -> None:
        steps, span, seconds = tokens - start.tokens, self._clock - start.clock, time - start.time
        if span <= 0 or seconds <= 0:
            return
        streams = (self._stream_seconds - start.stream_seconds) / span
        kv_tokens = (self._kv_seconds - start.kv_seconds) / span
        # Nobody sees how much of the prefills that were under way at either end fell inside.
        prefilled = self._prefilled - start.prefilled + (self.total.backlog - start.backlog) / 2
        error = self.costs.stall(self.total.backlog + start.backlog) / 2
        self.costs.learn_step(
            seconds / steps,
            max(1.0, streams),
            kv_tokens,
            max(0.0, prefilled) / steps,
            error / steps,
        )

    def _mark(self, tokens: float, time: float) -> _Mark:
        totals = self._clock, self._stream_seconds, self._kv_seconds
        return _Mark(tokens, time, *totals, self._prefilled, self.total.backlog)

    def _advance(self, now: float) -> None:
        """Add the time since the last change of the load to the running totals."""
        total, elapsed = self.total, now - self._clock
        if total.running:
            self._stream_seconds += elapsed * total.running
            self._kv_seconds += elapsed * total.kv_tokens
            if (step := self.costs.step(total.running, total.kv_tokens)) > 0:
                self._steps += elapsed / step
        self._clock = now

    def _extend(self, seconds: float, stall: float, now: float) -> None:
        if self.total.prefills and now > self._free_at:
            self._late_since = min(self._late_since, self._free_at)
        self._sent_at = now
        self._free_at = (max(self._free_at, now) if self.total.prefills else now) + seconds
        if stall:
            for load in (self.own, self.total, *self._peers.values()):
                load.slack -= stall
            if (step := self.step) > 0:
                self._steps -= stall / step

    def _sum_up(self) -> None:
        total, loads = self.total, [self.own, *self._peers.values()]
        for name in _SUMMED:
            setattr(total, name, sum([getattr(load, name) for load in loads]))
        total.slack = min([load.slack for load in loads if load.streams], default=NO_LIMIT)
        total.waiting = any(load.waiting for load in loads)
