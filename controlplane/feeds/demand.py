"""What a replica tells the planner: each model's demand, and what its workers' time goes on."""

from operator import add, sub
from typing import Annotated, Self

import msgspec
from msgspec.structs import astuple

DEMAND_PATH = "/demand"

# The planner's averages would keep one NaN or infinity for ever.
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]


class Traffic(msgspec.Struct):
    """Sums over some requests for a model that has targets. Batch work is left out."""

    # As they arrived, whether they were then served or refused.
    requests: Amount = 0
    prompt_tokens: Amount = 0
    repeats: Amount = 0  # Further tries by clients, which the two sums above leave out.
    prefill_refusals: Amount = 0
    decode_refusals: Amount = 0
    # As they were first sent to workers.
    sent: Amount = 0
    sent_tokens: Amount = 0
    uncached_tokens: Amount = 0
    uncached_squares: Amount = 0
    # As they were answered. The tokens include those of answers that are still running.
    ended: Amount = 0
    output_tokens: Amount = 0
    context_tokens: Amount = 0  # The context of each output token.
    own_context_tokens: Amount = 0  # The same, less the prefixes that are in memory only once.

    @property
    def refusals(self) -> float:
        """A request that its client tried again was not lost by that refusal."""
        return max(0.0, self.prefill_refusals + self.decode_refusals - self.repeats)

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(add, astuple(self), astuple(other)))

    def __mul__(self, factor: float) -> Self:
        return type(self)(*[factor * value for value in astuple(self)])

    def since(self, earlier: Self) -> Self | None:
        """The growth of a replica's totals, or None if it has begun to count anew."""
        if self.requests < earlier.requests or self.sent < earlier.sent:
            return None
        # The tokens of running answers are estimates, so their sums can fall a little.
        return type(self)(*[max(0.0, each) for each in map(sub, astuple(self), astuple(earlier))])


class StepCosts(msgspec.Struct, frozen=True):
    """The seconds of one step of a rank, and how far routing fills it."""

    fixed: Amount
    per_stream: Amount
    per_context_token: Amount
    per_prompt_token: Amount  # That is prefilled in the step.
    longest: Positive
    max_streams: Positive | None = None
    max_context_tokens: Positive | None = None


class RankCosts(msgspec.Struct, frozen=True):
    """None for what has not been learned."""

    prefill: Amount | None = None  # The seconds for which an uncached token keeps it busy.
    step: StepCosts | None = None


class ModelDemand(msgspec.Struct, frozen=True, kw_only=True):
    ttft_target: Positive | None = None
    itl_target: Positive | None = None
    patience: Amount = 0.0  # The seconds from a request's arrival to its first token, at most.
    learns_costs: bool = True  # Only the default policy does.
    unready_reason: str | None = None
    traffic: Traffic = msgspec.field(default_factory=Traffic)  # Since the model appeared.
    workers: dict[str, list[RankCosts]] = {}  # By id.

    @property
    def has_targets(self) -> bool:
        return bool(self.ttft_target or self.itl_target)


class Demand(msgspec.Struct, frozen=True, kw_only=True):
    version: int = 1
    models: dict[str, ModelDemand] = {}
