"""The two baselines that know the day: a fixed cluster for its peak, and the cheapest schedule.

The schedule comes from dynamic programming over minutes and cluster sizes. It pays for start-ups
and drains like any other rule, and puts a price on a refused request. That price is searched for,
until the replayed day only just reaches the attainment asked for.
"""

from functools import cache

import numpy as np

from benchmarks.autoscale.cluster import (
    ANSWER_SECONDS,
    CAPACITIES,
    PERIOD,
    Day,
    Size,
    replay,
    size_for,
)

SLOT = 60
UTILIZATIONS = (0.4, 0.7, 0.85, 0.95, 1.05, 1.3)


def _capacity(size: Size) -> float:
    return min(count * each for count, each in zip(size, CAPACITIES, strict=True))


def _ladder(peak: float) -> list[Size]:
    """Each size has one more worker than the last, in the role that was shortest."""
    sizes = [Size(1, 1)]
    while _capacity(sizes[-1]) < 1.3 * peak:
        sizes.append(size_for(1.000001 * _capacity(sizes[-1])))
    return sizes


@cache
def _refused_shares(size: Size) -> list[float]:
    """At each of the `UTILIZATIONS`, once the workers have filled."""
    rates = (np.full(900, each * _capacity(size)) for each in UTILIZATIONS)
    days = (replay(each, lambda _: size, 0, size=size) for each in rates)
    return [day.refused[30:].sum() / day.requests[30:].sum() for day in days]


def _refused(size: Size, rates: np.ndarray) -> np.ndarray:
    """Requests a second."""
    shares = np.interp(rates / _capacity(size), UTILIZATIONS, _refused_shares(size))
    return np.maximum(shares * rates, rates - _capacity(size))


def _by_slot(values: np.ndarray) -> np.ndarray:
    return np.add.reduceat(values, np.arange(0, len(values), SLOT))


def fixed(rates: np.ndarray, attainment: float, seed: int) -> Day:
    """The smallest cluster that has the attainment even at the day's highest rate."""
    peak = rates.max(keepdims=True)
    ladder = _ladder(peak[0])
    size = next((s for s in ladder if _refused(s, peak) <= (1 - attainment) * peak), ladder[-1])
    return replay(rates, lambda _: size, 0, seed, size)


def oracle(rates: np.ndarray, startup: int, attainment: float, seed: int) -> Day:
    ladder = _ladder(rates.max())
    refused = np.array([_by_slot(_refused(size, rates)) for size in ladder]).T
    cheap, dear, best = 0.1, 100.0, None  # Prices of a refusal, in seconds of a worker.
    for _ in range(10):
        price = (cheap * dear) ** 0.5
        day = _follow(_cheapest(ladder, price * refused, startup), rates, startup, seed)
        if day.attainment >= attainment:
            dear, best = price, day
        else:
            cheap = price
    return best or day


def _cheapest(ladder: list[Size], penalties: np.ndarray, startup: int) -> np.ndarray:
    """The size for each slot."""
    sizes = np.array(ladder)
    change = sizes[None, :] - sizes[:, None]
    moves = startup * change.clip(min=0).sum(axis=2) - 2 * ANSWER_SECONDS * change[..., 1].clip(
        max=0
    )
    totals, came_from = np.zeros(len(ladder)), []
    for penalty in penalties:
        ways = totals[:, None] + moves
        came_from.append(ways.argmin(axis=0))
        totals = ways.min(axis=0) + SLOT * sizes.sum(axis=1) + penalty
    path = [totals.argmin()]
    for origins in reversed(came_from[1:]):
        path.append(origins[path[-1]])
    return sizes[path[::-1]]


def _follow(schedule: np.ndarray, rates: np.ndarray, startup: int, seed: int) -> Day:
    """Each worker is ordered a start-up before it is needed."""
    by_period = schedule.repeat(SLOT // PERIOD, axis=0)
    ahead = np.pad(by_period, ((0, startup // PERIOD), (0, 0)), mode="edge")
    windows = np.lib.stride_tricks.sliding_window_view(ahead, startup // PERIOD + 1, axis=0)
    wanted = windows.max(axis=2).tolist()
    return replay(rates, lambda cluster: wanted[cluster.now // PERIOD], startup, seed, wanted[0])
