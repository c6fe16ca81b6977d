"""SGLang's own routes, and those that need an aggregated worker."""

import pytest

from devengine.simulated import expected_text
from tests.proxy.streams import Stream, ask

SAMPLING = {"sampling_params": {"max_new_tokens": 6, "temperature": 0}}


def generate(server, **fields):
    return server.post("/generate", SAMPLING | fields)


@pytest.mark.parametrize(("name", "prompt"), [("text", "Hello"), ("input_ids", [5, 6, 7])])
def test_generate_takes_text_or_ids(stage, proxy, name, prompt):
    stage.cast("sglang")
    assert generate(proxy, **{name: prompt}).json()["text"] == expected_text(prompt, 6)
    streamed = Stream.of(generate(proxy, **{name: prompt}, stream=True))
    assert [c["text"] for c in streamed.chunks] == [expected_text(prompt, n) for n in range(1, 7)]
    assert streamed.done


@pytest.mark.parametrize(("name", "batch"), [("text", ["a", "b"]), ("input_ids", [[1], [2, 3]])])
def test_a_batch_may_have_parameters_for_each_prompt(stage, proxy, name, batch):
    stage.cast("sglang")
    fields = {name: batch, "sampling_params": [{"max_new_tokens": 2}, {"max_new_tokens": 3}]}
    expected = [expected_text(batch[0], 2), expected_text(batch[1], 3)]
    assert [item["text"] for item in generate(proxy, **fields).json()] == expected
    chunks = Stream.of(generate(proxy, **fields, stream=True)).chunks
    assert {chunk["index"]: chunk["text"] for chunk in chunks} == dict(enumerate(expected))


def test_generate_splits_samples(stage, proxy):
    stage.cast("sglang")
    items = generate(proxy, text="a", sampling_params={"n": 2, "max_new_tokens": 2}).json()
    assert [item["text"] for item in items] == [expected_text("a", 2)] * 2


def test_prompt_logprobs_are_merged_from_prefill(stage, proxy):
    stage.cast("sglang")
    fields = {"input_ids": [5, 6, 7], "return_logprob": True, "logprob_start_len": 0}
    whole = generate(proxy, **fields).json()
    streamed = Stream.of(generate(proxy, **fields, stream=True)).chunks[-1]
    batched, _ = generate(proxy, **fields | {"input_ids": [[5, 6, 7], [8]]}).json()
    for reply in (whole, streamed, batched):
        assert [entry[1] for entry in reply["meta_info"]["input_token_logprobs"]] == [5, 6, 7]
        assert len(reply["meta_info"]["output_token_logprobs"]) == 6


@pytest.mark.parametrize("leg", [0, 1])
def test_waiting_for_prompt_logprobs_does_not_hide_a_failure(stage, proxy, leg):
    stage.cast("sglang")[leg].inject(status=500, times=1)
    assert generate(proxy, text="a", return_logprob=True).json()["text"] == expected_text("a", 6)


def test_a_native_stream_that_breaks_ends_in_an_error(stage, proxy):
    stage.cast("sglang")[1].inject(cut_after=2)
    broken = Stream.of(generate(proxy, text="a", stream=True))
    assert (len(broken.chunks), broken.done, broken.error["code"]) == (2, False, "worker_cut")


@pytest.mark.parametrize(
    ("fields", "named"), [({}, "text"), ({"text": ["a"], "lora_path": [1, 2]}, "lora_path")]
)
def test_a_bad_generate_request_is_told_why(stage, proxy, fields, named):
    stage.cast("sglang")
    response = generate(proxy, **fields)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_generate_needs_sglang(stage, proxy):
    stage.cast("trtllm")
    response = generate(proxy, text="a")
    assert response.status_code == 400
    assert "sglang" in response.json()["error"]["message"]


def test_echoed_logprobs_are_refused_by_name(stage, proxy):
    stage.cast("sglang")
    assert ask(proxy, "a", echo=True, logprobs=0).json()["error"]["param"] == "echo"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", {"input": ["a", "b"]}),
        ("/v1/rerank", {"query": "a", "documents": ["b", "c"]}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 3, "truncation": "auto"}),
    ],
)
def test_routes_without_a_hand_off_need_an_aggregated_worker(stage, proxy, path, body):
    stage.cast("sglang")
    refused = proxy.post(path, body)
    assert refused.status_code == 400
    assert "aggregated" in refused.json()["error"]["message"]
    (worker,) = stage.cast("sglang", aggregated=1)
    assert proxy.post(path, body).status_code == 200
    assert worker.last_request()["body"] == body | {"model": "simulated"}


def test_stateful_responses_are_refused(stage, proxy):
    response = proxy.post("/v1/responses", {"input": "a", "previous_response_id": "resp_1"})
    assert response.json()["error"]["param"] == "previous_response_id"


def test_health_generate_proves_the_hand_off(stage, proxy):
    prefill, decode = stage.cast("sglang")
    assert proxy.get("/health_generate").status_code == 200
    decode.inject(transfer_fails_from=prefill.port)
    assert proxy.get("/health_generate").status_code == 502


def test_health_generate_picks_a_model_that_can_be_served_unless_told_which(stage, proxy, scripted):
    scripted(lambda _: [], model="a-model-without-decode", server_role="CONTEXT")
    stage.cast("sglang")
    assert proxy.get("/health_generate").status_code == 200
    assert proxy.get("/health_generate?model=a-model-without-decode").status_code == 503


def test_flushing_caches_is_for_operators(stage, proxy):
    prefill, decode = stage.cast("sglang")
    ask(proxy, [1] * 100)
    assert proxy.post("/flush_cache").status_code == 404
    assert prefill.stats()["cached_blocks"] != [0]
    assert proxy.admin.post("/flush_cache").json()["flushed"] == [prefill.id, decode.id]
    assert prefill.stats()["cached_blocks"] == [0]


def test_server_info_comes_from_a_living_worker_and_without_its_key(cluster):
    flags = ("--release", "0.5.4", "--api-key", "hunter2")
    prefill, _ = cluster.add_pair("sglang", flags=flags)
    proxy = cluster.add_proxy("--worker-api-key", "hunter2")
    assert "hunter2" in prefill.get("/get_server_info", headers=bearer("hunter2")).text
    prefill.process.kill()
    for path in ("/server_info", "/get_server_info", "/model_info", "/get_model_info"):
        response = proxy.get(path)
        assert response.json()["model_path"]
        assert "hunter2" not in response.text
        assert "127.0.0.1" not in response.text


def bearer(key):
    return {"authorization": f"Bearer {key}"}
