from random import Random

import msgspec
import pytest

from controlplane.feeds.load import Moments
from proxy.routing.goodput.fits import Fit

SHARES = (1.0, 0.4, 0.4)


def taught(fit, costs, samples, random, noise=0.05):
    for _ in range(samples):
        streams = random.randint(1, 60)
        features = (1.0, streams, streams * random.uniform(200, 4000))
        seconds = sum(cost * feature for cost, feature in zip(costs, features, strict=True))
        fit = fit.after(features, seconds * random.gauss(1, noise))
    return fit


@pytest.mark.parametrize("scale", [0.05, 1, 100])
def test_costs_are_found_at_any_scale(scale):
    costs = [scale * cost for cost in (0.01, 1e-4, 1e-7)]
    assert taught(Fit(SHARES), costs, 150, Random(0)).costs == pytest.approx(costs, rel=0.15)


def test_a_few_samples_are_useful_and_the_doubt_grows_away_from_them():
    fit = taught(Fit(SHARES), (0.01, 1e-4, 1e-7), 5, Random(0))
    assert fit.predict((1, 30, 60_000)) == pytest.approx(0.019, rel=0.15)
    assert fit.doubt((1, 300, 6_000_000)) > 10 * fit.doubt((1, 30, 60_000))


def test_an_outlier_is_shrugged_off_and_a_real_change_is_followed():
    random, typical = Random(0), (1, 30, 60_000)
    fit = taught(Fit(SHARES), (0.01, 1e-4, 1e-7), 100, random).after(typical, 10.0)
    assert fit.predict(typical) == pytest.approx(0.019, rel=0.1)
    fit = taught(fit, (0.02, 2e-4, 2e-7), 30, random)
    assert fit.predict(typical) == pytest.approx(0.038, rel=0.15)


@pytest.mark.parametrize("seed", range(20))
def test_any_samples_leave_costs_that_a_peer_can_read_and_that_are_not_negative(seed):
    random, fit = Random(seed), Fit(SHARES)
    for _ in range(60):
        features = (1.0, *(random.choice([0, 1, 10 ** random.uniform(0, 8)]) for _ in range(2)))
        fit = fit.after(
            features, random.choice([0, 10 ** random.uniform(-7, 4)]), random.choice([0, 5])
        )
        fit = fit.borrowed(fit.samples) if random.random() < 0.1 else fit
        assert all(0 <= cost < 1e6 for cost in fit.costs)
    moments = msgspec.msgpack.decode(msgspec.msgpack.encode(fit.moments), type=Moments)
    assert Fit(SHARES).or_fuller(moments).costs == fit.costs


def test_a_peers_fit_with_other_terms_is_ignored():
    ours, theirs = Fit(SHARES), Fit((1.0, 1.0)).after((1, 1), 1.0)
    assert ours.or_fuller(theirs.moments) is ours
