"""The whole cluster's recent rates and latencies, from its replicas' running totals. No I/O."""

from collections import Counter, deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import msgspec

from controlplane.feeds.figures import Figures
from controlplane.overview.goodput import share

SAMPLE_SECONDS = 2.0
SPAN_SECONDS = 600.0  # Enough to see an incident begin. Prometheus is for anything older.
WINDOW_SAMPLES = 5  # Each point covers these, as percentiles of one alone would be mostly noise.

_TOTALS = (
    "requests",
    "errors",
    "prompt_tokens",
    "predicted_tokens",
    "compared_prompt_tokens",
    "reported_tokens",
)


class Point(msgspec.Struct, frozen=True, kw_only=True):
    """None where there was nothing to measure."""

    time: float  # Seconds since 1970.
    requests_per_second: float
    errors_per_second: float
    ttft_p50: float | None
    ttft_p99: float | None
    predicted_hit_rate: float | None
    reported_hit_rate: float | None
    good_per_second: float
    refused_per_second: float
    ttft_attainment: float | None
    itl_attainment: float | None


@dataclass
class _Growth:
    seconds: float
    totals: Counter[str] = field(default_factory=Counter)
    ttft: Counter[float] = field(default_factory=Counter)  # By each bucket's upper bound.

    def add(self, before: Figures, after: Figures) -> None:
        self.totals.update(_totals(after))
        self.totals.subtract(_totals(before))
        self.ttft.update(dict(after.ttft))
        self.ttft.subtract(dict(before.ttft))


class Series:
    def __init__(self, now: float) -> None:
        self.points: deque[Point] = deque(maxlen=int(SPAN_SECONDS / SAMPLE_SECONDS))
        self._window: deque[_Growth] = deque(maxlen=WINDOW_SAMPLES)
        self._latest: dict[str, Figures] = {}
        self._sampled_at = now

    def note(
        self, figures: Mapping[str, Figures], silent: Collection[str], now: float, date: float
    ) -> None:
        """Add a point from the growth of each replica's totals.

        A replica's first figures are only a baseline. One that is `silent` keeps its baseline.
        """
        growth = _Growth(now - self._sampled_at)
        for replica_id in figures.keys() & self._latest.keys():
            growth.add(self._latest[replica_id], figures[replica_id])
        self._latest = {id_: f for id_, f in self._latest.items() if id_ in silent} | dict(figures)
        self._sampled_at = now
        self._window.append(growth)
        self.points.append(self._point(date))

    def _point(self, date: float) -> Point:
        whole = _Growth(sum(growth.seconds for growth in self._window))
        for growth in self._window:
            whole.totals.update(growth.totals)
            whole.ttft.update(growth.ttft)
        totals = whole.totals
        return Point(
            time=date,
            requests_per_second=share(totals["requests"], whole.seconds) or 0.0,
            errors_per_second=share(totals["errors"], whole.seconds) or 0.0,
            ttft_p50=_quantile(whole.ttft, 0.5),
            ttft_p99=_quantile(whole.ttft, 0.99),
            predicted_hit_rate=share(totals["predicted_tokens"], totals["prompt_tokens"]),
            reported_hit_rate=share(totals["reported_tokens"], totals["compared_prompt_tokens"]),
            good_per_second=share(totals["good"], whole.seconds) or 0.0,
            refused_per_second=share(totals["refused"], whole.seconds) or 0.0,
            ttft_attainment=share(totals["met ttft"], totals["met ttft"] + totals["missed ttft"]),
            itl_attainment=share(totals["met itl"], totals["met itl"] + totals["missed itl"]),
        )


def _totals(figures: Figures) -> dict[str, int]:
    goodput = figures.goodput
    return (
        goodput.outcomes
        | {f"met {target}": count for target, count in goodput.met.items()}
        | {f"missed {target}": count for target, count in goodput.missed.items()}
        | {name: getattr(figures, name) for name in _TOTALS}
    )


def _quantile(buckets: Counter[float], fraction: float) -> float | None:
    """Interpolates within a bucket, as Prometheus does."""
    rank, lower = fraction * buckets.total(), 0.0
    for upper, count in sorted(buckets.items()):
        if 0 < rank <= count:
            return lower + (upper - lower) * rank / count
        rank, lower = rank - count, upper
    return None
