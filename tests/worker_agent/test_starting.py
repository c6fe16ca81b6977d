"""What the planner is told of a worker whose engine is still starting."""

import json
import signal

from tests.harness import muster, wait_until
from tests.worker_agent.observing import eviction_reason, registered


def starting(etcd):
    return [json.loads(value) for value in etcd.items("muster/starting/").values()]


def test_a_worker_is_starting_only_until_its_engine_is_first_ready(cluster, spawn):
    worker, etcd = cluster.add_worker("generation", register=False), cluster.etcd
    worker.inject(health=503)
    flags = ("--url", worker.url, "--etcd", etcd.url)
    leaver = spawn(muster("agent", *flags))
    assert wait_until(lambda: starting(etcd)) == [{"schema": 1, "model": "", "role": ""}]
    leaver.signal(signal.SIGTERM)
    assert (leaver.wait(), starting(etcd)) == (0, [])

    spawn(muster("agent", *flags, "--role", "decode", "--model", "m"))
    expected = [{"schema": 1, "model": "m", "role": "generation"}]
    assert wait_until(lambda: starting(etcd)) == expected
    etcd.revoke_leases()
    assert wait_until(lambda: starting(etcd)) == expected
    worker.inject()
    first = registered(etcd, worker.url)
    wait_until(lambda: not starting(etcd))
    assert first["startup_seconds"] > 0

    worker.process.kill()
    eviction_reason(etcd, first["id"])
    assert not starting(etcd)
    worker.process.start()
    again = registered(etcd, worker.url, other_than=first["id"])
    assert again["startup_seconds"] == first["startup_seconds"]


def test_an_agent_beside_a_running_engine_has_timed_no_start(cluster):
    worker = cluster.add_worker("generation", agent=True)
    assert registered(cluster.etcd, worker.url).get("startup_seconds") is None


def test_a_store_that_is_away_holds_up_neither_the_start_nor_the_exit(cluster, spawn):
    worker = cluster.add_worker("generation", register=False)
    worker.inject(health=503)
    flags = ("--url", worker.url, "--etcd", cluster.etcd.url, "--role", "decode")
    leaver, stayer = spawn(muster("agent", *flags)), spawn(muster("agent", *flags))
    wait_until(lambda: len(starting(cluster.etcd)) == 2)
    cluster.etcd.stop()
    leaver.signal(signal.SIGTERM)
    assert leaver.wait() == 0
    worker.inject()
    wait_until(lambda: "Registering" in stayer.log)
