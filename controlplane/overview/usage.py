"""What each tenant has used of each model, added up over the replicas."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import msgspec

from controlplane.overview.goodput import share
from controlplane.overview.reports import UsageReport


class UsageRow(msgspec.Struct, frozen=True, kw_only=True):
    """Counted since each of the running replicas started."""

    tenant: str  # Empty for requests without a good key.
    model: str  # Empty for those that were refused before their model was known.
    requests: int
    prompt_tokens: int
    cached_tokens: int  # Part of the prompt's.
    output_tokens: int
    refusals: dict[str, int]  # By cause.
    good_share: float | None  # These three are as in `GoodputRow`.
    ttft_attainment: float | None
    itl_attainment: float | None


def usage_rows(reports: Iterable[UsageReport]) -> list[UsageRow]:
    """Those with the most tokens come first."""
    grouped = defaultdict(list)
    for report in reports:
        grouped[report.tenant, report.model].append(report)
    rows = [_row(*key, grouped[key]) for key in sorted(grouped)]
    return sorted(rows, key=lambda row: -row.prompt_tokens - row.output_tokens)


def _row(tenant: str, model: str, reports: list[UsageReport]) -> UsageRow:
    outcomes, met, missed, refusals = (
        sum((Counter(getattr(each.counts, name)) for each in reports), Counter[str]())
        for name in ("outcomes", "met", "missed", "refusals")
    )
    return UsageRow(
        tenant=tenant,
        model=model,
        requests=sum(each.requests for each in reports),
        prompt_tokens=sum(each.prompt_tokens for each in reports),
        cached_tokens=sum(each.cached_tokens for each in reports),
        output_tokens=sum(each.output_tokens for each in reports),
        refusals=dict(refusals),
        good_share=share(outcomes["good"], outcomes.total() - outcomes["unmeasured"]),
        ttft_attainment=share(met["ttft"], met["ttft"] + missed["ttft"]),
        itl_attainment=share(met["itl"], met["itl"] + missed["itl"]),
    )
