"""Follows a rate of tokens, and says what it will be a little later.

This is a Kalman filter over the rate and its trend. The noise of a sample is known, because
arrivals are close to Poisson. So a thin trickle is averaged over minutes and a flood over seconds,
with no window to choose. When samples are too far off to be chance, the rate has jumped, and the
filter starts again from the latest.
"""

from math import exp, sqrt

import msgspec

from controlplane.planning.tuning import (
    BIAS_WEIGHT,
    DRIFT,
    DRIFT_SECONDS,
    JUMP,
    TREND_SECONDS,
    TURN,
)

_MAX_BIAS = JUMP * sqrt(BIAS_WEIGHT / (2 - BIAS_WEIGHT))


class Forecast(msgspec.Struct):
    rate: float = 0.0
    trend: float = 0.0  # For each second.
    rate_variance: float = 0.0  # It is 0 only before the first sample.
    covariance: float = 0.0
    trend_variance: float = 0.0
    bias: float = 0.0  # How far the latest samples have missed to one side, in deviations.
    steady_seconds: float = 0.0  # Since the last jump.

    @property
    def doubt(self) -> float:
        """The standard deviation of the rate."""
        return sqrt(self.rate_variance)

    def peak_within(self, seconds: float) -> float:
        return self.rate + max(0.0, self.trend) * _reach(seconds)

    def note(self, tokens: float, seconds: float, lump: float) -> None:
        """`lump` is the size of a request, as the mean of its square over its mean."""
        is_first = not self.rate_variance
        self._advance(seconds, lump)
        seen = tokens / seconds
        # The mean of the two, so that one request after a silence is no jump.
        noise = lump * max((self.rate + seen) / 2, lump / seconds) / seconds
        miss, variance = seen - self.rate, self.rate_variance + noise
        deviations = miss / sqrt(variance)
        self.bias += BIAS_WEIGHT * (deviations - self.bias)
        if is_first or abs(deviations) > JUMP or abs(self.bias) > _MAX_BIAS:
            self.rate, self.rate_variance = seen, noise
            self.trend = self.covariance = self.trend_variance = 0.0
            self.bias = self.steady_seconds = 0.0
            return
        gain, trend_gain = self.rate_variance / variance, self.covariance / variance
        self.rate = max(0.0, self.rate + gain * miss)
        self.trend += trend_gain * miss
        self.trend_variance -= trend_gain * self.covariance
        self.covariance *= 1 - gain
        self.rate_variance *= 1 - gain
        self.steady_seconds += seconds

    def _advance(self, seconds: float, lump: float) -> None:
        reach, kept = _reach(seconds), exp(-seconds / TREND_SECONDS)
        # A rate of 0 can change too, or a silent night would outweigh the morning for hours.
        chance = max(self.rate, lump / seconds) ** 2 * seconds / DRIFT_SECONDS
        self.rate = max(0.0, self.rate + reach * self.trend)
        self.trend *= kept
        self.rate_variance += (
            2 * reach * self.covariance + reach**2 * self.trend_variance + DRIFT**2 * chance
        )
        self.covariance = kept * (self.covariance + reach * self.trend_variance)
        self.trend_variance = kept**2 * self.trend_variance + (TURN / DRIFT_SECONDS) ** 2 * chance


def _reach(seconds: float) -> float:
    """For how many of these seconds a trend counts, as it fades."""
    return TREND_SECONDS * (1 - exp(-seconds / TREND_SECONDS))
