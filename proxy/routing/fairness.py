"""Shares one model's capacity among tenants in proportion to their weights, across all replicas.

Each tenant has a level, which is what it has been served divided by its weight, and the queue
serves the lowest level first. Tenants that keep requests waiting so stay level with each other, and
one that asks for less than its share is always the lowest. No tenant falls further behind the
highest than a few dozen requests, so an idle one saves nothing up.

A request is charged for its uncached prompt tokens, so that fairness does not work against the
cache, and for its output. The output is charged in advance at the tenant's mean and settled at the
end, or a tenant would seem cheap for as long as its answers were running. Replicas tell each other
their charges, and each keeps all the levels.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from proxy.routing.requests import Share, Tier
from proxy.routing.tuning import (
    EXPECTED_OUTPUT_TOKENS,
    MAX_REQUESTS_OWED,
    MAX_TENANTS,
    OUTPUT_WEIGHT,
    TRAFFIC_WEIGHT,
)


@dataclass(slots=True)
class Standing:
    """One tenant's. Its queued requests refer to this, and so move with each charge."""

    level: float = 0.0


@dataclass(slots=True)
class _Levels:
    """Those of one tier. What a tenant does in one does not count against it in another."""

    by_tenant: dict[str, Standing] = field(default_factory=dict)
    highest: float = 0.0
    mean_charge: float = 0.0
    floor: float = 0.0


class FairShares:
    def __init__(self) -> None:
        self.unshared: dict[tuple[Tier, str], tuple[int, float]] = {}  # Requests, and their charge.
        self._levels: dict[Tier, _Levels] = defaultdict(_Levels)
        self._mean_output: dict[str, float] = {}

    def standing(self, tier: Tier, tenant: str) -> Standing:
        """For a tenant that asks for something. Whatever it had saved up lapses."""
        levels = self._levels[tier]
        if (standing := levels.by_tenant.get(tenant)) is None:
            if len(levels.by_tenant) >= MAX_TENANTS:
                by_level = sorted(levels.by_tenant.items(), key=lambda item: item[1].level)
                levels.by_tenant = dict(by_level[MAX_TENANTS // 2 :])
            standing = levels.by_tenant[tenant] = Standing()
        standing.level = max(standing.level, levels.floor)
        return standing

    def charge(self, share: Share, uncached: int, limit: float) -> float:
        """Returns the output that was charged in advance, which must go to `settle`."""
        output = self._mean_output.get(share.tenant, EXPECTED_OUTPUT_TOKENS)
        output = min(output, limit)
        self._book(share, 1, uncached + OUTPUT_WEIGHT * output)
        return output

    def settle(self, share: Share, advance: float, output: int) -> None:
        self._book(share, 0, OUTPUT_WEIGHT * (output - advance))
        if len(self._mean_output) >= MAX_TENANTS:
            self._mean_output.clear()
        mean = self._mean_output.get(share.tenant, output)
        self._mean_output[share.tenant] = mean + TRAFFIC_WEIGHT * (output - mean)

    def apply(self, tier: Tier, tenant: str, requests: int, amount: float) -> None:
        """Count a charge, this replica's or a peer's."""
        levels, standing = self._levels[tier], self.standing(tier, tenant)
        standing.level += amount
        if requests > 0 and amount > 0:
            mean = levels.mean_charge or amount / requests
            levels.mean_charge = mean + TRAFFIC_WEIGHT * (amount / requests - mean)
        levels.highest = max(levels.highest, standing.level)
        levels.floor = max(levels.floor, levels.highest - MAX_REQUESTS_OWED * levels.mean_charge)

    def _book(self, share: Share, requests: int, tokens: float) -> None:
        key, amount = (share.tier, share.tenant), tokens / share.weight
        self.apply(*key, requests, amount)
        if len(self.unshared) >= MAX_TENANTS:  # No peer is reading.
            self.unshared.clear()
        before = self.unshared.get(key, (0, 0.0))
        self.unshared[key] = before[0] + requests, before[1] + amount
