"""Each pool's part in a model's work, and whether refusals bear out the speeds of its workers."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import sqrt
from statistics import fmean

from controlplane.feeds.demand import RankCosts, Traffic
from controlplane.planning.capacity import Legs, Mix, Queue, speed
from controlplane.planning.pools import Pool
from controlplane.planning.tuning import (
    DISAGREEMENT,
    DISAGREEMENT_DEVIATIONS,
    MAX_CORRECTION,
    MIN_CORRECTION,
    SILENT_RATE,
)
from controlplane.workers import Role

_LEGS_OF: dict[str, Legs] = {Role.PREFILL: Legs(1.0, 0.0), Role.DECODE: Legs(0.0, 1.0)}


def legs_of(role: str) -> Legs:
    """1 for each leg that workers of the role do."""
    return _LEGS_OF.get(role, Legs(1.0, 1.0))


@dataclass(slots=True)
class Load:
    pool: Pool
    workers: list[list[RankCosts]]  # Those whose costs are known.
    mix: Mix
    patience: float
    shares: Legs  # Of the model's legs.

    def part_of(self, rates: Legs) -> Legs:
        """Never nothing of a leg that it does, so that speeds can be worked out."""
        prefills, answers = (max(rate, SILENT_RATE) for rate in rates)
        return Legs(self.shares.prefill * prefills, self.shares.decode * answers)

    def speeds(self, legs: Legs) -> list[float]:
        """Of all its workers, in requests a second, counted by the leg that it has more of."""
        unit = Legs(legs.prefill / max(legs), legs.decode / max(legs))
        known = [speed(ranks, self.mix, unit) / self.pool.correction for ranks in self.workers]
        return known + [fmean(known)] * (self.pool.current - len(known))

    def capacity(self) -> Legs:
        """Of all its workers together, in each leg."""
        requests = sum(self.speeds(self.shares))
        return Legs(requests * self.shares.prefill, requests * self.shares.decode)

    def queue(self, legs: Legs) -> Queue:
        return Queue.before(self.workers[0][0], self.mix, legs, self.patience)


def share_out(
    pools: Mapping[str, Pool],
    workers: Mapping[str, list[list[RankCosts]]],
    mix: Mix,
    patience: float,
) -> dict[str, Load]:
    """Each leg goes to the pools that do it, by their capacity. Those of unknown speed get none."""
    loads = {
        role: Load(pool, known, mix, patience, legs_of(role))
        for role, pool in pools.items()
        if (known := [ranks for ranks in workers[role] if speed(ranks, mix, legs_of(role))])
    }
    capacities = [load.capacity() for load in loads.values()]
    totals = [sum(each) for each in zip(*capacities, strict=True)]
    for load, own in zip(loads.values(), capacities, strict=True):
        load.shares = Legs(
            *(part and part / total for part, total in zip(own, totals, strict=True))
        )
    return loads


def short_leg(traffic: Traffic) -> int:
    """The place in `Legs` of the one for which most requests were refused."""
    return int(traffic.decode_refusals >= traffic.prefill_refusals)


def correct_costs(loads: Collection[Load], rates: Legs, seen: Traffic) -> None:
    """No pool refuses more than all do together, and one of them must explain what they refuse."""
    refused = min(seen.refusals / seen.requests, 1 - 1 / MAX_CORRECTION**2)
    chance = DISAGREEMENT_DEVIATIONS * sqrt(max(refused, DISAGREEMENT) / seen.requests)
    parts = [load.part_of(rates) for load in loads]
    queues = [load.queue(legs) for load, legs in zip(loads, parts, strict=True)]
    fullness = [max(legs) / sum(load.speeds(legs)) for load, legs in zip(loads, parts, strict=True)]
    expected = list(map(Queue.refused, queues, fullness))
    is_unexplained = refused > max(expected) + DISAGREEMENT + chance
    for load, queue, full, own in zip(loads, queues, fullness, expected, strict=True):
        is_faster = own > refused + DISAGREEMENT + chance
        if is_faster or (is_unexplained and load.shares[short_leg(seen)]):
            shown = queue.utilization_at(max(refused, DISAGREEMENT / 2), MAX_CORRECTION**2)
            corrected = load.pool.correction * shown / full
            load.pool.correction = min(max(corrected, MIN_CORRECTION), MAX_CORRECTION)
