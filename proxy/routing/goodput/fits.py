"""Recursive least squares, for a time that is a sum of costs which cannot be negative.

A `Fit` holds the costs and their covariance, and `learn` is one step of a Kalman filter. Three
things are particular to this use:

- Nothing is known of the scale. So a cost gets its prior when its feature first appears: it may
  explain a given share of that sample.
- A busy rank stays at one load for long. Forgetting old samples would lose the slope, so instead
  the costs are allowed to drift a little with each sample.
- Timings have outliers. One moves the costs only so far, but it also widens the doubt, so that a
  real change is followed within a few samples.

Fits are never changed, so ranks and replicas can share one.
"""

from collections.abc import Sequence
from math import sqrt
from operator import mul

from controlplane.feeds.load import Fit

DRIFT = 0.01  # Of each cost, and of all together, with each sample.
SURPRISE = 3.0  # Standard deviations.
FIRST_NOISE = 0.15  # A sample's relative error, until it has been measured.
MIN_NOISE = 0.02
MAX_NOISE = 0.5
NOISE_WEIGHT = 0.05
WIDENING = 1.4  # Of the doubt, by a surprise.
# Rounding must not make two costs seem more than wholly dependent, or variances turn negative.
INDEPENDENCE = 1e-9


def blank(features: int) -> Fit:
    return Fit(0, FIRST_NOISE, [0.0] * features, [[0.0] * features] * features)


def predict(fit: Fit, features: Sequence[float]) -> float:
    total: float = sum(map(mul, fit.costs, features))
    return total


def doubt(fit: Fit, features: Sequence[float]) -> float:
    """The standard deviation of `predict`."""
    return sqrt(max(0.0, sum(map(mul, _times(fit.covariance, features), features))))


def learn(
    fit: Fit, features: Sequence[float], seconds: float, shares: Sequence[float], error: float = 0.0
) -> Fit:
    """`shares` set the priors, and `error` is what this sample may be off by beyond the usual."""
    costs, drift = fit.costs, DRIFT**2
    covariance = [
        [entry + drift * (cost * other) for entry, other in zip(row, costs, strict=True)]
        for row, cost in zip(fit.covariance, costs, strict=True)
    ]
    is_new = False
    for index, feature in enumerate(features):
        covariance[index][index] *= 1 + INDEPENDENCE
        covariance[index][index] += drift * costs[index] ** 2
        if feature > 0 and not covariance[index][index]:
            covariance[index][index], is_new = (shares[index] * seconds / feature) ** 2, True
    gains, predicted = _times(covariance, features), predict(fit, features)
    miss, scale = seconds - predicted, seconds if is_new else (seconds + predicted) / 2
    unsure = max(0.0, sum(map(mul, gains, features))) + error**2
    variance = unsure + (fit.noise * scale) ** 2
    if variance <= 0:
        return fit
    surprised = miss**2 > SURPRISE**2 * variance
    unexplained = max(0.0, min(miss**2, SURPRISE**2 * variance) - unsure) / scale**2
    noise = sqrt(fit.noise**2 + NOISE_WEIGHT * (unexplained - fit.noise**2))
    variance = max(variance, (miss / SURPRISE) ** 2)
    covariance = [
        [entry - gain * other / variance for entry, other in zip(row, gains, strict=True)]
        for row, gain in zip(covariance, gains, strict=True)
    ]
    costs = [cost + gain * miss / variance for cost, gain in zip(costs, gains, strict=True)]
    costs = _not_negative(costs, covariance)
    if surprised:
        covariance = _widened(covariance, features, max(seconds, predicted))
    return Fit(fit.samples + 1, min(max(noise, MIN_NOISE), MAX_NOISE), costs, covariance)


def _widened(
    covariance: list[list[float]], features: Sequence[float], seconds: float
) -> list[list[float]]:
    """With more doubt about the terms of this sample, until one of them could be all of it."""
    doubts = [sqrt(max(0.0, row[i])) * features[i] for i, row in enumerate(covariance)]
    factor = max(1.0, min(WIDENING, seconds / max(doubts))) if any(doubts) else 1.0
    factors = [factor if feature else 1.0 for feature in features]
    return [
        [entry * (own * other) for entry, other in zip(row, factors, strict=True)]
        for row, own in zip(covariance, factors, strict=True)
    ]


def _not_negative(costs: list[float], covariance: list[list[float]]) -> list[float]:
    """Raise each negative cost to zero, and move the others as the samples so far require."""
    for index, row in enumerate(covariance):
        if costs[index] < 0 < row[index]:
            shift = costs[index] / row[index]
            costs = [cost - shift * entry for cost, entry in zip(costs, row, strict=True)]
    return [max(0.0, cost) for cost in costs]


def _times(matrix: list[list[float]], vector: Sequence[float]) -> list[float]:
    return [sum(map(mul, row, vector)) for row in matrix]
