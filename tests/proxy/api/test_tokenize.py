"""`/tokenize` and `/detokenize` give the engine's tokens, whether or not it has those routes."""

import json

import pytest

from devengine.simulated import prompt_ids
from tests.harness import wait_until
from tests.proxy.scripted import Status
from tests.proxy.streams import HELLO


@pytest.fixture(params=["vllm", "sglang", "trtllm"])
def served(request, stage, proxy):
    stage.cast(request.param)
    wait_until(lambda: proxy.state()["routing"]["models"]["simulated"]["tokenizer"])
    return proxy


def test_text_and_chats_are_tokenized_and_come_back(served):
    for name, prompt in (("messages", HELLO), ("prompt", "Hello, 世界")):
        found = served.post("/tokenize", {"model": "simulated", name: prompt}).json()
        assert found["tokens"] == list(prompt_ids(prompt))
        assert found["count"] == len(found["tokens"]) < found["max_model_len"]
    back = served.post("/detokenize", {"tokens": found["tokens"]}).json()
    assert back == {"prompt": "Hello, 世界", "text": "Hello, 世界"}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {}),
        ("/tokenize", {"prompt": "a", "messages": HELLO}),
        ("/tokenize", {"prompt": 5}),
        ("/tokenize", {"messages": "Hello"}),
        ("/detokenize", {}),
        ("/detokenize", {"tokens": ["a"]}),
        ("/detokenize", {"tokens": [-1]}),
    ],
)
def test_a_bad_body_is_refused(served, path, body):
    response = served.post(path, body)
    assert response.status_code == 400
    assert response.json()["error"]["message"]


def test_the_engines_own_template_decides(stage, proxy, tmp_path_factory):
    template = tmp_path_factory.getbasetemp() / "bare.jinja"
    template.write_text("{{ messages[0].content }}")
    stage.cast("sglang", flags=("--chat-template", template), aggregated=1)
    assert proxy.post("/v1/tokenize", {"messages": HELLO}).json()["tokens"] == list(
        prompt_ids("Hello")
    )


def test_a_request_that_a_worker_cannot_read_costs_others_nothing(proxy, scripted):
    def script(body):
        return [Status(500), "{}"] if body["prompt"] == "odd" else [json.dumps({"tokens": [1]})]

    scripted(script, tokenizes=True)
    proxy.post("/tokenize", {"prompt": "odd"})
    assert proxy.post("/tokenize", {"prompt": "plain"}).json()["tokens"] == [1]
