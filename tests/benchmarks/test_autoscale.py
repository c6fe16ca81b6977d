"""The baselines of the day's benchmark, which its ratios stand on."""

import numpy as np
import pytest

from benchmarks.autoscale import days, oracle, rules
from benchmarks.autoscale.cluster import PERIOD, Day, Size, replay, size_for
from benchmarks.autoscale.study import Case, Trial

HOUR = np.interp(np.arange(3600), [0, 1500, 1800, 3600], [2, 2, 6, 3])


def test_a_day_reads_the_same_as_a_spreadsheet_saves_it(tmp_path):
    path = tmp_path / "day.csv"
    path.write_bytes(b"\xef\xbb\xbfsecond,requests_per_second\r\n0,2\r\n2,4\r\n\r\n")
    assert list(days.read(path)) == [2, 3, 4, 4]
    path.write_text("second,rate\n0,2\n")
    with pytest.raises(ValueError, match="no column 'requests_per_second'"):
        days.read(path)


def test_a_worker_is_paid_for_while_it_starts_and_serves_only_then():
    day = replay(np.full(1200, 4.0), lambda _: Size(3, 4), 600, size=Size(1, 1))
    assert day.gpu_hours == pytest.approx(7 * 1200 / 3600)
    starting, started = day.refused.reshape(2, -1).sum(axis=1) / 2400
    assert (starting, started) == (pytest.approx(0.65, abs=0.05), pytest.approx(0, abs=0.01))


def test_the_oracle_reaches_the_attainment_for_less_than_any_rule():
    best = oracle.oracle(HOUR, 60, 0.95, seed=0)
    assert best.attainment >= 0.95
    for day in (replay(HOUR, rules.Planner(), 60), oracle.fixed(HOUR, 0.95, seed=0)):
        assert day.attainment >= 0.95
        assert day.gpu_hours > best.gpu_hours


def test_dynamos_rules_add_workers_as_it_documents():
    rates, start = np.full(600, 11.7), Size(1, 1)
    by_marks = replay(rates, rules.Thresholds((0.1, 0), (0.4, 0.1), 4096), 60, size=start)
    assert by_marks.workers[300 // PERIOD] <= 2 + 2 * 5  # One of each role for each start-up.
    by_sla = replay(rates, rules.Sla(False), 60, size=start)
    assert by_sla.workers[175 // PERIOD] == 2
    assert by_sla.workers[180 // PERIOD] == sum(size_for(11.7))


def test_hours_at_equal_attainment_lie_between_two_settings_of_one_rule():
    def day(attainment, hours):
        return Day(np.ones(1), np.array([1 - attainment]), np.ones(1), hours)

    marks = Trial(rules.documented()[0], True, day(0.94, 10))
    trials = [
        Trial(rules.Sla(False), True, day(0.9, 100)),
        Trial(rules.Sla(False, 1), False, day(1, 200)),
    ]
    case = Case("", 0, day(0.95, 1), None, None, [marks, *trials])
    assert case.dynamo_hours(tuned=True) == pytest.approx(150)
    assert case.dynamo_hours(tuned=False) is None
