"""An agent beside an engine that changes, or that fails to say what it is."""

import json

import pytest
from click.testing import CliRunner

from muster.cli import main
from tests.controlplane.detection.servers import PLAIN_VLLM, Server, listing, sglang
from tests.harness import muster, wait_until
from tests.worker_agent.observing import evict, eviction_reason, metric, records_at, registered
from tests.worker_agent.test_cache_feed import prefill


@pytest.fixture
def etcd(module_cluster):
    return module_cluster.etcd


@pytest.fixture
def beside(etcd, spawn):
    return lambda server, *flags: spawn(
        muster("agent", "--etcd", etcd.url, "--url", server.url, *flags)
    )


def asked_again(server, path="/v1/models"):
    """Wait until an answer that is given from now on has been dealt with."""
    goal = server.asked[path] + 2
    wait_until(lambda: server.asked[path] >= goal)


def test_names_are_awaited_and_then_followed_under_one_id(etcd, beside):
    with Server(PLAIN_VLLM | {"/kv_event_sources": {}, "/v1/models": 500}) as server:
        defaults = {"enable_thinking": False}
        flags = "--chat-template", "{{ x }}", "--default-chat-template-kwargs", json.dumps(defaults)
        agent = beside(server, *flags)
        asked_again(server)
        assert not records_at(etcd, server.url)

        server.routes["/v1/models"] = listing("vllm", "a", "b", adapters=["sql"])
        first = registered(etcd, server.url)
        assert (first["model"], first["aliases"], first["adapters"]) == ("a", ["b"], ["sql"])
        assert (first["chat_template"], first["template_defaults"]) == ("{{ x }}", defaults)

        server.routes["/v1/models"] = 500
        asked_again(server)
        assert registered(etcd, server.url) == first
        assert agent.log.count("as it is") == 1

        drained = CliRunner().invoke(main, ["drain", first["id"], "--etcd", etcd.url])
        assert drained.exit_code == 0, drained.output
        server.routes["/v1/models"] = listing("vllm", "a", "b", adapters=["maths"])
        expected = first | {"adapters": ["maths"], "state": "parked"}
        wait_until(lambda: registered(etcd, server.url) == expected)


def test_the_cache_mirror_outlasts_a_new_adapter_and_a_later_eviction(module_cluster, etcd):
    flags = "--kv-event-buffer", 2  # Too few for replay to restore the mirror.
    worker = module_cluster.add_worker("aggregated", engine="vllm", flags=flags, agent=True)
    keys = set()
    for start in (1000, 2000, 3000):
        keys |= prefill(worker, start)
        wait_until(lambda keys=keys: metric(worker.agent, "cached_blocks") == len(keys))

    worker.post("/v1/load_lora_adapter", {"lora_name": "sql", "lora_path": "p"}).raise_for_status()
    wait_until(lambda: records_at(etcd, worker.url)[worker.id]["adapters"] == ["sql"])
    evict(etcd, worker.id, "a test says so")
    assert registered(etcd, worker.url, other_than=worker.id)["adapters"] == ["sql"]
    assert metric(worker.agent, "cached_blocks") == len(keys)


def test_a_live_role_switch_ends_an_incarnation(etcd, beside):
    with Server(sglang()) as server:
        beside(server)
        first = registered(etcd, server.url)
        server.routes["/model_info"] |= {"weight_version": "2"}
        traits = first["kv_traits"] | {"weight_version": "2"}
        wait_until(lambda: registered(etcd, server.url) == first | {"kv_traits": traits})

        server.routes["/model_info"] |= {"disaggregation_mode": "decode"}
        assert eviction_reason(etcd, first["id"]) == "its role is now generation"
        assert registered(etcd, server.url, other_than=first["id"])["server_role"] == "GENERATION"


def test_a_server_that_first_seemed_plain_and_nameless_does_not_stay_so(etcd, beside):
    with Server({}) as server:
        beside(server)
        first = registered(etcd, server.url)
        assert (first["engine"], first["model"]) == ("openai", "")
        server.routes["/v1/models"] = listing("vllm", "a")
        second = registered(etcd, server.url, other_than=first["id"])
        assert (second["engine"], second["model"]) == ("vllm", "a")


def test_a_connector_that_is_shown_only_later_is_still_refused(etcd, beside):
    with Server(PLAIN_VLLM | {"/kv_event_sources": {}, "/server_info": 500}) as server:
        agent = beside(server)
        first = registered(etcd, server.url)
        config = {"kv_transfer_config": {"kv_connector": "MoRIIOConnector"}}
        server.routes["/server_info"] = {"vllm_config": config}
        assert "MoRIIOConnector" in eviction_reason(etcd, first["id"])
        wait_until(lambda: not agent.running)
        assert "Error: Muster cannot hand requests off through vLLM's MoRIIOConnector" in agent.log


@pytest.mark.parametrize(
    ("flag", "value", "complaint"),
    [
        ("--chat-template", "/no/such.jinja", "neither a Jinja template nor a readable file"),
        ("--default-chat-template-kwargs", "[1]", "not a JSON object"),
    ],
)
def test_a_template_flag_that_cannot_be_used_is_refused(flag, value, complaint):
    result = CliRunner().invoke(main, ["agent", "--url", "http://127.0.0.1:1", flag, value])
    assert (result.exit_code, complaint in result.output) == (2, True)
