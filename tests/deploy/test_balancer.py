"""The shipped HAProxy configuration, on a real HAProxy in front of real proxies."""

import random
import re
import shutil
import signal
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.harness import Etcd, Service, free_port, muster, wait_until
from tests.harness.names import NameServer
from tests.harness.waiting import TIMEOUT

CONFIGURATION = Path(__file__).parents[2] / "deploy/compose/haproxy.cfg"
PROXY_PORTS = (8011, 8012)  # Those of a control host, so each run takes an address of its own.
SYN_SENT = "02"  # The state of a connection that waits for its handshake.

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("haproxy"), reason="this needs Linux and HAProxy"
)


def connections(host: str, port: int) -> list[list[str]]:
    """The kernel's row for each connection to or from there."""
    end = f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
    return [row for row in rows if end in row[1:3]]


def keepalive_timers(host: str, port: int) -> list[float]:
    """The seconds until the next keepalive, of each connection to or from there that has one."""
    timers = (row[5].split(":") for row in connections(host, port))
    return [int(ticks, 16) / 100 for kind, ticks in timers if kind == "02"]


@pytest.fixture
def subnet():
    return f"127.{random.randrange(1, 255)}.{random.randrange(255)}"


@pytest.fixture
def names():
    with NameServer() as names:
        yield names


@pytest.fixture
def start_balancer(spawn, subnet, names, tmp_path):
    """Starts HAProxy as on one host, where it finds a proxy by name once it is running."""

    def start(configuration: str) -> Service:
        path, address = tmp_path / "haproxy.cfg", f"{subnet}.1:{free_port()}"
        ours = f"nameserver test 127.0.0.1:{names.port}"
        path.write_text(configuration.replace("parse-resolv-conf", ours))
        haproxy = spawn(["haproxy", "-db", "-f", path], env={"API_BIND": address})
        haproxy.wait_until(lambda: names.lookups)
        names.addresses = [f"{subnet}.1"]
        haproxy.wait_for_log("api/proxy-1 administratively READY")
        return Service(f"http://{address}", haproxy)

    return start


@pytest.fixture
def empty_etcd(tmp_path):
    with Etcd(tmp_path) as etcd:
        yield etcd


def test_clients_get_a_ready_proxy_if_there_is_one_and_otherwise_the_reason(
    cluster, empty_etcd, spawn, subnet
):
    host, port = f"{subnet}.1", free_port()
    prefill, decode = cluster.add_pair()
    empty_etcd.put(prefill.key, prefill.record)  # So the second proxy is not ready.
    flags = ("--host", host, "--shutdown-delay", 60)
    proxies = [
        spawn(muster("proxy", "--etcd", etcd.url, "--port", proxy_port, *flags))
        for etcd, proxy_port in zip((cluster.etcd, empty_etcd), PROXY_PORTS, strict=True)
    ]
    for proxy in proxies:
        proxy.wait_for_log("serves")
    settings = {"NODE_ADDRESS": host, "API_BIND": f"{host}:{port}"}
    haproxy = spawn(["haproxy", "-db", "-f", CONFIGURATION], env=settings)
    balancer = Service(f"http://{host}:{port}", haproxy)
    body = {"model": "simulated", "prompt": "Hi", "max_tokens": 1}

    haproxy.wait_for_log("api/proxy-2 is DOWN")
    assert all(balancer.post("/v1/completions", body).is_success for _ in range(10))
    with socket.create_connection((host, port)):
        for side in ((host, port), (host, PROXY_PORTS[0])):
            assert max(wait_until(lambda side=side: keepalive_timers(*side))) <= 60

    cluster.etcd.delete(decode.key)
    haproxy.wait_for_log("has no server available")
    for reply in (balancer.get("/health"), balancer.post("/v1/completions", body)):
        assert (reply.status_code, "no generation worker" in reply.text) == (503, True)
    assert balancer.get("/v1/models").is_success

    for etcd in (cluster.etcd, empty_etcd):
        etcd.put(decode.key, decode.record)
    haproxy.wait_for_log("api/proxy-1 is UP")
    haproxy.wait_for_log("api/proxy-2 is UP")
    before = len(haproxy.log)
    proxies[0].signal(signal.SIGTERM)
    wait_until(lambda: "api/proxy-1 is DOWN" in haproxy.log[before:])
    assert all(balancer.get("/health").is_success for _ in range(10))


@pytest.mark.parametrize("starting", [2, 63])
def test_no_connection_is_lost_to_proxies_that_have_an_address_but_do_not_listen_yet(
    cluster, spawn, subnet, names, start_balancer, starting
):
    host, *newcomers = (f"{subnet}.{number}" for number in range(1, starting + 2))
    cluster.add_pair()
    proxy = spawn(muster("proxy", "--etcd", cluster.etcd.url, "--host", host, "--port", 8000))
    Service(f"http://{host}:8000", proxy).wait_healthy()
    balancer = start_balancer(CONFIGURATION.read_text())
    balancer.wait_healthy()

    with ExitStack() as open_connections:
        for _ in range(4):  # So that the balancer prefers every newcomer to the busy proxy.
            open_connections.enter_context(socket.create_connection((host, balancer.port)))

        names.addresses = [host, *newcomers]

        # Without a pause, since the balancer trusts a newcomer for half a second at most.
        deadline = time.monotonic() + TIMEOUT
        while len(set(re.findall(r"api/(\S+) is DOWN", balancer.process.log))) < starting:
            assert balancer.get("/health").is_success
            assert time.monotonic() < deadline


def test_a_connection_outlasts_a_moment_in_which_the_only_proxys_backlog_is_full(
    subnet, start_balancer
):
    address = (f"{subnet}.1", 8000)
    # Such a moment passes between two checks. Here there are none, so that none can fall into it.
    balancer = start_balancer(re.sub(r"inter \w+", "inter 1h", CONFIGURATION.read_text()))

    with (
        socket.create_server(address, backlog=0) as proxy,
        socket.create_connection(address),  # This fills the backlog.
        socket.create_connection((address[0], balancer.port)) as client,
    ):
        wait_until(lambda: any(row[3] == SYN_SENT for row in connections(*address)))
        proxy.settimeout(TIMEOUT)
        proxy.accept()[0].close()

        with proxy.accept()[0] as accepted:
            accepted.sendall(b"!")
            assert client.recv(1) == b"!"
