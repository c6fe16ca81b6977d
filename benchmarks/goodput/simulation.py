"""The production routing code in virtual time, before the devengine's model of batching.

The router is told nothing but what it would see of real workers: their records, KV events, and the
times of answers. Messages take a millisecond, and load reports are limited to 100 a second.
"""

from collections.abc import Callable
from functools import partial

import msgspec

from benchmarks.goodput.capacity import Layout
from benchmarks.goodput.outcomes import Outcome, Result
from benchmarks.goodput.workloads import BLOCK_TOKENS, Request, Workload
from benchmarks.routing.workloads import LruCache
from benchmarks.virtual_time import CacheFeed, Replica, Timeline, TracePrompt, place
from controlplane.capabilities import Engine
from controlplane.registry.view import Update
from controlplane.workers import Role, State, Worker
from devengine.core.batching import Batch, Job
from proxy import request as proxy_request
from proxy.placement.report_timer import report_period
from proxy.routing.bookings import Placement
from proxy.routing.errors import Overloaded
from proxy.routing.requests import RoutingRequest
from proxy.routing.settings import PolicyName, PolicySettings, RoutingSettings, Targets

_STREAMED = {"stream": msgspec.Raw(b"true")}
_LATER_TURN = {"messages": msgspec.Raw(b'[{"role":"assistant"}]')}


class _Leg(Job):
    __slots__ = ("cached", "on_first", "on_last", "output", "progress", "request")

    def __init__(self, request: Request, output: int, progress=None, computed: int = 0):
        super().__init__(request.tokens, computed)
        self.request, self.output, self.progress, self.cached = request, output, progress, 0
        self.on_first: Callable[[], object] = lambda: None
        self.on_last: Callable[[], object] = lambda: None


class _Engine:
    def __init__(self, name: str, simulation: "Simulation", speed: float):
        hardware = simulation.workload.hardware.sped_up(speed)
        self.name = name
        self.batch = Batch(
            hardware.costs, hardware.kv_tokens, hardware.max_sequences, self._look_up
        )
        self.cache = LruCache(hardware.kv_tokens // BLOCK_TOKENS, BLOCK_TOKENS)
        self._feed = CacheFeed(name, BLOCK_TOKENS, simulation.replicas, simulation.timeline)
        self._simulation = simulation
        self._timeline = simulation.timeline
        self._stepping = False

    def add(self, leg: _Leg):
        self.batch.add(leg)
        if not self._stepping:
            self._begin_step()

    def drop(self, leg: _Leg):
        if leg in self.batch.running or leg in self.batch.waiting:
            self.batch.remove(leg)

    def _look_up(self, leg: _Leg) -> int:
        leg.cached = self.cache.cached_tokens(leg.request)
        return leg.cached

    def _begin_step(self):
        seconds = self.batch.begin_step()
        self._stepping = seconds is not None
        if seconds is not None:
            self._timeline.at(self._timeline.now + seconds, self._end_step)

    def _end_step(self):
        timeline = self._timeline
        seen_at = timeline.now + timeline.random.uniform(0, self._simulation.jitter)
        for leg in self.batch.end_step():
            if progress := leg.progress:
                progress.output_events += 1
                progress.last_token = seen_at
            if leg.generated == 1:
                self._store(leg.request)
                timeline.after_hop(leg.on_first)
            if leg.generated == leg.output:
                self.batch.remove(leg)
                self._store(leg.request)
                timeline.at(timeline.now + 0.0016, leg.on_last)  # After any `on_first`.
        self._begin_step()

    def _store(self, request: Request):
        if request.blocks:
            self._feed.announce(*self.cache.store(request))


class _Sequence:
    """Does for one request what the proxy's dispatcher does."""

    def __init__(self, simulation: "Simulation", result: Result):
        self._simulation, self._result, self._request = simulation, result, result.request
        self._timeline = timeline = simulation.timeline
        self._replica = simulation.replica_for(self._request)
        self._progress = proxy_request.Timeline(timeline.now)
        self._first_token = 0.0
        self._attempt = 0
        request = self._request
        self._routing = RoutingRequest(
            (_STREAMED if request.stream else {}) | (_LATER_TURN if result.is_later_turn else {}),
            prompt=TracePrompt(request.tokens, request.blocks),
            share=request.share,
            arrived=timeline.now,
        )
        place(self._replica, self._routing, self._placed)

    def _placed(self, placement: Placement | Overloaded):
        if isinstance(placement, Overloaded):
            self._result.refused_after = self._timeline.now - self._progress.arrived
            return
        self._placement, self._legs = placement, []
        self._result.workers = (
            (placement.prefill or placement.decode).worker.id,
            placement.decode.worker.id,
        )
        placement.watch(self._progress, self._preempt)
        if placement.prefill is None:
            self._decode(transfer=False)
        else:
            self._send(placement.prefill, leg := _Leg(self._request, 1), 0.0)
            leg.on_last = self._guarded(self._prefilled, leg)

    def _guarded(self, then, *arguments):
        """Messages of an attempt that was preempted are lost."""
        attempt = self._attempt
        return lambda: attempt == self._attempt and then(*arguments)

    def _send(self, booking, leg: _Leg, delay: float):
        engine = self._simulation.engines[booking.worker.id]
        self._legs.append((engine, leg))
        delay += self._simulation.extra_delay(booking.worker.id, leg)
        arrive = partial(self._timeline.after_hop, self._guarded(engine.add, leg))
        self._timeline.at(self._timeline.now + delay, arrive)

    def _prefilled(self, leg: _Leg):
        self._result.cached = leg.cached
        self._placement.prefill.prefilled(leg.cached)
        self._decode(transfer=True)

    def _decode(self, transfer: bool):
        request, booking, delay = self._request, self._placement.decode, 0.0
        if transfer:
            engine = self._simulation.engines[booking.worker.id]
            lacking = request.tokens - engine.cache.cached_tokens(request)
            delay = lacking * engine.batch.costs.transfer_token_seconds
        output = max(1, request.output - self._progress.output_events)
        progress = self._progress if request.stream else None
        leg = _Leg(request, output, progress, request.tokens if transfer else 0)
        leg.on_first = self._guarded(self._started, leg)
        leg.on_last = self._guarded(self._finished)
        self._send(booking, leg, delay)

    def _started(self, leg: _Leg):
        placement = self._placement
        self._first_token = self._first_token or self._timeline.now
        self._result.ttft = self._first_token - self._progress.arrived
        if placement.prefill is None:
            self._result.cached = leg.cached
        if self._request.stream:
            if placement.prefill is None:
                placement.decode.prefilled()
            else:
                placement.prefill.release()
            placement.decode.started()

    def _preempt(self) -> bool:
        for engine, leg in self._legs:
            engine.drop(leg)
        self._attempt += 1
        self._simulation.preemptions += 1
        self._timeline.after_hop(self._placement.release)
        again = partial(place, self._replica, self._routing, self._placed)
        self._timeline.at(self._timeline.now + 0.002, again)
        return True

    def _finished(self):
        request, now = self._request, self._timeline.now
        self._result.itl = (now - self._first_token) / max(1, request.output - 1)
        if not request.stream:
            self._progress.output_tokens = request.output
            self._progress.counted_tokens = request.tokens
        self._placement.release()
        self._placement.decode.succeeded()
        if request.then:
            self._simulation.send(request.then, now + request.then.at, is_later_turn=True)


class Simulation:
    def __init__(
        self,
        workload: Workload,
        layout: Layout,
        policy: PolicyName = PolicyName.PREDICTIVE,
        *,
        targets: Targets | None = None,
        replicas: int = 2,
        speeds: tuple[float, ...] = (1.0,),
        jitter: float = 0.002,
        first_token_timeout: float = RoutingSettings().first_token_timeout,
        seed: int = 0,
    ):
        """Workers take their `speeds` in rotation. Tokens are seen up to `jitter` seconds late."""
        self.workload, self.jitter, self.timeline = workload, jitter, Timeline(seed)
        self.results: list[Result] = []
        self.preemptions = 0  # Of batch work, by the router.
        self._start = self.timeline.now
        if targets is None:
            targets = workload.hardware.targets if policy is PolicyName.PREDICTIVE else Targets()
        policies = [PolicySettings(policy, BLOCK_TOKENS)] * 3
        settings = RoutingSettings(
            *policies, targets=targets, first_token_timeout=first_token_timeout
        )
        period = report_period(replicas - 1)
        self.replicas = [Replica(f"r{n}", settings, self.timeline, period) for n in range(replicas)]
        roles = [Role.PREFILL, Role.DECODE, Role.AGGREGATED, None]
        roles = [role for role, count in zip(roles, layout, strict=True) for _ in range(count)]
        self.engines: dict[str, _Engine] = {}
        self.workers: dict[str, Worker] = {}  # Those that serve.
        self._speeds = speeds
        for role in roles:
            self.add_worker(role)
        for replica in self.replicas:
            replica.peers = [other for other in self.replicas if other is not replica]
            replica.router.ledger.replicas = replicas

    def add_worker(self, role: Role | None, **fields):
        """A `role` of None is any."""
        number = len(self.engines)
        worker = Worker(
            id=f"w{number:03}",
            url="",
            engine=Engine.VLLM,
            role=role or Role.AGGREGATED,
            any_role=role is None,
            cache_tokens=self.workload.hardware.kv_tokens,
            **fields,
        )
        self.engines[worker.id] = _Engine(worker.id, self, self._speeds[number % len(self._speeds)])
        self.workers[worker.id] = worker
        self._publish(worker)

    def drain_worker(self, worker_id: str):
        self._publish(msgspec.structs.replace(self.workers.pop(worker_id), state=State.DRAINING))

    def _publish(self, worker: Worker):
        for replica in self.replicas:
            replica.router.apply(Update(revision=1, workers=(worker,)))

    def extra_delay(self, worker_id: str, leg: Job) -> float:
        """Before a leg reaches its worker's queue. Tests put mishaps here."""
        return 0.0

    def replica_for(self, request: Request) -> Replica:
        return self.timeline.random.choice(self.replicas)

    def send(self, request: Request, at: float, is_later_turn: bool = False):
        if at - self._start < self.workload.seconds:
            self.results.append(result := Result(request, at - self._start, is_later_turn))
            self.timeline.at(at, partial(_Sequence, self, result))

    def run(self) -> Outcome:
        for request in self.workload.requests:
            self.send(request, self._start + request.at)
        self.timeline.run()
        return Outcome(self.workload, self.results)
