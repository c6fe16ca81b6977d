"""What an operator says about tenants and models. The file and the stored record share it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

DEFAULT_TENANT = "default"  # Of the keys of `--api-key`, and of everyone while there are no keys.

TENANT_NAME = r"\A\w[\w.@-]{0,63}\Z"  # Names go into labels, logs and terminals.
TENANT_NAME_RULE = "a tenant's name is 1 to 64 letters, digits or _.@-, and starts with no sign"

Count = Annotated[int, Meta(ge=1, le=10**15)]
Amount = Annotated[float, Meta(ge=1e-6, le=1e6)]
TierName = Literal["default", "flex", "priority"]


class TenantPolicy(Struct, frozen=True, kw_only=True, omit_defaults=True):
    weight: Amount = 1.0
    tokens_per_minute: Count | None = None
    max_concurrent: Count | None = None
    models: tuple[str, ...] | None = None  # None allows all, and an empty list none.
    default_tier: TierName = "default"
    allow_priority: bool = False
    own_cache: bool = False


class ModelPolicy(Struct, frozen=True, kw_only=True, omit_defaults=True):
    aliases: tuple[str, ...] = ()
    ttft_target: Amount | None = None
    itl_target: Amount | None = None


class Policy(Struct, frozen=True, kw_only=True, omit_defaults=True):
    tenants: dict[str, TenantPolicy] = {}
    models: dict[str, ModelPolicy] = {}

    @property
    def aliases(self) -> dict[str, str]:
        """The model's name, by each alias."""
        return {alias: name for name, model in self.models.items() for alias in model.aliases}
