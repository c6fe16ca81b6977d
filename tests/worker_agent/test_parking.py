"""A drain outlasts the agent that carried it out, and an agent's own leaving does not."""

import pytest

from tests.harness import Process, muster, wait_until
from tests.worker_agent.observing import records_at, registered


@pytest.fixture
def worker(cluster):
    return cluster.add_worker("generation", agent=True)


@pytest.fixture
def state_on_return(cluster, worker):
    def start(process):
        process.start()
        record = registered(cluster.etcd, worker.url, other_than=worker.id)
        worker.id = record["id"]
        return record["state"]

    return start


def test_a_parked_worker_stays_parked_through_restarts_of_its_agent_until_it_is_undrained(
    cluster, worker, state_on_return
):
    agent, etcd = worker.agent, cluster.etcd
    assert agent.post("/drain?wait=30").json()["state"] == "parked"
    etcd.wipe()
    registered(etcd, worker.url)

    for stop in (Process.kill, Process.terminate):
        stop(agent.process)
        etcd.revoke_leases()
        assert state_on_return(agent.process) == "parked"

    assert agent.post("/undrain?wait=30").is_success
    assert etcd.items("muster/parked/") == {}
    agent.process.terminate()
    assert state_on_return(agent.process) == "serving"


def test_a_worker_that_is_still_draining_comes_back_parked_and_is_undrained_while_it_is_down(
    cluster, worker, state_on_return, spawn
):
    agent, etcd = worker.agent, cluster.etcd
    etcd.put("muster/proxies/mute", {"url": worker.url, "admin_url": worker.url})
    agent.post("/drain")
    wait_until(lambda: registered(etcd, worker.url)["state"] == "draining")
    agent.process.kill()
    etcd.revoke_leases()
    assert state_on_return(agent.process) == "parked"

    worker.process.kill()
    wait_until(lambda: not records_at(etcd, worker.url))
    assert spawn(muster("undrain", worker.url, "--etcd", etcd.url)).wait() == 0

    assert state_on_return(worker.process) == "serving"
    assert etcd.items("muster/parked/") == {}
