"""The planner's reasons, in words for an operator."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from controlplane.feeds.demand import ModelDemand, Traffic
from controlplane.planning.capacity import Mix
from controlplane.planning.pools import Pool
from controlplane.workers import Role

UNSAMPLED = "Its demand has not been sampled yet, so no change is advised."
NO_TARGETS = (
    "The model has no latency target, so no change is advised. Give the proxies --ttft-target "
    "and --itl-target, or set the model's targets in the cluster's policy."
)
OTHER_POLICY = (
    "Only the routing policy `predictive` learns the workers' speeds, so no change is advised."
)
NO_COSTS = "Too few requests have been served to know the workers' speeds, so none is removed."
NO_TRAFFIC = "There is no traffic, and 1 worker is enough to answer when some comes."

_MIXED_SPEEDS = 1.25  # The fastest over the slowest, beyond the noise of learning.
_NOTABLE = 0.05  # A smaller share of refusals, or change in demand, is not worth the words.


class Sizing(NamedTuple):
    """Rates are in requests a second."""

    rate: float
    forecast: float
    share: float  # Of the model's traffic.
    speeds: Sequence[float]
    headroom: float
    need: float


def of_sizing(
    role: str, pool: Pool, sizing: Sizing, mix: Mix, recent: Traffic, demand: ModelDemand
) -> str:
    lengths = [f"{mix.uncached:,.0f} uncached prompt"] * (role != Role.DECODE)
    lengths += [f"{mix.output:,.0f} output"] * (role != Role.PREFILL)
    whose = "Demand" if sizing.share > 1 - _NOTABLE / 10 else "This role's part of the demand"
    text = f"{whose} is {_rate(sizing.rate)} requests a second"
    text += f" of {' and '.join(lengths)} tokens"
    if recent.requests >= 1 and (refused := recent.refusals / recent.requests) > _NOTABLE / 5:
        text += f", counting the {min(refused, 1):.0%} that are refused"
    if sizing.forecast > (1 + _NOTABLE) * sizing.rate:
        text += f", and should be {_rate(sizing.forecast)} after a start-up of {pool.startup:.0f} s"
    slowest, fastest = min(sizing.speeds), max(sizing.speeds)
    speed = _rate(fmean(sizing.speeds))
    if fastest > _MIXED_SPEEDS * slowest:
        speed = f"{_rate(slowest)} to {_rate(fastest)}"
    text += f"; a worker serves {speed}"
    if abs(pool.correction - 1) > _NOTABLE:
        text += " (as refusals have shown)"
    targets = [
        ("a TTFT", demand.ttft_target),
        ("an ITL", role != Role.PREFILL and demand.itl_target),
    ]
    within = " and ".join(f"{name} of {seconds:g} s" for name, seconds in targets if seconds)
    text += f", so {within or 'that'} takes"
    if sizing.need < 1:
        return f"{text} less than 1 worker."
    return f"{text} {sizing.need:.1f} workers, with {sizing.headroom - 1:.0%} of headroom."


def of_refusals(share: float) -> str:
    return f"The workers' speeds are not known yet, but {share:.0%} of requests are refused."


def of_hold(pool: Pool) -> str:
    if not pool.spare_for:
        return ""
    return f" The spare workers stay for another {pool.hold - pool.spare_for:.0f} s."


def of_starting(count: int) -> str:
    return f" {count} {'is' if count == 1 else 'are'} starting." if count else ""


def of_missing(missing: str | None) -> str:
    return (
        f"Demand is not known, because {missing}, so no worker is removed."
        if missing
        else UNSAMPLED
    )


def of_partial(missing: str) -> str:
    return f" Demand may be higher, because {missing}, so no worker is removed."


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
