"""`muster autoscale` with the operator's commands, real agents, and a plan that the test sets."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from controlplane.registry import records
from controlplane.store import keys
from tests.harness import muster, wait_until
from tests.harness.traffic import Traffic
from tests.muster.autoscale.world import worker

# It notes its arguments, and the test does what they ask. A stop waits for the test to allow it.
SCRIPT = """#!/bin/sh
echo "$@" >>"$0.log"
[ "$1" = start ] || until [ -e "$0.$2" ]; do sleep 0.05; done
"""


class Planner(BaseHTTPRequestHandler):
    def do_GET(self):
        advice = {"current": 0, "desired": self.server.desired, "reason": "The test says so."}
        models = {"simulated": {"aggregated": advice}} if self.server.desired else {}
        self.server.on_request()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"version": 1, "models": models}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def planner(cluster):
    with ThreadingHTTPServer(("127.0.0.1", 0), Planner) as server:
        server.desired, server.on_request = None, lambda: None
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        cluster.etcd.put(keys.LEADER, {"id": "planner", "url": url})
        yield server
        server.shutdown()


class Cloud:
    def __init__(self, cluster, spawn, folder):
        self._cluster, self._spawn, self._script = cluster, spawn, folder / "cloud"
        self._script.write_text(SCRIPT)
        self._script.chmod(0o700)
        self._script.with_suffix(".log").touch()

    def autoscaler(self, *flags):
        commands = [f"--{verb}-command={self._script} {verb} {{instance}}" for verb in VERBS]
        return self._spawn(muster("autoscale", "--etcd", self._cluster.etcd.url, *commands, *flags))

    def orders(self, verb, count=0):
        def listed():
            lines = self._script.with_suffix(".log").read_text().splitlines()
            return [line.split()[1] for line in lines if line.startswith(verb)]

        wait_until(lambda: len(listed()) >= count, f"{count} orders to {verb}")
        return listed()

    def boot(self, worker, name):
        self._cluster.add_agents(worker, flags=("--label", f"instance={name}"))

    def shut_down(self, worker, name):
        assert worker.agent.process.terminate() == 0
        self._script.with_suffix(f".{name}").touch()


VERBS = ("start", "stop")


@pytest.fixture
def cloud(cluster, spawn, tmp_path):
    cloud = Cloud(cluster, spawn, tmp_path)
    yield cloud
    for name in cloud.orders("stop"):  # Or its script would outlive the test, and wait for ever.
        (tmp_path / f"cloud.{name}").touch()


def holder(cluster):
    [record] = wait_until(lambda: cluster.etcd.records(keys.AUTOSCALERS)).values()
    return record


def state_of(cluster, worker):
    return cluster.etcd.records(keys.WORKERS)[worker.id]["state"]


def test_a_standby_goes_on_with_a_start_and_with_a_stop(cluster, planner, cloud):
    flags = ("--model", "simulated", "--min", "aggregated=1")
    first = cloud.autoscaler(*flags)
    own, added = cluster.add_workers("aggregated", 2, register=False)
    cloud.orders("start", 1)  # The pool is in no plan, and has never had a worker.
    second = cloud.autoscaler(*flags)
    second.wait_for_log("Standing by")
    planner.desired = 2
    names = cloud.orders("start", 2)
    first.wait_for_log("Starting 1 worker: The test says so.")
    assert holder(cluster)["starting"] == 2

    assert first.terminate() == 0
    second.wait_for_log("Keeping from 1 to 8 workers")
    third = cloud.autoscaler(*flags)
    instances = dict(zip(names, (own, added), strict=True))
    for name, each in instances.items():
        cloud.boot(each, name)
    wait_until(lambda: len(holder(cluster)["startup_seconds"]) == 2)
    assert holder(cluster)["starting"] == 0

    with Traffic(cluster.add_proxy().url, users=2) as traffic:
        traffic.wait_for_more()
        planner.desired = 1
        [name] = cloud.orders("stop", 1)
        victim = instances.pop(name)
        assert state_of(cluster, victim) == "parked"
        assert second.terminate() == 0
        assert cloud.orders("stop", 2) == [name, name]
        cloud.shut_down(victim, name)
        third.wait_for_log(f"{name} has stopped")
        traffic.wait_for_more()
    assert cloud.orders("start") == names
    assert len(holder(cluster)["startup_seconds"]) == 2

    planner.desired = 2
    cloud.boot(victim, cloud.orders("start", 3)[-1])
    assert state_of(cluster, victim) == "serving"  # The drain at its address is forgotten.


def test_a_dry_run_changes_nothing_and_a_holder_without_its_lock_stops(cluster, planner, cloud):
    record = worker("w", model="/models/simulated", aliases=("simulated",))
    cluster.etcd.put(keys.WORKERS + record.id, json.loads(records.encode_worker(record)))
    planner.desired = 3
    before = cluster.etcd.items()
    rehearsal = cloud.autoscaler("--dry-run", "--model=simulated", "--model=/models/simulated")
    rehearsal.wait_for_log("(dry run) Starting 2 workers: The test says so.")
    assert "The plan knows '/models/simulated' as 'simulated'" in rehearsal.log
    assert cluster.etcd.items() == before

    acting = cloud.autoscaler("--max", 2)
    cloud.orders("start", 1)
    [key] = cluster.etcd.items(keys.AUTOSCALERS)
    cluster.etcd.put(key, holder(cluster) | {"id": "rival"})
    acting.wait_for_log("Standing by, since the autoscaler rival")
    planner.desired = 1
    cluster.etcd.delete_prefix(keys.INSTANCES)  # As in a wipe, after which its own copy counts.
    assert cloud.orders("stop") == []

    cluster.etcd.delete(key)
    acting.wait_for_log("Cancelling the start")
    assert cloud.orders("stop", 1) == cloud.orders("start")


def test_a_standby_does_not_act_on_a_plan_from_before_it_took_over(cluster, planner, cloud):
    lock = f"{keys.AUTOSCALERS}aggregated/simulated"
    cluster.etcd.put(lock, {"id": "rival"})
    planner.desired = 3
    standby = cloud.autoscaler()
    standby.wait_for_log("Standing by")

    def hand_over():
        """The advice falls and the lock changes hands, while an answer of 3 is on its way."""
        planner.desired, planner.on_request = 1, lambda: None
        cluster.etcd.delete(lock)
        wait_until(lambda: holder(cluster)["id"] != "rival")

    planner.on_request = hand_over
    standby.wait_for_log("Starting ")
    assert "Starting 1 worker: The test says so." in standby.log


def test_a_standby_that_takes_over_after_a_wipe_knows_the_instances(cluster, cloud):
    lock = f"{keys.AUTOSCALERS}aggregated/simulated"
    instance = {"name": "old", "phase": "stopping", "since": 0}
    cluster.etcd.put(keys.EPOCH, {"time": 0})
    cluster.etcd.put(lock, {"id": "rival"})
    cluster.etcd.put(f"{keys.INSTANCES}aggregated/simulated/old", instance)
    cloud.autoscaler("--min", 0).wait_for_log("Standing by")
    cluster.etcd.wipe()
    assert cloud.orders("stop", 1) == ["old"]
