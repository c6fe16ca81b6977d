"""`muster monitor` and `muster store` as real processes, and the flags that commands share."""

import json
import logging
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from controlplane.feeds import follow as follow_feed
from controlplane.feeds.cache import CacheChanges, unpack_keys
from controlplane.registry.registration import Registration
from controlplane.store import BuiltinSettings, StoreError, connect
from muster import logs
from muster.cli import main
from tests.controlplane.props import cluster_record, stock_record
from tests.harness import Service, eventually, free_port, http, muster, wait_until


def samples(monitor):
    families = text_string_to_metric_families(monitor.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_frozen_and_killed_workers_are_evicted_through_a_change_of_leader(cluster):
    worker = cluster.add_worker("context", register=False)
    cluster.etcd.put("trtllm/w", stock_record(worker.url))
    quick = ("--probe-interval", 0.1, "--probe-timeout", 0.5, "--lease-ttl", 2)
    first = cluster.add_monitor(*quick)
    wait_until(lambda: first.get("/health").json()["leading"])
    second = cluster.add_monitor(*quick, "--log-format", "json")
    wait_until(lambda: second.get("/events").json()["events"])

    worker.process.freeze()
    wait_until(lambda: not cluster.etcd.get("trtllm/w"))
    first.process.kill()
    worker.process.thaw()
    wait_until(lambda: samples(second)["muster_monitor_workers", "context", "serving"] == 1)
    worker.process.kill()

    wait_until(lambda: samples(second)["muster_monitor_evictions_total",] == 2)
    assert samples(second)["muster_monitor_leader",] == 1
    assert [(e["kind"], e["reason"]) for e in second.get("/events").json()["events"]] == [
        ("joined", ""),
        ("evicted", "its health check gets no answer"),
        ("joined", ""),
        ("evicted", "it refuses connections"),
    ]
    assert second.process.terminate() == 0
    assert cluster.etcd.get("muster/leader") is None
    assert {json.loads(line)["level"] for line in second.process.log.splitlines()} == {
        "info",
        "warning",
    }


async def test_the_leader_serves_the_cache_feed_of_a_worker_without_an_agent(
    cluster, client, follow, background
):
    worker = cluster.add_worker("context", register=False)
    cluster.etcd.put("trtllm/gpu/1", stock_record(worker.url))
    cluster.add_monitor()
    follower = await follow(client(cluster.etcd.url))
    feed_url = await eventually(lambda: follower.workers["gpu/1"].feed_url)
    blocks = set()

    def take(changes):
        blocks.update(key for rank in changes.ranks for key in unpack_keys(rank.stored))

    reader = SimpleNamespace(reset=take, apply=take, lost=blocks.clear)
    background(follow_feed(feed_url, CacheChanges, reader, secret=None))
    body = {"model": "simulated", "prompt": list(range(100)), "max_tokens": 1}
    worker.post("/v1/completions", body).raise_for_status()

    await eventually(lambda: len(blocks) == 100 // 32)


@pytest.fixture
def builtin(spawn):
    port = free_port()
    process = spawn(muster("store", "--port", port), env={"MUSTER_CLUSTER_SECRET": "hush"})
    service = Service(f"http://127.0.0.1:{port}", process)
    service.wait_healthy()
    return service


def result(response):
    assert response.status_code == (200 if response.json()["result"] else 400)
    return response.json()["result"]


def test_the_store_answers_stock_workers_as_their_own_proxy_would(builtin):
    def get(path, **query):
        return result(builtin.get(path, params=query))

    def delete(key):
        return result(http().delete(f"{builtin.url}/delete", params={"key": key}))

    assert get("/get_prefix", key_prefix="/a") == {}
    assert result(builtin.post("/set", {"key": "/a", "value": "1", "ttl": -1, "expire_time": -1}))
    assert not result(builtin.post("/set", {"key": "/a", "value": "2"}))
    assert result(builtin.post("/set", {"key": "/a", "value": "3", "overwrite_if_exists": True}))
    assert get("/get", key="/a") == "3"
    assert get("/get_prefix", key_prefix="/", keys_only=0) == {"/a": "3"}
    assert get("/get_prefix", key_prefix="/", keys_only=1) == {"/a": ""}
    assert [delete("/a"), delete("/a"), get("/expire", key="/a", ttl=1)] == [True, False, False]

    assert result(builtin.post("/set", {"key": "/renewed", "value": "1", "ttl": 2}))
    assert get("/expire", key="/renewed", ttl=600)
    assert result(builtin.post("/set", {"key": "/lapsed", "value": "1", "ttl": 2}))
    wait_until(lambda: get("/get_prefix", key_prefix="/") == {"/renewed": "1"})

    for bad in ({"key": 1}, {"key": "muster/leader"}, {"key": "/a", "ttl": 10**18}):
        assert builtin.post("/set", bad).json()["error"]
    assert builtin.post("/set", {"key": "/a", "value": "x" * 2**21}).status_code == 413
    assert builtin.post("/set", {"key": "/a"}, headers={"origin": "http://a"}).status_code == 403


async def test_agents_and_stock_workers_share_the_store_and_outlast_its_restart(
    builtin, stack, engine, follow, background
):
    store = await stack.enter_async_context(connect(BuiltinSettings(builtin.url, "hush")))
    follower = await follow(store, cluster_name="")
    background(Registration(store, engine.worker("ours")).run())
    key, value = "/trtllm-disagg//workers/stock", cluster_record("127.0.0.1", builtin.port)
    builtin.post("/set", {"key": key, "value": value.decode(), "ttl": 60})
    await follower.sees("ours", "stock")
    assert set(result(builtin.get("/get_prefix", params={"key_prefix": ""}))) == {key}

    assert builtin.process.terminate() == 0
    builtin.process.start()
    builtin.wait_healthy()

    await eventually(lambda: store.get("trtllm/ours"))
    assert "ours" not in dict(follower.departures)
    async with connect(BuiltinSettings(builtin.url)) as stranger:
        with pytest.raises(StoreError, match="secret is missing or wrong"):
            await stranger.get("trtllm/ours")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("store --host 0.0.0.0 --cluster-secret hush", "--allow-remote-workers"),
        ("store --host 0.0.0.0 --allow-remote-workers", "--cluster-secret"),
        ("monitor --host 0.0.0.0", "--cluster-secret"),
        ("monitor --etcd ftp://a", "not an http or https URL"),
        ("monitor --etcd ,", "no etcd member"),
        ("monitor --etcd a --store b:1", "not both"),
        ("monitor --etcd-user root", "go together"),
        (f"monitor --etcd-ca-cert {__file__}", "not a PEM certificate"),
        ("monitor --cluster-secret a\x1bb", "control characters"),
        ("monitor --probe-timeout 0", "--probe-timeout"),
    ],
    ids=lambda parameter: parameter[:22],
)
def test_a_command_that_cannot_work_says_why(monkeypatch, arguments, cause):
    monkeypatch.setattr(logs, "configure", lambda *_: None)
    outcome = CliRunner().invoke(main, arguments)
    assert outcome.exit_code != 0
    assert cause in outcome.output


def test_users_text_cannot_forge_a_log_line():
    text = "é\nINFO forged\x1b[2J\u202e"
    record = logging.makeLogRecord({"msg": "got %s", "args": (text,), "levelname": "INFO"})

    assert logs.TextFormatter().format(record).endswith(r"got é\nINFO forged\x1b[2J\u202e")
    line = logs.JsonFormatter().format(record)
    assert line.isprintable()
    assert json.loads(line)["message"] == f"got {text}"
