"""Each model's goodput and each worker's use over about the last minute, for all replicas."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import msgspec

from controlplane.overview.reports import RecentReport


class GoodputRow(msgspec.Struct, frozen=True, kw_only=True):
    """A share is None where there was nothing to measure."""

    model: str  # Empty for the requests that were refused before their model was known.
    ttft_target: float | None
    itl_target: float | None
    per_second: dict[str, float]  # By outcome. The rate of `good` is the goodput.
    good_share: float | None  # Of all but the unmeasured.
    ttft_attainment: float | None  # Like the next, of the answers in which it was measured.
    itl_attainment: float | None
    refusals_per_second: dict[str, float]  # By cause.
    wasted_prefills_per_second: float


def goodput_rows(reports: Iterable[RecentReport]) -> list[GoodputRow]:
    rates: defaultdict[str, defaultdict[str, defaultdict[str, float]]]
    rates = defaultdict(lambda: defaultdict(lambda: defaultdict(float)))
    targets: dict[str, tuple[float | None, float | None]] = {}
    for report in reports:
        targets |= report.targets
        for model, counts in report.models.items():
            for field, by_label in msgspec.structs.asdict(counts).items():
                for label, count in by_label.items():
                    # A replica that has just started would give a wild rate.
                    rates[model][field][label] += count / max(report.seconds, 1.0)
    return [_row(model, rates[model], *targets.get(model, (None, None))) for model in sorted(rates)]


def legs_by_worker(reports: Iterable[RecentReport]) -> defaultdict[str, Counter[str]]:
    legs: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for report in reports:
        for worker_id, counts in report.legs.items():
            legs[worker_id].update(counts)
    return legs


def _row(
    model: str, rates: dict[str, defaultdict[str, float]], ttft: float | None, itl: float | None
) -> GoodputRow:
    outcomes, met, missed = dict(rates["outcomes"]), rates["met"], rates["missed"]
    measured = sum(rate for outcome, rate in outcomes.items() if outcome != "unmeasured")
    return GoodputRow(
        model=model,
        ttft_target=ttft,
        itl_target=itl,
        per_second=outcomes,
        good_share=share(outcomes.get("good", 0.0), measured),
        ttft_attainment=share(met["ttft"], met["ttft"] + missed["ttft"]),
        itl_attainment=share(met["itl"], met["itl"] + missed["itl"]),
        refusals_per_second=dict(rates["refusals"]),
        wasted_prefills_per_second=sum(rates["wasted_prefills"].values()),
    )


def share(part: float, whole: float) -> float | None:
    return part / whole if whole > 0 else None
