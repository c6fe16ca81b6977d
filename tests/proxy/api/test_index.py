"""`GET /` and the OpenAPI description, held against what the proxy really does."""

from pkgutil import resolve_name

import pytest
from jsonschema_rs import validate as validate_body
from openapi_spec_validator import OpenAPIV31SpecValidator

from proxy.api import FRONT_ENDS
from tests.harness import http

# They are passed on unread, to kinds of model that the devengine does not have.
NOT_SIMULATED = {"/v1/embeddings", "/v1/rerank", "/get_score"}


@pytest.fixture
def description(proxy):
    return proxy.get("/openapi.json").json()


def operations(description):
    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            yield method.upper(), path, operation


def test_the_description_is_valid_openapi(description):
    OpenAPIV31SpecValidator(description).validate()


def test_the_root_says_what_this_is_and_lists_the_same_routes(proxy, description):
    index = proxy.get("/").json()
    assert (index["name"], index["version"]) == ("Muster", proxy.get("/version").json()["version"])
    assert proxy.get(index["openapi"]).json() == description
    listed = {route for group in index["routes"].values() for route in group}
    assert listed == {f"{method} {path}" for method, path, _ in operations(description)}
    assert listed > {"GET /", "POST /", "POST /v1/messages", "GET /v1/models/{name}"}
    assert "GET /perf_metrics" in listed  # Its front end is not among `FRONT_ENDS`.
    assert http().head(proxy.url).status_code == 200


def test_every_route_has_help_and_no_help_outlives_its_route(proxy, description):
    groups = proxy.get("/").json()["routes"].values()
    assert [route for group in groups for route, summary in group.items() if not summary] == []
    explained = {path for name in FRONT_ENDS for path in resolve_name(name).route_help}
    assert explained <= description["paths"].keys()


def test_each_path_takes_the_methods_that_are_described(proxy, description):
    for path, methods in description["paths"].items():
        allowed = http().patch(proxy.url + path).headers["allow"].lower().split(", ")
        assert set(allowed) - {"head"} == methods.keys(), path


def test_a_route_of_two_apis_names_the_header_that_chooses(description):
    [parameter] = description["paths"]["/v1/models"]["get"]["parameters"]
    assert (parameter["in"], parameter["name"]) == ("header", "anthropic-version")


def test_the_examples_are_served_and_what_is_called_required_is(stage, proxy, description):
    stage.cast("sglang")
    tried = set()
    for method, path, operation in operations(description):
        if "requestBody" not in operation or path in NOT_SIMULATED:
            continue
        body = operation["requestBody"]["content"]["application/json"]
        validate_body(body["schema"], body["example"])
        answer = http().request(method, proxy.url + path, json=body["example"])
        assert answer.status_code == 200, (path, answer.text)
        kind = answer.headers["content-type"].partition(";")[0]
        assert kind in operation["responses"]["200"]["content"], path
        for name in body["schema"]["required"]:
            lacking = {key: value for key, value in body["example"].items() if key != name}
            assert http().request(method, proxy.url + path, json=lacking).status_code == 400
        tried.add(path)
    assert tried > {"/v1/chat/completions", "/v1/messages", "/v1/responses"}
