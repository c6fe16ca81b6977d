"""Batches and `n` above 1."""

import pytest

from devengine.simulated import expected_text, prompt_ids
from tests.proxy.streams import HELLO, ask, stream, text_of

ENGINES = ["trtllm", "sglang", "vllm"]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("batch", [["France", "Japan", "Peru"], [[1, 2], [3]], ["alone"]])
def test_each_prompt_of_a_batch_gets_its_own_answer(stage, proxy, engine, batch):
    stage.cast(engine)
    whole, streamed = ask(proxy, batch), stream(proxy, batch)
    for index, prompt in enumerate(batch):
        assert text_of(whole, index) == streamed.text(index) == expected_text(prompt, 12)
        assert whole.json()["choices"][index]["index"] == index
    prompt_tokens = sum(len(prompt_ids(prompt)) for prompt in batch)
    assert whole.json()["usage"]["prompt_tokens"] == prompt_tokens
    assert streamed.usage() == (prompt_tokens, 12 * len(batch), prompt_tokens + 12 * len(batch))
    assert len({chunk["id"] for chunk in streamed.chunks}) == 1
    assert streamed.done


@pytest.mark.parametrize("engine", ENGINES)
def test_samples_differ_and_count_their_prompt_once(stage, proxy, engine):
    stage.cast(engine)
    sampling = {"n": 3, "temperature": 1, "seed": 7}
    whole, streamed = ask(proxy, HELLO, **sampling), stream(proxy, HELLO, **sampling)
    for index in range(3):
        expected = expected_text(HELLO, 12, seed=7 + index)
        assert text_of(whole, index) == streamed.text(index) == expected
    assert streamed.usage()[:2] == (len(prompt_ids(HELLO)), 36)


def test_choices_go_prompt_by_prompt(stage, proxy):
    stage.cast()
    texts = [choice["text"] for choice in ask(proxy, ["a", "b"], n=2).json()["choices"]]
    assert texts == [expected_text(prompt, 12) for prompt in "aabb"]


def test_one_bad_prompt_fails_the_batch_and_stops_the_rest(stage, proxy):
    _, decode = stage.cast()
    decode.inject(stall_after=1)
    assert ask(proxy, [[1, 2], [1] * 131_072]).status_code == 400


def test_a_sequence_of_a_batch_is_resumed_alone(stage, proxy):
    _, decode = stage.cast()
    decode.inject(cut_after=4, times=1)
    streamed = stream(proxy, ["a", "b"])
    assert [streamed.text(0), streamed.text(1)] == [expected_text(prompt, 12) for prompt in "ab"]
    assert streamed.usage() == (2, 24, 26)
    assert decode.since("received") == 3


@pytest.mark.parametrize("fields", [{"prompt": []}, {"n": 0}, {"n": 257}, {"prompt": ["a"] * 257}])
def test_fan_out_has_limits(stage, proxy, fields):
    prefill, _ = stage.cast()
    response = proxy.post("/v1/completions", {"prompt": "a"} | fields)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "fan_out")
    assert prefill.since("received") == 0


def test_beam_search_is_refused_where_it_would_have_to_be_split(stage, proxy):
    stage.cast()
    response = ask(proxy, "Hello", n=2, use_beam_search=True)
    assert response.status_code == 400
    assert "aggregated" in response.json()["error"]["message"]
