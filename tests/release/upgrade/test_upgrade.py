"""The last release beside this tree, under load. No request may fail, and none may be wrong."""

import asyncio
import json
import threading
from contextlib import contextmanager

import pytest

from benchmarks import release
from tests.chaos.load import Load
from tests.harness import wait_until
from tests.release.pinned import ROOT
from tests.release.upgrade.mixed import ENGINE_FLAGS, Mixed

USERS = 8
REQUESTS_PER_STEP = 100

# What a process logs when it fails, or cannot read another's record or feed.
COMPLAINTS = ("Traceback", "Skipping", "malformed", "this Muster reads")


@pytest.fixture(scope="module")
def sources():
    return {"old": release.unpacked().resolve(), "new": ROOT}


@pytest.fixture
def mixed(tmp_path):
    with Mixed(tmp_path) as cluster:
        yield cluster
        cluster.assert_each_ran_its_own_source()
    for log in tmp_path.glob("*.log"):
        assert not [word for word in COMPLAINTS if word in log.read_text()], log


@contextmanager
def under_load(cluster: Mixed):
    """Gives a function that waits for further answers. The load ends with the block."""
    load, done = Load([proxy.port for proxy in cluster.proxies], seed=1), threading.Event()
    tally = load.tally
    users = threading.Thread(target=lambda: asyncio.run(load.run(USERS, until=done.is_set)))

    def serve_more():
        goal = tally.total + REQUESTS_PER_STEP
        wait_until(lambda: tally.total >= goal, "requests to be answered", timeout=60)

    users.start()
    try:
        serve_more()
        yield serve_more
        serve_more()
    finally:
        done.set()
        users.join()
        failures = f"{len(tally.failed)} failed, {len(tally.wrong)} wrong, {tally.refused} refused"
        print(f"{tally.total} requests: {failures}")
    assert (tally.failed, tally.wrong, tally.refused) == ([], [], 0)
    cluster.assert_idle()


@pytest.mark.parametrize("engine", ["trtllm", "lightllm"])
@pytest.mark.parametrize(("agents", "proxies"), [("old", "new"), ("new", "old")])
def test_agents_serve_proxies_and_monitors_of_the_other_release(
    mixed, sources, engine, agents, proxies
):
    mixed.start(engine, agents=sources[agents], proxies=sources[proxies])
    with under_load(mixed) as serve_more:
        mixed.wait_until_joined(cache_feeds=engine != "lightllm")
        # A drain passes through the command, the agent, its record and the proxies' load feeds.
        worker = mixed.workers[0]
        mixed.run(sources[proxies], "drain", worker.id)
        states = {row["id"]: row["state"] for row in mixed.status(sources[agents])["workers"]}
        assert states == {each.id: "serving" for each in mixed.workers} | {worker.id: "parked"}
        serve_more()
        mixed.run(sources[proxies], "undrain", worker.id)
        serve_more()
        assert not mixed.etcd.items("muster/evicted/")
        assert all(each.stats()["received"] for each in mixed.workers)
        assert not any(each.stats()["misused"] for each in mixed.workers)

        dying = mixed.workers[-1]
        dying.agent.process.kill()  # First, so that the eviction is left to the monitor.
        dying.process.kill()
        wait_until(lambda: mixed.etcd.get(f"muster/evicted/{dying.id}"))
        assert [row["worker"] for row in mixed.status(sources[agents])["evictions"]] == [dying.id]


@pytest.mark.timeout(400)
def test_a_rolling_upgrade_and_its_rollback(mixed, sources):
    mixed.start("sglang", agents=sources["old"], proxies=sources["old"])
    with under_load(mixed) as serve_more:
        for source in (sources["new"], sources["old"]):
            for proxy in mixed.proxies:  # After the first, the two releases share their load.
                mixed.swap_proxy(proxy, source)
                mixed.wait_until_joined(cache_feeds=True)
                serve_more()
            mixed.swap_monitor(source)
            for worker in mixed.workers:
                mixed.swap_agent(worker, source)
            mixed.wait_until_joined(cache_feeds=True)
            serve_more()
    assert not mixed.etcd.items("muster/evicted/")
    assert not any(worker.stats()["misused"] for worker in mixed.workers)


@pytest.mark.parametrize("engine", ["trtllm", "vllm"])
def test_the_release_takes_workers_of_any_role_for_aggregated_ones(mixed, sources, engine):
    mixed.start(engine, agents=sources["new"], proxies=sources["old"])
    mixed.source = sources["new"]
    added = mixed.add_workers("any", 2, engine=engine, flags=ENGINE_FLAGS, agent=True)
    assert all(json.loads(mixed.etcd.get(worker.key))["any_role"] for worker in added)
    received = [worker.stats()["received"] for worker in added]
    with under_load(mixed) as serve_more:
        mixed.wait_until_joined(cache_feeds=True)
        roles = {row["id"]: row["role"] for row in mixed.status(sources["old"])["workers"]}
        assert [roles[worker.id] for worker in added] == ["aggregated"] * 2
        for worker in mixed.workers[:2]:  # With no prefill worker left, they get everything.
            mixed.run(sources["old"], "drain", worker.id)
        serve_more()
        assert all(w.stats()["received"] > n for w, n in zip(added, received, strict=True))
        mixed.swap_proxy(mixed.proxies[0], sources["new"])
        mixed.wait_until_joined(cache_feeds=True)
    assert not mixed.etcd.items("muster/evicted/")
    assert not any(worker.stats()["misused"] for worker in mixed.workers)
