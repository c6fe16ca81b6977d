"""Real vLLM's prefill and decode over its MooncakeConnector, on TCP."""

import json
from pathlib import Path

import pytest

from tests.harness import Route, free_port, wait_until
from tests.proxy.streams import ask, stream, text_of
from tests.real.clusters import add_proxy, hits
from tests.real.engines import (
    MODEL,
    START_TIMEOUT,
    require_mooncake,
    start_vllm,
    transferred_tokens,
)

pytestmark = pytest.mark.timeout(START_TIMEOUT + 120)

GREEDY = {"model": MODEL, "temperature": 0}
STORY = [{"role": "user", "content": "Write a short story about a lighthouse."}]


def start(role, weights, logs, bootstrap_port):
    transfer = {
        "kv_connector": "MooncakeConnector",
        "kv_role": "kv_producer" if role == "context" else "kv_consumer",
        "kv_connector_extra_config": {"mooncake_protocol": "tcp"},
    }
    env = {"VLLM_MOONCAKE_BOOTSTRAP_PORT": str(bootstrap_port), "MC_FORCE_TCP": "1"}
    return start_vllm(
        *(role, weights, logs, "--kv-transfer-config", json.dumps(transfer)),
        *("--worker-extension-cls", "mooncake_on_cpu.Extension"),
        env=env | {"PYTHONPATH": str(Path(__file__).parent)},
    )


@pytest.fixture(scope="module")
def cluster(module_cluster, weights):
    require_mooncake()
    cluster, port = module_cluster, free_port()
    prefill, decode = (start(r, weights, cluster.logs, port) for r in ("context", "generation"))
    with prefill.process, decode.process:
        cluster.workers += [prefill, decode]
        for worker in cluster.workers:
            worker.wait_healthy(START_TIMEOUT)
        flags = "--tokenizer", weights, "--kv-connector", "MooncakeConnector"
        cluster.add_agents(prefill, flags=(*flags, "--bootstrap-port", port))
        cluster.add_agents(decode, flags=flags)
        add_proxy(cluster, "--max-retries", 0)
        yield cluster


def alone(cluster, prompt, **fields):
    """What one instance says, with no proxy and no hand-off."""
    return ask(cluster.workers[0], prompt, **GREEDY | fields)


def pinned(prefill) -> bool:
    """Whether any of its blocks belong to a request."""
    lines = prefill.get("/metrics").text.splitlines()
    (usage,) = (line for line in lines if line.startswith("vllm:kv_cache_usage_perc"))
    return float(usage.split()[-1]) > 0


@pytest.mark.parametrize("prompt", ["The harbour log says that", STORY])
def test_greedy_text_through_a_transfer_equals_one_instances(cluster, prompt):
    proxy, decode = cluster.proxies[0], cluster.workers[1]
    before, reference = transferred_tokens(decode), alone(cluster, prompt)
    streamed = stream(proxy, prompt, **GREEDY)
    assert text_of(ask(proxy, prompt, **GREEDY)) == streamed.text() == text_of(reference)
    prompt_tokens = reference.json()["usage"]["prompt_tokens"]
    wait_until(lambda: transferred_tokens(decode) >= before + prompt_tokens)


def test_each_prompt_of_a_batch_gets_its_own_answer(cluster):
    batch = ["The capital of France is", "The capital of Japan is"]
    response = ask(cluster.proxies[0], batch, **GREEDY)
    texts = [text_of(response, index) for index in range(2)]
    assert texts == [text_of(alone(cluster, prompt)) for prompt in batch]


def test_usage_has_the_prefill_workers_cache_hits(cluster):
    responses = [ask(cluster.proxies[0], [1000] * 100, **GREEDY, max_tokens=2) for _ in range(2)]
    assert [hits(response) for response in responses] == [(0, 0), (96, 96)]


def test_an_answer_that_stops_at_its_first_token_leaves_no_blocks_pinned(cluster):
    prompt = "The capital of Italy is"
    first = alone(cluster, prompt, max_tokens=1, return_token_ids=True).json()["choices"][0]
    for stop in ({"stop": [first["text"]]}, {"stop_token_ids": first["token_ids"]}):
        response = ask(cluster.proxies[0], prompt, **GREEDY, **stop)
        assert text_of(response) == text_of(alone(cluster, prompt, **stop))
        assert response.json()["choices"][0]["finish_reason"] == "stop"
        assert Route.of(response).generation == cluster.workers[1].id
    wait_until(lambda: not pinned(cluster.workers[0]))
