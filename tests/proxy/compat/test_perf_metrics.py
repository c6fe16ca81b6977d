"""`/perf_metrics`, with workers and replicas whose clocks all differ."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import wait_until
from tests.proxy.compat.launch import address, sections, stock_record, wait_for_addresses

# Far below the skews, and far above what a busy machine adds to the measurement of a clock.
SLACK = 1.0

PEER_SKEW = 50_000
OTHER_MACHINE = ("unshare", "--map-root-user", "--time", f"--monotonic={PEER_SKEW}", "--fork")


def skewed_pair(cluster, *flags):
    prefill = cluster.add_worker("context", flags=["--clock-skew", 7000, *flags], register=False)
    decode = cluster.add_worker("generation", flags=["--clock-skew=-300", *flags], register=False)
    return prefill, decode


def moments(item):
    legs = (
        item[leg]["perf_metrics"]["timing_metrics"]
        for leg in ("ctx_perf_metrics", "gen_perf_metrics")
    )
    of_workers = [value for leg in legs for name, value in leg.items() if name != "kv_cache_size"]
    return [item["disagg_server_arrival_time"], item["disagg_server_first_token_time"], *of_workers]


def assert_between(items, start, end):
    for item in items:
        assert start - SLACK < min(moments(item)) <= max(moments(item)) < end + SLACK
        assert (
            item["ctx_perf_metrics"]["ctx_request_id"] == item["gen_perf_metrics"]["ctx_request_id"]
        )


@pytest.mark.parametrize("release", ["early", "late"])
def test_each_request_is_reported_once_on_the_proxys_clock(launch, cluster, release):
    prefill, decode = skewed_pair(cluster, "--release", release)
    prefill.post("/steady_clock_offset", {"offset": 123_456.0})  # Left by a stock proxy.
    proxy = launch.from_file(perf_metrics_max_requests=3, **sections([prefill], [decode]))
    proxy.wait_healthy()
    assert proxy.get("/perf_metrics").json() == []

    start = time.monotonic()
    for stream in (False, False, True, False):
        proxy.complete(stream=stream).raise_for_status()
    items = proxy.get("/perf_metrics").json()
    assert len(items) == 3
    assert_between(items, start, time.monotonic())
    assert {(i["ctx_server"], i["gen_server"]) for i in items} == {
        (address(prefill), address(decode))
    }
    assert proxy.get("/perf_metrics").json() == []


def test_any_replica_reports_every_replicas_requests(launch, cluster):
    if subprocess.run([*OTHER_MACHINE, "true"], capture_output=True).returncode:
        pytest.skip("time namespaces are not allowed here, so both replicas would share a clock")
    prefill, decode = skewed_pair(cluster, "--decode-seconds-per-token", 0.01)
    for worker in (prefill, decode):
        cluster.etcd.put(*stock_record(worker))
    options = ("--etcd", cluster.etcd.url, "--perf-metrics-max-requests", 100)
    here, there = launch.from_file(*options), launch.from_file(*options, prefix=OTHER_MACHINE)
    for proxy in (here, there):
        wait_for_addresses(proxy, prefill, decode)
        proxy.get("/perf_metrics")

    start = time.monotonic()
    for proxy in (here, there, there):
        proxy.complete().raise_for_status()
    items = here.get("/perf_metrics").json()
    assert len(items) == 3
    assert_between(items, start, time.monotonic())
    assert there.get("/perf_metrics").json() == []

    # One replica drains a context record while the other is still serving its request.
    decode.inject(hold_until_open=2)
    with ThreadPoolExecutor() as threads:
        held = threads.submit(there.complete)
        wait_until(lambda: decode.stats()["open"] == 1)
        assert here.get("/perf_metrics").json() == []
        decode.inject()
        held.result().raise_for_status()
    items = there.get("/perf_metrics").json()
    assert len(items) == 1
    assert_between(items, start + PEER_SKEW, time.monotonic() + PEER_SKEW)
