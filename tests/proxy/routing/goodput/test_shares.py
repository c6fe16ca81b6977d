"""Tenants and tiers, in virtual time."""

from dataclasses import replace

import pytest

from benchmarks.goodput.workloads import Request
from proxy.routing.requests import Share, Tier
from proxy.routing.settings import Targets
from tests.proxy.routing.goodput.traffic import (
    ANY,
    HARDWARE,
    SPLIT,
    WORKER_RATE,
    arrivals,
    between,
    refused,
    run,
    simulation,
)

FULL = 4 * WORKER_RATE
BATCH = Share("batch", tier=Tier.FLEX)
WITHOUT_TARGETS = {"targets": Targets(), "first_token_timeout": 4}


def charged(outcome, tenant) -> int:
    return sum(
        each.request.tokens + 2 * each.request.output for each in outcome.of(tenant).admitted
    )


@pytest.mark.parametrize("options", [{}, WITHOUT_TARGETS], ids=["targets", "none"])
def test_weights_hold_for_tenants_that_each_use_their_own_replica(options):
    heavy = arrivals(1.2 * FULL, 25, share=Share("heavy", 3))
    light = arrivals(0.6 * FULL, 25, tokens=200, seed=1, share=Share("light", 1))
    sim = simulation(heavy + light, SPLIT, replicas=2, **options)
    sim.replica_for = lambda request: sim.replicas[request.share.tenant == "heavy"]
    outcome = between(sim.run(), 5, 22)
    assert charged(outcome, "heavy") / charged(outcome, "light") == pytest.approx(3, rel=0.12)


def test_a_flood_gets_only_what_a_modest_tenant_leaves():
    modest = arrivals(FULL / 4, 15, share=Share("modest"))
    outcome = run(modest + arrivals(3 * FULL, 15, seed=1, share=Share("flood")), ANY, replicas=2)
    assert between(outcome, 4).of("modest").attainment > 0.95
    assert outcome.of("flood").goodput > FULL / 2


def test_an_idle_tenant_saves_nothing_up():
    steady = arrivals(2 * FULL, 30, share=Share("steady"))
    late = arrivals(2 * FULL, 15, start=15, seed=1, share=Share("late"))
    outcome = between(run([*steady, *late, Request(0, 100, 20, share=Share("late"))], SPLIT), 20)
    assert charged(outcome, "steady") / charged(outcome, "late") == pytest.approx(1, rel=0.15)


def test_priority_goes_first():
    urgent = arrivals(0.6 * FULL, 12, share=Share("urgent", 0.01, Tier.PRIORITY))
    outcome = run(urgent + arrivals(2 * FULL, 12, seed=1, share=Share("other")), SPLIT)
    assert refused(outcome.of("urgent")) < 0.03


@pytest.mark.parametrize("options", [{}, WITHOUT_TARGETS], ids=["targets", "none"])
def test_batch_work_waits_and_leaves_chats_their_targets(options):
    documents = [Request(5, 600, 20, share=BATCH)] * 30
    outcome = run(arrivals(0.4 * FULL, 30, share=Share("chat")) + documents, SPLIT, **options)
    assert outcome.of("chat").attainment > 0.95
    assert all(each.itl < float("inf") for each in outcome.of("batch").results)
    assert max(each.ttft for each in outcome.of("batch").results) > 10


def test_without_targets_batch_work_leaves_room_in_the_kv_pool():
    requests = [Request(0, 50, 120, share=BATCH)] * 60 + arrivals(
        1, 20, start=5, share=Share("chat")
    )
    outcome = run(requests, SPLIT, hardware=replace(HARDWARE, kv_tokens=3000), targets=Targets())
    assert max(each.ttft for each in outcome.of("chat").results) < 2


def test_batch_work_gives_way_when_chats_return():
    essays = [Request(0, 50, 600, share=BATCH)] * 40
    sim = simulation(essays + arrivals(0.6 * FULL, 12, start=8, share=Share("chat")), SPLIT)
    outcome = sim.run()
    assert sim.preemptions > 0
    assert between(outcome, 11).of("chat").attainment > 0.9
    assert all(each.itl < float("inf") for each in outcome.of("batch").results)
