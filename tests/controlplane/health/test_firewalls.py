"""Real processes, of which one is cut off from workers that the others can use."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import Cluster, muster, wait_until
from tests.harness.firewall import Firewall
from tests.harness.scrapes import Scrape

QUICK = ("--probe-interval", 0.2, "--probe-timeout", 0.5)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("firewalls"), secret="hush") as cluster:
        cluster.add_worker("aggregated", agent=True)
        cluster.add_worker("aggregated", record={"source": "static"})
        cluster.add_proxy()
        cluster.monitor = cluster.add_monitor(*QUICK)
        cluster.firewall = Firewall(cluster.monitor)
        yield cluster


@pytest.fixture
def firewall(cluster):
    """The monitor's. The monitor leads before each test, and must do so again after it."""

    def is_well():
        health = cluster.monitor.get("/health").json()
        return health["leading"] and not health["trouble"]

    wait_until(is_well)
    yield cluster.firewall
    cluster.firewall.open()
    wait_until(lambda: is_well() and not cluster.etcd.items("muster/monitors/"))


def gauge(service, name):
    return Scrape(service).total(f"muster_monitor_{name}")


def warnings(cluster) -> str:
    command = muster("status", "--json", "--etcd", cluster.etcd.url, "--cluster-secret", "hush")
    return " ".join(json.loads(subprocess.check_output(command))["warnings"])


def wait_until_it_steps_down(cluster):
    wait_until(lambda: gauge(cluster.monitor, "isolated") and not gauge(cluster.monitor, "leader"))


def assert_nobody_was_evicted(cluster):
    assert cluster.etcd.items("muster/evicted/") == {}
    assert cluster.proxies[0].worker_ids() == {worker.id for worker in cluster.workers}


@pytest.mark.parametrize(
    ("block", "cause"),
    [(Firewall.reject, "it refuses connections"), (Firewall.drop, "cannot be reached: timed out")],
    ids=["reject", "drop"],
)
def test_a_monitor_that_reaches_no_worker_evicts_none_steps_down_and_says_so(
    cluster, firewall, block, cause
):
    monitor, (proxy,) = cluster.monitor, cluster.proxies
    for worker in cluster.workers:
        worker.inject(hold_until_open=99)
    with ThreadPoolExecutor() as pool:
        unstreamed = pool.submit(proxy.complete)
        block(firewall, *cluster.workers)

        wait_until_it_steps_down(cluster)
        wait_until(lambda: cause in monitor.get("/health").json()["trouble"])
        assert "reaches no worker, and steps down" in monitor.process.log
        wait_until(lambda: f"Monitor {monitor.url}: it reaches no worker" in warnings(cluster))
        for worker in cluster.workers:
            worker.inject()
        assert unstreamed.result().is_success
    assert_nobody_was_evicted(cluster)


def test_a_monitor_that_reaches_some_workers_leads_on_and_names_the_others(cluster, firewall):
    hidden = cluster.workers[1]
    firewall.reject(hidden)

    wait_until(lambda: f"Check the network from there to {hidden.id}." in warnings(cluster))
    assert [gauge(cluster.monitor, n) for n in ("leader", "unreachable_workers")] == [1, 1]
    assert_nobody_was_evicted(cluster)


def test_a_monitor_that_reaches_only_the_store_hands_over_to_another(cluster, firewall):
    standby = cluster.add_monitor(*QUICK)
    firewall.reject(*cluster.workers, cluster.proxies[0].admin)

    wait_until(lambda: standby.get("/health").json()["leading"])
    wait_until_it_steps_down(cluster)
    assert_nobody_was_evicted(cluster)
    firewall.open()
    wait_until(lambda: not gauge(cluster.monitor, "isolated"))
    standby.process.terminate()


def test_an_agent_that_is_cut_off_from_its_engine_leaves_it_to_the_proxies(cluster):
    worker = cluster.workers[0]
    firewall = Firewall(worker.agent)
    worker.id = worker.agent.get("/health").json()["worker"]
    cluster.proxies[0].wait_for(worker)

    firewall.reject(worker)

    worker.agent.process.wait_for_log("Proxies reach the engine, although from here it refuses")
    assert_nobody_was_evicted(cluster)
    firewall.open()


def test_a_lone_monitor_that_has_stepped_down_still_evicts_and_restores(cluster, firewall):
    static, (proxy,) = cluster.workers[1], cluster.proxies
    firewall.reject(*cluster.workers)
    wait_until_it_steps_down(cluster)

    static.process.kill()
    proxy.wait_without(static)
    assert cluster.etcd.records("muster/evicted/").keys() == {static.id}
    static.process.start()
    proxy.wait_for(static)


def test_a_monitor_inside_a_proxy_asks_the_other_proxies_about_the_only_worker(tmp_path):
    with Cluster(tmp_path) as cluster:
        worker = cluster.add_worker("aggregated")
        cluster.add_proxy()
        embedding = cluster.add_proxy("--monitor", "--shutdown-delay", 0, *QUICK)

        Firewall(embedding).reject(worker)

        wait_until(lambda: gauge(embedding.admin, "isolated"))
        assert_nobody_was_evicted(cluster)
