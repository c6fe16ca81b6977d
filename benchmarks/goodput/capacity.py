"""Layouts of the workers, and the search for the highest load that one carries."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.goodput.workloads import WORKERS

GOOD_ENOUGH = 0.9  # Capacity is the highest load at which this share of the requests is good.


class Layout(NamedTuple):
    prefill: int = 0
    decode: int = 0
    aggregated: int = 0
    any_role: int = 0

    def __str__(self) -> str:
        kinds = ("P", "D", " aggregated", " any")
        return "+".join(f"{count}{kind}" for count, kind in zip(self, kinds, strict=True) if count)


ANY = Layout(any_role=WORKERS)
AGGREGATED = Layout(aggregated=WORKERS)
FIXED = [AGGREGATED, *(Layout(prefill, WORKERS - prefill) for prefill in range(1, WORKERS))]


def capacity(
    attainment: Callable[[float], float], start: float = 0.7, step: float = 1.15, halvings: int = 2
) -> float:
    """Steps from `start` until the limit is crossed, narrows that down, and interpolates."""
    tried = {start: attainment(start)}
    rising, load = tried[start] >= GOOD_ENOUGH, start
    while (tried[load] >= GOOD_ENOUGH) == rising:
        if load < 0.02:
            return 0.0
        before, load = load, load * step if rising else load / step
        tried[load] = attainment(load)
    low, high = sorted((before, load))
    for _ in range(halvings):
        middle = (low + high) / 2
        tried[middle] = attainment(middle)
        low, high = (middle, high) if tried[middle] >= GOOD_ENOUGH else (low, middle)
    return low + (high - low) * (tried[low] - GOOD_ENOUGH) / (tried[low] - tried[high])
