"""What an operator can choose about routing."""

from dataclasses import dataclass
from enum import StrEnum

from controlplane.workers import Role


class PolicyName(StrEnum):
    PREDICTIVE = "predictive"
    KV_CACHE_AWARE = "kv_cache_aware"
    CACHE_AWARE = "cache_aware"
    LOAD_BALANCING = "load_balancing"
    POWER_OF_TWO = "power_of_two"
    ROUND_ROBIN = "round_robin"
    RANDOM = "random"


@dataclass(frozen=True, slots=True)
class PolicySettings:
    """One role's policy. Arguments taken from other routers keep their names and defaults."""

    name: PolicyName = PolicyName.PREDICTIVE
    tokens_per_block: int = 32  # For workers whose KV events do not say.

    # TensorRT-LLM's, for load_balancing and kv_cache_aware.
    use_tokens: bool = False
    max_batch_size: int = 64
    load_weight: float | None = None  # Setting it selects the rule of later releases.
    load_cap: float | None = None
    track_routed_blocks: bool = True

    # SGLang's, for cache_aware.
    cache_threshold: float = 0.3
    balance_abs_threshold: int = 64
    balance_rel_threshold: float = 1.5


@dataclass(frozen=True, slots=True)
class MinimalInstances:
    """How many workers of each role a disaggregated model needs before it is served."""

    context: int = 1  # Prefill workers.
    generation: int = 1  # Decode workers.


@dataclass(frozen=True, slots=True)
class Targets:
    """The seconds within which a request is good. Either may be left out."""

    ttft: float | None = None  # To its first token.
    itl: float | None = None  # Between its tokens, on average over its answer.

    def __bool__(self) -> bool:
        return self.ttft is not None or self.itl is not None


@dataclass(frozen=True, slots=True)
class RoutingSettings:
    # The prefill policy. Where aggregated workers serve beside pairs, it chooses among them too.
    context: PolicySettings = PolicySettings()
    generation: PolicySettings = PolicySettings()  # The decode policy.
    aggregated: PolicySettings = PolicySettings()
    tokenizer: str | None = None  # For every model; otherwise each worker's record names one.
    max_queue: int = 16_384  # Above the 10,000 streams that one replica is sized for.
    max_local_prefill_length: int = 0  # 0 turns conditional disaggregation off.
    shared_load: bool = True
    minimal_instances: MinimalInstances = MinimalInstances()
    strict_model_names: bool = False  # A name that was never served is refused, even by one model.
    targets: Targets = Targets()  # For every model that the cluster's policy gives none.
    first_token_timeout: float = 180.0  # Requests are admitted by this if there is no TTFT target.

    def of_role(self, role: Role) -> PolicySettings:
        if role is Role.AGGREGATED:
            return self.aggregated
        return self.context if role is Role.PREFILL else self.generation
