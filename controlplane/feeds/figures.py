"""A replica's running totals, from which the monitor charts the whole cluster."""

import msgspec

FIGURES_PATH = "/figures"


class Outcomes(msgspec.Struct, frozen=True):
    """How many requests ended in each way. Clients' mistakes and departures are left out."""

    outcomes: dict[str, int] = {}  # `good`, `late`, `unmeasured`, `refused` or `failed`.
    met: dict[str, int] = {}  # By target: `ttft` or `itl`.
    missed: dict[str, int] = {}
    refusals: dict[str, int] = {}  # By cause.
    wasted_prefills: dict[str, int] = {}  # By the cause of the refusal that followed.


class Figures(msgspec.Struct, frozen=True, kw_only=True):
    """Counted since the replica started, over all models."""

    version: int = 1
    requests: int
    errors: int  # The cluster's failures and refusals for lack of room, not clients' mistakes.
    prompt_tokens: int
    predicted_tokens: int
    compared_prompt_tokens: int  # Of the requests for which the engine reported its hit.
    reported_tokens: int
    ttft: list[tuple[float, int]]  # Each bucket's upper bound in seconds, and its own count.
    goodput: Outcomes = Outcomes()  # Release 0.1.0 reports none.
