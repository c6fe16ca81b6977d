"""One step of the planner for one model: from a sample of its traffic to a count for each pool.

1. The sample goes into the mean request, and into a forecast of each leg's tokens.
2. The legs are shared out among the pools, in proportion to what each can do now.
3. A pool's need is its share of the forecast for the end of a start-up, over its workers' speeds,
   with room for the chance of arrivals.
4. Refusals check that sum in two ways. If they go on at a steady rate that the costs said would
   fit, the pool's costs are corrected. And over hours they set a margin for the unforeseen.

The count is of workers that serve, so the planner never waits for one that is starting. Everything
that it knows is in `Memory`, which holds no time of day, so another monitor can go on from it.
"""

from dataclasses import dataclass, field
from math import exp, sqrt
from statistics import fmean

import msgspec

from controlplane.feeds.demand import ModelDemand, RankCosts, Traffic
from controlplane.planning import reasons
from controlplane.planning.capacity import BOTH, Legs, Mix, Queue, speed, workers_for
from controlplane.planning.forecast import Forecast
from controlplane.planning.plan import Advice
from controlplane.planning.pools import Pool
from controlplane.planning.tuning import (
    CORRECTION_SECONDS,
    DISAGREEMENT,
    JUMP,
    MARGIN_SECONDS,
    MAX_CORRECTION,
    MAX_MARGIN,
    MAX_STARTUP,
    MIN_CORRECTION,
    MIX_REQUESTS,
    RECENT_SECONDS,
    REFUSAL_BUDGET,
    STEADY_REQUESTS,
    STEADY_SECONDS,
)
from controlplane.workers import Role

_LEGS_OF: dict[str, Legs] = {Role.PREFILL: Legs(1.0, 0.0), Role.DECODE: Legs(0.0, 1.0)}
_SILENT = 1 / 600  # Requests a second, below which there is said to be no traffic.


@dataclass(frozen=True, slots=True)
class PoolSample:
    workers: list[list[RankCosts]]  # Those that serve. No rank is known of one that is very new.
    startup: float | None = None  # The seconds that a start has been observed to take.


@dataclass(frozen=True, slots=True)
class Sample:
    seconds: float  # That it covers.
    pools: dict[str, PoolSample]  # By role.
    demand: ModelDemand | None = None  # Its `traffic` is that of these seconds.
    missing: str | None = None  # A clause that says what was not heard, if anything.


class Memory(msgspec.Struct):
    pools: dict[str, Pool] = {}  # By role.
    mixed: Traffic = msgspec.field(default_factory=Traffic)  # About the last MIX_REQUESTS.
    recent: Traffic = msgspec.field(default_factory=Traffic)  # About the last RECENT_SECONDS.
    steady: Traffic = msgspec.field(default_factory=Traffic)  # Since rates and pools have settled.
    steady_seconds: float = 0.0
    prefill: Forecast = msgspec.field(default_factory=Forecast)  # Uncached tokens a second.
    decode: Forecast = msgspec.field(default_factory=Forecast)  # Output tokens a second.
    margin: float = 0.0
    is_blind: bool = True  # Whether the last step lacked something that scaling in needs.
    has_learned: bool = False  # Until then there is nothing to hand on.

    def advice(self, role: str, current: int, starting: int) -> Advice:
        """Workers may have come or gone since the last step."""
        pool = self.pools.get(role) or Pool(max(1, current), reason=reasons.UNSAMPLED)
        desired = max(pool.desired, current) if self.is_blind else pool.desired
        return Advice(current, desired, pool.reason + reasons.of_starting(starting))


def step(memory: Memory, sample: Sample) -> None:
    _note_pools(memory, sample)
    demand, memory.is_blind = sample.demand, True
    if demand is not None and not demand.has_targets:
        _stand_by(memory, reasons.NO_TARGETS)
    elif demand is not None and not demand.learns_costs:
        _stand_by(memory, reasons.OTHER_POLICY)
    elif demand is None or not sample.seconds:
        _hold(memory, reasons.of_missing(sample.missing))
    elif demand.unready_reason:
        _hold(memory, reasons.of_missing(demand.unready_reason))
    else:
        memory.has_learned = True
        _plan(memory, sample, demand)


def _note_pools(memory: Memory, sample: Sample) -> None:
    is_served = sample.demand and not sample.demand.unready_reason and not sample.missing
    for role in sample.pools.keys() | memory.pools.keys():
        seen = sample.pools.get(role, PoolSample([]))
        if not seen.workers and (is_served or role not in memory.pools):
            memory.pools.pop(role, None)  # The model does without it.
            continue
        pool = memory.pools.setdefault(role, Pool(len(seen.workers)))
        pool.note(len(seen.workers), sample.seconds)
        if seen.startup is not None:
            pool.startup = min(seen.startup, MAX_STARTUP)


def _stand_by(memory: Memory, reason: str) -> None:
    """With nothing to plan by, the right size is whatever the operator has chosen."""
    for pool in memory.pools.values():
        pool.desired = max(1, pool.current)
    _hold(memory, reason)


def _hold(memory: Memory, reason: str) -> None:
    for pool in memory.pools.values():
        pool.keep()
        pool.reason = reason


def _plan(memory: Memory, sample: Sample, demand: ModelDemand) -> None:
    traffic, seconds = demand.traffic, sample.seconds
    memory.mixed = memory.mixed * exp(-traffic.sent / MIX_REQUESTS) + traffic
    memory.recent = memory.recent * exp(-seconds / RECENT_SECONDS) + traffic
    mix = Mix.of(memory.mixed) if memory.mixed.sent else None
    if mix is not None:
        _note_traffic(memory, traffic, mix, seconds)
    is_silent = not traffic.requests and (mix is None or memory.decode.rate < _SILENT * mix.output)
    if is_silent and not sample.missing:
        memory.is_blind = False
        for pool in memory.pools.values():
            pool.lower_to(0.0, seconds)
            pool.reason = reasons.NO_TRAFFIC + reasons.of_hold(pool)
    elif mix is None or not (loads := _loads(memory, sample, mix)):
        _hold(memory, reasons.of_missing(sample.missing) if is_silent else reasons.NO_COSTS)
    else:
        memory.is_blind = sample.missing is not None
        _learn_from_refusals(memory, list(loads.values()), mix, demand, seconds)
        for role, load in loads.items():
            _size(memory, role, load, mix, sample, demand)


def _note_traffic(memory: Memory, traffic: Traffic, mix: Mix, seconds: float) -> None:
    mixed = memory.mixed
    uncached = traffic.requests * mix.uncached
    if mixed.sent_tokens:  # Longer prompts show at once this way.
        uncached = traffic.prompt_tokens * mixed.uncached_tokens / mixed.sent_tokens
    memory.prefill.note(uncached, seconds, mix.uncached * mix.spread)
    memory.decode.note(traffic.requests * mix.output, seconds, mix.output)


@dataclass(slots=True)
class _Load:
    """A pool's part in a model's work."""

    pool: Pool
    workers: list[list[RankCosts]]  # Those whose costs are known.
    shares: Legs
    legs: Legs = field(init=False)  # That it is given now, each second.

    def speeds(self, mix: Mix, legs: Legs) -> list[float]:
        """Of all its workers, in mean requests a second, of the leg that it has more of."""
        unit = Legs(legs.prefill / max(legs), legs.decode / max(legs))
        known = [(speed(ranks, mix, unit) or 0.0) / self.pool.correction for ranks in self.workers]
        return known + [fmean(known)] * (self.pool.current - len(known))

    def given(self, prefills: float, answers: float) -> Legs:
        least = _SILENT / 2  # So that each leg that it does keeps its part in the sums.
        return Legs(
            self.shares.prefill * max(prefills, least), self.shares.decode * max(answers, least)
        )

    def queue(self, mix: Mix, legs: Legs, demand: ModelDemand) -> Queue:
        return Queue.before(self.workers[0][0], mix, legs, demand.patience)


def _loads(memory: Memory, sample: Sample, mix: Mix) -> dict[str, _Load]:
    """Empty unless something is known of every pool's speed."""
    loads, capacities = {}, {}
    for role, pool in memory.pools.items():
        legs, workers = _LEGS_OF.get(role, BOTH), sample.pools.get(role, PoolSample([])).workers
        if not (known := [ranks for ranks in workers if speed(ranks, mix, legs)]):
            return {}
        loads[role] = _Load(pool, known, legs)
        capacities[role] = sum(loads[role].speeds(mix, legs))
    prefill, decode = (
        sum(capacities[role] * load.shares[leg] for role, load in loads.items()) for leg in (0, 1)
    )
    if not (prefill and decode):
        return {}
    for role, load in loads.items():
        does, own = load.shares, capacities[role]
        load.shares = Legs(does.prefill * own / prefill, does.decode * own / decode)
        load.legs = load.given(memory.prefill.rate / mix.uncached, memory.decode.rate / mix.output)
    return loads


def _size(
    memory: Memory, role: str, load: _Load, mix: Mix, sample: Sample, demand: ModelDemand
) -> None:
    pool, prefill, decode = load.pool, memory.prefill, memory.decode
    horizon = pool.startup + sample.seconds
    prefills = prefill.peak_within(horizon) / mix.uncached
    answers = decode.peak_within(horizon) / mix.output
    legs = load.given(prefills, answers)
    speeds, full = load.speeds(mix, legs), load.queue(mix, legs, demand).safe_utilization
    headroom = (1 + memory.margin) / full
    need = workers_for(headroom * max(legs), speeds)
    pool.raise_to(need)
    if sample.missing:
        pool.keep()
    else:
        most = load.given(
            prefills + prefill.doubt / mix.uncached, answers + decode.doubt / mix.output
        )
        pool.lower_to(workers_for(headroom * max(most), speeds), sample.seconds)
    sizing = reasons.Sizing(max(load.legs), max(legs), max(load.shares), speeds, headroom, need)
    pool.reason = reasons.of_sizing(role, pool, sizing, mix, memory.recent, demand)
    pool.reason += reasons.of_partial(sample.missing) if sample.missing else reasons.of_hold(pool)


def _learn_from_refusals(
    memory: Memory, loads: list[_Load], mix: Mix, demand: ModelDemand, seconds: float
) -> None:
    traffic = demand.traffic
    if all(load.pool.is_followed for load in loads):
        # In seconds of traffic. Requests that come in lumps then still count each the same.
        rate = max(memory.decode.rate / mix.output, traffic.requests / seconds, _SILENT)
        excess = (
            min(traffic.refusals, traffic.requests) - REFUSAL_BUDGET * traffic.requests
        ) / rate
        memory.margin = min(max(memory.margin + excess / MARGIN_SECONDS, 0.0), MAX_MARGIN)
    for load in loads:
        load.pool.correction **= exp(-seconds / CORRECTION_SECONDS)
    queues = [load.queue(mix, load.legs, demand) for load in loads]
    steady = min(
        memory.prefill.steady_seconds,
        memory.decode.steady_seconds,
        *(load.pool.unchanged_for for load in loads),
    )
    if steady < max(seconds, *(queue.service for queue in queues)):
        memory.steady, memory.steady_seconds = Traffic(), 0.0
        return
    memory.steady, memory.steady_seconds = memory.steady + traffic, memory.steady_seconds + seconds
    if memory.steady_seconds >= STEADY_SECONDS and memory.steady.requests >= STEADY_REQUESTS:
        _correct_costs(loads, queues, mix, memory.steady)
        memory.steady, memory.steady_seconds = Traffic(), 0.0


def _correct_costs(loads: list[_Load], queues: list[Queue], mix: Mix, seen: Traffic) -> None:
    """No pool refuses more than all do together, and one of them must explain what they refuse."""
    refused = min(seen.refusals / seen.requests, 1 - 1 / MAX_CORRECTION**2)
    tolerance = DISAGREEMENT + JUMP / 2 * sqrt(max(refused, DISAGREEMENT) / seen.requests)
    fullness = [max(load.legs) / sum(load.speeds(mix, load.legs)) for load in loads]
    expected = [queue.refused(each) for queue, each in zip(queues, fullness, strict=True)]
    is_unexplained = refused > max(expected) + tolerance
    blamed = 0 if seen.prefill_refusals > seen.decode_refusals else 1
    for load, queue, ours, theirs in zip(loads, queues, fullness, expected, strict=True):
        if theirs > refused + tolerance or (is_unexplained and load.shares[blamed]):
            shown = queue.utilization_at(max(refused, DISAGREEMENT / 2), MAX_CORRECTION**2)
            corrected = load.pool.correction * shown / ours
            load.pool.correction = min(max(corrected, MIN_CORRECTION), MAX_CORRECTION)
