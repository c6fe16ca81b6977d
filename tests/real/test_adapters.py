"""A LoRA adapter on real engines, behind agents and a proxy, while it is loaded and unloaded."""

import json
from contextlib import ExitStack

import numpy as np
import pytest

from tests.harness import Route, wait_until
from tests.proxy.streams import ask, stream, text_of
from tests.real.engines import MODEL, START_TIMEOUT, start_sglang, start_vllm

pytestmark = pytest.mark.timeout(START_TIMEOUT + 300)

ADAPTER = "tuned"
ADMIN_KEY = "for-this-test"  # SGLang loads adapters only for a client that has its admin key.
RANK = 8
LAYERS = "base_model.model.model.layers"
PROMPT = "The harbour log says that the wind rose at noon, and the boats came in. " * 5
SPELLINGS = [{"model": ADAPTER}, {"model": f"{MODEL}:{ADAPTER}"}, {"lora_path": ADAPTER}]


@pytest.fixture(scope="module")
def lora(weights, tmp_path_factory):
    """Random weights, which are large enough to change the greedy text."""
    config = json.loads((weights / "config.json").read_text())
    hidden, random = config["hidden_size"], np.random.default_rng(0)
    values = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    header, data = {}, bytearray()
    for layer in range(config["num_hidden_layers"]):
        for module, width in (("q_proj", hidden), ("v_proj", values)):
            for part, shape in (("A", (RANK, hidden)), ("B", (width, RANK))):
                start = len(data)
                data += random.normal(0, 0.1, shape).astype("<f4").tobytes()
                name = f"{LAYERS}.{layer}.self_attn.{module}.lora_{part}.weight"
                header[name] = {"dtype": "F32", "shape": shape, "data_offsets": (start, len(data))}
    folder, index = tmp_path_factory.mktemp("lora"), json.dumps(header).encode()
    index += b" " * (-len(index) % 8)
    tensors = len(index).to_bytes(8, "little") + index + data
    (folder / "adapter_model.safetensors").write_bytes(tensors)
    kind = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "bias": "none"}
    settings = kind | {"target_modules": ["q_proj", "v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def complete(server, prompt=PROMPT, **fields):
    return ask(server, prompt, **{"model": MODEL, "temperature": 0} | fields)


def join(cluster, stack, weights, *workers):
    for worker in workers:
        stack.enter_context(worker.process)
    for worker in workers:
        worker.wait_healthy(START_TIMEOUT)
    cluster.add_agents(*workers, flags=("--tokenizer", weights))
    proxy = cluster.add_proxy("--no-track-routed-blocks")  # So that hits come from KV events.
    wait_until(lambda: [m for m in proxy.state()["routing"]["models"].values() if m["tokenizer"]])
    return proxy


def parents(proxy):
    return {card["id"]: card["parent"] for card in proxy.get("/v1/models").json()["data"]}


def load(proxy, workers, path, lora):
    for worker in workers:
        worker.post(path, {"lora_name": ADAPTER, "lora_path": str(lora)}).raise_for_status()
    # Where workers differ in which of a model's names comes first, either may be the parent.
    wait_until(lambda: parents(proxy).get(ADAPTER) in (MODEL, "alias"))
    wait_until(lambda: complete(proxy, model=ADAPTER).is_success)


def check_answers(proxy, tuned):
    base = text_of(complete(proxy))
    assert base != tuned
    for spelling in SPELLINGS:
        assert text_of(complete(proxy, **spelling)) == tuned
        greedy = {"model": MODEL, "temperature": 0}
        assert stream(proxy, PROMPT, **greedy | spelling).text() == tuned
    assert complete(proxy, model=f"{MODEL}:nosuch").status_code == 404
    assert complete(proxy, lora_path="nosuch").status_code in (400, 404)


def check_caches_are_apart(proxy):
    def hit(model):
        response = complete(proxy, model=model, prompt=f"Another page. {PROMPT}")
        details = response.json()["usage"].get("prompt_tokens_details") or {}
        return Route.of(response).predicted_hit, details.get("cached_tokens", 0)

    assert hit(ADAPTER) == (0, 0)
    predicted, cached = wait_until(lambda: (hits := hit(ADAPTER))[0] and hits)
    assert predicted == cached
    assert hit(MODEL) == (0, 0)


def check_unloading(proxy, workers, path):
    for worker in workers:
        worker.post(path, {"lora_name": ADAPTER}).raise_for_status()
    wait_until(lambda: ADAPTER not in parents(proxy))
    assert [complete(proxy, **spelling).status_code for spelling in SPELLINGS] == [503] * 3


def test_a_vllm_pair_serves_an_alias_and_an_adapter(cluster, weights, lora):
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    flags = ("--enable-lora", "--max-lora-rank", RANK, "--served-model-name")
    with ExitStack() as stack:
        pair = [
            start_vllm("context", weights, cluster.logs, *flags, MODEL, "alias", env=env),
            start_vllm("generation", weights, cluster.logs, *flags, "alias", MODEL, env=env),
        ]
        proxy = join(cluster, stack, weights, *pair)
        assert parents(proxy) == {MODEL: None, "alias": None}
        assert text_of(complete(proxy, model="alias")) == text_of(complete(proxy))
        load(proxy, pair, "/v1/load_lora_adapter", lora)
        check_answers(proxy, text_of(complete(pair[0], model=ADAPTER)))
        check_caches_are_apart(proxy)
        check_unloading(proxy, pair, "/v1/unload_lora_adapter")


def test_sglang_serves_an_adapter(cluster, weights, lora):
    flags = ("--enable-lora", "--max-lora-rank", RANK, "--lora-backend", "torch_native")
    flags += ("--lora-target-modules", "q_proj", "v_proj", "--admin-api-key", ADMIN_KEY)
    with ExitStack() as stack:
        worker = start_sglang("aggregated", weights, cluster.logs, *flags)
        worker.headers = {"authorization": f"Bearer {ADMIN_KEY}"}
        proxy = join(cluster, stack, weights, worker)
        load(proxy, [worker], "/load_lora_adapter", lora)
        tuned = text_of(complete(worker, lora_path=ADAPTER))
        assert text_of(complete(worker, model=ADAPTER)) != tuned  # It ignores the bare name.
        check_answers(proxy, tuned)
        sampling = {"temperature": 0, "max_new_tokens": 12}
        batch = {"text": [PROMPT] * 2, "lora_path": [None, ADAPTER], "sampling_params": sampling}
        texts = [answer["text"] for answer in proxy.post("/generate", batch).json()]
        assert texts == [text_of(complete(proxy)), tuned]
        check_caches_are_apart(proxy)
        check_unloading(proxy, [worker], "/unload_lora_adapter")
