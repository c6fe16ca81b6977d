"""What Muster sends to TensorRT-LLM and to LightLLM, tried on those engines' own request classes.

Neither publishes its current source as a package. So `TRTLLM_SOURCE` and `LIGHTLLM_SOURCE` name a
checkout of each. The classes are loaded in vLLM's environment, which has the libraries that they
import. Releases differ in what they refuse, so a failure on a new one may show what has changed.
"""

import json
import os
import subprocess
from pathlib import Path

import msgspec
import pytest

from controlplane.capabilities import Engine
from controlplane.workers import Role, Worker
from proxy.lifecycle import canary
from proxy.protocol.fields import encode
from tests.harness import wait_until
from tests.proxy.streams import ask, stream
from tests.real.engines import BIN
from worker_agent.lightllm import messages
from worker_agent.lightllm.handshake import V1_2
from worker_agent.lightllm.rounds import Rounds
from worker_agent.lightllm.sampling import SamplingFields

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
SAMPLED = {"temperature": 0.5, "top_p": 0.9, "seed": 7, "stop": ["zzz"]}
TOOL = {"type": "function", "function": {"name": "f"}}


def checkout(engine):
    """A function that gives the engine's verdict on each of some requests."""
    variable = f"{engine.upper()}_SOURCE"
    if not (folder := os.environ.get(variable)):
        pytest.skip(f"set {variable} to the folder of a checkout: no package has this source")

    def verdicts(requests):
        command = [BIN / "python", Path(__file__).with_name("upstream_classes.py"), folder, engine]
        requests = json.dumps(requests)
        done = subprocess.run(command, input=requests, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return verdicts


@pytest.fixture(scope="module")
def trtllm():
    return checkout("trtllm")


@pytest.fixture(scope="module")
def lightllm():
    return checkout("lightllm")


@pytest.fixture(scope="module")
def trtllm_release(trtllm):
    """The devengine's release that goes with the checkout."""
    handoff = {"request_type": "context_only", "ctx_usage": None}
    [verdict] = trtllm(
        [(COMPLETIONS, {"model": "m", "prompt": "a", "disaggregated_params": handoff})]
    )
    return "mid" if "error" in verdict else "late"


def sent_for_many_requests(cluster, decode, chat_fields):
    """Plain requests, streams that are cut and resumed, LightLLM's routes, and canaries."""
    proxy, sent = cluster.add_proxy(), {}
    wait_until(lambda: all(m["tokenizer"] for m in proxy.state()["routing"]["models"].values()))

    def note(response):
        assert response
        for worker in cluster.workers:
            for seen in worker.stats()["requests"]:
                if seen["path"] in (COMPLETIONS, CHAT):
                    sent[json.dumps(seen)] = seen["path"], seen["body"]

    for prompt, fields in [("Hello", SAMPLED), ([5, 6], {}), (HELLO, SAMPLED | chat_fields)]:
        note(ask(proxy, prompt, **fields).is_success)
        received = decode.stats()["received"]
        decode.inject(cut_after=3, times=1)
        note(stream(proxy, prompt, **fields).done)
        assert decode.stats()["received"] > received + 1
    parameters = {"do_sample": True, "top_k": 5, "max_new_tokens": 2, "return_details": True}
    for path in ("/generate", "/generate_stream"):
        note(proxy.post(path, {"inputs": "Hello", "parameters": parameters}).is_success)

    worker = Worker(
        id="w", url=decode.url, role=Role.DECODE, engine=Engine(decode.record["engine"])
    )
    canaries = [
        (path.decode(), json.loads(encode(body))) for path, body in canary._requests(worker)
    ]
    return [*sent.values(), *(each for each in canaries if each[0] in (COMPLETIONS, CHAT))]


def test_tensorrt_llm_takes_every_leg_continuation_and_canary(trtllm, trtllm_release, cluster):
    _, decode = cluster.add_pair(flags=["--release", trtllm_release])
    sent = sent_for_many_requests(cluster, decode, {"logprobs": True, "user": "u"})
    legs = {body.get("disaggregated_params", {}).get("request_type") for _, body in sent}
    assert legs == {"context_only", "generation_only", None}
    assert [(v, r) for v, r in zip(trtllm(sent), sent, strict=True) if "error" in v] == []


def test_the_devengine_refuses_what_tensorrt_llm_refuses(trtllm, trtllm_release, cluster):
    worker = cluster.add_worker("aggregated", flags=["--release", trtllm_release], register=False)
    oddities = [
        *({"store": False}, {"service_tier": "auto"}, {"cache_salt": "s"}, {"cache_salt": ""}),
        *({"max_completion_tokens": 1}, {"top_logprobs": 0}, {"n": None}, {"suffix": "a"}),
        *({"stream_options": {}}, {"stream": True, "stream_options": {"other": 1}}),
        *({"tool_choice": "auto"}, {"tool_choice": "required", "tools": [TOOL]}, {"priority": 1}),
        *({"prompt_token_ids": [5]}, {"return_token_ids": True}, {"prompt_ignore_length": 1}),
    ]
    requests = [
        (path, {"model": "m", "max_tokens": 1} | prompt | oddity)
        for path, prompt in [(COMPLETIONS, {"prompt": "a"}), (CHAT, {"messages": HELLO})]
        for oddity in oddities
    ]
    ours = [(request, worker.post(*request).is_error) for request in requests]
    assert ours == [(r, "error" in v) for r, v in zip(requests, trtllm(requests), strict=True)]


def test_a_lightllm_server_takes_what_the_proxy_sends(lightllm, cluster):
    worker = cluster.add_worker("aggregated", engine="lightllm")
    sent = sent_for_many_requests(cluster, worker, {})
    # It ignores what it does not know, which is harmless only for a field that changes no text.
    for verdict, request in zip(lightllm(sent), sent, strict=True):
        assert verdict.get("ignored") in ([], ["return_token_ids"]), (verdict, request)


def test_a_lightllm_worker_reads_the_bridges_pickles(lightllm):
    asked = SAMPLED | {"top_k": 7, "min_tokens": 3000, "stop_token_ids": [9], "ignore_eos": True}
    fields = Rounds(msgspec.convert(asked, SamplingFields), [5, 6], 4000).begin()
    sampling = fields.sampling().with_scalars(max_new_tokens=fields.token_limit)
    node = messages.DecodeNode(2**100, 0, "agent", b"metadata", 16, b"pages", 8, 0)
    frames = [
        messages.request(8, [5, 6], sampling),
        messages.request(8, "Hi", SamplingFields(temperature=0).sampling()),
        messages.decode_node(8, node, V1_2),
        messages.abort(8),
    ]
    sampled, greedy, *others = lightllm([("frame", frame.hex()) for frame in frames])

    assert sampled.items() >= {
        "tag": "REQ", "prompt": [5, 6], "group_request_id": 8, "stops": ["zzz", [9]], "seed": 7,
        "do_sample": True, "temperature": 0.5, "top_k": 7, "ignore_eos": True,
        "min_new_tokens": 2048, "max_new_tokens": 2048,
    }.items()  # fmt: skip
    assert (greedy["prompt"], greedy["do_sample"], greedy["top_k"]) == ("Hi", False, 1)
    assert others == [{"tag": "PD_REQ_DECODE_NODE_INFO", "group": 8}, {"tag": "ABORT", "group": 8}]
