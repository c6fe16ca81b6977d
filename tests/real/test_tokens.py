"""Real engines that were started with a template and sampling defaults of their own.

The proxies are told of neither, so they have to take the engine's word.
"""

import asyncio
import json
import os
import shutil
from dataclasses import replace

import pytest

from muster.doctor.cutter import cutter_before
from tests.harness import Cluster, Route, wait_until
from tests.proxy.streams import ask, stream
from tests.real.engines import MODEL, START_TIMEOUT, start_sglang, start_vllm

pytestmark = pytest.mark.timeout(START_TIMEOUT + 240)

PAGE_TOKENS, POOL_TOKENS = 16, 112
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


@pytest.mark.parametrize("built_in", [(), ("--chat-template", "chatml")], ids=["jinja", "built-in"])
async def test_sglangs_chats_go_on_from_the_same_prompt_with_the_same_sampling(
    tmp_path, weights, flags, built_in
):
    greedy = shutil.copytree(weights, tmp_path / "greedy", copy_function=os.symlink)
    (greedy / "generation_config.json").unlink(missing_ok=True)
    (greedy / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    flags = (*(built_in or flags), "--max-total-tokens", POOL_TOKENS)
    worker = start_sglang("aggregated", greedy, tmp_path, *flags)
    requests = [{"max_tokens": 24}, {"max_tokens": 24, "logprobs": True}, {"max_tokens": None}]

    def compare(cluster, cutter):
        worker.wait_healthy(START_TIMEOUT)
        worker.record["cache_tokens"] = POOL_TOKENS
        register(cluster, replace(worker, url=cutter.url), "sglang", weights)
        proxy = cluster.add_proxy("--silence-timeout", 60)
        for fields in requests:
            unbroken = stream(worker, STORY, model=MODEL, **fields)
            cutter.arm()
            resumed = stream(proxy, STORY, model=MODEL, **fields)
            assert cutter.has_cut
            assert (resumed.finish_reasons(), resumed.done) == (unbroken.finish_reasons(), True)
            if fields["max_tokens"]:
                assert (resumed.text(), resumed.usage()) == (unbroken.text(), unbroken.usage())
            else:  # SGLang rounds a prompt up to whole pages before it gives the answer the rest.
                shorter, longer = sorted([resumed.text(), unbroken.text()], key=len)
                assert longer.startswith(shorter)
                assert abs(unbroken.usage()[1] - resumed.usage()[1]) < PAGE_TOKENS
        filling = {"inputs": "Once", "parameters": {"ignore_eos": True}}
        assert proxy.post("/generate", filling).json()["count_output_tokens"] > 16

    with worker.process, Cluster(tmp_path) as cluster:
        async with cutter_before(worker.url) as cutter:
            await asyncio.to_thread(compare, cluster, cutter)
