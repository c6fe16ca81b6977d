"""One tenant's policy, in the form that the request path needs."""

import hmac
from collections.abc import Mapping

from controlplane.tenancy.policy import TenantPolicy
from proxy.protocol.errors import bad_field
from proxy.protocol.fields import Fields, raw, read
from proxy.routing.requests import Share, Tier

TIER_FIELD = "service_tier"
PRIORITY_FIELD = "priority"  # The engines' own, by which they order their queues.
SALT_FIELD = "cache_salt"  # Every engine that has a salt has this name for it.

# OpenAI's names, and Anthropic's `standard_only`. None stands for the tenant's own default.
_TIERS: Mapping[str, Tier | None] = {
    "auto": None,
    "default": Tier.DEFAULT,
    "flex": Tier.FLEX,
    "priority": Tier.PRIORITY,
    "scale": Tier.DEFAULT,
    "standard_only": Tier.DEFAULT,
}
_SALT_PREFIX = "muster-"


class Tenant:
    """Made once for each policy, and shared by all of the tenant's requests."""

    __slots__ = (
        "_secret",
        "_shares",
        "is_limited",
        "may_go_first",
        "models",
        "name",
        "policy",
        "share",
    )

    def __init__(
        self, name: str, policy: TenantPolicy, salt_secret: str = "", *, is_alone: bool = False
    ) -> None:
        """The scheduler keeps no account for a tenant that `is_alone` in the cluster."""
        self.name = name
        self.policy = policy
        self.models = None if policy.models is None else frozenset(policy.models)
        self.is_limited = bool(policy.tokens_per_minute or policy.max_concurrent)
        self._secret = salt_secret.encode()
        self._shares = {tier: Share("" if is_alone else name, policy.weight, tier) for tier in Tier}
        self.share = self._shares[Tier[policy.default_tier.upper()]]  # If a request names no tier.
        has_priority = policy.allow_priority or self.share.tier is Tier.PRIORITY
        if not has_priority:
            self._shares[Tier.PRIORITY] = self.share
        self.may_go_first = has_priority or is_alone  # In an engine's queue.

    def share_for(self, fields: Fields) -> Share:
        """For a body with a `service_tier`."""
        name = read(fields, TIER_FIELD, str) or "auto"
        if name not in _TIERS:
            raise bad_field(TIER_FIELD, f"must be one of {', '.join(_TIERS)}")
        tier = _TIERS[name]
        return self.share if tier is None else self._shares[tier]

    def salted(self, fields: Fields) -> Fields:
        """The body, with a salt that no other tenant can have, if it needs one.

        A client's own salt divides its tenant's cache further. One that looks like ours is treated
        so for every tenant, so that even a salt that has leaked opens nobody's cache.
        """
        own = read(fields, SALT_FIELD, str) or ""
        if not (self.policy.own_cache or own.startswith(_SALT_PREFIX)):
            return fields
        digest = hmac.digest(self._secret, f"{self.name} {own}".encode(), "sha256")
        return fields | {SALT_FIELD: raw(_SALT_PREFIX + digest[:16].hex())}
