"""A cluster of prefill and decode workers, coarse enough to replay a day in a second.

Time passes in whole seconds, and requests are counted and not followed. They arrive by Poisson's
law, wait in order for prefill time and a place to decode, and are refused when their first token
could no longer be in time. An answer passes through four stages of random length, which gives
lengths the spread of the detailed simulation's. Every rule has this same data path, which is
Muster's, so only their decisions differ. A worker is paid for from its order until it has drained.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, sqrt
from random import Random
from typing import NamedTuple

import numpy as np

from benchmarks.goodput.workloads import HARDWARE
from proxy.routing.goodput.tuning import POOL_SHARE, STEP_SHARE
from proxy.routing.tuning import TTFT_SHARE

# A reasoning model's requests on a large worker, for which the day's rates take 6 to 50 workers.
WORKER = HARDWARE["large"]
PROMPT, OUTPUT = 3000, 1000
SPREAD = 1.28  # The mean square of a length over the square of its mean, as `generated` has it.
STAGES = 4

COSTS = WORKER.costs
CONTEXT = PROMPT + SPREAD * OUTPUT / 2  # Of an output token.
PREFILL_SECONDS = PROMPT * (COSTS.token_seconds + COSTS.step_seconds / COSTS.chunk_tokens)
STREAM_SECONDS = COSTS.token_seconds + COSTS.kv_token_seconds * CONTEXT  # In each step.
LONGEST_STEP = STEP_SHARE * WORKER.targets.itl
STREAMS = min(
    POOL_SHARE * WORKER.kv_tokens / CONTEXT, (LONGEST_STEP - COSTS.step_seconds) / STREAM_SECONDS
)
ANSWER_SECONDS = OUTPUT * (COSTS.step_seconds + STREAM_SECONDS * STREAMS)
PATIENCE = TTFT_SHARE * WORKER.targets.ttft
WAIT = int(PATIENCE - 2 * PREFILL_SECONDS)  # For its own prefill, and for one that is ahead.


class Size(NamedTuple):
    prefill: int
    decode: int


CAPACITIES = (1 / PREFILL_SECONDS, STREAMS / ANSWER_SECONDS)  # Requests a second, of one worker.


def size_for(rate: float) -> Size:
    """With no headroom."""
    return Size(*(max(1, ceil(rate / capacity)) for capacity in CAPACITIES))


class Fleet:
    """The workers of one role."""

    def __init__(self, serving: int, startup: int, drain: float):
        self.serving = serving
        self.starting: deque[int] = deque()  # When each will serve.
        self.drained_seconds = 0.0
        self._startup, self._drain = startup, drain

    def resize(self, desired: int, now: int):
        while self.serving + len(self.starting) < desired:
            self.starting.append(now + self._startup)
        while self.starting and self.serving + len(self.starting) > desired:
            self.starting.pop()
        if self.serving > desired:
            self.drained_seconds += self._drain * (self.serving - desired)
            self.serving = desired


class Cluster:
    """What a rule may look at. Its counts are since the start."""

    def __init__(self, size: Size, startup: int):
        self.now, self.startup = 0, startup
        # The longest of a full worker's answers outlasts the mean about twice.
        self.fleets = Fleet(size[0], startup, 1.0), Fleet(size[1], startup, 2 * ANSWER_SECONDS)
        self.requests = self.sent = self.ended = self.output_tokens = 0.0
        self.refusals = [0.0, 0.0]  # For want of prefill and of decode.
        self.streams = 0.0
        self.waiting = [0.0, 0.0]  # For each of them.

    @property
    def serving(self) -> Size:
        return Size(*(fleet.serving for fleet in self.fleets))


Rule = Callable[[Cluster], Size]
"""Is asked every `PERIOD` seconds for the workers that it wants."""

PERIOD = 5


@dataclass(frozen=True)
class Day:
    """Each array has a figure for every `PERIOD`."""

    requests: np.ndarray
    refused: np.ndarray
    workers: np.ndarray  # That are paid for, those that drain aside.
    gpu_hours: float  # With one GPU for each worker.

    @property
    def attainment(self) -> float:
        return 1 - self.refused.sum() / self.requests.sum()

    @property
    def reversals(self) -> int:
        """How often the cluster turned from growing to shrinking, or back."""
        changes = np.sign(np.diff(self.workers))
        return int(np.count_nonzero(np.diff(changes[changes != 0])))


def replay(
    rates: np.ndarray, rule: Rule, startup: int, seed: int = 0, size: Size | None = None
) -> Day:
    """It begins with a fifth more than the first second needs, unless a `size` is given."""
    cluster = Cluster(size or size_for(1.2 * rates[0]), startup)
    traffic = _Traffic(cluster, seed)
    arrivals = np.random.default_rng(seed).poisson(rates)
    periods = arrivals[: len(arrivals) // PERIOD * PERIOD].reshape(-1, PERIOD)
    refused, workers = [0.0], []
    for counts in periods.tolist():
        paid = 0
        for fleet, desired in zip(cluster.fleets, rule(cluster), strict=True):
            while fleet.starting and fleet.starting[0] <= cluster.now:
                fleet.starting.popleft()
                fleet.serving += 1
            fleet.resize(desired, cluster.now)
            paid += fleet.serving + len(fleet.starting)
        traffic.serve(counts)
        refused.append(sum(cluster.refusals))
        workers.append(paid)
    seconds = PERIOD * sum(workers) + sum(fleet.drained_seconds for fleet in cluster.fleets)
    return Day(periods.sum(axis=1), np.diff(refused), np.array(workers), seconds / 3600)


class _Traffic:
    def __init__(self, cluster: Cluster, seed: int):
        self._cluster = cluster
        self._chance = Random(seed).gauss
        self._queue = deque([0.0] * WAIT)  # By the second of their arrival, the oldest first.
        self._stages = [0.0] * STAGES
        self._decoders = cluster.serving.decode

    def serve(self, arrivals: list[int]):
        """For one second each."""
        cluster, queue, stages = self._cluster, self._queue, self._stages
        prefillers, decoders = cluster.serving
        if decoders < self._decoders:  # They finish their streams while they drain.
            cluster.ended += sum(stages) * (1 - decoders / self._decoders)
            stages[:] = [each * decoders / self._decoders for each in stages]
        self._decoders, prefills = decoders, prefillers / PREFILL_SECONDS
        for arrived in arrivals:
            queue.append(arrived)
            room = prefills + self._chance(0, sqrt((SPREAD - 1) * prefills))
            places = decoders * STREAMS - self._decode(decoders)
            left = sent = max(0.0, min(sum(queue), room, places))
            for age, count in enumerate(queue):
                queue[age], left = max(0.0, count - left), max(0.0, left - count)
            stages[0] += sent
            cluster.requests += arrived
            cluster.sent += sent
            cluster.refusals[places < room] += queue.popleft()
        cluster.now += len(arrivals)
        cluster.streams = sum(stages)
        cluster.waiting = [0.0, sum(queue)] if places < room else [sum(queue), 0.0]

    def _decode(self, decoders: int) -> float:
        """Returns the streams that are left."""
        stages, streams = self._stages, sum(self._stages)
        steps = 1 / (COSTS.step_seconds + STREAM_SECONDS * streams / decoders)
        moved = 0.0
        for stage, count in enumerate(stages):
            mean = count * steps * STAGES / OUTPUT
            leaving = min(count, max(0.0, self._chance(mean, sqrt(mean))))
            stages[stage], moved = count - leaving + moved, leaving
        self._cluster.output_tokens += streams * steps
        self._cluster.ended += moved
        return streams - moved
