"""Workers, proxies and etcd come and go, and requests go on being served."""

import signal
from collections import Counter

import httpx
import pytest

from devengine.simulated import expected_text
from tests.harness import Cluster, Route, Service, free_port, is_listening, muster, wait_until
from tests.proxy.streams import (
    ask,
    await_first_token,
    finish_stream,
    open_request,
    request_for,
    stream,
    text_of,
)

EXPECTED = expected_text("Hello", 12)
FAST_PROBES = ("--probe-interval", 0.2, "--probe-timeout", 1)


def generations(proxy, requests=4):
    return {Route.of(ask(proxy, "Hello").raise_for_status()).generation for _ in range(requests)}


def test_workers_join_leave_and_die_and_a_role_empties_and_refills(cluster):
    proxy = cluster.add_proxy("--router", "round_robin")
    cluster.add_monitor(*FAST_PROBES)
    assert proxy.get("/health").status_code == 503

    _, first = cluster.add_pair(agent=True)
    second = cluster.add_worker("generation", agent=True)
    assert generations(proxy) == {first.id, second.id}

    assert first.agent.process.terminate() == 0
    assert generations(proxy) == {second.id}

    second.agent.process.kill()
    second.process.kill()
    proxy.wait_without(second)
    for response in (proxy.get("/health"), ask(proxy, "Hello")):
        assert response.status_code == 503
        assert "generation" in response.json()["error"]["message"]

    third = cluster.add_worker("generation", agent=True)
    assert generations(proxy) == {third.id}


def test_stock_keys_are_served_and_malformed_ones_skipped(cluster):
    proxy = cluster.add_proxy()
    cluster.etcd.put("trtllm/broken", "{not json")
    for worker in cluster.add_pair(register=False):
        stock = {name: worker.record[name] for name in ("model", "server_role", "url")}
        cluster.etcd.put(worker.key, stock | {"version": "1.2.0"})
    proxy.wait_for(*cluster.workers)
    assert stream(proxy, "Hello").text() == EXPECTED
    assert "trtllm/broken" in proxy.process.log


def test_requests_are_served_through_every_failure_of_etcd(cluster):
    workers = cluster.add_pair(agent=True)
    proxy, etcd = cluster.add_proxy(), cluster.etcd

    def served_until(condition):
        def check():
            if (response := ask(proxy, "Hello")).status_code != 200:
                pytest.fail(response.text)
            return condition()

        wait_until(check)

    def recovered():
        return len(etcd.items("trtllm/")) == 2 and proxy.state()["stale_seconds"] == 0

    for fail, mend in ((etcd.stop, etcd.start), (etcd.freeze, etcd.thaw)):
        fail()
        served_until(lambda: proxy.state()["stale_seconds"] > 1)
        mend()
        served_until(recovered)
    for blow in (etcd.compact, etcd.revoke_leases, etcd.wipe):
        blow()
        served_until(recovered)
    assert proxy.worker_ids() == {worker.id for worker in workers}
    cluster.add_worker("generation")


def test_hanging_health_checks_cut_no_stream_while_tokens_flow(cluster):
    workers = cluster.add_pair(flags=("--decode-seconds-per-token", 0.02))
    proxy = cluster.add_proxy("--max-retries", 0, "--no-resume-streams")
    cluster.add_monitor(*FAST_PROBES)
    for worker in workers:
        worker.inject(health="hang")
    assert stream(proxy, "Hello", max_tokens=250).text() == expected_text("Hello", 250)
    assert not cluster.etcd.items("muster/evicted/")


@pytest.mark.parametrize("engine", ["trtllm", "sglang"])
def test_stopping_workers_finish_their_stream_and_their_pending_transfer(cluster, engine):
    prefill, decode = cluster.add_pair(engine, agent=True)
    proxy = cluster.add_proxy("--no-resume-streams", "--max-retries", 0)
    decode.inject(stall_after=2, times=1)
    streaming = open_request(proxy, "Hello", stream=True)
    await_first_token(streaming)
    decode.inject(hold_until_open=99)
    pending = open_request(proxy, "Hello", stream=True)
    wait_until(lambda: decode.stats()["received"] == 2)
    newcomers = cluster.add_pair(engine)

    for worker in (prefill, decode):
        worker.agent.process.signal(signal.SIGTERM)
    proxy.wait_without(prefill, decode)
    assert generations(proxy) == {newcomers[1].id}
    assert prefill.agent.process.running
    assert decode.agent.process.running

    decode.inject()
    assert finish_stream(streaming).text() == finish_stream(pending).text() == EXPECTED
    assert prefill.agent.process.wait() == decode.agent.process.wait() == 0


def test_on_sigterm_a_proxy_fails_readiness_finishes_its_streams_and_exits_0(cluster):
    _, decode = cluster.add_pair()
    proxy = cluster.add_proxy("--shutdown-delay", 2)
    decode.inject(stall_after=2, times=1)
    sock = open_request(proxy, "Hello", stream=True)
    await_first_token(sock)

    proxy.process.signal(signal.SIGTERM)
    wait_until(lambda: proxy.get("/health").status_code == 503)
    with httpx.Client(trust_env=False) as keep_alive:
        path, body = request_for("Hello")
        late = keep_alive.post(proxy.url + path, json=body)
    assert (text_of(late), late.headers["connection"]) == (EXPECTED, "close")
    wait_until(lambda: not is_listening(proxy.port))

    decode.inject()
    assert finish_stream(sock).text() == EXPECTED
    assert proxy.process.wait() == 0
    assert not cluster.etcd.items("muster/proxies/")


def test_several_processes_share_a_port_and_one_that_dies_is_replaced(cluster, spawn):
    cluster.add_pair()
    port = free_port()
    flags = ("--port", port, "--processes", 2, "--shutdown-delay", 0)
    proxy = Service(
        f"http://127.0.0.1:{port}", spawn(muster("proxy", "--etcd", cluster.etcd.url, *flags))
    )
    seen = Counter()

    def replicas_seen():
        seen[ask(proxy, "Hello").raise_for_status().headers["x-muster-replica"]] += 1
        return len(seen)

    wait_until(lambda: replicas_seen() == 2)
    proxy.process.descendants()[0].kill()
    wait_until(lambda: replicas_seen() == 3)
    children = proxy.process.descendants()
    assert proxy.process.terminate() == 0
    assert not any(child.is_running() for child in children)


def test_a_taken_port_is_named(cluster, spawn):
    port = cluster.add_proxy().port
    second = spawn(muster("proxy", "--etcd", cluster.etcd.url, "--port", port))
    assert second.wait() == 1
    assert f"cannot listen on http://127.0.0.1:{port}" in second.log


def test_a_port_that_is_also_the_admin_port_is_named(cluster, spawn):
    port = free_port()
    proxy = spawn(muster("proxy", "--etcd", cluster.etcd.url, "--port", port, "--admin-port", port))
    assert proxy.wait() == 1
    assert f"cannot listen on http://127.0.0.1:{port}" in proxy.log
    assert "Traceback" not in proxy.log


@pytest.mark.parametrize("engine", ["trtllm", "sglang"])
def test_everything_runs_on_ipv6(tmp_path, engine):
    with Cluster(tmp_path, host="::1") as cluster:
        _, decode = cluster.add_pair(engine, agent=True)
        assert stream(cluster.add_proxy(), "Hello").text() == EXPECTED
        if engine == "sglang":
            assert decode.stats()["requests"][-1]["body"]["bootstrap_host"] == "[::1]"
