"""What agents learn from real engines that were started with more than their defaults."""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.harness import wait_until
from tests.proxy.streams import ask, text_of
from tests.real.engines import MODEL, START_TIMEOUT, start_sglang, start_vllm
from tests.real.lora import write_adapter
from tests.worker_agent.observing import registered

pytestmark = pytest.mark.timeout(START_TIMEOUT + 180)

ADMIN_KEY = "for-this-test"  # SGLang loads adapters only for a client that has its admin key.
TEMPLATE = "{% for m in messages %}{{ mark }} {{ m['content'] }}\n{% endfor %}\n"
DEFAULTS = {"mark": "Said:"}
DEFAULTS_FLAG = "--default-chat-template-kwargs", json.dumps(DEFAULTS)


@pytest.fixture
def template_flags(tmp_path):
    (path := tmp_path / "own.jinja").write_text(TEMPLATE)
    return "--chat-template", path, *DEFAULTS_FLAG


@pytest.fixture
def same_weights_elsewhere(weights, tmp_path):
    (path := tmp_path / "elsewhere").symlink_to(weights)
    return path


def assert_adapters_are_followed(cluster, worker, prefix, adapter):
    before = registered(cluster.etcd, worker.url)
    loaded = {"lora_name": "sql", "lora_path": str(adapter)}
    worker.post(f"{prefix}/load_lora_adapter", loaded).raise_for_status()
    wait_until(lambda: registered(cluster.etcd, worker.url) == before | {"adapters": ["sql"]})
    worker.post(f"{prefix}/unload_lora_adapter", {"lora_name": "sql"}).raise_for_status()
    wait_until(lambda: registered(cluster.etcd, worker.url) == before)


def test_vllms_names_template_and_weights(
    cluster, weights, same_weights_elsewhere, template_flags, tmp_path
):
    flags = "--served-model-name", MODEL, "other", "--dtype", "bfloat16"
    telling = "--enable-lora", "--enable-tokenizer-info-endpoint", *template_flags
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"}
    # Its `/server_info` runs uv, which our own environment has.
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    prefill = start_vllm("context", weights, cluster.logs, *flags, *telling, env=env)
    with ExitStack() as stack:
        stack.enter_context(prefill.process)
        decode = start_vllm("generation", same_weights_elsewhere, cluster.logs, *flags)
        stack.enter_context(decode.process)
        for worker in (prefill, decode):
            worker.wait_healthy(START_TIMEOUT)
        prefill.get("/server_info", timeout=120).raise_for_status()  # Slow the first time.
        cluster.add_agents(prefill, decode)

        record = registered(cluster.etcd, prefill.url)
        assert (record["model"], record["aliases"], record["adapters"]) == (MODEL, ["other"], [])
        assert record["chat_template"] == TEMPLATE
        traits = {"weights": str(weights), "cache_dtype": "auto"}
        configured = {"dtype": "bfloat16", "revision": "main", "connector": "nixl"}
        assert record["kv_traits"] == traits | configured
        elsewhere = traits | {"weights": str(same_weights_elsewhere)}
        assert registered(cluster.etcd, decode.url)["kv_traits"] == elsewhere
        assert_adapters_are_followed(cluster, prefill, "/v1", write_adapter(weights, tmp_path))

        refusal = ask(cluster.add_proxy(), "Hello", model=MODEL)
        assert (refusal.status_code, "exchange KV" in refusal.text) == (503, True)
        # vLLM itself agrees that these two cannot pair.
        leg = {"model": MODEL, "max_tokens": 1}
        prefilled = ask(prefill, "Hello", **leg, kv_transfer_params={"do_remote_decode": True})
        ticket = prefilled.json()["kv_transfer_params"]
        assert ask(decode, "Hello", **leg, kv_transfer_params=ticket).status_code == 500
        assert "compatibility hash mismatch" in decode.process.log


def test_sglangs_names_template_and_weights(cluster, weights, template_flags, tmp_path):
    lora = "--enable-lora", "--lora-backend", "torch_native", "--max-lora-rank", 8
    lora += "--lora-target-modules", "q_proj", "v_proj", "--admin-api-key", ADMIN_KEY
    worker = start_sglang("aggregated", weights, cluster.logs, *lora, *template_flags)
    worker.headers = {"authorization": f"Bearer {ADMIN_KEY}"}
    with worker.process:
        worker.wait_healthy(START_TIMEOUT)
        cluster.add_agents(worker)

        record = registered(cluster.etcd, worker.url)
        assert (record["chat_template"], record["template_defaults"]) == (TEMPLATE, DEFAULTS)
        traits = {"weights": str(weights), "dtype": "float32", "cache_dtype": "auto"}
        traits |= {"revision": "main", "quantization": "none"}
        assert record["kv_traits"] == traits | {"weight_version": "default"}
        assert_adapters_are_followed(cluster, worker, "", write_adapter(weights, tmp_path))

        worker.post("/update_weight_version", {"new_version": "2"}).raise_for_status()
        updated = record | {"kv_traits": traits | {"weight_version": "2"}}
        wait_until(lambda: registered(cluster.etcd, worker.url) == updated)
        assert text_of(ask(cluster.add_proxy(), "Hello", model=MODEL))
