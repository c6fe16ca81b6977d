"""How many requests a second a worker can serve within the targets, and how full a pool may be.

A rank that only prefills is busy for the time of its uncached tokens. A rank that decodes pays the
fixed cost of a step over and over, and has the rest of its time for tokens. So if `w` is the time
that the tokens of one request take, it serves at most

    (1 - fixed / longest step) / w              requests a second within the ITL target, and
    streams / (output x fixed + streams x w)    with as many streams as its cache and batch hold.

Requests come at random, so a pool that is full on average refuses some. The share is taken from a
queue with a limited number of places: those that can wait within the TTFT target, and those by
which many streams even each other out. So a large pool may be fuller than a small one.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from controlplane.feeds.demand import RankCosts, StepCosts, Traffic
from controlplane.planning.tuning import (
    CHANCE_REFUSALS,
    ENDED_SHARE,
    MAX_UTILIZATION,
    MIN_UTILIZATION,
)

_LEAST_SECONDS = 1e-4  # Of a worker's time for a request, in case every cost is 0 so far.


class Mix(NamedTuple):
    """The mean request. Its lengths are in tokens."""

    uncached: float
    output: float
    context: float  # Of an output token.
    own_context: float
    spread: float  # The mean square of the uncached tokens, over the square of their mean.
    is_output_known: bool  # Otherwise answers may turn out longer.

    @classmethod
    def of(cls, traffic: Traffic) -> Self | None:
        if traffic.sent < 1:
            return None
        uncached, output = (
            max(traffic.uncached_tokens, traffic.sent),
            max(traffic.output_tokens, 1.0),
        )
        # Refused requests are often the longer ones.
        asked = traffic.prompt_tokens / max(1.0, traffic.requests)
        longer = max(1.0, asked / max(1.0, traffic.sent_tokens / traffic.sent))
        # Running answers are half done on average. But until many end, all may have begun at once.
        known = min(1.0, traffic.ended / traffic.sent / ENDED_SHARE)
        answers = traffic.sent - known * (traffic.sent - traffic.ended) / 2
        return cls(
            longer * uncached / traffic.sent,
            max(1.0, traffic.output_tokens / answers),
            traffic.context_tokens / output,
            traffic.own_context_tokens / output,
            max(1.0, traffic.uncached_squares * traffic.sent / uncached**2),
            known == 1,
        )


class Legs(NamedTuple):
    """A figure for each leg, such as requests a second, or a pool's share of those."""

    prefill: float
    decode: float


def speed(ranks: Sequence[RankCosts], mix: Mix, legs: Legs) -> float:
    """How many times a second a worker can do these shares of a request. 0 if that is not known."""
    total = 0.0
    for rank in ranks:
        if legs.decode and rank.step:
            seconds = _decoding_seconds(rank.step, mix, legs)
        elif legs.prefill and rank.prefill is not None:  # Also if answers are too short to time.
            seconds = legs.prefill * mix.uncached * rank.prefill
        else:
            return 0.0
        total += 1 / max(seconds, _LEAST_SECONDS)
    return total


def _decoding_seconds(step: StepCosts, mix: Mix, legs: Legs) -> float:
    output = legs.decode * mix.output
    tokens = legs.prefill * mix.uncached * step.per_prompt_token + output * _stream_cost(step, mix)
    by_target = tokens / max(1 - step.fixed / step.longest, MIN_UTILIZATION / 2)
    return max(by_target, tokens + output * step.fixed / _max_streams(step, mix))


def _stream_cost(step: StepCosts, mix: Mix) -> float:
    return step.per_stream + step.per_context_token * mix.context


def _max_streams(step: StepCosts, mix: Mix) -> float:
    in_cache = (step.max_context_tokens or math.inf) / max(1.0, mix.own_context)
    return max(1.0, min(step.max_streams or math.inf, in_cache))


def answer_seconds(step: StepCosts, mix: Mix) -> float:
    """How long an answer takes on a rank that is full."""
    if (cost := _stream_cost(step, mix)) == 0:
        return mix.output * step.fixed
    return mix.output * min(step.longest, step.fixed + cost * _max_streams(step, mix))


class Queue(NamedTuple):
    """What evens out the chance of arrivals before a pool."""

    rate: float  # Requests a second.
    wait: float  # The seconds that one can wait, less if their sizes vary much.
    service: float  # The seconds for which one is then served.

    @classmethod
    def before(cls, rank: RankCosts, mix: Mix, legs: Legs, patience: float) -> Self:
        """Before a pool of such ranks, which is given `legs` a second."""
        step = rank.step if legs.decode else None
        prefill = mix.uncached * (step.per_prompt_token if step else rank.prefill or 0.0)
        wait = max(patience - prefill, prefill)
        if step is None:
            return cls(max(legs), 2 * wait / mix.spread, prefill)
        return cls(max(legs), wait, answer_seconds(step, mix))

    def refused(self, utilization: float) -> float:
        """The share of requests that find no place."""
        capacity = self.rate / utilization
        places = self.wait * capacity + math.sqrt(self.service * capacity) + 1
        if abs(utilization - 1) < 1e-6:
            return 1 / (places + 1)
        if utilization > 1:  # The same, in a form that cannot overflow.
            return (1 - 1 / utilization) / (1 - math.pow(utilization, -places - 1))
        return (
            (1 - utilization)
            * math.pow(utilization, places)
            / (1 - math.pow(utilization, places + 1))
        )

    def utilization_at(self, refused: float, most: float) -> float:
        return _solve(self.refused, refused, MIN_UTILIZATION, most)

    @property
    def safe_utilization(self) -> float:
        return self.utilization_at(CHANCE_REFUSALS, MAX_UTILIZATION)


def _solve(rising: Callable[[float], float], value: float, low: float, high: float) -> float:
    while high > 1.005 * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if rising(middle) < value else (low, middle)
    return low


def workers_for(capacity: float, speeds: Sequence[float]) -> float:
    """How many give this capacity. Any may be the one to go, so the slowest are counted first."""
    for count, each in enumerate(sorted(speeds)):
        if capacity <= each:
            return count + capacity / each
        capacity -= each
    return len(speeds) * (1 + capacity / sum(speeds))
