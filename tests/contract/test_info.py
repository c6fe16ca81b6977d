"""What an engine says about itself, as far as detection and health checks read it."""

import json

from prometheus_client.parser import text_string_to_metric_families

from tests.contract.engines import (
    BLOCK,
    CONTEXT,
    MODEL,
    SGLANG_POOL,
    TEMPLATE,
    TEMPLATE_DEFAULTS,
    VLLM_CACHE,
    reply,
)
from tests.contract.shapes import FLOAT, INT, STR, including, only

SGLANG_MODEL = {
    "model_path": STR,
    "tokenizer_path": STR,
    "served_model_name": MODEL,
    "weight_version": "default",
    "disaggregation_mode": "null",
}


def test_health_routes_have_no_body(engine):
    for path in engine.pick(vllm=["/health"], sglang=["/health", "/ready"]):
        response = engine.get(path)
        assert (response.status_code, response.content) == (200, b"")


def test_the_other_engines_routes_are_missing(engine):
    paths = engine.pick(
        vllm=["/get_server_info", "/model_info", "/tokenizer_info"],
        sglang=["/version", "/kv_event_sources", "/metrics", "/get_load"],
    )
    for path in [*paths, "/get_model_name", "/readiness"]:
        assert engine.get(path).status_code == 404, path


def test_vllms_version(vllm):
    assert reply(vllm.get("/version")) == {"version": "0.32.0"}


def test_vllms_event_sources(vllm):
    source = {
        "enable_kv_cache_events": True,
        "publisher": "zmq",
        "endpoint": STR,
        "replay_endpoint": STR,
        "buffer_steps": 10_000,
        "hwm": 100_000,
        "max_queue_size": 100_000,
        "topic": "",
    }
    assert reply(vllm.get("/kv_event_sources")) == {"0": source}


def test_vllms_metrics_give_its_cache_and_its_connector(vllm):
    families = text_string_to_metric_families(vllm.get("/metrics").text)
    labels = {sample.name: sample.labels for family in families for sample in family.samples}
    cache = {
        "engine": "0",
        "block_size": str(BLOCK),
        "num_gpu_blocks": str(VLLM_CACHE // BLOCK),
        "kv_cache_size_tokens": str(VLLM_CACHE),
        "cache_dtype": "auto",
    }
    assert only(labels["vllm:cache_config_info"], [*cache, "model_name"]) == cache
    gauges = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
    for name in (*gauges, "nixl_bytes_transferred_sum", "prefix_cache_hits_total"):
        assert labels[f"vllm:{name}"] == {"engine": "0", "model_name": MODEL}


def test_sglangs_server_info(sglang):
    events = {
        "publisher": "zmq",
        "endpoint_host": "127.0.0.1",
        "endpoint_port_base": INT,
        "replay_endpoint_port_base": INT,
        "topic": "",
        "block_size": BLOCK,
        "dp_size": 1,
    }
    expected = SGLANG_MODEL | {
        "version": "1.0.1",
        "disaggregation_bootstrap_port": INT,
        "disaggregation_transfer_backend": STR,
        "prefill_answers_alone": True,
        "load_balance_method": "round_robin",
        "dp_size": 1,
        "attn_dp_size": 1,
        "page_size": BLOCK,
        "context_length": CONTEXT,
        "max_total_num_tokens": SGLANG_POOL,
        "max_req_len": SGLANG_POOL,
        "max_req_input_len": SGLANG_POOL - 6,
        "chat_template": str(TEMPLATE),
        "default_chat_template_kwargs": TEMPLATE_DEFAULTS,
        "sampling_defaults": "model",
        "enable_lora": True,
        "revision": None,
        "dtype": STR,
        "kv_cache_dtype": "auto",
        "kv_events": events,
    }
    for path in ("/server_info", "/get_server_info"):
        info = reply(sglang.get(path))
        assert only(info, expected) == expected
    config = {"publisher": "zmq", "endpoint": STR, "replay_endpoint": STR}
    assert json.loads(info["kv_events_config"]) == config


def test_sglangs_model_info(sglang):
    expected = SGLANG_MODEL | {"is_generation": True}
    for path in ("/model_info", "/get_model_info"):
        assert only(reply(sglang.get(path)), expected) == expected


def test_sglangs_loads(sglang):
    load = {"dp_rank": 0, "max_total_num_tokens": SGLANG_POOL, "token_usage": FLOAT}
    load |= {f"num_{what}": INT for what in ("running_reqs", "waiting_reqs", "used_tokens")}
    expected = {"process_start_time": FLOAT, "loads": [including(load)]}
    assert only(reply(sglang.get("/v1/loads")), expected) == expected
