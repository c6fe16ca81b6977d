import httpx
import pytest

from devengine import SIMULATED_TOKENIZER
from devengine.simulated import expected_ids, expected_text, prompt_ids
from tests.devengine.client import (
    cached_tokens,
    choice,
    dual_dispatch,
    events,
    in_background,
    sglang_room,
    text,
)
from tests.harness import wait_until


@pytest.fixture
def context(devengine):
    return devengine("--engine sglang --role prefill --dp-size 2")


@pytest.fixture
def generation(devengine):
    return devengine("--engine sglang --role decode")


@pytest.fixture
def aggregated(devengine):
    return devengine("--engine sglang")


@pytest.mark.parametrize("stream", [False, True])
def test_prefill_gives_one_token_and_decode_gives_them_all(context, generation, prompt, stream):
    prefill, decode = dual_dispatch(context, generation, prompt=prompt, stream=stream)
    assert (text(prefill), text(decode)) == (expected_text(prompt, 1), expected_text(prompt, 16))
    assert generation.stats()["tokens_computed"] == 0


def test_the_old_release_pairs_over_ipv6(devengine):
    flags = "--engine sglang --release 0.5.4 --role"
    prefill, decode = (devengine(f"{flags} {role}", "::1") for role in ("prefill", "decode"))
    assert text(dual_dispatch(prefill, decode, prompt="a")[1]) == expected_text("a", 16)
    assert prefill.get("/server_info").status_code == 404


def test_prefill_computes_nothing_until_decode_comes(context, generation, prompt):
    body, computed = sglang_room(context) | {"prompt": prompt}, context.stats()["tokens_computed"]
    prefill = in_background(context.complete, **body)
    wait_until(lambda: context.stats()["pinned"] == 1)
    assert context.stats()["tokens_computed"] == computed
    assert generation.complete(**body).is_success
    assert prefill.result().is_success


def test_a_room_is_single_use(context, generation):
    room = {"bootstrap_room": 77, "prompt": "a"}
    dual_dispatch(context, generation, **room)
    misused = generation.stats()["misused"]
    assert [leg.status_code for leg in dual_dispatch(context, generation, **room)] == [500, 500]
    assert generation.stats()["misused"] == misused + 1


def test_legs_with_different_prompts_both_fail(context, generation):
    room = sglang_room(context)
    prefill = in_background(context.complete, **room, prompt="a")
    [event] = events(generation.complete(**room, prompt="b", stream=True))
    assert "another prompt" in event["error"]["message"]
    assert prefill.result().status_code == 500


@pytest.mark.parametrize("role", ["context", "generation"])
def test_a_lone_leg_waits_until_it_is_aborted_or_closed(context, role, request):
    worker = request.getfixturevalue(role)
    leg = in_background(worker.complete, **sglang_room(context), prompt="a", rid=role)
    wait_until(lambda: worker.stats()["open"] == 1)
    worker.post("/abort_request", json={"rid": role})
    assert choice(leg.result())["finish_reason"] == "abort"
    with pytest.raises(httpx.ReadTimeout):
        worker.post("/v1/completions", json=sglang_room(context) | {"prompt": "a"}, timeout=0.1)
    wait_until(lambda: worker.stats().items() >= {"open": 0, "pinned": 0}.items())


def test_an_abort_that_comes_first_kills_the_request_with_that_id(aggregated):
    aggregated.post("/abort_request", json={"rid": "early"})
    assert choice(aggregated.complete(prompt="a", rid="early"))["finish_reason"] == "abort"


@pytest.mark.parametrize(
    "extra", [{"bootstrap_room": None}, {"bootstrap_room": [1]}, {"n": 2}, {"routed_dp_rank": 2}]
)
def test_what_cannot_be_paired_is_refused(context, extra):
    response = context.complete(**sglang_room(context) | extra, prompt="a")
    assert (response.status_code, response.json()["object"]) == (400, "error")


def test_the_room_picks_the_prefill_rank(context, generation, prompt):
    def hits(room):
        return cached_tokens(
            dual_dispatch(context, generation, prompt=prompt, bootstrap_room=room)[1]
        )

    assert [bool(hits(room)) for room in (1000, 1001, 1002)] == [False, False, True]
    disagreeing = sglang_room(context) | {"bootstrap_room": 1004, "routed_dp_rank": 1}
    assert context.complete(**disagreeing, prompt="a").status_code == 500


def test_a_native_batch_has_prompt_logprobs_on_prefill_only(context, generation):
    body = {"text": ["abc", "de"], "rid": "r", "return_logprob": True, "logprob_start_len": 0}
    legs = dual_dispatch(context, generation, "/generate", **body)
    prefill, decode = ([item["meta_info"] for item in leg.json()] for leg in legs)
    assert [item["text"] for item in legs[1].json()] == [
        expected_text(t, 128) for t in body["text"]
    ]
    assert [meta["id"] for meta in decode] == ["r_0", "r_1"]
    assert [entry[1] for entry in prefill[0]["input_token_logprobs"]] == prompt_ids("abc")
    assert prefill[0]["finish_reason"] == {"type": "length", "length": 0, "ignored_stop": None}
    assert decode[0]["input_token_logprobs"] == []
    assert len(decode[0]["output_token_logprobs"]) == 128


def test_a_native_stream_is_cumulative(aggregated):
    body = {"input_ids": [5, 6], "stream": True, "sampling_params": {"max_new_tokens": 3}}
    seen = [(e["text"], e["output_ids"]) for e in events(aggregated.post("/generate", json=body))]
    assert seen == [(expected_text([5, 6], n), expected_ids([5, 6], n)) for n in (1, 2, 3)]


def test_an_unknown_sampling_parameter_is_refused(aggregated):
    response = aggregated.post(
        "/generate", json={"text": "a", "sampling_params": {"max_tokens": 1}}
    )
    assert "max_tokens" in response.json()["error"]


def test_a_worker_describes_itself(context):
    info = context.get("/server_info").json()
    assert (info["disaggregation_mode"], info["dp_size"], info["page_size"]) == ("prefill", 2, 32)
    assert info["tokenizer_path"] == str(SIMULATED_TOKENIZER)
    assert [load["dp_rank"] for load in context.get("/v1/loads").json()["loads"]] == [0, 1]


def test_flushing_empties_the_cache(aggregated, prompt):
    aggregated.complete(prompt=prompt)
    aggregated.post("/flush_cache").raise_for_status()
    assert cached_tokens(aggregated.complete(prompt=prompt)) == 0


def test_embeddings_rerank_and_responses(aggregated):
    a, b, again = aggregated.post("/v1/embeddings", json={"input": ["a", "b", "a"]}).json()["data"]
    assert a["embedding"] == again["embedding"] != b["embedding"]
    ranked = aggregated.post("/v1/rerank", json={"query": "cat", "documents": ["dog", "a cat"]})
    assert [result["index"] for result in ranked.json()] == [1, 0]
    asked = {"input": "Hi", "max_output_tokens": 4}
    [message] = aggregated.post("/v1/responses", json=asked).json()["output"]
    assert message["content"][0]["text"] == expected_text([{"role": "user", "content": "Hi"}], 4)
    streamed = aggregated.post("/v1/responses", json=asked | {"stream": True})
    assert streamed.text.split("\n\n")[-2].startswith("event: response.incomplete\ndata: ")
