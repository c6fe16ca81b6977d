"""A proxy that is given more than it can hold refuses the surplus, and goes on with the rest."""

import json
import re
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
import trustme

from devengine.simulated import expected_text
from tests.harness import Service, free_port, is_listening, muster, wait_until
from tests.proxy.scripted import Scripted, answer
from tests.proxy.streams import (
    HELLO,
    Stream,
    ask,
    await_first_token,
    finish_stream,
    open_request,
    read_all,
    stall,
    text_of,
    upload,
)

MIB = 1 << 20
FEW_DESCRIPTORS = ("prlimit", "--nofile=256")


@pytest.mark.parametrize("engine", ["trtllm", "sglang"])
def test_under_a_cap_of_1_gib_and_256_descriptors_a_flood_is_shed(cluster, engine):
    _, decode = cluster.add_pair(engine)
    under = (*FEW_DESCRIPTORS, f"--data={1024 * MIB}")
    proxy = cluster.add_proxy("--max-buffered-bytes", 512 * MIB, under=under)
    decode.inject(stall_after=2)
    had = [open_request(proxy, HELLO, stream=True) for _ in range(10)]
    for sock in had:
        await_first_token(sock)

    with ExitStack() as sockets:
        for _ in range(14):  # More than the cap.
            stall(sockets, proxy, upload("/v1/completions", 120 * MIB, 100 * MIB))
        flood = [open_request(proxy, HELLO, stream=True) for _ in range(300)]
        for _ in range(150):
            stall(sockets, proxy, b"POST /v1/completions HTTP/1.1\r\nhost")
        assert proxy.get("/health").is_success
        decode.inject()
        answers = [read_all(sock).partition("\r\n\r\n") for sock in flood]

    assert {finish_stream(sock).text() for sock in had} == {expected_text(HELLO, 12)}
    served = [body for head, _, body in answers if head.startswith("HTTP/1.1 200")]
    refused = [head for head, _, _ in answers if head.startswith("HTTP/1.1 429")]
    assert len(served) >= 30
    assert len(served) + len(refused) == 300
    assert all("retry-after: 1" in head for head in refused)
    assert {Stream.parse(body).text() for body in served} == {expected_text(HELLO, 12)}
    state = proxy.state()
    assert {worker["breaker"] for worker in state["routing"]["workers"].values()} == {"closed"}
    for limit in ("256 open files", f"{512 * MIB} bytes of memory"):
        assert limit in proxy.process.log
        assert limit in " ".join(state["troubles"])
    assert "Traceback" not in proxy.process.log
    cluster.assert_idle()
    assert text_of(ask(proxy, HELLO)) == expected_text(HELLO, 12)


def test_a_request_that_could_never_fit_is_not_told_to_try_again(cluster):
    cluster.add_pair()
    proxy = cluster.add_proxy("--max-buffered-bytes", MIB, under=FEW_DESCRIPTORS)
    for response, cause in [
        (ask(proxy, "a", n=200), "open files"),
        (ask(proxy, "a" * MIB), "bytes"),
    ]:
        assert response.status_code == 413
        assert cause in response.json()["error"]["message"]


def test_clients_without_a_key_take_no_room(cluster):
    cluster.add_pair()
    limits = ("--max-requests", 4, "--max-buffered-bytes", MIB)
    proxy = cluster.add_proxy("--api-key", "key", *limits, under=FEW_DESCRIPTORS)
    proxy.headers = {"authorization": "Bearer key"}
    with ExitStack() as sockets:
        large = [stall(sockets, proxy, upload("/health", 128 * MIB, MIB)) for _ in range(8)]
        for _ in range(100):
            stall(sockets, proxy, upload("/liveness", 60_000, 50_000))
            stall(sockets, proxy, upload("/v1/completions", 60_000, 50_000))
            stall(sockets, proxy, b"")
        assert (proxy.state()["requests"], proxy.state()["buffered_bytes"]) == (0, 0)
        assert text_of(ask(proxy, HELLO)) == expected_text(HELLO, 12)
        assert {sock.recv(12) for sock in large} == {b"HTTP/1.1 413"}


@pytest.fixture
def tls_proxy(cluster, spawn, tmp_path):
    """One with few descriptors, and a context that trusts it."""
    authority, pem, port = trustme.CA(), tmp_path / "server.pem", free_port()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    command = muster("proxy", "--etcd", cluster.etcd.url, "--port", port, "--tls-cert", pem)
    context = ssl.create_default_context()
    authority.configure_trust(context)
    return Service(f"https://127.0.0.1:{port}", spawn([*FEW_DESCRIPTORS, *command])), context


def test_stalled_tls_handshakes_lock_nobody_out(cluster, tls_proxy):
    cluster.add_pair()
    proxy, _ = tls_proxy
    proxy.wait_healthy()
    with ExitStack() as sockets:
        for _ in range(300):
            stall(sockets, proxy, b"\x16\x03")
        assert text_of(ask(proxy, HELLO, user="a" * MIB)) == expected_text(HELLO, 12)
    assert "Traceback" not in proxy.process.log


def test_making_room_for_newcomers_cuts_no_answer_that_is_still_being_read(cluster, tls_proxy):
    proxy, context = tls_proxy
    sizes, reading = range(500_000, 3_000_000, 107_000), threading.Semaphore(0)

    def read_slowly(size):
        body, received = json.dumps({"prompt": "a", "user": str(size)}), b""
        head = f"POST /v1/completions HTTP/1.0\r\ncontent-length: {len(body)}\r\n\r\n"
        with socket.socket() as plain:  # With a real network's buffers and segments.
            plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
            plain.connect(("127.0.0.1", proxy.port))
            with context.wrap_socket(plain, server_hostname="127.0.0.1") as sock:
                sock.sendall((head + body).encode())
                reading.release()
                while piece := sock.recv(16_384):
                    received += piece
                    time.sleep(0.02)
        return len(received.partition(b"\r\n\r\n")[2]) - len(answer(""))

    with Scripted(lambda body: [answer("a" * int(body["user"]))]) as worker:
        worker.join(cluster)
        proxy.wait_healthy()
        with ThreadPoolExecutor(len(sizes)) as clients, ExitStack() as sockets:
            lengths = clients.map(read_slowly, sizes)
            assert all(reading.acquire(timeout=20) for _ in sizes)
            for _ in range(600):
                stall(sockets, proxy, b"")
            assert list(lengths) == list(sizes)


def test_the_limit_on_requests_holds_on_every_route_that_is_work(cluster):
    worker = cluster.add_worker("aggregated", engine="sglang")
    proxy = cluster.add_proxy("--max-requests", 1)
    worker.inject(stall_after=1)
    with open_request(proxy, "Hello", stream=True) as sock, httpx.Client(trust_env=False) as client:
        await_first_token(sock)
        for route in ("PUT /generate", "GET /health_generate", "GET /tokens", "GET /server_info"):
            method, path = route.split()
            assert client.request(method, proxy.url + path, json={"text": "a"}).status_code == 429
        for path in ("/health", "/liveness", "/v1/models", "/cluster_info", "/prometheus/metrics"):
            assert proxy.get(path).is_success


def test_a_model_with_a_full_queue_does_not_shut_out_another(cluster):
    release = threading.Event()
    proxy = cluster.add_proxy("--max-queue", 2)
    with (
        Scripted(lambda _: [release, answer("a")]) as busy,
        Scripted(lambda _: [answer("b")]) as idle,
        ExitStack() as sockets,
    ):
        busy.join(cluster, model="a")
        idle.join(cluster, model="b")
        for _ in range(3):
            sockets.enter_context(open_request(proxy, "Hello", model="a", stream=True))
        wait_until(lambda: len(busy.received) == 3)
        assert ask(proxy, "Hello", model="a").json()["error"]["code"] == "queue_full"
        assert text_of(ask(proxy, "Hello", model="b")) == "b"
        release.set()


def test_a_proxy_takes_no_share_of_a_port_before_it_has_listed_the_store(cluster, spawn):
    cluster.add_pair()
    good, admin_port = cluster.add_proxy("--reuse-port"), free_port()
    cluster.etcd.stop()
    flags = ("--etcd", cluster.etcd.url, "--reuse-port", "--port", good.port)
    late = Service(
        f"http://127.0.0.1:{admin_port}", spawn(muster("proxy", *flags, "--admin-port", admin_port))
    )
    alone_port = free_port()
    alone = spawn(muster("proxy", "--etcd", cluster.etcd.url, "--port", alone_port))
    alone.wait_until(lambda: is_listening(alone_port))  # It has given up waiting.
    late.process.wait_until(lambda: late.get("/state").json()["stale_seconds"] > 3.5)

    assert {ask(good, HELLO).status_code for _ in range(20)} == {200}
    for refusal in (
        late.get("/health"),
        ask(Service(f"http://127.0.0.1:{alone_port}", alone), HELLO),
    ):
        assert refusal.status_code == 503
        assert "store" in refusal.text
        assert "127.0.0.1" not in refusal.text

    cluster.etcd.start()
    wait_until(lambda: ask(good, HELLO).headers["x-muster-replica"] != good.state()["id"])


def test_workers_on_https_share_one_tls_context(cluster, tmp_path):
    authority, trusted = trustme.CA(), tmp_path / "authority.pem"
    authority.cert_pem.write_to_path(trusted)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    trusting = cluster.add_proxy(env={"SSL_CERT_FILE": str(trusted)})
    doubting = cluster.add_proxy("--wait-for-worker", 0)
    with Scripted(lambda body: [answer(str(len(body["user"])))], tls=context) as worker:
        worker.join(cluster)
        assert text_of(ask(trusting, "Hello", user="")) == "0"
        trusted.unlink()  # A context that was made now would trust nobody.
        with ThreadPoolExecutor(4) as clients:
            sizes = clients.map(lambda n: text_of(ask(trusting, "a", user="a" * n * MIB)), range(4))
        assert list(map(int, sizes)) == [n * MIB for n in range(4)]
        message = json.loads(ask(doubting, "Hello", user="").text)["error"]["message"]
        assert re.search(r"could not be reached: its certificate is not trusted \(.+\)", message)
