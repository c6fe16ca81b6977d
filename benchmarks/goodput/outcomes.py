"""What became of each request of a run, and the figures that follow from that."""

from dataclasses import dataclass, replace
from math import inf
from statistics import fmean

from benchmarks.goodput.workloads import Request, Workload

# Rates leave out this first share of a run, in which an empty cluster takes more than it can keep.
FILLING = 1 / 3


@dataclass(slots=True)
class Result:
    request: Request
    sent: float  # Seconds from the start.
    is_later_turn: bool = False
    ttft: float = inf
    itl: float = inf  # The mean gap between its tokens, once it has them all. 0 if it has one.
    refused_after: float | None = None  # Seconds to its 429.
    cached: int = 0  # Tokens of its prompt that were not computed.
    workers: tuple[str, str] | None = None  # That prefilled and decoded it. Only if simulated.


@dataclass(frozen=True)
class Outcome:
    workload: Workload
    results: list[Result]
    wasted_prefills: int = 0  # Spent on requests that were then refused.

    def of(self, tenant: str) -> "Outcome":
        results = [each for each in self.results if each.request.share.tenant == tenant]
        return replace(self, results=results)

    def is_good(self, result: Result) -> bool:
        targets = self.workload.hardware.targets
        return result.ttft <= targets.ttft and result.itl <= targets.itl

    @property
    def admitted(self) -> list[Result]:
        return [result for result in self.results if result.refused_after is None]

    @property
    def attainment(self) -> float:
        """The share of all requests that were good. One that was refused is not."""
        return fmean(map(self.is_good, self.results))

    @property
    def settled(self) -> list[Result]:
        return [each for each in self.results if each.sent >= FILLING * self.workload.seconds]

    @property
    def goodput(self) -> float:
        """Good requests a second."""
        return sum(map(self.is_good, self.settled)) / ((1 - FILLING) * self.workload.seconds)

    @property
    def hit_rate(self) -> float:
        admitted = self.admitted
        return sum(each.cached for each in admitted) / sum(each.request.tokens for each in admitted)

    def summary(self) -> dict[str, float]:
        admitted, targets = self.admitted, self.workload.hardware.targets
        waits = sorted(
            each.refused_after for each in self.results if each.refused_after is not None
        )
        return {
            "requests": len(self.results),
            "attainment": self.attainment,
            "goodput": self.goodput,
            "refused": len(waits) / len(self.results),
            "admitted_within_ttft": fmean(each.ttft <= targets.ttft for each in admitted),
            "admitted_within_itl": fmean(each.itl <= targets.itl for each in admitted),
            "median_refusal_over_ttft": waits[len(waits) // 2] / targets.ttft if waits else 0.0,
            "latest_refusal_over_ttft": waits[-1] / targets.ttft if waits else 0.0,
            "wasted_prefills": self.wasted_prefills / (len(admitted) + self.wasted_prefills),
            "hit_rate": self.hit_rate,
        }
