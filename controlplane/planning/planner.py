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

from collections.abc import Collection
from dataclasses import dataclass
from math import exp

import msgspec

from controlplane.feeds.demand import ModelDemand, RankCosts, Traffic
from controlplane.planning import reasons
from controlplane.planning.capacity import Legs, Mix, workers_for
from controlplane.planning.forecast import Forecast
from controlplane.planning.loads import Load, correct_costs, legs_of, share_out, short_leg
from controlplane.planning.plan import Advice
from controlplane.planning.pools import Pool
from controlplane.planning.tuning import (
    DOUBT_DEVIATIONS,
    FEW_REFUSALS,
    MARGIN_SECONDS,
    MAX_MARGIN,
    MAX_SETTLING,
    MAX_STARTUP,
    MIX_REQUESTS,
    RECENT_SECONDS,
    REFUSAL_BUDGET,
    SAVED_SECONDS,
    SILENT_RATE,
    STEADY_REQUESTS,
    STEADY_SECONDS,
)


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
    margin: float = 0.0  # Below 0 it is none, and stands for budget that has been saved.
    is_blind: bool = True  # Whether the last step lacked something that scaling in needs.
    has_learned: bool = False  # Until then there is nothing to hand on.

    def rates(self, mix: Mix, within: float = 0.0, deviations: float = 0.0) -> Legs:
        """The most mean requests a second that each leg should have `within` so many seconds."""
        prefill, decode = (
            each.peak_within(within) + deviations * each.doubt
            for each in (self.prefill, self.decode)
        )
        return Legs(prefill / mix.uncached, decode / mix.output)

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
        pool = memory.pools.setdefault(role, Pool(max(1, len(seen.workers))))
        # Not at the first sample without workers, which the proxies may have given before the loss.
        if is_served and not seen.workers and not pool.current:
            del memory.pools[role]  # The model does without it.
            continue
        if not is_served:
            pool.keep()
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
    memory.is_blind = sample.missing is not None
    if mix := Mix.of(memory.mixed):
        _note_traffic(memory, traffic, mix, seconds)
    if not traffic.requests and (mix is None or memory.rates(mix).decode < SILENT_RATE):
        _wind_down(memory, sample)
        return
    workers = {
        role: sample.pools[role].workers if role in sample.pools else [] for role in memory.pools
    }
    loads = share_out(memory.pools, workers, mix, demand.patience) if mix else {}
    if mix and mix.is_output_known and loads and len(loads) == len(memory.pools):
        _learn_margin(memory, traffic, mix, seconds)
        _check_costs(memory, loads.values(), traffic, mix, seconds)
    for role, pool in memory.pools.items():
        if role in loads:
            _size(memory, role, loads[role], sample, demand)
        else:
            _size_by_refusals(role, pool, traffic)


def _note_traffic(memory: Memory, traffic: Traffic, mix: Mix, seconds: float) -> None:
    mixed = memory.mixed
    uncached = traffic.requests * mix.uncached
    if mixed.sent_tokens >= 1:  # Longer prompts show at once this way.
        uncached = traffic.prompt_tokens * mixed.uncached_tokens / mixed.sent_tokens
    memory.prefill.note(uncached, seconds, mix.uncached * mix.spread)
    memory.decode.note(traffic.requests * mix.output, seconds, mix.output)


def _wind_down(memory: Memory, sample: Sample) -> None:
    if sample.missing:
        _hold(memory, reasons.of_missing(sample.missing))
        return
    for pool in memory.pools.values():
        pool.lower_to(0.0, sample.seconds)
        pool.reason = reasons.NO_TRAFFIC + reasons.of_hold(pool)


def _size(memory: Memory, role: str, load: Load, sample: Sample, demand: ModelDemand) -> None:
    pool, mix, horizon = load.pool, load.mix, load.pool.startup + sample.seconds
    legs = load.part_of(memory.rates(mix, horizon))
    speeds = load.speeds(legs)
    headroom = (1 + max(0.0, memory.margin)) / load.queue(legs).safe_utilization
    need = workers_for(headroom * max(legs), speeds)
    pool.raise_to(need)
    if sample.missing or (load.shares.decode and not mix.is_output_known):
        pool.keep()
    else:
        most = load.part_of(memory.rates(mix, horizon, deviations=DOUBT_DEVIATIONS))
        pool.lower_to(workers_for(headroom * max(most), speeds), sample.seconds)
    rate = max(load.part_of(memory.rates(mix)))
    sizing = reasons.Sizing(rate, max(legs), max(load.shares), speeds, headroom, need)
    pool.reason = reasons.of_sizing(role, pool, sizing, mix, memory.recent, demand)
    pool.reason += reasons.of_partial(sample.missing) if sample.missing else reasons.of_hold(pool)


def _size_by_refusals(role: str, pool: Pool, traffic: Traffic) -> None:
    """Its speed is not known, as when every answer is too short to time a step."""
    pool.keep()
    pool.desired, pool.reason = max(pool.desired, pool.current), reasons.NO_COSTS
    is_short = legs_of(role)[short_leg(traffic)] and traffic.refusals >= FEW_REFUSALS
    if is_short and pool.unchanged_for and traffic.requests > traffic.refusals:
        refused = traffic.refusals / traffic.requests
        pool.raise_to(pool.current / (1 - refused))
        pool.reason = reasons.of_refusals(refused)


def _learn_margin(memory: Memory, traffic: Traffic, mix: Mix, seconds: float) -> None:
    if not all(pool.is_followed for pool in memory.pools.values()):
        return
    excess = min(traffic.refusals, traffic.requests) - REFUSAL_BUDGET * traffic.requests
    rate = max(memory.rates(mix).decode, traffic.requests / seconds, SILENT_RATE)
    least = -REFUSAL_BUDGET * SAVED_SECONDS / MARGIN_SECONDS
    memory.margin = min(max(memory.margin + excess / rate / MARGIN_SECONDS, least), MAX_MARGIN)


def _check_costs(
    memory: Memory, loads: Collection[Load], traffic: Traffic, mix: Mix, seconds: float
) -> None:
    rates = memory.rates(mix)
    answer_seconds = max(load.queue(load.part_of(rates)).service for load in loads)
    settling = max(seconds, min(answer_seconds, MAX_SETTLING))
    unchanged = (pool.unchanged_for for pool in memory.pools.values())
    if min(memory.prefill.steady_seconds, memory.decode.steady_seconds, *unchanged) >= settling:
        memory.steady += traffic
        memory.steady_seconds += seconds
        if memory.steady_seconds < STEADY_SECONDS or memory.steady.requests < STEADY_REQUESTS:
            return
        correct_costs(loads, rates, memory.steady)
    memory.steady, memory.steady_seconds = Traffic(), 0.0
