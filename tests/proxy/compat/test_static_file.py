"""`muster proxy -c FILE` with static `urls`, and no other process but the workers."""

import json
import subprocess

import psutil

from devengine import SIMULATED_TOKENIZER
from devengine.simulated import WORDS, expected_text
from tests.harness import Route, free_port, muster, wait_until
from tests.harness.handles import http
from tests.proxy.compat.launch import address, sections, wait_for_addresses


def test_an_unchanged_file_serves_like_upstream(launch, pools, tmp_path):
    prefills, decodes = pools
    proxy = launch.from_file(
        *("--report_addr", tmp_path / "address", "-t", 60, "-r", 60, "-l", "verbose"),
        *("--metrics-log-interval", 0, "--no-telemetry"),
        hostname="localhost",
        backend="pytorch",
        allow_request_chat_template=False,
        **sections(prefills, decodes, tensor_parallel_size=2),
    )
    proxy.wait_healthy()

    answers = [proxy.complete("Hello", model="any name") for _ in range(4)]
    assert {answer.json()["choices"][0]["text"] for answer in answers} == {
        expected_text("Hello", 4)
    }
    used = [Route.of(answer).context for answer in answers]
    assert used[0] == used[2] != used[1] == used[3], "round robin is the file's default"
    assert [card["id"] for card in proxy.get("/v1/models").json()["data"]] == ["simulated"]
    assert proxy.get("/perf_metrics").json() == []
    for path in ("/prometheus/metrics", "/prometheus/metrics/"):
        assert "total_requests_total 4.0" in proxy.get(path).text
    assert (tmp_path / "address").read_text().strip() == address(proxy)

    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "chat_template": None}
    assert proxy.post("/v1/chat/completions", chat).is_success
    for own in ({"chat_template": "Hi"}, {"chat_template_kwargs": {"chat_template": "Hi"}}):
        for route in ("chat/completions", "completions", "embeddings", "responses", "rerank"):
            refused = proxy.post(f"/v1/{route}", chat | own)
            assert (refused.status_code, refused.json()["error"]["param"]) == (400, "chat_template")

    info = proxy.get("/cluster_info").json()
    assert info["is_ready"] is True
    assert info["minimal_instances"] == {"context_servers": 1, "generation_servers": 1}
    for role, number, pool in (("context", 0, prefills), ("generation", 1, decodes)):
        entries = info["current_workers"][f"{role}_servers"]
        found = sorted((entry["host"], entry["port"], entry["role"]) for entry in entries)
        assert found == [("127.0.0.1", worker.port, number) for worker in pool]

    assert proxy.process.terminate() == 0
    for ignored in ("backend", "context_servers.tensor_parallel_size", "--no-telemetry"):
        assert proxy.process.log.count(ignored) == 1


def test_a_url_in_both_roles_takes_either_leg(launch, pools):
    (both, _), (other, _) = pools
    proxy = launch.from_file(**sections([both], [both, other]))
    proxy.wait_healthy()

    answers = [proxy.complete("Hello") for _ in range(4)]
    assert {a.json()["choices"][0]["text"] for a in answers} == {expected_text("Hello", 4)}
    first, second = f"context-{address(both)}", f"generation-{address(other)}"
    pairs = {(route.context, route.generation) for route in map(Route.of, answers)}
    assert pairs == {(first, first), (first, second)}
    lists = proxy.get("/cluster_info").json()["server_lists"]
    assert sorted(lists["generation"]) == sorted([address(both), address(other)])


def test_status_counts_the_workers_under_the_name_that_they_gave(launch, pools):
    proxy = launch.from_file(**sections(*pools))
    proxy.wait_healthy()

    def names():
        command = muster("status", "--store", proxy.admin.url, "--json")
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["names"]

    assert wait_until(names) == [
        {"name": "simulated", "kind": "model", "workers": sum(map(len, pools))}
    ]


def test_a_wildcard_hostname_needs_no_secret_and_keeps_the_admin_port_private(launch, pools):
    keys = sections(*pools)
    proxy = launch.from_file("--advertise-host", "localhost", hostname="0.0.0.0", **keys)
    proxy.wait_healthy()
    sockets = psutil.Process(proxy.process.pid).net_connections()
    listening = {tuple(s.laddr) for s in sockets if s.status == psutil.CONN_LISTEN}
    assert listening == {("0.0.0.0", proxy.port), ("127.0.0.1", proxy.admin.port)}
    assert "the admin port stays on loopback" in proxy.process.log
    assert f"admin on {proxy.admin.url}" in proxy.process.log


def test_the_embedded_monitor_evicts_and_restores(launch, pools, cluster):
    prefills, decodes = pools
    mortal = cluster.add_worker("generation", register=False)
    proxy = launch.from_file(**sections(prefills[:1], [decodes[0], mortal]))
    proxy.wait_healthy()

    mortal.process.kill()
    wait_for_addresses(proxy, prefills[0], decodes[0])
    assert proxy.complete().status_code == 200
    assert "muster_monitor_evictions_total 1.0" in proxy.admin.get("/metrics").text

    mortal.process.start()
    wait_for_addresses(proxy, prefills[0], decodes[0], mortal)


def test_the_embedded_monitor_reads_kv_events(launch, cluster):
    prefill, decode = cluster.add_pair(register=False)
    # Blocks that were merely routed are not counted, so only an event can predict a hit.
    router = {
        "type": "kv_cache_aware",
        "tokenizer_dir": str(SIMULATED_TOKENIZER),
        "track_routed_blocks": False,
    }
    proxy = launch.from_file(**sections([prefill], [decode], router=router))
    proxy.wait_healthy()
    prompt = "".join(f" {word}" for word in WORDS[:100])
    wait_until(lambda: Route.of(proxy.complete(prompt)).predicted_hit == 96)


def test_readiness_awaits_every_listed_worker(launch, pools, cluster):
    prefills, decodes = pools
    late = cluster.add_worker("context", register=False)
    late.process.kill()
    proxy = launch.from_file(**sections([prefills[0], late], decodes[:1]))
    wait_for_addresses(proxy, prefills[0], decodes[0])
    health = proxy.get("/health")
    assert health.status_code == 503
    assert "1 of the 3 listed workers" in health.text

    late.process.start()
    proxy.wait_healthy()
    wait_for_addresses(proxy, prefills[0], late, decodes[0])


def test_at_the_start_timeout_it_serves_if_it_can_and_exits_if_not(launch, pools):
    prefills, decodes = pools
    absent = f"127.0.0.1:{free_port()}"
    keys = sections(prefills[:1], decodes[:1])
    keys["generation_servers"] = {"urls": [address(decodes[0]), absent]}
    launch.from_file("-t", 4, **keys).wait_healthy()

    keys["generation_servers"] = {"urls": [absent]}
    hopeless = launch.start("-c", launch.file(port=0, **keys), "-t", 0.5, port=0).process
    assert hopeless.wait() == 1
    assert f"http://{absent} does not answer" in hopeless.log
    assert "Traceback" not in hopeless.log


def test_hand_offs_are_signed_and_request_timeout_spares_long_streams(launch, cluster):
    flags = ["--internal-request-auth-key", "0123", "--decode-seconds-per-token", 0.1]
    prefill, decode = cluster.add_pair(flags=flags, register=False)
    keys = sections([prefill], [decode])
    proxy = launch.from_file("-r", 2, internal_request_auth_key="0123", **keys)
    proxy.wait_healthy()

    assert proxy.complete(stream=True, max_tokens=30).text.endswith("data: [DONE]\n\n")
    assert decode.stats()["received"] == 1
    assert "x-trtllm-disagg-auth" in decode.stats()["requests"][0]["headers"]


def test_several_processes_share_one_store_that_operators_can_reach(launch, pools):
    prefills, decodes = pools
    port = free_port()
    path = launch.file(port=port, num_workers=2, **sections(prefills, decodes))
    proxy = launch.start("-c", path, "--admin-port", 0, port=port)
    proxy.process.wait_until(lambda: proxy.process.log.count("; admin on ") == 2)
    admins = [
        line.rpartition(" ")[2] for line in proxy.process.log.splitlines() if "admin on" in line
    ]
    assert proxy.process.log.count("This monitor leads") == 1

    # Only one of the two holds the store.
    [store] = [url for url in admins if http().get(f"{url}/get").status_code != 404]
    drain = muster("drain", "--store", store, prefills[0].url)
    subprocess.run(drain, check=True, capture_output=True, timeout=60)
    answers = [proxy.complete() for _ in range(24)]
    assert len({answer.headers["x-muster-replica"] for answer in answers}) == 2
    assert {Route.of(answer).context for answer in answers} == {f"context-{address(prefills[1])}"}
