"""What each rank is prefilling and decoding, over all replicas, and how much more it can take.

A replica keeps a `Prefill` or a `Stream` for each leg that it has sent, and sums them into its own
`BatchLoad`. The peers' sums come from the load feed. Tokens cost nothing here: every few steps,
`review` reads how far the streams have come, and from that it gets three things.

- The KV tokens that the rank holds, and those that it will hold as its answers grow.
- A sample of its step time, which `steps` takes.
- Its slack. ITL is a mean over an answer, so a stream that runs ahead of the target can afford a
  pause. The slack is the longest pause that every stream of the rank can afford, and a prefill
  beside streams must fit into it.

An answer that is not streamed shows nothing until it ends, so it is taken to advance as the costs
predict.
"""

from math import exp, inf
from operator import attrgetter

from msgspec.structs import replace

from controlplane.feeds.load import BatchLoad
from proxy.routing.goodput.answers import RecentAnswers
from proxy.routing.goodput.ceiling import Ceiling
from proxy.routing.goodput.costs import Costs, Throughput
from proxy.routing.goodput.legs import NO_LIMIT, Limits, Prefill, Progress, Stream
from proxy.routing.goodput.steps import Mark, StepTimer
from proxy.routing.goodput.tuning import (
    COLD_STREAMS,
    EAGER_SAMPLES,
    FIRST_WINDOW,
    INTERACTIVE_WINDOW,
    MIN_STEP_RATIO,
    MIN_WORK_SHARE,
    POOL_SHARE,
    STEP_SHARE,
    WAITING_SHARE,
    WAITING_TTFTS,
)

_COUNTS = (
    *("bookings", "booked_tokens", "streams", "planned", "shared", "running", "kv_tokens"),
    *("prefills", "backlog"),
)
_counts = attrgetter(*_COUNTS)


class BatchEstimator:
    def __init__(self) -> None:
        self.costs = Costs()
        self.throughput = Throughput()
        self.own = BatchLoad()
        self.total = BatchLoad()
        self.ceiling = Ceiling()
        self.prefills: dict[Prefill, None] = {}
        self.streams: dict[Stream, None] = {}  # The oldest first.
        self._peers: dict[str, BatchLoad] = {}
        self._peers_counts = [0] * len(_COUNTS)  # Running sums, since there may be many peers.
        self._free_at = 0.0  # When the prefills that it has been sent should have ended.
        self._sent_at = 0.0  # When it was last sent one.
        self._late_since = inf  # If it has been sent one while overdue, and none has ended since.
        self._window = float(FIRST_WINDOW)  # The most prefills of ours that it may have.
        self._timer = StepTimer(self.costs, self.total)
        self._unseen: dict[Stream, Mark] = {}  # Where each answer that is not streamed began.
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

    @property
    def is_window_full(self) -> bool:
        """A forecast may be far too low, so the rank must also earn each further prefill.

        As in TCP, the window widens with each that ends in time, and halves with one that is late.
        """
        return self.own.prefills >= self._window

    def lateness(self, now: float) -> float:
        """By how much its prefills are overdue."""
        return max(0.0, now - min(self._free_at, self._late_since)) if self.total.prefills else 0.0

    def itl_limit(self, target: float) -> float:
        """The target, unless the rank has shown that it could not meet it even for one stream."""
        if self.costs.steps.samples < EAGER_SAMPLES / 2:
            return target
        least = min(self.costs.step(1, 0), self.costs.fastest_step)
        return max(target, MIN_STEP_RATIO * least / STEP_SHARE)

    def fullness(
        self,
        streams: int,
        kv_tokens: float,
        shared: int,
        pool: int | None,
        itl: float,
        is_cautious: bool,
    ) -> float:
        """With these streams added: 1 is as full as the target, the pool and the engine allow.

        If it `is_cautious`, a standard deviation is added to the step time.
        """
        total, costs = self.total, self.costs
        streams += total.streams
        kv_tokens += total.planned
        if total.running and total.streams:  # They may have grown beyond the plan.
            kv_tokens += max(0.0, total.kv_tokens - total.planned * total.running / total.streams)
        fullness = 0.0 if streams <= self.ceiling.streams else streams / self.ceiling.streams
        if pool:
            fullness = max(fullness, (kv_tokens - shared - total.shared) / (POOL_SHARE * pool))
        if not costs.knows_steps:
            return max(fullness, streams / (COLD_STREAMS if is_cautious else NO_LIMIT))
        step, most = costs.step(streams, kv_tokens), STEP_SHARE * self.itl_limit(itl)
        least = min(costs.step(0, 0), most / MIN_STEP_RATIO)
        if is_cautious:
            step += costs.doubt_of_step(streams, kv_tokens)
        return max(fullness, (step - least) / (most - least))

    # What this replica's bookings tell

    def add_booking(self, bookings: int, tokens: int) -> None:
        for load in (self.own, self.total):
            load.bookings += bookings
            load.booked_tokens += tokens

    def start_prefill(
        self, tokens: int, prompt: int, seen: bool, limits: Limits, uses_spare: bool, now: float
    ) -> Prefill:
        costs, step, waited = self.costs, self.step, self.wait(now)
        latency = costs.prefill(tokens, prompt, step)
        seconds = latency - (costs.prefill(0, 0, step) if self.total.prefills else 0.0)
        seconds = max(seconds, MIN_WORK_SHARE * latency)
        due_at = now + waited + latency
        late_at = due_at + max(latency, WAITING_SHARE * limits.ttft)
        prefill = Prefill(tokens, prompt, seen, now, step, waited, seconds, due_at, late_at)
        self.prefills[prefill] = None
        self.throughput.note(self.total.prefills > 0, 0, now)
        self._extend(seconds, costs.stall(tokens, prompt), now)
        for load in (self.own, self.total):
            load.prefills += 1
            load.backlog += tokens
            load.work += seconds
            load.interactive += 0.0 if uses_spare else seconds / (INTERACTIVE_WINDOW * limits.ttft)
        self.own.sent += tokens
        return prefill

    def end_prefill(self, prefill: Prefill, computed: int | None, now: float) -> None:
        """`computed` is its uncached tokens if it was seen to end, and otherwise None."""
        if prefill not in self.prefills:
            return
        del self.prefills[prefill]
        self.throughput.note(True, prefill.tokens, now)
        for load in (self.own, self.total):
            load.prefills -= 1
            load.backlog -= prefill.tokens
            load.work = load.work - prefill.seconds if load.prefills else 0.0
        self._timer.prefilled += prefill.tokens
        if computed is not None:
            self._learn_prefill(prefill, computed, now)
        if computed is not None and now > prefill.late_at:
            self._window = max(FIRST_WINDOW, min(self._window, self.own.prefills + 1) / 2)
        elif 2 * (self.own.prefills + 1) >= self._window:
            self._window += 1
        if prefill.seen or now < prefill.due_at:
            self._free_at = now + self.total.work
        self._late_since = inf

    def _learn_prefill(self, prefill: Prefill, computed: int, now: float) -> None:
        if not (prefill.step and self.total.waiting):  # It may have waited for a place.
            seconds = now - prefill.sent_at
            self.costs.learn_prefill(
                seconds, computed, prefill.prompt, prefill.step, prefill.waited
            )

    def add_stream(self, stream: Stream, limits: Limits, now: float) -> None:
        self._timer.advance(now)
        self.streams[stream] = None
        stream.plan()
        for load in (self.own, self.total):
            load.streams += 1
            load.planned += stream.planned
            load.shared += stream.shared
        if stream.prefill is not None:
            stream.due_at = 2 * stream.prefill.due_at - now  # Prefills are predicted roughly.
            if not stream.seen:
                self._unseen[stream] = self._timer.mark(0, now)
        slack = stream.surely_left(0) * (self.itl_limit(limits.itl) - self.step)
        if stream.prefill is None:  # A prefill that gets there first would hold up its first token.
            slack = min(slack, max(0.0, stream.deadline - stream.promised_at))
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
        self._timer.advance(now)
        # A wait behind a prefill, or for a place in the batch, is no cost of the hand-off.
        if stream.seen and stream.handed_at > self._free_at and not stream.has_waited:
            self.costs.learn_handoff(now - stream.handed_at, stream.prompt, self.step)
        if stream.seen:
            stream.answers.note_beginning(now - stream.promised_at)
        stream.began_at, stream.began_step, stream.kv_tokens = now, self._timer.steps, stream.prompt
        for load in (self.own, self.total):
            load.running += 1
            load.kv_tokens += stream.prompt
        if stream.seen:
            self._timer.began(stream, now)
        else:
            self._unseen.setdefault(stream, self._timer.mark(0, now))

    def remove_stream(self, stream: Stream, now: float) -> None:
        """It has ended, whether well or not."""
        self._timer.advance(now)
        self._timer.ended(stream)
        if (start := self._unseen.pop(stream, None)) and stream.progress:
            self._learn_from_whole(stream, start, stream.progress, now)
        del self.streams[stream]
        if stream.on_end is not None:
            stream.on_end(stream)
        for load in (self.own, self.total):
            load.streams -= 1
            load.planned -= stream.planned
            load.shared -= stream.shared
            load.running -= bool(stream.began_at)
            load.kv_tokens -= stream.kv_tokens
        if not self.streams:
            self.own.slack, self.own.waiting = NO_LIMIT, False
            self._sum_up()

    def _learn_from_whole(self, stream: Stream, start: Mark, answer: Progress, now: float) -> None:
        if answer.output_tokens > 1:
            self._timer.sample(start, answer.output_tokens, now)
        elif answer.counted_tokens and stream.prefill:  # That was all that it did.
            self._learn_prefill(stream.prefill, stream.prefill.tokens, now)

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
        if load is None:
            if before is not None:
                self._timer.advance(now)
                self._count_peer(before, BatchLoad())
                self._sum_up()
            return
        self._timer.advance(now)
        before = before or BatchLoad(sent=load.sent - load.backlog)
        self._count_peer(before, load)
        if (sent := load.sent - before.sent) > 0:
            self._extend(max(0.0, load.work - before.work), self.costs.stall(sent), now)
        ended = sent - load.backlog + before.backlog
        self.throughput.note(self.total.prefills > 0, ended, now)
        self._peers[replica] = load  # Its slack has allowed for its own prefills.
        self._sum_up()
        if ended > 0:
            self._timer.prefilled += ended
            self._free_at, self._late_since = now + self.total.work, inf
        if load.learned is not None:
            self.costs.adopt(load.learned)

    # Every few steps

    @property
    def needs_review(self) -> bool:
        return bool(self.streams or self.prefills or self.own.interactive)

    def review(self, limits: Limits, answers: RecentAnswers, now: float) -> None:
        self._timer.advance(now)
        for prefill in [each for each in self.prefills if not each.seen and each.due_at <= now]:
            self.end_prefill(prefill, None, now)
        self._review_streams(limits, now)
        own, elapsed = self.own, now - self._reviewed_at
        own.interactive *= exp(-elapsed / (INTERACTIVE_WINDOW * limits.ttft))
        if own.interactive < 1e-3:
            own.interactive = 0.0
        self._reviewed_at = now
        self.costs.review(now)
        self._sum_up()
        lifetime = answers.mean * self.step
        turnover = min(1.0, WAITING_SHARE * limits.ttft / lifetime) if lifetime > 0 else 0.0
        self.ceiling.review(self.total, turnover)

    def _review_streams(self, limits: Limits, now: float) -> None:
        own, itl, step = self.own, self.itl_limit(limits.itl), self.step
        slack, newest, overdue = NO_LIMIT, None, False
        late_after = WAITING_SHARE * limits.ttft
        for stream in self.streams:
            generated, ahead = 1.0, 0.0
            if not stream.seen and stream.prefill and stream.prefill not in self.prefills:
                self.begin(stream, now)
            if stream.began_at:
                if stream.seen:
                    generated, newest = stream.shown_tokens, stream
                else:
                    generated += self._timer.steps - stream.began_step
                ahead = (generated - 1) * itl - (now - stream.began_at)
                stream.kv_tokens = stream.prompt + int(min(generated, stream.max_tokens))
            else:
                if stream.seen and late_after < now - stream.due_at < WAITING_TTFTS * limits.ttft:
                    overdue, stream.has_waited = True, self.costs.handoffs.samples > 1
                if stream.prefill is not None:  # Its own prefill is not a pause to it.
                    ahead = self.costs.stall(stream.prefill.tokens, stream.prompt)
                else:
                    slack = min(slack, max(0.0, stream.deadline - stream.promised_at))
            # One that is far behind has a slow reader or was preempted, and is past helping.
            if -limits.ttft < (affords := ahead + stream.surely_left(generated) * (itl - step)):
                slack = min(slack, affords)
        own.kv_tokens = sum([stream.kv_tokens for stream in self.streams])
        own.planned = sum([stream.plan() for stream in self.streams])
        total = self.total
        unfinished = min(1.0, self.wait(now) / total.work) if total.work > 0 else 0.0
        own.slack = slack - unfinished * self.costs.stall(total.backlog)
        own.waiting = overdue and newest is not None and now - newest.last_token < late_after / 2
        if newest is not None:
            self._timer.review(newest, late_after)

    def _extend(self, seconds: float, stall: float, now: float) -> None:
        if self.total.prefills and now > self._free_at:
            self._late_since = min(self._late_since, self._free_at)
        self._sent_at = now
        self._free_at = (max(self._free_at, now) if self.total.prefills else now) + seconds
        if stall:
            for load in (self.own, self.total, *self._peers.values()):
                load.slack -= stall
            if (step := self.step) > 0:
                self._timer.steps -= stall / step

    def _count_peer(self, before: BatchLoad, load: BatchLoad) -> None:
        parts = zip(self._peers_counts, _counts(before), _counts(load), strict=True)
        self._peers_counts = [count - old + new for count, old, new in parts]

    def _sum_up(self) -> None:
        total, loads = self.total, [self.own, *self._peers.values()]
        for name, own, peers in zip(_COUNTS, _counts(self.own), self._peers_counts, strict=True):
            setattr(total, name, own + peers)
        # Running sums of these would gather rounding errors.
        total.work = sum([load.work for load in loads])
        total.interactive = sum([load.interactive for load in loads])
        total.slack = min([load.slack for load in loads if load.streams], default=NO_LIMIT)
        total.waiting = any(load.waiting for load in loads)
