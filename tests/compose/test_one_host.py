"""compose.yaml under steady streaming load through HAProxy. No request may fail."""

import json

import pytest

from tests.compose.stack import Stack
from tests.harness import free_port, free_ports, http, wait_until
from tests.harness.traffic import Traffic

# The first test also waits for the images to be built.
pytestmark = pytest.mark.timeout(900)

# Streams of about a second. A few slow tokens keep them open for far less CPU than many quick ones.
TOKENS, PACE = 12, {"DEVENGINE_FLAGS": "--decode-seconds-per-token=0.08"}


@pytest.fixture(scope="module")
def stack(images, tmp_path_factory):
    first, last = free_ports(2)
    ports = {"API_BIND": f"127.0.0.1:{free_port()}", "DASHBOARD_PORTS": f"{first}-{last}"}
    with Stack(
        "compose.yaml", tmp_path_factory.mktemp("stack"), **images, **ports, **PACE
    ) as stack:
        stack.up()
        yield stack


@pytest.fixture(scope="module")
def url(stack):
    url = f"http://127.0.0.1:{stack.compose.get_service_port('balancer', 8000)}"
    wait_until(lambda: http().get(f"{url}/health").is_success)
    return url


@pytest.fixture
def traffic(url):
    with Traffic(url, tokens=TOKENS) as traffic:
        traffic.wait_for_more()
        yield traffic
        traffic.wait_for_more()


def workers_used(served, role):
    return {getattr(request.route, role) for request in served}


def worker_ids(url, role):
    pools = http().get(f"{url}/cluster_info").json()["current_workers"]
    return {worker["worker_id"] for worker in pools[f"{role}_servers"]}


def wait_until_used(traffic, url, role, count):
    """Until the pool has `count` workers, and each has served a request."""

    def all_used(served):
        ids = worker_ids(url, role)
        return len(ids) == count and ids <= workers_used(served, role)

    traffic.wait_for(all_used, f"{count} {role} workers to be in use")


def wait_for_replicas(traffic, count):
    traffic.wait_for(
        lambda served: len({request.replica for request in served}) >= count,
        f"{count} proxies to be in use",
    )


def test_the_secret_is_generated_and_guards_the_dashboard(stack):
    monitor = stack.containers("monitor")[0]
    secret = monitor.exec_run("cat /run/muster/secret").output.decode()
    events = f"http://127.0.0.1:{monitor.ports['8300/tcp'][0]['HostPort']}/events"

    assert len(secret) == 64
    assert http().get(events).status_code == 401
    assert http().get(events, headers={"authorization": f"Bearer {secret}"}).status_code == 200


def test_status_runs_inside_a_container_with_no_flags(stack, url):
    status = stack.run("exec", "-T", "monitor", "muster", "status")
    assert all(worker in status for worker in worker_ids(url, "generation"))
    assert "generation" in status


def test_muster_does_not_run_as_root(stack):
    assert stack.containers("proxy")[0].exec_run("id -u").output == b"10001\n"


def test_workers_scale_from_2_to_5_and_drain_back_to_2(stack, url, traffic):
    stack.up(context=5, generation=5)
    wait_until_used(traffic, url, "context", 5)
    wait_until_used(traffic, url, "generation", 5)
    logs = {each.id: each.logs(stream=True) for each in stack.containers("generation")}

    stack.up(context=2, generation=2)

    for survivor in stack.containers("generation"):
        logs.pop(survivor.id).close()
    assert len(logs) == 3
    for log in map(b"".join, logs.values()):
        assert b"Draining" in log and b"Deregistering" in log
        assert b"Waiting no longer" not in log
    assert len(worker_ids(url, "context")) == len(worker_ids(url, "generation")) == 2


def test_proxies_scale_from_2_to_4_to_2(stack, traffic):
    stack.up(proxy=4)
    wait_for_replicas(traffic, 4)
    stack.up(proxy=2)
    assert len(stack.containers("proxy")) == 2


def test_every_proxy_restarts_in_turn(stack, traffic):
    for proxy in stack.containers("proxy"):
        wait_for_replicas(traffic, 2)
        known = {request.replica for request in traffic.served}
        proxy.restart(timeout=60)
        traffic.wait_for(
            lambda served, known=known: {request.replica for request in served} - known,
            "the new replica to serve",
        )


def test_a_decode_worker_is_killed(stack, url, traffic):
    wait_until_used(traffic, url, "generation", 2)
    victim = stack.containers("generation")[0]

    victim.kill()
    wait_until_used(traffic, url, "generation", 1)

    victim.start()
    wait_until_used(traffic, url, "generation", 2)


def test_etcds_leader_is_killed(stack, url, traffic):
    def leads(member):
        output = member.exec_run("etcdctl endpoint status --write-out json").output
        status = json.loads(output)[0]["Status"]
        return status["leader"] == status["header"]["member_id"]

    members = [stack.containers(f"etcd-{number}")[0] for number in (1, 2, 3)]
    (leader,) = filter(leads, members)

    leader.kill()

    # A worker that returns under a new id shows that the two other members carry the registry on.
    before = worker_ids(url, "context")
    stack.containers("context")[0].restart(timeout=60)
    traffic.wait_for(lambda served: workers_used(served, "context") - before, "a new worker")
    leader.start()


def test_a_worker_is_cut_off_the_network_and_reconnected(stack, url, traffic):
    wait_until_used(traffic, url, "generation", 2)
    network = stack.docker.networks.get(f"{stack.project}_default")
    victim = stack.containers("generation")[0]

    network.disconnect(victim)
    wait_until_used(traffic, url, "generation", 1)

    network.connect(victim)
    wait_until_used(traffic, url, "generation", 2)


def test_a_rolling_upgrade_as_the_manual_has_it(stack, images, traffic, request):
    upgraded = images["MUSTER_IMAGE"] + "-upgraded"
    stack.docker.images.get(images["MUSTER_IMAGE"]).tag(upgraded)
    request.addfinalizer(lambda: stack.docker.images.remove(upgraded, force=True))
    stack.set(MUSTER_IMAGE=upgraded)

    stack.up("--no-recreate", proxy=4, context=4, generation=4)
    wait_for_replicas(traffic, 4)
    stack.up(proxy=2, context=2, generation=2)

    for service in ("proxy", "context", "generation", "monitor"):
        running = [each.attrs["Config"]["Image"] for each in stack.containers(service)]
        assert running == [upgraded, upgraded]
