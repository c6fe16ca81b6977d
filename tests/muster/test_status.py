import json
import re
import signal
import subprocess
from contextlib import ExitStack

import msgspec
import pytest

from controlplane.net.serving import control_client
from controlplane.overview import diagnosis, gather
from controlplane.overview.reports import ReplicaReport
from controlplane.registry.roster import Roster
from controlplane.workers import Role, Worker
from tests.harness import Cluster, Service, free_port, muster, wait_until
from tests.harness.handles import http

SECRET = "open sesame"


def status(etcd_url, *flags, secret=SECRET):
    command = muster("status", "--etcd", etcd_url, "--cluster-secret", secret, *flags)
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def overview(cluster, **options) -> dict:
    return json.loads(status(cluster.etcd.url, "--json", **options).stdout)


@pytest.fixture(scope="module")
def ready(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("status"), secret=SECRET) as cluster:
        cluster.add_worker("context", agent=True)
        cluster.add_worker("generation", agent=True, flags=["--no-kv-events"])
        cluster.add_proxy()
        cluster.add_proxy()
        yield cluster


def test_each_step_towards_a_ready_cluster_is_named(tmp_path):
    with Cluster(tmp_path, secret=SECRET) as cluster:
        empty = status(cluster.etcd.url)
        assert empty.returncode == 1
        assert "No worker is registered" in empty.stdout
        assert "No proxy is registered" in empty.stdout
        assert "No monitor leads" in empty.stdout

        cluster.add_proxy()
        cluster.add_worker("context")
        [reason] = overview(cluster)["unready_reasons"]
        assert "model simulated has no generation worker" in reason

        decode = cluster.add_worker("generation", record={"state": "parked"}, register=False)
        cluster.etcd.put(decode.key, decode.record)
        assert f"Worker {decode.id}: drained" in status(cluster.etcd.url).stdout

        decode.record["state"] = "serving"
        cluster.register(decode)
        done = status(cluster.etcd.url)
        assert (done.returncode, done.stdout.splitlines()[0]) == (0, "The cluster is ready.")
        assert all(member.url in done.stdout for member in (*cluster.workers, *cluster.proxies))


def test_load_is_summed_over_proxies_and_caches_come_from_feeds(ready):
    prefill, decode = ready.workers
    decode.inject(stall_after=1)
    body = {"prompt": list(range(100, 420)), "max_tokens": 8, "stream": True}
    with ExitStack() as streams:
        for proxy in ready.proxies:
            streams.enter_context(http().stream("POST", f"{proxy.url}/v1/completions", json=body))
        seen = overview(ready)
    decode.inject()

    workers = {worker["id"]: worker for worker in seen["workers"]}
    assert [proxy["requests"] for proxy in seen["proxies"]] == [1, 1]
    assert workers[decode.id]["requests"] == 2
    assert 2 * 320 <= workers[decode.id]["active_tokens"] < 3 * 320
    wait_until(lambda: overview(ready)["workers"][0]["cached_tokens"] == 320)
    assert workers[prefill.id]["role"] == "context"


def test_dead_feeds_and_missing_tokenizers_are_warned_of(ready):
    mute = ready.add_worker("aggregated", model="mute", agent=True, flags=["--no-kv-events"])
    record = {"tokenizer": "/no/such/folder", "feed_url": f"http://127.0.0.1:{free_port()}/feed"}
    lost = ready.add_worker("aggregated", model="lost\x1b[2J", record=record)
    ready.proxies[0].complete(list(range(100, 400)), model="mute").raise_for_status()

    def warnings():
        text = status(ready.etcd.url).stdout
        return "has no tokenizer" in text and text

    text = wait_until(warnings)
    assert "Model lost\\x1b[2J has no tokenizer" in text
    assert f"Worker {lost.id}: the cache feed is down" in text
    assert re.search(f"{mute.id}.*: requests were served but the cache feed is silent", text)
    assert "\x1b" not in text


def test_a_wrong_secret_is_named(ready):
    [reason] = overview(ready, secret="wrong")["unready_reasons"]
    assert "cluster secret" in reason


def test_watching_follows_changes_until_it_is_interrupted(ready, spawn):
    flags = ("--etcd", ready.etcd.url, "--cluster-secret", SECRET, "--watch", "--json")
    watcher = spawn(muster("status", *flags))
    watcher.wait_for_log('"ready": true')
    ready.proxies[1].process.freeze()
    watcher.wait_for_log("its admin port does not answer (timed out)")
    ready.proxies[1].process.thaw()

    watcher.signal(signal.SIGINT)
    assert watcher.wait() == 0
    assert all(json.loads(line)["ready"] for line in watcher.log.splitlines())


def test_a_store_that_is_away_is_the_reason_given():
    result = status(f"http://127.0.0.1:{free_port()}")
    assert result.returncode == 1
    assert "The store cannot be read" in result.stdout
    assert "Connection refused" in result.stdout


def test_a_proxy_that_has_never_listed_the_store_says_why_but_not_where(spawn):
    store_port, port = free_port(), free_port()
    process = spawn(muster("proxy", "--etcd", f"localhost:{store_port}", "--port", port))
    proxy = Service(f"http://127.0.0.1:{port}", process)

    reason = process.wait_until(lambda: proxy.get("/health").text)

    assert re.search("store.*etcd.*Connection refused", reason)
    assert not re.search(f"localhost|127|::1|{store_port}", reason)


def test_what_a_proxy_reports_of_its_troubles_is_in_the_warnings():
    roster = Roster()
    roster.workers["w"] = Worker(id="w", url="http://a:1", role=Role.AGGREGATED)
    worker = {"requests": 0, "breaker": "open", "feed": "none", "ranks": []}
    worker["last_fault"] = "could not be reached: connection refused"
    routing = {
        "models": {},
        "workers": {"w": worker},
        "queued": 0,
        "peers": [],
        "avoided_pairs": [],
    }
    state = {"stale_seconds": 1, "unready_reason": None, "requests": 0, "routing": routing}
    state |= {"store_error": "etcd at b:2379: no leader", "troubles": ["it is at its limit"]}

    _, *lines = diagnosis.warnings(roster, {"p": msgspec.convert(state, ReplicaReport)}, {}, None)

    assert lines == [
        "Proxy p: it is at its limit.",
        "Proxy p: the store is out of reach, so membership may be stale "
        "(etcd at b:2379: no leader).",
        "Worker w: avoided, because requests keep failing there "
        "(last time, it could not be reached: connection refused).",
    ]


async def test_an_overview_can_be_gathered_without_checking_writes():
    async with control_client(None) as client:
        assert (await gather(client, Roster())).write_error is None
