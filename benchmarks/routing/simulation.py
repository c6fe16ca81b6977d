"""The production routing code in virtual time, with models of workers, feeds and the network."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.routing.outcomes import Outcome
from benchmarks.routing.workloads import BLOCK_TOKENS, LruCache, Request, Workload
from benchmarks.virtual_time import CacheFeed, Replica, Timeline, TracePrompt, place
from controlplane.registry.view import Update
from controlplane.workers import Role, Worker
from proxy.routing.bookings import Placement
from proxy.routing.requests import RoutingRequest
from proxy.routing.settings import PolicyName, PolicySettings, RoutingSettings


@dataclass(frozen=True)
class EngineModel:
    """A worker prefills in steps, first come first served."""

    batch_tokens: int = 0  # A step takes requests up to this many tokens, and at least one.
    step_tokens: int = 0  # A step's fixed cost, as the tokens that would take as long.
    events: bool = True
    pooled_cache: bool = False  # All workers share one cache, as the ideal router's do.


class _Engine:
    def __init__(self, name: str, speed: float, simulation: "Simulation"):
        self.name = name
        self.served = self.cached_tokens = 0
        self.feed = CacheFeed(name, BLOCK_TOKENS, simulation.replicas, simulation.timeline)
        self._speed = speed
        self._simulation = simulation
        self._cache = simulation.pooled_cache or LruCache(simulation.workload.cache_blocks)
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
        simulation = self._simulation
        holders = simulation.engines.values() if simulation.pooled_cache else [self]
        for request, cached, answer in batch:
            self.served += 1
            self.cached_tokens += cached
            added, evicted = self._cache.store(request)
            if simulation.engine_model.events:
                for engine in holders:
                    engine.feed.announce(added, evicted)
            simulation.timeline.after_hop(partial(answer, cached))
        self._start_step()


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
        self.replicas = [Replica(f"r{n}", settings, self.timeline) for n in range(replicas)]
        blocks = workload.cache_blocks * (len(workload.speeds) if engine_model.pooled_cache else 1)
        self.pooled_cache = LruCache(blocks) if engine_model.pooled_cache else None
        speeds = enumerate(workload.speeds)
        self.engines = {f"c{n}": _Engine(f"c{n}", speed, self) for n, speed in speeds}
        capacity = blocks * BLOCK_TOKENS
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
        numbers = self.workload.balanced(len(self.replicas))
        for number, request in zip(numbers, self.workload.requests, strict=True):
            arrive = partial(self._arrive, self.replicas[number], request)
            timeline.at(timeline.now + request.at, partial(timeline.after_hop, arrive))
        timeline.run()
        cached = sum(engine.cached_tokens for engine in self.engines.values())
        unanswered = len(self.workload.requests) - len(self.ttfts)
        return Outcome.of(self.ttfts, cached / self.workload.tokens, unanswered)

    def _arrive(self, replica: Replica, request: Request):
        routing = RoutingRequest({}, prompt=TracePrompt(request.tokens, request.blocks))
        place(replica, routing, partial(self._send, request, self.timeline.now))

    def _send(self, request: Request, arrived: float, placement: Placement):
        def answer(cached_tokens: int):
            self.ttfts.append(self.timeline.now - arrived)
            placement.prefill.prefilled(cached_tokens)
            placement.release()

        engine = self.engines[placement.prefill.worker.id]
        self.timeline.after_hop(partial(engine.receive, request, answer))
