"""`--cors-origins`, by the headers and then in headless Chromium."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from devengine.simulated import expected_text
from tests.harness.handles import http
from tests.proxy.streams import HELLO, Stream, request_for

APP, KEY = "https://app.example.com", {"authorization": "Bearer key"}
ALLOW = "access-control-allow-origin"
ASKED = "anthropic-version,authorization,content-type,x-api-key,x-stainless-os"

FETCH = """async ([url, headers, body]) => {
    const answer = await fetch(url, {method: "POST", headers, body: JSON.stringify(body)});
    return [answer.status, answer.headers.get("x-muster-route"), await answer.text()];
}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The port of a site with an empty page."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path_factory.mktemp("site"))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture(scope="module")
def guarded(module_cluster, site):
    module_cluster.add_pair()
    origins = ("--cors-origins", f"{APP},http://127.0.0.1:{site}")
    return module_cluster.add_proxy(*origins, "--api-key", "key", "--max-body-bytes", 1000)


def preflight(proxy, origin=APP, path="/v1/chat/completions"):
    asks = {"access-control-request-method": "POST", "access-control-request-headers": ASKED}
    return http().options(proxy.url + path, headers={"origin": origin} | asks)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages?beta=true", "/v1/models"])
def test_a_preflight_needs_no_key(guarded, path):
    answer = preflight(guarded, path=path)
    assert (answer.status_code, answer.headers[ALLOW]) == (200, APP)
    assert answer.headers["access-control-allow-headers"] == ASKED
    assert "POST" in answer.headers["access-control-allow-methods"]


def test_the_headers_of_a_preflight_open_nothing_else(guarded):
    asks = {"origin": APP, "access-control-request-method": "POST"}
    assert guarded.post(*request_for(HELLO), headers=asks).status_code == 401


@pytest.mark.parametrize(
    ("status", "key", "path", "body"),
    [
        (200, KEY, *request_for(HELLO)),
        (200, KEY, *request_for(HELLO, stream=True)),
        (400, KEY, "/v1/chat/completions", {}),
        (401, {}, *request_for(HELLO)),
        (404, KEY, "/nowhere", {}),
        (413, KEY, *request_for("long " * 400)),
    ],
)
def test_every_answer_can_be_read(guarded, status, key, path, body):
    answer = guarded.post(path, body, headers=key | {"origin": APP})
    assert (answer.status_code, answer.headers[ALLOW]) == (status, APP)
    assert answer.headers["vary"] == "origin"
    ours = {name for name in answer.headers if name.startswith("x-")}
    assert ours <= set(answer.headers["access-control-expose-headers"].split(", "))


@pytest.mark.parametrize("origin", ["http://app.example.com", f"{APP}.evil.test", "null", "*"])
def test_other_origins_are_allowed_nothing(guarded, origin):
    refusal = preflight(guarded, origin)
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (403, "origin_not_allowed")
    for answer in (refusal, guarded.get("/v1/models", headers=KEY | {"origin": origin})):
        assert ALLOW not in answer.headers
        assert answer.headers["vary"] == "origin"


def test_a_star_allows_every_origin(module_cluster):
    proxy = module_cluster.add_proxy(env={"MUSTER_CORS_ORIGINS": "*"})
    assert preflight(proxy).headers[ALLOW] == proxy.get("/health").headers[ALLOW] == "*"


def test_it_is_off_by_default(proxy):
    assert preflight(proxy).status_code == 405
    for answer in (preflight(proxy), proxy.get("/v1/models", headers={"origin": APP})):
        assert not {ALLOW, "vary"} & answer.headers.keys()


def test_a_browser_lets_only_an_allowed_page_read_streams_and_errors(browser, site, guarded):
    path, body = request_for(HELLO, stream=True)
    headers, page = {"content-type": "application/json", "x-stainless-os": "?"}, browser.new_page()
    page.goto(f"http://127.0.0.1:{site}")
    status, route, events = page.evaluate(FETCH, [guarded.url + path, headers | KEY, body])
    assert (status, Stream.parse(events).text()) == (200, expected_text(HELLO, 12))
    assert route.startswith("context=")
    assert page.evaluate(FETCH, [guarded.url + path, headers, body])[0] == 401
    page.goto(f"http://localhost:{site}")
    with pytest.raises(Exception, match="Failed to fetch"):
        page.evaluate(FETCH, [guarded.url + path, headers | KEY, body])
