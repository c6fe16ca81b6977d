"""Least squares, for a time that is a sum of costs which cannot be negative.

A `Fit` is solved from the `Moments` of its samples, which are all that replicas need to exchange.
Three things are particular to this use:

- Nothing is known of the scale. So errors are relative, and the prior is only that each term
  explains no more than about a given share of a typical sample.
- Timings have outliers. One that surprises counts for less.
- Costs change. Old samples fade, and much faster while new ones keep missing to one side, so
  that a real change is followed within a few samples.

Fits are never changed, so ranks can share one.
"""

from collections.abc import Sequence
from math import sqrt
from operator import mul
from typing import Self

import numpy as np

from controlplane.feeds.load import Moments

KEPT = 0.99  # Of the earlier samples' weight, with each new one.
KEPT_WHILE_BIASED = 0.6
# The bias is a mean of the latest misses, in standard deviations. By chance it is seldom this high.
BIAS_WEIGHT = 0.25
MAX_BIAS = 1.0
SURPRISE = 3.0  # Standard deviations.
FIRST_NOISE = 0.15  # A sample's relative error, until it has been measured.
MIN_NOISE = 0.02
MAX_NOISE = 0.4
NOISE_WEIGHT = 0.05
# Another rank's fit counts as one sample of this relative error, since its GPU may be another.
BORROWED_NOISE = 0.05
SHORTEST = 1e-5  # Seconds. It bounds the moments, since a sample is divided by its time.


class Fit:
    __slots__ = ("_covariance", "_shares", "costs", "is_known", "moments", "samples")

    def __init__(self, shares: Sequence[float], moments: Moments | None = None) -> None:
        """`shares` has the prior of each term. Raises `ValueError` for moments that are unsound."""
        size = len(shares)
        self._shares = shares
        self.moments = moments or Moments(0, FIRST_NOISE, 0.0, [[0.0] * size] * size, [0.0] * size)
        self.samples = self.moments.samples  # Of its own rank.
        self.is_known = self.moments.weight > 0
        self.costs, self._covariance = _solve(self.moments, shares)

    @property
    def is_unbiased(self) -> bool:
        return abs(self.moments.bias) < MAX_BIAS / 2

    def predict(self, features: Sequence[float]) -> float:
        total: float = sum(map(mul, self.costs, features))
        return total

    def doubt(self, features: Sequence[float]) -> float:
        """The standard deviation of `predict`."""
        rows = [sum(map(mul, row, features)) for row in self._covariance]
        return sqrt(max(0.0, sum(map(mul, rows, features))))

    def is_sure_of(self, term: int, share: float) -> bool:
        """Whether the doubt about one cost is less than this share of it."""
        return self._covariance[term][term] < (share * self.costs[term]) ** 2

    def after(self, features: Sequence[float], seconds: float, error: float = 0.0) -> Self:
        """With one more sample, which may be off by `error` seconds beyond the usual."""
        old, predicted = self.moments, self.predict(features)
        # Dividing by the sample itself would favour the quick ones.
        scale = max(predicted, seconds / 2 if predicted else seconds, SHORTEST)
        miss, unsure = (
            (seconds - predicted) / scale,
            (self.doubt(features) ** 2 + error**2) / scale**2,
        )
        variance, noise, bias = old.noise**2 + (error / scale) ** 2, old.noise, old.bias
        if self.is_known:
            deviations = miss / sqrt(noise**2 + unsure)
            excess = max(1.0, abs(deviations) / SURPRISE)
            bias += BIAS_WEIGHT * (deviations / excess - bias)
            if abs(bias) <= MAX_BIAS:
                unexplained = max(0.0, (miss / excess) ** 2 - unsure)
                noise = sqrt(noise**2 + NOISE_WEIGHT * (unexplained - noise**2))
            variance *= excess
        kept = KEPT_WHILE_BIASED if abs(bias) > MAX_BIAS else KEPT
        terms, weight = np.array(features) / scale, 1 / variance
        moments = Moments(
            old.samples + 1,
            min(max(noise, MIN_NOISE), MAX_NOISE),
            kept * old.weight + weight,
            (kept * np.array(old.terms) + weight * np.outer(terms, terms)).tolist(),
            (kept * np.array(old.times) + weight * seconds / scale * terms).tolist(),
            bias,
        )
        return type(self)(self._shares, moments)

    def borrowed(self, samples: int) -> Self:
        """The same costs, for another rank, which has had so many samples of its own."""
        old = self.moments
        kept = 1 / max(1.0, BORROWED_NOISE**2 * old.weight)
        terms, times = ((kept * np.array(each)).tolist() for each in (old.terms, old.times))
        return type(self)(
            self._shares, Moments(samples, old.noise, kept * old.weight, terms, times)
        )

    def or_fuller(self, theirs: Moments) -> Self:
        """A peer's, if it has more samples. A later release may have other terms."""
        if theirs.samples <= self.samples:
            return self
        try:
            return type(self)(self._shares, theirs)
        except ValueError:
            return self


def _solve(moments: Moments, shares: Sequence[float]) -> tuple[list[float], list[list[float]]]:
    """The costs and their covariance. A term that no sample has had costs nothing."""
    size = len(shares)
    terms = np.array(moments.terms).reshape(size, size)
    times = np.array(moments.times).reshape(size)
    costs, covariance = np.zeros(size), np.zeros((size, size))
    seen = np.flatnonzero(terms.diagonal() > 0)
    if moments.weight > 0 and len(seen):
        # In units of a typical sample, in which the prior is the same for any hardware.
        units = np.sqrt(terms.diagonal()[seen] / moments.weight)
        square = np.outer(units, units)
        precision = terms[np.ix_(seen, seen)] / square + np.diag(np.array(shares)[seen] ** -2.0)
        inverse = np.linalg.inv(precision)
        costs[seen] = _not_negative(inverse @ (times[seen] / units), inverse) / units
        covariance[np.ix_(seen, seen)] = inverse / square
    return costs.tolist(), covariance.tolist()


def _not_negative(costs: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Fix the most negative cost at zero and solve for the others, until none is left."""
    for _ in costs:
        if costs[lowest := costs.argmin()] >= 0:
            break
        gains = covariance[lowest] / covariance[lowest, lowest]
        costs, covariance = (
            costs - gains * costs[lowest],
            covariance - np.outer(gains, covariance[lowest]),
        )
        costs[lowest], covariance[lowest], covariance[:, lowest] = 0, 0, 0
    return costs.clip(min=0)
