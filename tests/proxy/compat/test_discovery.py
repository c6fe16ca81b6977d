"""TensorRT-LLM's two schemes by which workers register themselves."""

import hashlib
import hmac
import json

import pytest

from tests.harness import free_port, wait_until
from tests.proxy.compat.launch import cluster_record, sections, stock_record, wait_for_addresses


def metadata_file(launch, etcd, **keys):
    port = int(etcd.url.rpartition(":")[2])
    return launch.file(server_type="etcd", hostname="127.0.0.1", port=port, **keys)


def test_the_metadata_server_replaces_the_urls_and_monitors_take_turns(launch, pools, cluster):
    prefills, decodes = pools
    etcd, mortal = cluster.etcd, cluster.add_worker("generation", register=False)
    for worker in (prefills[0], decodes[0], mortal):
        etcd.put(*stock_record(worker))
    metadata = metadata_file(launch, etcd, refresh_interval=10.0, health_check_timeout=5.0)
    keys = sections(prefills[1:], decodes[1:])
    first = launch.from_file("-m", metadata, **keys)
    first.process.wait_for_log("This monitor leads")
    second = launch.from_file("-m", metadata, **keys)
    wait_for_addresses(second, prefills[0], decodes[0], mortal)
    assert second.complete().status_code == 200
    assert "This monitor leads" not in second.process.log

    assert first.process.terminate() == 0
    mortal.process.kill()
    wait_for_addresses(second, prefills[0], decodes[0])
    assert stock_record(mortal)[0] not in etcd.items("trtllm/")


def test_with_a_record_key_only_signed_workers_are_used(launch, pools, etcd):
    (honest, intruder), (decode, _) = pools

    def register(worker, secret):
        key, value = stock_record(worker)
        text = json.dumps({"key": key, "value": value}, sort_keys=True, separators=(",", ":"))
        signature = hmac.new(secret, text.encode(), hashlib.sha256).hexdigest()
        etcd.put(key, value | {"signature": f"sha256={signature}"})

    register(intruder, b"a guess")
    register(honest, b"the key")
    register(decode, b"the key")
    proxy = launch.from_file("-m", metadata_file(launch, etcd, record_auth_key="the key"))
    wait_for_addresses(proxy, honest, decode)

    key, _ = stock_record(honest)
    etcd.put(key, json.loads(etcd.items(key)[key]) | {"url": intruder.url})
    wait_for_addresses(proxy, decode)


def test_a_cluster_on_etcd_is_ready_at_its_minimal_instances(launch, pools, etcd):
    prefills, decodes = pools
    minimal = {"context_servers": 2, "generation_servers": 1}
    section = {
        "cluster_uri": etcd.url.replace("http", "etcd"),
        "cluster_name": "blue",
        "minimal_instances": minimal,
    }
    proxy = launch.from_file(disagg_cluster=section)
    etcd.put(*cluster_record(decodes[1], "green"), ttl=60)
    for worker in (prefills[0], decodes[0]):
        etcd.put(*cluster_record(worker, "blue"), ttl=60)
    wait_for_addresses(proxy, prefills[0], decodes[0])
    info = proxy.get("/cluster_info").json()
    assert (info["is_ready"], info["minimal_instances"]) == (False, minimal)
    assert proxy.complete().status_code == 503

    etcd.put(*cluster_record(prefills[1], "blue"), ttl=60)
    proxy.wait_healthy()
    assert proxy.complete().status_code == 200
    wait_until(lambda: [m["id"] for m in proxy.get("/v1/models").json()["data"]] == ["simulated"])


@pytest.mark.parametrize("processes", [1, 2])
def test_workers_register_on_the_proxys_own_port_without_its_api_key(launch, pools, processes):
    (prefill, _), (decode, _) = pools
    port = free_port()
    proxy = launch.from_file(
        *("--api-key", "for clients", "--admin-port", 0),
        port=port,
        num_workers=processes,
        disagg_cluster={"cluster_uri": f"http://localhost:{port}"},
    )
    proxy.process.wait_until(lambda: proxy.process.log.count("; admin on ") == processes)
    for worker in (prefill, decode):
        key, value = cluster_record(worker)
        assert proxy.post("/set", {"key": key, "value": value, "ttl": 60}).json() == {
            "result": True
        }
    heartbeats = [proxy.get("/expire", params={"key": key, "ttl": 60}) for _ in range(16)]
    assert {beat.status_code for beat in heartbeats} == {200}
    assert len({beat.headers["x-muster-replica"] for beat in heartbeats}) == processes
    from_page = [proxy.get("/get", headers={"origin": "http://a.example"}) for _ in range(8)]
    assert {reply.status_code for reply in from_page} == {403}
    assert proxy.complete().status_code == 401

    proxy.headers["authorization"] = "Bearer for clients"
    wait_until(lambda: proxy.complete().status_code == 200)


def test_storage_beyond_loopback_needs_consent(launch):
    port = free_port()
    section = {"cluster_uri": f"http://localhost:{port}"}
    path = launch.file(hostname="0.0.0.0", port=port, disagg_cluster=section)
    process = launch.start("-c", path, port=port).process
    assert process.wait() == 1
    assert "--allow-remote-workers" in process.log
