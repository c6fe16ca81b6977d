"""Real engines that were started with a template and sampling defaults of their own.

The proxies are told of neither, so they have to take the engine's word.
"""

import json
import os
import shutil

import pytest

from tests.harness import Cluster, Route, wait_until
from tests.proxy.streams import ask, await_first_token, finish_stream, open_request, stream
from tests.real.engines import MODEL, START_TIMEOUT, start_sglang, start_vllm

pytestmark = pytest.mark.timeout(START_TIMEOUT + 240)

TEMPLATE = (
    "<|im_start|>system\nYou are {{ persona }}. You answer at length.<|im_end|>\n"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
PARTS = [{"type": "text", "text": text} for text in ("Write a story", "about a lighthouse.")]
STORY = [{"role": "user", "content": PARTS}]


def register(cluster, worker, engine, weights):
    worker.wait_healthy(START_TIMEOUT)
    worker.id = f"{engine}-{worker.url.rpartition(':')[2]}"
    worker.record |= {"schema": 1, "url": worker.url, "engine": engine, "model": MODEL}
    worker.record |= {"tokenizer": str(weights), "max_model_len": 2048}
    cluster.register(worker)


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "template.jinja").write_text(TEMPLATE)
    defaults = json.dumps({"persona": "an old sailor", "enable_thinking": False})
    return (
        "--chat-template",
        tmp_path / "template.jinja",
        "--default-chat-template-kwargs",
        defaults,
    )


@pytest.mark.parametrize(("engine", "start"), [("vllm", start_vllm), ("sglang", start_sglang)])
def test_routing_notices_the_template_and_asks_the_engine(tmp_path, weights, flags, engine, start):
    worker = start("aggregated", weights, tmp_path, *flags)
    with worker.process, Cluster(tmp_path) as cluster:
        register(cluster, worker, engine, weights)
        proxy = cluster.add_proxy()
        wait_until(lambda: proxy.state()["routing"]["models"][MODEL]["tokenizer"])

        def counts(**fields):
            response = ask(proxy, STORY, model=MODEL, max_tokens=1, **fields)
            return Route.of(response).prompt, response.json()["usage"]["prompt_tokens"]

        ours, theirs = counts()
        assert ours != theirs
        assert proxy.state()["routing"]["models"][MODEL]["token_mismatch"]
        assert counts() == (theirs, theirs)
        assert len(set(counts(reasoning_effort="low", chat_template_kwargs={"persona": "I"}))) == 1
        tokens = proxy.post("/tokenize", {"model": MODEL, "messages": STORY}).json()["tokens"]
        assert len(tokens) == theirs
        assert "an old sailor" in proxy.post("/detokenize", {"tokens": tokens}).json()["prompt"]


def test_sglangs_chats_go_on_from_the_same_prompt_with_the_same_sampling(tmp_path, weights, flags):
    greedy = shutil.copytree(weights, tmp_path / "greedy", copy_function=os.symlink)
    (greedy / "generation_config.json").unlink(missing_ok=True)
    (greedy / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    flags = (*flags, "--max-total-tokens", 384, "--reasoning-parser", "qwen3")
    victim, survivor = (start_sglang("aggregated", greedy, tmp_path, *flags) for _ in "ab")
    requests = [
        {"max_tokens": 60, "min_tokens": 60},
        {"max_tokens": 60, "min_tokens": 60, "logprobs": True},
        {"max_tokens": None},
    ]
    options = {"model": MODEL, "stream": True, "stream_options": {"include_usage": True}}
    with victim.process, survivor.process, Cluster(tmp_path) as cluster:
        register(cluster, victim, "sglang", weights)
        survivor.wait_healthy(START_TIMEOUT)
        expected = [stream(survivor, STORY, **options | fields) for fields in requests]
        proxy = cluster.add_proxy()
        sockets = [open_request(proxy, STORY, **options | fields) for fields in requests]
        for sock in sockets:
            await_first_token(sock)
        victim.process.kill()
        register(cluster, survivor, "sglang", weights)

        for resumed, unbroken in zip(map(finish_stream, sockets), expected, strict=True):
            assert (resumed.text(), resumed.done) == (unbroken.text(), True)
            assert len(resumed.text()) > 100
            assert resumed.usage()[0] == unbroken.usage()[0]
        assert proxy.process.log.count(f"{victim.id} closed the connection") == len(requests)
