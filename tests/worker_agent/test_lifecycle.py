import json
import sys

import pytest
from click.testing import CliRunner

from muster.cli import main
from tests.harness import Cluster, free_port, muster, wait_until
from tests.worker_agent.observing import evict, eviction_reason, metric, records_at, registered


def test_an_agent_registers_what_it_detects_under_a_lease(tmp_path, spawn):
    with Cluster(tmp_path, host="::1") as cluster:
        flags = ["--dp-size", 2, "--api-key", "sk-private", "--max-model-len", 4096]
        flags += ["--release", "0.5.4"]
        worker = cluster.add_worker("context", engine="sglang", flags=flags, register=False)
        agent = spawn(
            muster("agent", "--etcd", cluster.etcd.url, "--host", "::1", "--url", worker.url),
            env={"MUSTER_WORKER_API_KEY": "sk-private", "MUSTER_LABEL": "gpu=h100 zone=a"},
        )
        record = registered(cluster.etcd, worker.url)
        expected = {
            "engine": "sglang",
            "server_role": "CONTEXT",
            "model": "simulated",
            "bootstrap_port": worker.record["bootstrap_port"],
            "dp_ranks": 2,
            "max_model_len": 4096,
            "labels": {"gpu": "h100", "zone": "a"},
        }
        assert {name: record[name] for name in expected} == expected
        assert "sk-private" not in json.dumps(record) + agent.log

        agent.freeze()  # Or it would write the record again at once.
        cluster.etcd.revoke_leases()
        assert not records_at(cluster.etcd, worker.url)
        agent.thaw()
        assert registered(cluster.etcd, worker.url) == record


def test_a_bare_server_joins_as_aggregated_and_flags_override(etcd, spawn, tmp_path):
    port = free_port()
    agent = spawn(
        muster(
            *("agent", "--etcd", etcd.url, "--url", f"127.0.0.1:{port}", "--model", "mine"),
            *("--advertise-url", "localhost:9", "--tokenizer", "org/tok", "--cache-tokens", 7),
        )
    )
    agent.wait_for_log("Waiting for the engine")
    assert not etcd.items("trtllm/")
    spawn([sys.executable, "-m", "http.server", "-b", "127.0.0.1", port], cwd=tmp_path)
    record = registered(etcd, "http://localhost:9")
    names = "engine", "server_role", "model", "tokenizer", "cache_tokens", "feed_url"
    assert [record[name] for name in names] == ["openai", "AGGREGATED", "mine", "org/tok", 7, None]


def test_an_agent_that_cannot_know_the_role_says_so_and_exits(cluster, spawn):
    worker = cluster.add_worker("context", engine="vllm", register=False)
    agent = spawn(muster("agent", "--etcd", cluster.etcd.url, "--url", worker.url))
    assert agent.wait() == 1
    assert "pass --role" in agent.log
    assert "Traceback" not in agent.log


def test_every_return_is_a_new_incarnation(cluster):
    worker, etcd = cluster.add_worker("aggregated", agent=True), cluster.etcd
    worker.agent.wait_healthy()

    worker.process.kill()
    assert eviction_reason(etcd, worker.id) == "it refuses connections"
    assert not records_at(etcd, worker.url)
    wait_until(lambda: worker.agent.get("/health").status_code == 503)
    assert metric(worker.agent, "registered") == 0
    worker.process.start()
    second = registered(etcd, worker.url, other_than=worker.id)["id"]

    evict(etcd, second, "a monitor said so")
    third = registered(etcd, worker.url, other_than=second)["id"]
    assert "a monitor said so" in worker.agent.process.log

    worker.post("/v1/completions", {"prompt": list(range(100)), "max_tokens": 1})
    blocks = wait_until(lambda: metric(worker.agent, "cached_blocks"))
    worker.inject(health=503)
    assert eviction_reason(etcd, third) == "its health check fails"
    worker.inject()
    registered(etcd, worker.url, other_than=third)
    wait_until(lambda: metric(worker.agent, "registered") == 1)
    assert metric(worker.agent, "incarnations_total") == 4
    assert metric(worker.agent, "cached_blocks") == blocks


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--role", "both"], "is not context"),
        (["--label", "gpu"], "NAME=VALUE"),
        (["--advertise-url", "ftp://host"], "not an http"),
        (["--kv-events-endpoint", "5557"], "tcp://HOST:PORT"),
        (["--kv-replay-endpoint", "tcp://*:5600"], "needs --kv-events-endpoint"),
    ],
)
def test_a_bad_flag_is_named(flags, complaint, monkeypatch):
    monkeypatch.setattr("muster.logs.configure", lambda *_: None)
    result = CliRunner().invoke(main, ["agent", "--url", "127.0.0.1:9", *flags])
    assert result.exit_code == 2
    assert complaint in result.output
