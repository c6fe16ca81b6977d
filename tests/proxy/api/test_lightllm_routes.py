"""LightLLM's own routes on a proxy, with each engine behind it."""

import json

import pytest

from devengine.simulated import expected_ids, expected_text, prompt_ids
from tests.harness import http, wait_until

ENGINES = ("trtllm", "sglang", "vllm", "openai", "lightllm")  # Each serves a model of its name.
CONTEXT_LENGTH = 200
PROMPT = "Once upon a time"
INPUT_USAGE = {
    "input_text_tokens": len(prompt_ids(PROMPT)),
    "input_audio_tokens": 0,
    "input_image_tokens": 0,
}
IMAGE = {"images": [{"type": "base64", "data": "AAAA"}], "audios": []}


@pytest.fixture(scope="module")
def workers(module_cluster):
    """The one that decodes, by engine."""
    options = {
        "flags": ["--max-model-len", CONTEXT_LENGTH],
        "record": {"max_model_len": CONTEXT_LENGTH},
    }
    return {
        engine: module_cluster.add_pair(engine, model=engine, **options)[1]
        if engine in ("trtllm", "sglang")
        else module_cluster.add_worker("aggregated", engine=engine, model=engine, **options)
        for engine in ENGINES
    }


@pytest.fixture(scope="module")
def proxy(module_cluster, workers):
    proxy = module_cluster.add_proxy()
    wait_until(lambda: all(m["tokenizer"] for m in proxy.state()["routing"]["models"].values()))
    return proxy


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


def generate(proxy, engine, path="/generate", body=None, **parameters):
    return proxy.post(
        path, {"model": engine, "inputs": PROMPT, "parameters": parameters} | (body or {})
    )


def events(response):
    *frames, rest = response.text.split("\n\n")
    assert rest == ""
    assert all(frame.startswith("data:{") for frame in frames), response.text
    return [json.loads(frame.removeprefix("data:")) for frame in frames]


def streamed_text(response):
    return "".join(event["token"]["text"] for event in events(response))


def test_generate_has_lightllm_s_shape(proxy, engine):
    reply = generate(proxy, engine, max_new_tokens=5, do_sample=False, temperature=2).json()
    logprobs = reply.pop("logprobs")
    assert reply == {
        "generated_text": [expected_text(PROMPT, 5)],
        "count_output_tokens": 5,
        "finish_reason": "length",
        "prompt_tokens": len(prompt_ids(PROMPT)),
        "input_usage": INPUT_USAGE,
    }
    if engine in ("trtllm", "openai"):  # Some of their releases refuse a request for logprobs.
        assert logprobs is None
        logprobs = generate(proxy, engine, max_new_tokens=5, return_details=True).json()["logprobs"]
    assert [int(key) for entry in logprobs for key in entry] == expected_ids(PROMPT, 5)
    [first] = logprobs[0].values()
    assert first["decoded_token"] == expected_text(PROMPT, 1)
    assert first["logprob"] < 0


def test_a_stream_has_an_event_for_each_token_and_no_done(proxy, engine):
    stream = events(generate(proxy, engine, "/generate_stream", max_new_tokens=3))
    tokens = [event["token"] for event in stream]
    assert [token["id"] for token in tokens] == expected_ids(PROMPT, 3)
    assert [token["count_output_tokens"] for token in tokens] == [1, 2, 3]
    assert tokens[-1]["prompt_tokens"] == len(prompt_ids(PROMPT))
    assert stream[-1]["input_usage"] == INPUT_USAGE
    if engine not in ("trtllm", "openai"):
        assert all(t["logprobs"][str(t["id"])]["logprob"] == t["logprob"] for t in tokens)
    assert [(event["finished"], event["finish_reason"]) for event in stream] == [
        (False, None),
        (False, None),
        (True, "length"),
    ]


def test_a_broken_stream_is_resumed(proxy, workers, engine):
    workers[engine].inject(cut_after=4, times=1)
    response = generate(proxy, engine, "/generate_stream", max_new_tokens=12)
    assert streamed_text(response) == expected_text(PROMPT, 12)
    assert [event["token"]["count_output_tokens"] for event in events(response)] == [*range(1, 13)]
    assert workers[engine].stats()["requests"][-1]["body"]["max_tokens"] == 8


def test_samples_and_details_are_lists(proxy, engine):
    parameters = {"do_sample": True, "seed": 3, "max_new_tokens": 2, "return_details": True}
    reply = generate(proxy, engine, n=2, best_of=2, **parameters).json()
    assert reply["generated_text"] == [expected_text(PROMPT, 2, seed=seed) for seed in (3, 4)]
    assert (reply["count_output_tokens"], reply["finish_reason"]) == ([2, 2], ["length"] * 2)
    assert [token["id"] for token in reply["tokens"][1]] == expected_ids(PROMPT, 2, seed=4)
    assert reply["tokens"][1][1]["cumlogprob"] < reply["tokens"][1][1]["logprob"] < 0


@pytest.mark.parametrize(
    "limit", [{}, {"max_new_tokens": CONTEXT_LENGTH - 1}], ids=["none", "huge"]
)
def test_an_answer_is_bounded_by_the_context_and_not_refused(proxy, engine, limit):
    assert generate(proxy, engine, **limit).json()["generated_text"] == [expected_text(PROMPT)]


def test_the_root_streams_if_asked_and_stop_sequences_act(proxy):
    stop = expected_text(PROMPT, 3).removeprefix(expected_text(PROMPT, 2))
    parameters = {"max_new_tokens": 9, "stop_sequences": stop}
    whole = generate(proxy, "vllm", "/", **parameters).json()
    assert (whole["generated_text"], whole["finish_reason"]) == ([expected_text(PROMPT, 2)], "stop")
    stream = generate(proxy, "vllm", "/", {"stream": True}, **parameters)
    assert streamed_text(stream) == expected_text(PROMPT, 2)


def test_generate_without_inputs_is_still_sglang_s(proxy):
    body = {"model": "sglang", "text": PROMPT, "sampling_params": {"max_new_tokens": 2}}
    assert proxy.post("/generate", body).json()["text"] == expected_text(PROMPT, 2)


def test_parameters_go_by_their_openai_names(proxy, workers):
    schema = {"type": "object"}
    parameters = {"min_new_tokens": 2, "top_k": 5, "guided_json": json.dumps(schema), "seed": -1}
    idle = {"input_penalty": False, "regular_constraint": "", "add_special_tokens": True}
    assert generate(proxy, "trtllm", do_sample=True, **parameters, **idle).is_success
    sent = workers["trtllm"].stats()["requests"][-1]["body"]
    assert (sent["min_tokens"], sent["top_k"], sent["temperature"]) == (2, 5, 1)
    assert sent["response_format"]["json_schema"]["schema"] == schema
    assert not {"seed", *idle} & sent.keys()


@pytest.mark.parametrize(
    "parameters",
    [
        {"regular_constraint": "a+"},
        {"allowed_token_ids": [5]},
        {"add_special_tokens": False},
        {"exponential_decay_length_penalty": [4, 1.5]},
        {"stop_sequences": [[5, 6]]},
        {"never_heard_of": 1},
        {"best_of": 9},
        {"best_of": 2, "n": 3},
        {"max_new_tokens": 0},
        {"max_new_tokens": "many"},
        {"guided_json": "{"},
        {"guided_json": '{"a":' * 500 + "1" + "}" * 500},
    ],
    ids=lambda parameters: str(parameters)[:40],
)
def test_what_cannot_be_carried_over_is_refused_by_name(proxy, parameters):
    response = generate(proxy, "sglang", **parameters)
    assert (response.status_code, response.json()["error"]["param"]) == (
        400,
        next(iter(parameters)),
    )


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        ("/", {"inputs": None}, "inputs"),
        ("/generate", {"inputs": {}}, "inputs"),
        ("/generate", {"parameters": []}, "parameters"),
        ("/generate", {"multimodal_params": IMAGE}, "multimodal_params"),
        ("/tokens", {"text": "a", "multimodal_params": IMAGE}, "multimodal_params"),
        ("/tokens", {}, "text"),
        ("/generate_stream", {"parameters": {"best_of": 2}}, "best_of"),
    ],
)
def test_a_bad_body_is_refused_by_name(proxy, path, body, name):
    response = generate(proxy, "vllm", path, body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, name)


def test_multimodal_input_goes_to_a_lightllm_server_as_it_is(proxy, workers):
    body, seen = {"multimodal_params": IMAGE}, "<image>" + PROMPT
    parameters = {"max_new_tokens": 3, "move_kv_to_decode_node": {"ip": "127.0.0.1"}}
    whole = generate(proxy, "lightllm", "/generate", body, **parameters)
    assert whole.json()["generated_text"] == [expected_text(seen, 3)]
    stream = generate(proxy, "lightllm", "/generate_stream", body, **parameters)
    assert streamed_text(stream) == expected_text(seen, 3)
    sent = workers["lightllm"].stats()["requests"][-1]["body"]
    assert (sent["multimodal_params"], sent["parameters"]) == (IMAGE, {"max_new_tokens": 3})
    count = proxy.post("/tokens", {"model": "lightllm", "text": PROMPT} | body)
    assert count.json() == {"ntokens": len(prompt_ids(seen))}


def test_a_score_comes_from_a_worker_that_has_one(proxy, workers):
    direct = workers["lightllm"].post("/get_score", {"chat": PROMPT}).json()
    assert proxy.post("/get_score", {"model": "lightllm", "chat": PROMPT}).json() == direct
    refused = proxy.post("/get_score", {"model": "vllm", "chat": PROMPT})
    assert refused.is_client_error
    assert "aggregated lightllm" in refused.json()["error"]["message"]


def test_the_routes_that_describe_a_server(proxy):
    count = proxy.post("/tokens", {"model": "trtllm", "text": PROMPT, "parameters": {}})
    assert count.json() == {"ntokens": len(prompt_ids(PROMPT))}
    assert proxy.get("/get_model_name?model=vllm").json() == {"model_name": "vllm"}
    assert proxy.post("/liveness").json() == proxy.get("/readiness").json() == {"status": "ok"}
    assert proxy.get("/healthz").json() == {"message": "Ok"}
    assert proxy.post("/v1/models").json() == proxy.get("/v1/models").json()
    assert http().head(proxy.url + "/health").status_code == 200


@pytest.mark.parametrize("busy", ["lightllm", "vllm"], ids=["reported", "booked"])
def test_token_load_is_the_cluster_s(proxy, workers, busy):
    def load():
        return proxy.get("/token_load").json()["current_load"]

    wait_until(lambda: load() == 0)
    workers[busy].inject(stall_after=1)
    body = {"model": busy, "inputs": PROMPT, "parameters": {"max_new_tokens": 5}}
    with http().stream("POST", proxy.url + "/generate_stream", json=body):
        wait_until(lambda: 0 < load() < 1)
    workers[busy].inject()


def test_an_agent_registers_a_whole_server_as_aggregated(cluster):
    proxy = cluster.add_proxy("--api-key", "key")
    assert proxy.get("/liveness").status_code == 200
    assert proxy.get("/readiness").status_code == proxy.get("/healthz").status_code == 503

    worker = cluster.add_worker("aggregated", engine="lightllm", register=False)
    cluster.proxies.clear()  # The harness has no key with which to ask it about its workers.
    cluster.add_agents(worker)
    record = cluster.etcd.records("trtllm/")[worker.id]
    assert (record["engine"], record["url"]) == ("lightllm", worker.url)
    proxy.headers = {"authorization": "Bearer key"}
    proxy.wait_for(worker)
    assert proxy.get("/get_model_name").json() == {"model_name": "simulated"}
    assert proxy.complete().json()["choices"][0]["text"] == expected_text("Hello", 4)
