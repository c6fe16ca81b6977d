"""The production routing code in virtual time, with models of workers, feeds and the network."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from heapq import heappop, heappush
from itertools import count
from math import inf
from random import Random

import msgspec
from xxhash import xxh3_64_intdigest

from benchmarks.routing.outcomes import Outcome
from benchmarks.routing.workloads import BLOCK_TOKENS, LruCache, Request, Workload
from controlplane.feeds.cache import CacheChanges, RankChanges, pack_keys
from controlplane.feeds.load import LoadReport
from controlplane.registry.view import Update
from controlplane.workers import Role, Worker
from proxy.routing import sharing
from proxy.routing.bookings import Placement
from proxy.routing.requests import Prompt, RoutingRequest
from proxy.routing.router import Router
from proxy.routing.settings import PolicyName, PolicySettings, RoutingSettings

HOP = 0.001  # Mean seconds for a message between two processes.
EVENT_DELAY = 0.03  # From a block being stored until proxies hear of it.


@dataclass(frozen=True)
class EngineModel:
    """A worker prefills in steps, first come first served."""

    batch_tokens: int = 0  # A step takes requests up to this many tokens, and at least one.
    step_tokens: int = 0  # A step's fixed cost, as the tokens that would take as long.
    events: bool = True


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


class _TracePrompt(Prompt):
    def __init__(self, request: Request):
        super().__init__(request.tokens)
        self._blocks = request.blocks

    def _all_keys(self, block_tokens: int) -> list[int]:
        return list(map(_key, self._blocks))


class _Engine:
    def __init__(self, name: str, speed: float, simulation: "Simulation"):
        self.name = name
        self.served = self.cached_tokens = 0
        self._speed = speed
        self._simulation = simulation
        self._cache = LruCache(simulation.workload.cache_blocks)
        self._queue: deque[tuple[Request, Callable[[int], None]]] = deque()
        self._running = False

    def receive(self, request: Request, answer: Callable[[int], None]):
        self._queue.append((request, answer))
        if not self._running:
            self._start_step()

    def _start_step(self):
        model, timeline = self._simulation.engine_model, self._simulation.timeline
        batch, tokens = [], 0
        while self._queue and (not batch or tokens < model.batch_tokens):
            request, answer = self._queue.popleft()
            cached = self._cache.cached_tokens(request)
            batch.append((request, cached, answer))
            tokens += request.tokens - cached
        self._running = bool(batch)
        if batch:
            seconds = (model.step_tokens + tokens) / self._speed
            timeline.at(timeline.now + seconds, partial(self._end_step, batch))

    def _end_step(self, batch):
        timeline = self._simulation.timeline
        for request, cached, answer in batch:
            self.served += 1
            self.cached_tokens += cached
            added, evicted = self._cache.store(request)
            if self._simulation.engine_model.events:
                timeline.at(timeline.now + EVENT_DELAY, partial(self._announce, added, evicted))
            timeline.after_hop(partial(answer, cached))
        self._start_step()

    def _announce(self, added: list[int], evicted: list[int]):
        stored, removed = (pack_keys(list(map(_key, blocks))) for blocks in (added, evicted))
        changes = CacheChanges(BLOCK_TOKENS, [RankChanges(0, removed=removed, stored=stored)])
        for replica in self._simulation.replicas:
            replica.router.apply_cache_changes(self.name, changes, snapshot=False)


class _Replica:
    """A router's `Runtime`."""

    def __init__(self, name: str, settings: RoutingSettings, timeline: Timeline):
        self.name = name
        self.router = Router(settings, self, Random(timeline.random.random()))
        self.peers: list[_Replica] = []
        self._timeline = timeline
        self._alarm = inf
        self._reporting = False

    def now(self) -> float:
        return self._timeline.now

    def wake_at(self, when: float):
        if when < self._alarm:
            self._alarm = when
            self._timeline.at(max(when, self.now() + HOP), partial(self._wake, when))

    def load_changed(self):
        if self.peers and not self._reporting:
            self._reporting = True
            self._timeline.after_hop(self._report)

    def _wake(self, alarm: float):
        if alarm == self._alarm:
            self._alarm = inf
            self.router.wake()

    def _report(self):
        self._reporting = False
        packed = msgspec.msgpack.encode(sharing.delta(self.router))
        for peer in self.peers:
            report = msgspec.msgpack.decode(packed, type=LoadReport)
            deliver = partial(sharing.apply_report, peer.router, self.name, report)
            self._timeline.at(self.now() + HOP, deliver)


class Simulation:
    def __init__(
        self,
        workload: Workload,
        policy: PolicyName = PolicyName.PREDICTIVE,
        *,
        replicas: int = 1,
        shared_load: bool = True,
        engine_model: EngineModel = EngineModel(),
        seed: int = 0,
    ):
        self.workload = workload
        self.engine_model = engine_model
        self.timeline = Timeline(seed)
        self.ttfts: list[float] = []
        settings = RoutingSettings(
            context=PolicySettings(policy, BLOCK_TOKENS),
            generation=PolicySettings(PolicyName.ROUND_ROBIN),
        )
        self.replicas = [_Replica(f"r{n}", settings, self.timeline) for n in range(replicas)]
        speeds = enumerate(workload.speeds)
        self.engines = {f"c{n}": _Engine(f"c{n}", speed, self) for n, speed in speeds}
        capacity = workload.cache_blocks * BLOCK_TOKENS
        workers = [
            Worker(id=name, url="", role=Role.PREFILL, cache_tokens=capacity)
            for name in self.engines
        ]
        workers.append(Worker(id="g", url="", role=Role.DECODE))
        for replica in self.replicas:
            replica.router.apply(Update(revision=1, workers=tuple(workers)))
            if shared_load:
                replica.peers = [other for other in self.replicas if other is not replica]
                replica.router.ledger.replicas = replicas

    def run(self) -> Outcome:
        timeline = self.timeline
        for number, request in enumerate(self.workload.requests):
            replica = self.replicas[number % len(self.replicas)]
            arrive = partial(self._arrive, replica, request)
            timeline.at(timeline.now + request.at, partial(timeline.after_hop, arrive))
        timeline.run()
        cached = sum(engine.cached_tokens for engine in self.engines.values())
        unanswered = len(self.workload.requests) - len(self.ttfts)
        return Outcome.of(self.ttfts, cached / self.workload.tokens, unanswered)

    def _arrive(self, replica: _Replica, request: Request):
        send = partial(self._send, request, self.timeline.now)
        placed = replica.router.place("", RoutingRequest({}, prompt=_TracePrompt(request)))
        if isinstance(placed, Placement):
            send(placed)
        elif placed.outcome is not None:
            send(placed.outcome)
        else:
            placed.on_outcome = lambda: send(placed.outcome)

    def _send(self, request: Request, arrived: float, placement: Placement):
        def answer(cached_tokens: int):
            self.ttfts.append(self.timeline.now - arrived)
            placement.prefill.prefilled(cached_tokens)
            placement.release()

        engine = self.engines[placement.prefill.worker.id]
        self.timeline.after_hop(partial(engine.receive, request, answer))
