from collections import Counter

import pytest

from proxy.routing.breakers import Breakers, LegInfo, TripReason
from tests.proxy.routing.rig import Rig, first

POLICIES = ["predictive", "round_robin", "load_balancing"]


def state(rig, name):
    return rig.router.ledger.breakers.state(name, rig.time)


def fail(rig, name, **how):
    placement = rig.place(avoid=set(rig.router.workers) - {name})
    placement.release()
    placement.decode.failed(**how)


def traffic(rig, is_bad, failing_leg="decode", requests=60) -> Counter:
    """Counts attempts by pair. A failed one is retried, and reported once that has succeeded."""
    attempts = Counter()
    for _ in range(requests):
        avoid, failures = set(), []
        for _ in range(4):
            placement = rig.serve(avoid=avoid, seconds=0.001)
            pair = first(placement), placement.decode.worker.id
            attempts[pair] += 1
            if failing_leg == "decode" or not is_bad(*pair):
                placement.prefill.succeeded()
            if not is_bad(*pair):
                placement.decode.succeeded()
                break
            failures.append(getattr(placement, failing_leg))
            avoid.add(failures[-1].worker.id)
        else:
            pytest.fail(f"a request found no sound pair: {attempts}")
        for booking in failures:
            booking.failed(certain=False)
    return attempts


@pytest.mark.parametrize("reason", [TripReason.UNREACHABLE, TripReason.STALL])
def test_a_certain_failure_steers_traffic_away_at_once_and_then_allows_one_trial(reason):
    rig = Rig("a0 a1", "round_robin")
    fail(rig, "a0", certain=True, stalled=reason is TripReason.STALL)
    rig.advance(0.9 * reason.value)
    assert {first(rig.serve()) for _ in range(4)} == {"a1"}
    rig.advance(0.2 * reason.value)
    assert state(rig, "a0") == "half_open"
    [trial] = [each for each in (rig.serve() for _ in range(6)) if first(each) == "a0"]
    trial.decode.succeeded()
    assert state(rig, "a0") == "closed"


def test_a_failed_trial_doubles_the_cool_off_but_requests_already_in_flight_do_not():
    rig = Rig("a0")
    in_flight = [rig.place() for _ in range(5)]
    rig.advance(0.1)
    for placement in in_flight[1:]:
        placement.decode.failed(certain=True)
    in_flight[0].decode.succeeded()
    assert state(rig, "a0") == "open"
    rig.advance(1.1)
    assert state(rig, "a0") == "half_open"
    fail(rig, "a0", certain=True)
    rig.advance(1.9)
    assert state(rig, "a0") == "open"


def test_errors_open_a_breaker_only_when_they_come_in_a_row():
    rig = Rig("a0")
    for _ in range(2):
        rig.serve().decode.succeeded()
        fail(rig, "a0", certain=False)
        fail(rig, "a0", certain=False)
    assert state(rig, "a0") == "closed"
    fail(rig, "a0", certain=False)
    assert state(rig, "a0") == "open"


def test_a_role_whose_breakers_are_all_open_is_still_used():
    rig = Rig("c0 g0")
    placement = rig.serve()
    placement.prefill.failed(certain=True)
    placement.decode.failed(certain=True)
    assert first(rig.serve()) == "c0"


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("failing_leg", ["prefill", "decode"])
@pytest.mark.parametrize("bad_pair", [("c0", "g0"), ("c0", "g1")])
def test_one_bad_pair_is_avoided_and_both_its_workers_stay_in_use(policy, failing_leg, bad_pair):
    rig = Rig("c0 c1 g0 g1", policy)
    attempts = traffic(rig, lambda *pair: pair == bad_pair, failing_leg)
    assert attempts.pop(bad_pair, 0) <= 4
    for name in bad_pair:
        assert sum(count for pair, count in attempts.items() if name in pair) >= 10


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("culprit", ["c0", "g0"])
@pytest.mark.parametrize("names", ["c0 c1 g0 g1", "c0 c1 c2 g0 g1 g2"])
def test_a_bad_worker_is_charged_and_its_partners_are_not(policy, culprit, names):
    rig = Rig(names, policy)
    attempts = traffic(rig, lambda *pair: culprit in pair)
    assert sum(count for pair, count in attempts.items() if culprit in pair) <= 6
    assert all(state(rig, name) == "closed" for name in names.split() if name != culprit)


def test_a_prefill_worker_that_reaches_no_partner_is_passed_over():
    rig = Rig("c0 c1 g0", "round_robin")
    assert traffic(rig, lambda prefill, _: prefill == "c0")["c0", "g0"] == 2


def test_paused_streams_open_a_breaker_only_if_they_go_on_and_nothing_ends_well():
    breakers = Breakers()
    for now in (0, 0, 0, 9):
        breakers.paused(LegInfo("w", None, now), now)
    breakers.succeeded(LegInfo("w", None, 9))
    breakers.paused(LegInfo("w", None, 12), 12)
    assert breakers.state("w", 12) == "closed"
    breakers.paused(LegInfo("w", None, 22), 22)
    assert breakers.state("w", 22) == "open"


def test_a_worker_that_keeps_failing_after_its_first_token_is_blocked_ever_longer():
    breakers, now = Breakers(), 0
    for cool_off in (10, 20, 40):
        breakers.started(LegInfo("w", None, now))
        assert breakers.state("w", now) == "closed"
        breakers.failed(LegInfo("w", None, now), TripReason.STALL, now)
        assert breakers.state("w", now + cool_off - 1) == "open"
        now += cool_off
