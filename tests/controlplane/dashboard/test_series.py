import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controlplane.dashboard.series import SAMPLE_SECONDS, SPAN_SECONDS, WINDOW_SAMPLES, Series
from controlplane.feeds.figures import Figures, Outcomes


def figures(fast=0, slow=0, **totals):
    """`fast` requests took up to 0.1 s to their first token, and `slow` ones up to 1 s."""
    names = (
        "errors",
        "prompt_tokens",
        "predicted_tokens",
        "compared_prompt_tokens",
        "reported_tokens",
    )
    totals = dict.fromkeys(names, 0) | totals
    return Figures(requests=fast + slow, ttft=[(0.1, fast), (1.0, slow)], **totals)


def series_of(*samples):
    """One sample a second. A replica whose figures are None is registered, but silent."""
    series = Series(0)
    for now, sample in enumerate(samples, 1):
        given = {replica: totals for replica, totals in sample.items() if totals}
        series.note(given, sample.keys() - given.keys(), now, now)
    return series


def test_percentiles_are_of_all_replicas_requests_together():
    start = {"a": figures(), "b": figures()}
    point = series_of(start, {"a": figures(fast=90), "b": figures(slow=10)}).points[-1]
    assert point.ttft_p50 == pytest.approx(0.1 * 50 / 90)
    assert point.ttft_p99 == pytest.approx(0.1 + 0.9 * 9 / 10)


def test_each_hit_rate_has_its_own_denominator():
    tokens = {"prompt_tokens": 1000, "predicted_tokens": 800, "compared_prompt_tokens": 100}
    point = series_of({"a": figures()}, {"a": figures(**tokens, reported_tokens=70)}).points[-1]
    assert (point.predicted_hit_rate, point.reported_hit_rate) == (0.8, 0.7)


def test_replicas_that_come_and_go_make_no_spike():
    points = series_of({"a": figures(500)}, {"b": figures(900)}, {}).points
    assert {(point.requests_per_second, point.ttft_p50) for point in points} == {(0, None)}


def test_what_a_silent_replica_served_is_counted_when_it_answers_again():
    series = series_of({"a": figures(10)}, {"a": None}, {"a": figures(40)})
    assert series.points[-1].requests_per_second == 10


def test_a_burst_leaves_the_window_and_old_points_are_dropped():
    idle = [{"a": figures(50)}] * 1000
    assert series_of({"a": figures()}, *idle[:WINDOW_SAMPLES]).points[-1].ttft_p50 is not None
    points = series_of({"a": figures()}, *idle).points
    assert points[-1].ttft_p50 is None
    assert len(points) == SPAN_SECONDS / SAMPLE_SECONDS


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(0, 10**9), st.integers(1, 10**9))
def test_percentiles_are_ordered_and_within_the_buckets(fast, slow):
    point = series_of({"a": figures()}, {"a": figures(fast, slow)}).points[-1]
    assert 0 < point.ttft_p50 <= point.ttft_p99 <= 1


def test_a_replica_that_reports_no_outcomes_leaves_the_others_attainment_as_it_is():
    outcomes = Outcomes({"good": 6, "refused": 2}, met={"ttft": 6}, missed={"ttft": 2})
    start = {"new": figures(), "old": figures()}
    point = series_of(start, {"new": figures(goodput=outcomes), "old": figures(50)}).points[-1]
    assert (point.good_per_second, point.refused_per_second) == (3, 1)
    assert (point.ttft_attainment, point.itl_attainment) == (0.75, None)
