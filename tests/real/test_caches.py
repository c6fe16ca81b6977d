"""Real vLLM and SGLang with an adapter, and with a cache so small that they offload from it."""

import json
from pathlib import Path

import pytest

from tests.harness import Cluster, wait_until
from tests.proxy.streams import Stream, ask, text_of
from tests.proxy.tenants.teams import Teams
from tests.real.clusters import add_proxy, cached_tokens, hits, serving
from tests.real.engines import MODEL, START_TIMEOUT, start_sglang, start_vllm
from tests.real.lora import write_adapter

pytestmark = pytest.mark.timeout(START_TIMEOUT + 120)

PROMPT_TOKENS = 97  # Whole pages of both engines, and the one token that is always computed.
HIT = PROMPT_TOKENS - 1
OFFLOADING = {
    "kv_connector": "OffloadingConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {
        "cpu_bytes_to_use": 2**26,
        "spec_module_path": "offload_on_cpu",
        "spec_name": "CopyingSpec",
    },
}


def offloading_vllm(weights, logs, adapter):
    return start_vllm(
        *("aggregated", weights, logs, "--kv-transfer-config", json.dumps(OFFLOADING)),
        *("--max-model-len", 256, "--kv-cache-memory-bytes", 7 << 20),  # 288 tokens.
        *("--enable-lora", "--lora-modules", f"sql={adapter}", "--dtype", "bfloat16"),
        env={"PYTHONPATH": str(Path(__file__).parent)},
    )


def offloading_sglang(weights, logs, adapter):
    return start_sglang(
        *("aggregated", weights, logs, "--enable-hierarchical-cache", "--hicache-ratio", 8),
        *("--hicache-io-backend", "direct", "--hicache-mem-layout", "layer_first"),
        *("--context-length", 256, "--max-total-tokens", 288),
        *("--enable-lora", "--lora-paths", f"sql={adapter}", "--lora-backend", "torch_native"),
    )


@pytest.fixture(
    scope="module",
    params=[(offloading_vllm, "sql"), (offloading_sglang, f"{MODEL}:sql")],
    ids=["vllm", "sglang"],
)
def engine(request, weights, tmp_path_factory):
    """Its cluster, and the name by which a client asks for its adapter."""
    start, adapter_name = request.param
    adapter = write_adapter(weights, tmp_path_factory.mktemp("adapter"))
    with (
        Cluster(tmp_path_factory.mktemp("cluster")) as cluster,
        serving(cluster, [start(weights, cluster.logs, adapter)], weights),
    ):
        yield cluster, adapter_name


def complete(server, first_token, **fields):
    prompt = list(range(first_token, first_token + PROMPT_TOKENS))
    return ask(server, prompt, **{"model": MODEL, "temperature": 0, "max_tokens": 2} | fields)


def test_a_prompt_that_was_offloaded_is_still_predicted_to_hit(engine):
    cluster, _ = engine
    proxy = add_proxy(cluster)
    before = cached_tokens(proxy)
    first, *_ = (complete(cluster.workers[0], token) for token in range(1000, 6000, 1000))
    wait_until(lambda: cached_tokens(proxy) == before + 5 * HIT)  # More than its own cache holds.
    response = complete(proxy, 1000)
    assert (hits(response), text_of(response)) == ((HIT, HIT), text_of(first))


def test_an_adapter_and_a_salt_each_have_a_cache_of_their_own(engine):
    cluster, adapter = engine
    proxy, salt = add_proxy(cluster), {"cache_salt": "tenant"}
    variants = [{"model": adapter}, {"model": adapter} | salt, salt, {}]
    for fields in variants:
        before = cached_tokens(proxy)
        complete(cluster.workers[0], 7000, **fields)  # Only events can tell the proxy of this.
        wait_until(lambda before=before: cached_tokens(proxy) == before + HIT)
        assert hits(complete(proxy, 7000, **fields)) == (HIT, HIT)


def test_a_tenants_own_cache_and_its_usage(engine, tmp_path):
    cluster, _ = engine
    [worker] = cluster.workers
    chat = [{"role": "user", "content": "The keeper wrote that " + "the wind rose and " * 15}]
    greedy = {"model": MODEL, "temperature": 0, "max_tokens": 6}
    with Cluster(tmp_path) as other:  # Keys would close the cluster that all tests share.
        other.etcd.put(worker.key, json.loads(cluster.etcd.get(worker.key)))
        teams = Teams(other)
        for settings in ({"own_cache": True}, {"own_cache": True}, {}):
            proxy, _ = teams.tenant(**settings)
            usage = ask(proxy, chat, **greedy).json()["usage"]
            streamed = Stream.of(ask(proxy, chat, stream=True, **greedy))
            assert all(chunk["choices"] and not chunk.get("usage") for chunk in streamed.chunks)
            for path, body in [
                ("/v1/messages", {"messages": chat}),
                ("/v1/responses", {"input": chat, "max_output_tokens": 6}),
            ]:
                assert proxy.post(path, greedy | body | {"stream": True}).is_success
            wait_until(lambda: len(teams.lines()) == 4)
            lines = teams.lines()
            counts = {(line["prompt_tokens"], line["output_tokens"]) for line in lines}
            assert counts == {(usage["prompt_tokens"], usage["completion_tokens"])}
            assert [line["cached_tokens"] > 0 for line in lines] == [False, True, True, True]
