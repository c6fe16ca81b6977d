"""Keys, TLS, and what must not leak."""

import ssl

import anthropic
import httpx
import pytest
import trustme

from controlplane.workers import Role, Worker
from proxy.upstream.errors import WorkerError
from tests.harness import Cluster, Route, free_port, http, muster
from tests.proxy.streams import HELLO, ask, request_for

CLIENT_KEY, WORKER_KEY, SECRET = "client-key-1", "worker-key-2", "cluster-secret-3"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("guarded"), secret=SECRET) as cluster:
        cluster.add_pair("sglang", flags=("--api-key", WORKER_KEY))
        keys = {"MUSTER_API_KEY": f"spare {CLIENT_KEY}", "MUSTER_WORKER_API_KEY": WORKER_KEY}
        cluster.add_proxy("--log-level", "debug", env=keys).headers = bearer(CLIENT_KEY)
        yield cluster


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.mark.parametrize("headers", [{}, bearer("wrong"), bearer(""), bearer(SECRET)], ids=str)
def test_everything_but_health_needs_the_api_key(guarded, headers):
    (proxy,) = guarded.proxies
    headers = {name: value.strip() for name, value in headers.items()}
    assert proxy.post(*request_for("Hello"), headers=headers).status_code == 401
    assert proxy.post("/", {"inputs": "Hello"}, headers=headers).status_code == 401
    paths = ("/v1/models", "/cluster_info", "/perf_metrics", "/prometheus/metrics")
    for path in ("/", "/openapi.json", *paths):
        assert proxy.get(path, headers=headers).json()["error"]["code"] == "invalid_api_key"
    assert proxy.get("/health", headers=headers).is_success


def test_the_description_says_truly_which_routes_need_no_key(guarded):
    (proxy,) = guarded.proxies
    for path, methods in proxy.get("/openapi.json").json()["paths"].items():
        for method, operation in methods.items():
            refused = http().request(method, proxy.url + path).status_code == 401
            assert refused == (operation.get("security") != []), (method, path)


def test_anthropics_clients_may_give_the_key_either_way_and_are_refused_in_their_shape(guarded):
    (proxy,) = guarded.proxies
    body = {"model": "simulated", "messages": HELLO, "max_tokens": 1}
    for headers in ({"x-api-key": CLIENT_KEY}, bearer(CLIENT_KEY)):
        assert proxy.post("/v1/messages?beta=true", body, headers=headers).is_success
        assert "x-api-key" not in guarded.workers[0].stats()["requests"][-1]["headers"]
    assert proxy.post("/v1/messages", body, headers={"x-api-key": ""}).status_code == 401
    with proxy.anthropic("wrong") as client:
        for ask_for in (client.models.list, lambda: client.messages.create(**body)):
            with pytest.raises(anthropic.AuthenticationError) as refused:
                ask_for()
            assert refused.value.body["type"] == "error"


def test_workers_get_their_own_key_and_only_allowed_headers(guarded):
    (proxy,) = guarded.proxies
    sent = {"x-request-id": "r-1", "cookie": "c", "x-override-bootstrap-host": "elsewhere"}
    response = proxy.post(*request_for("Hello"), headers=proxy.headers | sent)
    assert (response.status_code, response.headers["x-request-id"]) == (200, "r-1")
    for worker in guarded.workers:
        seen = worker.stats()["requests"][-1]["headers"]
        assert seen["authorization"] == "Bearer <this worker's key>"
        assert seen.keys() & sent.keys() == {"x-request-id"}


def test_session_headers_and_further_request_ids_reach_both_legs(guarded):
    (proxy,) = guarded.proxies
    names = ("X-Session-Id", "x-session-affinity", "x-sgl-routing-key", "X-Request-Id-Parent")
    passed = {name: f"value {index}" for index, name in enumerate(names)}
    kept_back = {"x-request-idle": "1", "not-x-request-id-a": "1", "x-sgl-supernode-peer": "1"}
    assert proxy.post(*request_for("Hello"), headers=proxy.headers | passed | kept_back).is_success
    for worker in guarded.workers:
        seen = worker.stats()["requests"][-1]["headers"]
        assert {name: seen.get(name.lower()) for name in passed} == passed
        assert not seen.keys() & kept_back.keys()


def test_feeds_and_admin_routes_are_private(guarded):
    (proxy,) = guarded.proxies
    for path in ("/feeds/load", "/state", "/metrics"):
        assert proxy.get(path).status_code == 404
        assert proxy.admin.get(path, headers=bearer(CLIENT_KEY)).status_code == 401


def test_no_secret_or_prompt_reaches_the_log_or_etcd(guarded):
    (proxy,) = guarded.proxies
    guarded.workers[1].inject(status=500, times=1)
    assert ask(proxy, "a private matter").is_success
    assert ask(proxy, "a private matter", temperature="a private matter").status_code == 400
    written = proxy.process.log + str(guarded.etcd.items("trtllm/") | guarded.etcd.items("muster/"))
    assert "status 500" in written
    for private in (CLIENT_KEY, WORKER_KEY, SECRET, "private matter"):
        assert private not in written


def test_a_workers_refusal_loses_its_addresses():
    worker = Worker(id="w", url="http://gpu-7:8001", role=Role.DECODE)
    message = "gpu-7:8001 cannot pull from tcp://10.0.0.5:5555 or [fd00::5]:5555, 3.5 > 2.0"
    error = WorkerError(400, message).classify(worker)
    assert error.message == "<worker> cannot pull from tcp://<worker> or <worker>, 3.5 > 2.0"


def test_a_workers_id_stays_text_in_the_route_header(stage, proxy):
    (worker,) = stage.cast(aggregated=1)
    stage.cluster.etcd.delete(worker.key)
    worker.id = "a;context=evil"
    stage.cluster.register(worker)
    response = ask(proxy, "Hello")
    assert Route.of(response).aggregated == "a%3Bcontext%3Devil"


def test_the_public_port_speaks_tls(guarded, spawn, tmp_path):
    authority, pem, port = trustme.CA(), tmp_path / "server.pem", free_port()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    flags = ("--port", port, "--tls-cert", pem, "--worker-api-key", WORKER_KEY)
    process = spawn(muster("proxy", "--etcd", guarded.etcd.url, *flags, "--cluster-secret", SECRET))
    context = ssl.create_default_context()
    authority.configure_trust(context)
    with httpx.Client(base_url=f"https://127.0.0.1:{port}", verify=context, trust_env=False) as tls:
        process.wait_until(lambda: tls.get("/health").is_success)
        path, body = request_for("Hello", stream=True)
        assert tls.post(path, json=body).text.endswith("data: [DONE]\n\n")


def test_a_proxy_will_not_open_its_admin_port_without_a_secret(spawn):
    process = spawn(muster("proxy", "--host", "0.0.0.0", "--port", free_port()))
    assert process.wait() == 1
    assert "--cluster-secret" in process.log
