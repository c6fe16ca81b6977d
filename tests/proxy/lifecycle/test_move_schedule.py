"""When the moves off a worker start, in virtual time."""

from itertools import pairwise
from random import Random

import pytest

from proxy.lifecycle.moves.schedule import Schedule

TICK = 0.1


def starts(within, prefills, ranks):
    schedule, left, times, now = Schedule(within, 0.0), sorted(prefills, reverse=True), [], 0.0
    while left:
        due = schedule.due(left, ranks, now)
        times += [now] * due
        left, now = left[due:], now + TICK
    return times


def test_with_a_long_notice_moves_wait_and_then_take_half_of_the_others_time():
    times = starts(120, [0.5] * 40, ranks=2)
    assert times[0] == pytest.approx(70, abs=1)
    assert [later - sooner for sooner, later in pairwise(times)] == (
        pytest.approx([0.5] * 39, abs=2 * TICK)
    )


def test_with_a_short_one_they_start_at_once_and_are_still_spread_out():
    times = starts(10, [0.5] * 40, ranks=1)
    assert times[0] == 0
    assert 6 < times[-1] < 7
    assert max(map(times.count, times)) == 1


def test_every_move_starts_in_time_for_its_prefill_or_else_at_once():
    random = Random(1)
    for _ in range(200):
        within, ranks = random.choice([0, 1, 5, 30]), random.uniform(0.2, 8)
        prefills = sorted(
            (random.expovariate(2) for _ in range(random.randint(1, 30))), reverse=True
        )
        for start, seconds in zip(starts(within, prefills, ranks), prefills, strict=True):
            assert start <= max(0, 0.75 * within - seconds) + 2 * TICK


def test_a_request_is_left_alone_only_with_a_margin():
    schedule = Schedule(30, now=100)
    assert [schedule.ends_in_time(seconds, 110) for seconds in (18, 19.9, 25)] == [
        True,
        False,
        False,
    ]
