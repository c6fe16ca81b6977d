"""What runs the production routing code in virtual time: a clock, replicas and their feeds."""

from collections.abc import Callable, Sequence
from functools import partial
from heapq import heappop, heappush
from itertools import count
from math import inf
from random import Random

import msgspec
from xxhash import xxh3_64_intdigest

from controlplane.feeds.cache import CacheChanges, RankChanges, pack_keys
from controlplane.feeds.load import LoadReport
from controlplane.kv_events.delta_timer import BATCH_DELAY, delta_period
from controlplane.kv_events.mirror import URGENT_SHARE
from proxy.routing import sharing
from proxy.routing.bookings import Placement
from proxy.routing.errors import Overloaded
from proxy.routing.requests import Prompt, RoutingRequest
from proxy.routing.router import Router
from proxy.routing.settings import RoutingSettings

HOP = 0.001  # Mean seconds for a message between two processes.


class Timeline:
    def __init__(self, seed: int):
        self.now = 1.0
        self.random = Random(seed)
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._serials = count()

    def at(self, when: float, event: Callable[[], object]):
        heappush(self._events, (when, next(self._serials), event))

    def after_hop(self, event: Callable[[], object]):
        self.at(self.now + HOP * self.random.uniform(0.5, 1.5), event)

    def run(self):
        while self._events:
            self.now, _, event = heappop(self._events)
            event()


def _key(block: int) -> int:
    return xxh3_64_intdigest(block.to_bytes(8))


class TracePrompt(Prompt):
    """A prompt that is known only by an id for each of its blocks."""

    def __init__(self, tokens: int, blocks: Sequence[int]):
        super().__init__(tokens)
        self._blocks = blocks

    def _all_keys(self, block_tokens: int) -> list[int]:
        return list(map(_key, self._blocks))


class Replica:
    """A router's `Runtime`. Its load reports are at least `period` seconds apart."""

    def __init__(self, name: str, settings: RoutingSettings, timeline: Timeline, period: float = 0):
        self.name = name
        self.router = Router(settings, self, Random(timeline.random.random()))
        self.peers: list[Replica] = []
        self.timeline = timeline
        self._alarm = inf
        self._reporting = False
        self._period = period
        self._reported = 0.0

    def now(self) -> float:
        return self.timeline.now

    def wake_at(self, when: float):
        if when < self._alarm:
            self._alarm = when
            self.timeline.at(max(when, self.now() + HOP), partial(self._wake, when))

    def load_changed(self):
        if self.peers and not self._reporting:
            self._reporting = True
            if (due := self._reported + self._period) > self.now():
                self.timeline.at(due, self._report)
            else:
                self.timeline.after_hop(self._report)

    def _wake(self, alarm: float):
        if alarm == self._alarm:
            self._alarm = inf
            self.router.wake()

    def _report(self):
        self._reporting, self._reported = False, self.now()
        packed = msgspec.msgpack.encode(sharing.delta(self.router))
        for peer in self.peers:
            report = msgspec.msgpack.decode(packed, type=LoadReport)
            deliver = partial(sharing.apply_report, peer.router, self.name, report)
            self.timeline.at(self.now() + HOP, deliver)


def place(replica: Replica, request: RoutingRequest, then: Callable[..., object]):
    """Calls `then` with the request's placement or its refusal, as soon as it has one."""
    try:
        placed = replica.router.place("", request)
    except Overloaded as refusal:
        then(refusal)
        return
    if isinstance(placed, Placement):
        then(placed)
    elif placed.outcome is not None:
        then(placed.outcome)
    else:
        placed.on_outcome = lambda: then(placed.outcome)


class CacheFeed:
    """Tells the replicas of one worker's KV events, at the pace that its agent would."""

    def __init__(self, worker: str, block_tokens: int, replicas: list[Replica], timeline: Timeline):
        self._worker, self._block_tokens = worker, block_tokens
        self._replicas, self._timeline = replicas, timeline
        self._unsent: list[RankChanges] = []
        self._held = self._added = self._evicted = 0  # Blocks. The last two are yet to be told of.
        self._due, self._sent_at = inf, -inf

    def announce(self, added: list[int], evicted: list[int]):
        if not (added or evicted):
            return
        stored, removed = (pack_keys(list(map(_key, blocks))) for blocks in (added, evicted))
        self._unsent.append(RankChanges(0, removed=removed, stored=stored))
        self._held += len(added) - len(evicted)
        self._added += len(added)
        self._evicted += len(evicted)
        due = self._timeline.now + BATCH_DELAY
        if max(self._added, self._evicted) <= URGENT_SHARE * self._held:
            due = max(due, self._sent_at + delta_period(len(self._replicas)))
        if due < self._due:
            self._due = due
            self._timeline.at(due, partial(self._send, due))

    def _send(self, due: float):
        if due != self._due:  # An urgent delta has taken its place.
            return
        changes, self._unsent = CacheChanges(self._block_tokens, self._unsent), []
        self._added = self._evicted = 0
        self._due, self._sent_at = inf, due
        for replica in self._replicas:
            apply = partial(replica.router.apply_cache_changes, self._worker, changes, False)
            self._timeline.at(due + HOP, apply)
