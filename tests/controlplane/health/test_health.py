"""The health machine, and the probes that feed it."""

from math import inf

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controlplane.health.probes import Prober
from controlplane.health.rules import SELF_DOUBT, Health, Observation, ProbeResult, Timing, step
from tests.controlplane.props import Engine

TIMING = Timing()
seeded = settings(derandomize=True, deadline=None)


def play(answers, *, alive=True, busy=False, most_are_silent=False):
    """Probe on the monitor's schedule, and yield the time and the verdict after each answer."""
    health, asked_at = Health(alive), 0.0
    for answer in answers:
        now = asked_at + (TIMING.timeout if answer is ProbeResult.SILENT else 0)
        seen = Observation(answer, asked_at, now - 1 if busy else -inf, most_are_silent)
        health = step(health, seen, now, TIMING)
        yield now, health.alive
        asked_at = max(now, asked_at + TIMING.interval)


def death(answers, **conditions):
    return next((now for now, alive in play(answers, **conditions) if not alive), None)


BAD = st.sampled_from([ProbeResult.SILENT, ProbeResult.UNWELL])


@seeded
@given(st.lists(BAD, min_size=5))
def test_any_run_of_failures_kills_within_fifteen_seconds_of_the_last_good_probe(answers):
    assert TIMING.patience <= death(answers) <= 15 - TIMING.interval


@seeded
@given(st.lists(BAD | st.sampled_from([ProbeResult.WELL, ProbeResult.UNASKED])))
def test_a_worker_whose_requests_progress_dies_only_by_refusing(answers):
    verdicts = [alive for _, alive in play([*answers, ProbeResult.REFUSED], busy=True)]
    assert verdicts == [True] * len(answers) + [False]


@seeded
@given(st.lists(BAD))
def test_lone_failures_never_kill_and_lone_successes_never_revive(failures):
    answers = [answer for failure in failures for answer in (failure, ProbeResult.WELL)]
    assert death(answers) is None
    assert not any(alive for _, alive in play(answers, alive=False))


def test_two_successes_revive():
    assert [alive for _, alive in play([ProbeResult.WELL] * 2, alive=False)] == [False, True]


def test_when_most_are_silent_the_verdict_waits_but_not_for_ever_nor_for_other_failures():
    assert SELF_DOUBT <= death([ProbeResult.SILENT] * 99, most_are_silent=True) < SELF_DOUBT + 5
    assert death([ProbeResult.UNWELL] * 9, most_are_silent=True) == TIMING.patience
    assert death([ProbeResult.REFUSED], most_are_silent=True) == 0


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (Engine.WELL, ProbeResult.WELL),
        (Engine.NOT_FOUND, ProbeResult.WELL),
        (
            b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n",
            ProbeResult.WELL,
        ),
        (Engine.UNWELL, ProbeResult.UNWELL),
        (b"SSH-2.0-OpenSSH\r\n", ProbeResult.UNWELL),
        (None, ProbeResult.SILENT),
    ],
)
async def test_a_probe_reads_the_reply(engine, reply, answer):
    engine.reply = reply
    with Prober(engine.url) as prober:
        assert await prober.ask(10 if reply else 0.05) is answer


async def test_probes_share_a_connection_and_its_loss_is_no_failure(listen):
    engine = await listen(Engine("::1"))
    with Prober(engine.url, "key") as prober:
        assert [await prober.ask(10) for _ in range(3)] == [ProbeResult.WELL] * 3
        assert engine.connections == 1
        engine.hang_up()
        assert await prober.ask(10) is ProbeResult.WELL
    assert b"authorization: Bearer key\r\n" in engine.last_probe


async def test_a_kill_cuts_the_rest_short_and_shows_as_a_refusal(engine):
    with Prober(f"http://localhost:{engine.port}") as prober:
        assert await prober.ask(10) is ProbeResult.WELL
        engine.kill()
        await prober.rest(3600)
        assert await prober.ask(10) is ProbeResult.REFUSED
