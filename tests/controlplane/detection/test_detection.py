import json
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from starlette.responses import JSONResponse, Response

from controlplane.capabilities import Engine
from controlplane.detection import DetectionError, EngineInfo, EventSource, NoAnswer, detect
from controlplane.net.serving import bind, control_client, http_url, serve
from controlplane.registry.records import encode_worker
from controlplane.tasks import alongside
from controlplane.workers import Role
from tests.harness import free_port
from worker_agent import engine as engine_module

DATA = Path(__file__).parent / "data"  # Recorded from vLLM 0.32.0.
VLLM = {
    "/v1/models": json.loads((DATA / "models.json").read_text())["response"]["body"],
    "/kv_event_sources": json.loads((DATA / "kv-event-sources.json").read_text())["response"][
        "body"
    ],
    "/metrics": (DATA / "metrics.txt").read_text(),
    "/version": {"version": "0.32.0"},
}
OLD_SGLANG = {
    "disaggregation_mode": "prefill",
    "disaggregation_bootstrap_port": 8998,
    "disaggregation_transfer_backend": "nixl",
    "version": "0.5.4",
    "served_model_name": "m",
    "model_path": "/models/m",
    "dp_size": 2,
    "page_size": 1,
    "max_total_num_tokens": 9000,
    "api_key": "sk-private",
    "kv_events_config": '{"publisher": "zmq", "replay_endpoint": "tcp://*:5600"}',
}


@asynccontextmanager
async def server_with(routes):
    """A route's value is its JSON, its text, or an error status."""

    async def app(scope, receive, send):
        match routes.get(scope["path"], 404):
            case int(status):
                response = JSONResponse({"detail": "no"}, status)
            case str(text):
                response = Response(text)
            case body:
                response = JSONResponse(body)
        await response(scope, receive, send)

    sock = bind("127.0.0.1", 0)
    async with control_client(None) as client, alongside(serve(app, sock, secret=None)):
        yield client, http_url(*sock.getsockname())


async def info_from(routes, engine=None):
    async with server_with(routes) as (client, url):
        return await detect(client, url, engine)


async def test_a_real_vllm_with_a_connector_is_described_but_for_its_role():
    info = await info_from(VLLM)
    assert info == EngineInfo(
        Engine.VLLM,
        role=None,
        model="smol",
        version="0.32.0",
        pairing="0.32.0",
        tokenizer="model",
        max_model_len=2048,
        cache_tokens=5760,
        event_sources=(EventSource(0, "tcp://127.0.0.1:18121", "tcp://127.0.0.1:18131"),),
    )
    assert info.worker(id="w", url="http://h:1", role=Role.PREFILL).role is Role.PREFILL
    with pytest.raises(DetectionError, match="--role"):
        info.worker(id="w", url="http://h:1")


async def test_a_vllm_without_a_connector_is_aggregated():
    plain = "\n".join(line for line in VLLM["/metrics"].splitlines() if "nixl" not in line)
    assert (await info_from(VLLM | {"/metrics": plain})).role is Role.AGGREGATED


async def test_an_old_sglang_is_described_without_its_api_key():
    info = await info_from({"/get_server_info": OLD_SGLANG})
    assert info == EngineInfo(
        Engine.SGLANG,
        Role.PREFILL,
        model="m",
        version="0.5.4",
        pairing="0.5/nixl/1",
        bootstrap_port=8998,
        dp_ranks=2,
        tokenizer="/models/m",
        cache_tokens=9000,
        event_sources=(
            EventSource(0, "tcp://*:5557", "tcp://*:5600"),
            EventSource(1, "tcp://*:5558", "tcp://*:5601"),
        ),
    )
    assert b"sk-private" not in encode_worker(info.worker(id="w", url="http://h:1"))


async def test_a_new_sglang_has_its_switched_role_and_its_attention_ranks():
    publisher = {"endpoint_host": "::", "endpoint_port_base": 7000}
    server_info = OLD_SGLANG | {"attn_dp_size": 2, "kv_events": publisher}
    switched = {"disaggregation_mode": "decode"}
    info = await info_from({"/server_info": server_info, "/model_info": switched})
    assert (info.role, info.bootstrap_port, info.dp_ranks) == (Role.DECODE, None, 4)
    assert info.event_sources[3] == EventSource(3, "tcp://[::]:7003")


@pytest.mark.parametrize(
    ("routes", "engine", "role"),
    [
        ({"/v1/models": {"data": [{"owned_by": "tensorrt_llm"}]}}, "trtllm", "aggregated"),
        ({"/server_info": {"disaggregated_params": {"ctx_dp_rank": 0}}}, "trtllm", None),
        ({"/get_server_info": {"disaggregation_mode": "null"}}, "sglang", "aggregated"),
        ({"/get_model_name": {"model_name": "m"}}, "lightllm", "aggregated"),
        ({"/v1/models": {"data": []}}, "openai", "aggregated"),
        ({"/v1/models": 500, "/server_info": "<html>"}, "openai", "aggregated"),
        ({}, "openai", "aggregated"),
    ],
)
async def test_engines_are_told_apart(routes, engine, role):
    info = await info_from(routes)
    assert (info.engine, info.role) == (engine, role)


async def test_a_lightllm_master_is_one_aggregated_worker_once_it_has_workers():
    arguments = {"run_mode": "pd_master", "model_dir": "/models/m", "max_req_total_len": 4096}
    master = {"/get_model_name": {"model_name": "m"}, "/get_server_info": arguments}
    assert await info_from(master) == EngineInfo(
        Engine.LIGHTLLM, Role.AGGREGATED, model="m", tokenizer="/models/m", max_model_len=4096
    )
    with pytest.raises(NoAnswer):
        await info_from(master | {"/readiness": 503})


@pytest.mark.parametrize(
    ("routes", "engine", "advice"),
    [
        ({"/v1/models": 401}, None, "--worker-api-key"),
        ({}, Engine.SGLANG, "--engine"),
        ({"/get_server_info": {"run_mode": "decode"}}, Engine.LIGHTLLM, "bridge"),
    ],
)
async def test_a_server_that_cannot_be_used_is_refused_with_advice(routes, engine, advice):
    with pytest.raises(DetectionError, match=advice) as caught:
        await info_from(routes, engine)
    assert not isinstance(caught.value, NoAnswer)


async def test_a_busy_or_absent_server_is_not_mistaken_for_a_plain_one():
    with pytest.raises(NoAnswer):
        await info_from({"/get_server_info": 503})
    async with control_client(None) as client:
        with pytest.raises(NoAnswer):
            await detect(client, f"http://127.0.0.1:{free_port()}")


async def test_a_live_role_switch_ends_an_incarnation(monkeypatch):
    monkeypatch.setattr(engine_module, "ROLE_CHECK_PERIOD", 0.01)
    routes = {"/server_info": OLD_SGLANG}
    async with server_with(routes) as (client, url):
        link = engine_module.HttpEngine(client, url, None, None, open_cluster_view=None)
        found = await link.up()
        routes["/model_info"] = {"disaggregation_mode": "decode"}
        assert await link.down(found, "w") == "its role is now generation"
