"""`muster plan`, before real monitors, a real proxy and the devengine."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from click.testing import CliRunner

from controlplane.planning.planner import Memory
from controlplane.planning.pools import Pool
from controlplane.registry import records
from muster.cli import main
from tests.harness import wait_until
from tests.harness.scrapes import Scrape
from tests.proxy.placement.clients import words


def run_plan(cluster, *flags):
    return CliRunner().invoke(main, ["plan", "--etcd", cluster.etcd.url, *flags])


def advice(cluster, role="context"):
    result = run_plan(cluster, "--json")
    models = {} if result.exit_code else json.loads(result.stdout)["models"]
    return models.get("simulated", {}).get(role, {"desired": 0, "reason": ""})


def test_it_answers_with_whatever_there_is_and_says_what_is_lacking(cluster):
    lone = run_plan(cluster)
    assert (lone.exit_code, "start `muster monitor`" in lone.output) == (1, True)
    cluster.add_worker("aggregated")
    # A memory that makes a step raise an error is dropped, and does not end the monitor.
    broken = Memory(pools={"aggregated": Pool(7, startup=0, patience=0)})
    cluster.etcd.put("muster/plans/simulated", records.encode(broken))
    cluster.add_monitor()
    wait_until(lambda: "no proxy is registered" in advice(cluster, "aggregated")["reason"])
    assert "simulated, aggregated: 1 now, 1 desired\n" in run_plan(cluster).stdout

    cluster.add_proxy()
    cluster.etcd.put("muster/starting/a", records.encode(records.Starting(role="aggregated")))
    wait_until(lambda: "--ttft-target" in advice(cluster, "aggregated")["reason"])
    plan = json.loads(run_plan(cluster, "--json").stdout)
    assert plan["models"]["simulated"]["aggregated"].pop("reason").endswith("1 is starting.")
    pool = {"current": 1, "desired": 1}
    assert plan == {"version": 1, "models": {"simulated": {"aggregated": pool}}}


@pytest.fixture
def overloaded(cluster):
    """A worker that prefills five prompts a second, and a proxy that is sent some twenty."""
    cluster.add_pair(flags=("--prefill-tokens-per-second", 1000))
    proxy, done = cluster.add_proxy("--ttft-target", 1), Event()

    def ask():
        while not done.wait(0.4):
            proxy.complete(words(200), max_tokens=2, stream=True)

    with ThreadPoolExecutor(12) as pool:
        users = [pool.submit(ask) for _ in range(12)]
        yield proxy, done
        done.set()
    for user in users:
        user.result()


def test_refusals_count_and_a_new_leader_goes_on_from_them(cluster, overloaded):
    proxy, done = overloaded
    first = cluster.add_monitor("--lease-ttl", 2)
    wait_until(lambda: advice(cluster)["desired"] >= 3)
    assert "that are refused" in advice(cluster)["reason"]
    second = cluster.add_monitor()
    done.set()
    wait_until(lambda: cluster.etcd.get("muster/plans/simulated"))
    assert second.get("/plan").status_code == 503
    wait_until(lambda: "'desired'" in str(second.get("/dashboard/state").json()["plan"]))

    first.process.kill()
    wait_until(lambda: second.get("/plan").is_success)
    assert advice(cluster)["desired"] >= 3
    scrape = Scrape(second)
    assert scrape.total("muster_monitor_plan_desired_workers", role="context") >= 3
    assert scrape.total("muster_monitor_plan_current_workers", model="simulated") == 2

    def counted():
        traffic = proxy.admin.get("/demand").json()["models"]["simulated"]["traffic"]
        return traffic["requests"], traffic["repeats"]

    requests, _ = counted()
    for tries in "012":
        body = {"model": "simulated", "prompt": "Hello", "max_tokens": 1}
        proxy.post("/v1/completions", body, headers={"x-stainless-retry-count": tries})
    assert counted() == (requests + 1, 2)
