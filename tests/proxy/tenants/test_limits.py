"""Limits hold for the cluster: their rules by a simulated clock, and then on two replicas."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime

import pytest

from controlplane.feeds.limits import Reservation
from controlplane.tenancy.policy import TenantPolicy
from proxy.budget import MIB, Account, Budget
from proxy.protocol.errors import NoRoom
from proxy.tenants.allowance import Allowance
from tests.harness import wait_until
from tests.proxy.streams import HELLO, ask


@pytest.mark.parametrize("seed", range(5))
def test_no_minute_exceeds_the_limit_and_the_time_to_wait_is_true(seed):
    chance, policy = random.Random(seed), TenantPolicy(tokens_per_minute=5000)
    replicas = {name: Allowance(name) for name in "abc"}
    now, admitted = 1000.0, []
    while now < 1300:
        now += chance.expovariate(3)
        name, tokens = chance.choice("abc"), chance.randint(1, 300)
        allowance = replicas[name]
        if shortage := allowance.shortage(policy, Reservation(now, tokens), now):
            assert 0 < shortage.seconds <= 60
            if chance.random() > 0.05:
                continue
            assert allowance.shortage(
                policy, Reservation(now, tokens), now + shortage.seconds - 1e-3
            )
            now += shortage.seconds + 1e-6
            assert not allowance.shortage(policy, Reservation(now, tokens), now)
        allowance.admit(tokens, now, now)
        allowance.settle(now, -(refund := chance.choice([0, tokens // 2])), now)
        admitted.append((now, tokens - refund))
        for report in (allowance.report(now, whole=False), allowance.report(now, whole=True)):
            for other in replicas.keys() - {name}:
                replicas[other].hear(name, report, now)
        assert sum(count for when, count in admitted if when > now - 59) <= 5000
    assert sum(count for _, count in admitted) > 0.9 * 5 * 5000


def test_of_two_reservations_for_the_last_place_exactly_one_goes_ahead():
    policy, a, b = TenantPolicy(max_concurrent=1), Allowance("a"), Allowance("b")
    assert not a.has_plenty(policy, 0, 2, 0.0)
    for each in (a, b):
        each.reservations.append(Reservation(5.0, 0))
    a.hear("b", b.report(0, whole=False), 0)
    b.hear("a", a.report(0, whole=False), 0)
    assert [bool(each.shortage(policy, Reservation(5.0, 0), 0)) for each in (a, b)] == [False, True]


@contextmanager
def slowed(worker, seconds):
    worker.inject(header_delay=seconds)
    try:
        with ThreadPoolExecutor(12) as pool:
            yield pool
    finally:
        worker.inject()


def test_the_rate_is_shared_and_refusals_carry_each_apis_headers(teams):
    proxies, used = teams.tenant(tokens_per_minute=600), 0
    for proxy in proxies * 50:
        if not (answer := ask(proxy, "Hello there, " * 5, model="vllm")).is_success:
            break
        used += (each := answer.json()["usage"]["total_tokens"])
        assert answer.headers["x-ratelimit-limit-tokens"] == "600"
    assert 600 - each < used <= 600
    assert (answer.status_code, answer.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    assert 45 < int(answer.headers["retry-after"]) <= 60
    assert int(answer.headers["x-ratelimit-remaining-tokens"]) == 600 - used

    chat = {"model": "vllm", "messages": HELLO, "max_tokens": 200}
    answer = proxies[1].post("/v1/messages", chat)
    assert answer.json()["error"]["type"] == "rate_limit_error"
    assert answer.headers["anthropic-ratelimit-tokens-limit"] == "600"
    assert datetime.fromisoformat(answer.headers["anthropic-ratelimit-tokens-reset"])


def test_what_is_refused_costs_nothing_and_what_can_never_fit_is_told_so(teams):
    proxy, _ = teams.tenant(tokens_per_minute=100)
    too_large = ask(proxy, "word " * 500, model="vllm")
    assert (too_large.status_code, too_large.headers["x-should-retry"]) == (413, "false")
    assert "retry-after" not in too_large.headers
    for _ in range(10):
        assert ask(proxy, "Hello there", model="vllm", temperature=-1).status_code == 400
    answer = ask(proxy, "Hi", model="vllm", max_tokens=2)
    assert int(answer.headers["x-ratelimit-remaining-tokens"]) > 90


def test_a_burst_on_both_replicas_gets_exactly_the_places_that_there_are(teams):
    proxies = teams.tenant(max_concurrent=3)
    with slowed(teams.workers["vllm"], 1.0) as pool:
        answers = list(pool.map(lambda proxy: ask(proxy, "Hi", model="vllm"), proxies * 6))
    assert sorted(answer.status_code for answer in answers) == [200] * 3 + [429] * 9
    refused = next(answer for answer in answers if answer.is_error)
    assert (refused.headers["retry-after"], refused.headers["x-ratelimit-limit-requests"]) == (
        "1",
        "3",
    )


def test_one_client_may_go_from_replica_to_replica_on_one_place(teams):
    proxies = teams.tenant(max_concurrent=1)
    assert {ask(proxy, "Hi", model="vllm").status_code for proxy in proxies * 5} == {200}


def test_flex_requests_wait_for_their_turn(teams):
    proxies = teams.tenant(max_concurrent=1, default_tier="flex")
    with slowed(teams.workers["vllm"], 0.1) as pool:
        answers = list(pool.map(lambda proxy: ask(proxy, "Hi", model="vllm"), proxies * 3))
    assert {answer.status_code for answer in answers} == {200}
    assert max(answer.elapsed.total_seconds() for answer in answers) > 0.5


def test_a_flex_request_that_waits_for_tokens_follows_a_new_policy(teams):
    proxy, _ = teams.tenant(tokens_per_minute=20, default_tier="flex")
    assert ask(proxy, "Hi", model="vllm").is_success
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ask, proxy, "Hi", model="vllm")
        wait_until(lambda: proxy.state()["requests"] == 1)
        assert not waiting.done()
        teams.policy["tenants"][teams.latest] = {}
        teams.apply()
        assert waiting.result(timeout=10).is_success


@pytest.mark.parametrize(
    ("resource", "body", "files", "most"),
    [("memory", MIB, 10**6, 10**6), ("open_files", 1, 48, 10**6), ("concurrency", 1, 10**6, 16)],
)
def test_flex_requests_take_half_of_whatever_is_scarce(resource, body, files, most):
    budget = Budget(16 * MIB, most)
    budget.descriptors.for_requests = files
    accounts = [Account(budget) for _ in range(9)]
    for account in accounts:
        account.take_body(body)
        account.admit(0, 1)
    for account in accounts[:8]:
        account.admit_as_flex()
    with pytest.raises(NoRoom) as refusal:
        accounts[8].admit_as_flex()
    assert (refusal.value.status, refusal.value.resource) == (429, resource)
    accounts[0].close()
    accounts[8].admit_as_flex()


def test_a_flood_of_flex_requests_leaves_room_for_a_chat(cluster):
    worker, proxy = cluster.add_worker("aggregated"), cluster.add_proxy("--max-requests", 8)
    with slowed(worker, 2.0) as pool:
        flood = [pool.submit(ask, proxy, "Hi", service_tier="flex") for _ in range(8)]
        wait_until(lambda: sum(each.done() for each in flood) >= 4)
        assert [each.result().status_code for each in flood if each.done()] == [429] * 4
        worker.inject()
        assert ask(proxy, "Hi").is_success
    assert sum(each.result().is_success for each in flood) == 4
