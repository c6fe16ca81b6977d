"""A new engine and a new client API each need one new module and one line of registration.

The tests copy the source, make exactly those changes, and run real processes from the copy.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
from openapi_spec_validator import validate

from devengine.simulated import expected_text
from tests.harness import Route, free_port, muster, wait_until
from tests.harness.scrapes import Scrape
from tests.proxy.scripted import DONE, Scripted, answer, token
from tests.proxy.streams import ask, stream, text_of

HERE = Path(__file__).parent
PACKAGES = ("controlplane", "devengine", "muster", "proxy", "worker_agent")
KEY = {"x-toy-key": "open-sesame"}
KEY_FOR_ALL = {"x-api-key": "open-sesame"}


@pytest.fixture
def extend(tmp_path, monkeypatch):
    """Processes that start afterwards run the copy, since `python -m` looks there first."""

    def copy_source(toy, module, registry, after, line):
        source = tmp_path / "source"
        for package in PACKAGES:
            shutil.copytree(HERE.parents[1] / package, source / package)
        shutil.copy(HERE / toy, source / module)
        before, found, rest = (source / registry).read_text().partition(after)
        assert found
        (source / registry).write_text(f"{before}{found}    {line}\n{rest}")
        monkeypatch.chdir(source)

    return copy_source


def toy_worker(body):
    if body.get("put_on_shelf"):
        return [json.dumps(json.loads(answer("")) | {"shelf": f"shelf of {body['prompt']}"})]
    text = body["take_from_shelf"]
    return [token(text), token("", "stop"), DONE] if body.get("stream") else [answer(text)]


def test_a_toy_engine_is_registered_by_agents_and_handed_off_to(extend, cluster, spawn):
    extend(
        "toy_engine.py",
        "proxy/engines/toy.py",
        "controlplane/capabilities.py",
        after='OPENAI = "openai", Capabilities()\n',
        line='TOY = "toy", Capabilities(handoff=Handoff.PREFILL_FIRST)',
    )
    pages = {"/v1/models": json.dumps({"data": [{"id": "simulated"}]})}
    with Scripted(toy_worker, pages=pages) as prefill, Scripted(toy_worker, pages=pages) as decode:
        for worker, role in ((prefill, "prefill"), (decode, "decode")):
            flags = ("--url", worker.url, "--engine", "toy", "--role", role, "--port", free_port())
            spawn(muster("agent", "--etcd", cluster.etcd.url, *flags))
        proxy = cluster.add_proxy()
        wait_until(lambda: proxy.get("/health").is_success)

        response = ask(proxy, "one", take_from_shelf="someone else's")
        assert text_of(response) == "shelf of one"
        assert Route.of(response).context and Route.of(response).generation
        assert stream(proxy, "two").text() == "shelf of two"
        assert len(prefill.received) == len(decode.received) == 2
        assert not any(b"someone" in body for body in prefill.received + decode.received)


def test_a_toy_api_has_its_own_key_errors_and_events_and_survives_a_broken_stream(extend, cluster):
    extend(
        "toy_api.py",
        "proxy/api/toy.py",
        "proxy/api/__init__.py",
        after='"proxy.api.status:StatusApi",\n',
        line='"proxy.api.toy:ToyApi",',
    )
    _, (breaking, _) = cluster.add_pools(context=1, generation=2)
    proxy = cluster.add_proxy("--api-key", KEY["x-toy-key"], "--router", "round_robin")
    body, expected = {"say": "Hello", "words": 12}, expected_text("Hello", 12)

    assert proxy.post("/toy/say", body, headers=KEY).json() == {"said": expected}
    for response, status, message in (
        (proxy.post("/toy/say", body), 401, "The API key is missing or wrong."),
        (proxy.post("/toy/say", {}, headers=KEY), 400, "`say` is required."),
        (proxy.get("/toy/say", headers=KEY), 405, "Method Not Allowed: GET /toy/say"),
    ):
        assert (response.status_code, response.json()) == (status, {"oops": message})
    assert proxy.get("/v1/models", headers=KEY).json()["error"]["code"] == "invalid_api_key"
    assert list(proxy.get("/", headers=KEY_FOR_ALL).json()["routes"]["ToyApi"]) == ["POST /toy/say"]
    described = proxy.get("/openapi.json", headers=KEY_FOR_ALL).json()
    validate(described)
    assert "requestBody" in described["paths"]["/toy/say"]["post"]

    breaking.inject(cut_after=3)
    for _ in range(2):  # One of them begins on the worker that breaks.
        text = proxy.post("/toy/say", body | {"live": True}, headers=KEY).text
        *events, last = re.findall(r"event: (\w+)\ndata: (.*)\n\n", text)
        assert last == ("end", "null")
        assert [name for name, _ in events] == ["word", "length"] * (len(events) // 2)
        assert "".join(json.loads(data) for _, data in events[::2]) == expected
    assert Scrape(proxy.admin).total("muster_proxy_resumes_total") >= 1
