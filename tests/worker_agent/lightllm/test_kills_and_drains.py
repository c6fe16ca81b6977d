"""No request is lost, and every text is right, while LightLLM workers die and leave."""

import itertools
import operator
import signal

import pytest

from tests.harness import Cluster, muster, wait_until
from tests.harness.traffic import Traffic

ROLES = ("context", "generation")


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("pools")) as cluster:
        options = {"engine": "lightllm", "flags": ["--decode-seconds-per-token", 0.02]}
        cluster.add_pair(**options)
        cluster.add_pair(**options)
        cluster.add_proxy("--router", "round_robin")
        yield cluster


@pytest.fixture(params=ROLES)
def role(request):
    return request.param


@pytest.fixture
def worker(pools, role):
    return next(each for each in pools.workers if each.record["server_role"] == role.upper())


@pytest.fixture
def traffic(pools):
    with Traffic(pools.proxies[0].url, users=4, tokens=10) as traffic:
        yield traffic
    pools.assert_idle()


def is_used(worker, role):
    return lambda served: any(getattr(each.route, role) == worker.id for each in served)


def stall_a_request_on(worker, role):
    """A context worker's is in mid hand-off, and a generation worker's in mid stream."""
    worker.inject(stall_after=0 if role == "context" else 5)
    before = worker.stats()["received"]
    wait_until(lambda: worker.stats()["received"] > before)
    counts = itertools.pairwise(iter(lambda: worker.stats()["tokens_generated"], None))
    wait_until(lambda: operator.eq(*next(counts)), "the worker to fall silent")


def await_return(pools, worker):
    old, proxy = worker.id, pools.proxies[0]

    def new_id():
        status = worker.agent.get("/health").json()
        return status.get("worker", old) != old and status["worker"]

    worker.id = wait_until(new_id)
    proxy.wait_for(worker)


@pytest.mark.parametrize("victim", ["engine", "agent"])
def test_a_kill_loses_nothing_and_the_worker_returns(pools, traffic, worker, role, victim):
    process = worker.process if victim == "engine" else worker.agent.process
    stall_a_request_on(worker, role)
    process.kill()
    traffic.wait_for_more()
    if victim == "agent":
        worker.inject()
    process.start()
    await_return(pools, worker)
    traffic.wait_for(is_used(worker, role), "the worker to be used again")


def test_a_drain_waits_for_open_requests_and_parks_the_worker(pools, traffic, worker, role, spawn):
    etcd = ("--etcd", pools.etcd.url)
    stall_a_request_on(worker, role)
    drain = spawn(muster("drain", *etcd, worker.id))
    pools.proxies[0].wait_without(worker)
    assert drain.running
    worker.inject()
    assert drain.wait() == 0

    parked = worker.stats()
    assert parked["open"] == 0
    traffic.wait_for_more()
    assert worker.stats()["received"] == parked["received"]

    assert spawn(muster("undrain", *etcd, worker.id)).wait() == 0
    traffic.wait_for(is_used(worker, role), "the worker to be used again")


def test_sigterm_lets_open_requests_finish_before_the_bridge_leaves(pools, traffic, worker, role):
    stall_a_request_on(worker, role)
    aborted = worker.stats()["aborted"]
    worker.agent.process.signal(signal.SIGTERM)
    pools.proxies[0].wait_without(worker)
    worker.inject()
    assert worker.agent.process.wait() == 0
    assert worker.stats()["aborted"] == aborted
    assert not pools.etcd.get(worker.key)
    worker.agent.process.start()
    await_return(pools, worker)
