"""SGLang's own `/generate`, and its `/v1/responses`."""

import json

import pytest

from devengine.simulated import TOKENIZER, prompt_ids
from tests.contract.engines import (
    ABSENT,
    ADAPTER,
    ADMIN,
    BLOCK,
    CONTEXT,
    MODEL,
    events,
    fresh_ids,
    reply,
    text,
)
from tests.contract.shapes import FLOAT, IDS, INT, STR, WEIGHTS, error, including, nulls, only

GOING = nulls("finish_reason cached_tokens_details dp_rank") | {
    "id": STR,
    "prompt_tokens": 2,
    "completion_tokens": INT,
    "cached_tokens": 0,
    "reasoning_tokens": 0,
    "num_retractions": 0,
    "weight_version": "default",
}
ENDED = (
    GOING
    | WEIGHTS
    | {
        "finish_reason": {"type": "length", "length": 4, "ignored_stop": None},
        "completion_tokens": 4,
        "e2e_latency": FLOAT,
    }
)
FIRST = {"response_sent_to_client_ts": FLOAT}


def test_generate_gives_text_ids_and_counts(sglang):
    words = text(sglang.ask())
    expected = {"text": words, "output_ids": prompt_ids(words), "meta_info": ENDED | FIRST}
    assert reply(sglang.generate()) == expected
    assert reply(sglang.generate(text=ABSENT, input_ids=prompt_ids("Hi"))) == expected


def test_generate_streams_the_whole_answer_so_far(sglang):
    whole, chunks = text(sglang.ask()), events(sglang.generate(stream=True))
    for chunk in chunks:
        meta = (ENDED if chunk is chunks[-1] else GOING) | (FIRST if chunk is chunks[0] else {})
        assert chunk == {
            "text": TOKENIZER.decode(chunk["output_ids"]),
            "output_ids": IDS,
            "meta_info": meta,
        }
        assert whole.startswith(chunk["text"])
    assert chunks[-1]["text"] == whole


def test_generate_prefers_ids_to_text(sglang):
    assert reply(sglang.generate(input_ids=[5]))["text"] == text(sglang.ask(prompt=[5]))


def test_generate_reports_a_hit(sglang):
    prompt = fresh_ids(BLOCK + 1)
    sglang.ask(prompt=prompt)
    meta = reply(sglang.generate(input_ids=prompt))["meta_info"]
    assert meta["cached_tokens"] == BLOCK
    assert meta["cached_tokens_details"] == {"device": BLOCK, "host": 0}


def test_a_batch_is_a_list_and_its_chunks_have_an_index(sglang):
    answers = reply(sglang.generate(text=["a", "b"], rid="r"))
    assert [each["meta_info"]["id"] for each in answers] == ["r_0", "r_1"]
    last = {c["index"]: c["text"] for c in events(sglang.generate(text=["a", "b"], stream=True))}
    assert last == {index: each["text"] for index, each in enumerate(answers)}
    assert len(reply(sglang.generate({"n": 2}))) == 2


def test_generate_names_the_stop_that_matched(sglang):
    answer = reply(sglang.generate({"stop": " "}))
    assert (answer["text"], answer["output_ids"]) == ("", [INT])
    assert answer["meta_info"]["finish_reason"] == {"type": "stop", "matched": " "}


def test_generate_takes_a_limit_of_0(sglang):
    answer = reply(sglang.generate({"max_new_tokens": 0}))
    assert (answer["output_ids"], answer["meta_info"]["finish_reason"]["length"]) == ([], 0)


def test_generate_tells_of_an_abort(sglang):
    sglang.post("/abort_request", {"rid": "gone"}, headers=ADMIN).raise_for_status()
    answer = reply(sglang.generate(rid="gone"))
    assert (answer["text"], answer["output_ids"]) == ("", [])
    assert answer["meta_info"]["finish_reason"] == {"type": "abort", "message": STR}


def test_generate_scores_the_prompt_only_from_where_it_is_asked_to(sglang):
    score = [FLOAT, INT, None]
    scores = {"output_token_logprobs": [score] * 4, "output_token_logprobs_length": 4}
    scores |= ENDED | FIRST | {"input_token_logprobs": []}
    assert reply(sglang.generate(return_logprob=True))["meta_info"] == scores
    response = sglang.generate(return_logprob=True, logprob_start_len=0, top_logprobs_num=1)
    first, second = prompt_ids("Hi")
    assert reply(response)["meta_info"] == scores | {
        "input_token_logprobs": [[None, first, None], [FLOAT, second, None]],
        "input_top_logprobs": [None, [score]],
        "output_top_logprobs": [[score]] * 4,
    }


def test_generate_takes_an_adapter_only_as_lora_path(sglang):
    name = sglang.adapter_name
    assert reply(sglang.generate(lora_path=ADAPTER))["text"] == text(sglang.ask(model=name))
    assert reply(sglang.generate(model=name))["text"] == text(sglang.ask())


@pytest.mark.parametrize(
    ("sampling", "fields", "body"),
    [
        ({}, {"text": ABSENT}, {"error": {"message": STR}}),
        ({}, {"lora_path": "unknown"}, {"error": {"message": STR}}),
        ({"max_new_tokens": CONTEXT}, {}, {"error": {"message": STR}}),
        ({"top_p": 2}, {}, {"error": {"message": STR}}),
        ({"max_tokens": 1}, {}, {"error": STR}),
    ],
)
def test_generate_has_errors_of_its_own_shape(sglang, sampling, fields, body):
    response = sglang.generate(sampling, **fields)
    assert (response.status_code, response.json()) == (400, body)


def test_generate_has_the_usual_error_for_a_field_of_the_wrong_type(sglang):
    response = sglang.generate(text=5)
    assert (response.status_code, response.json()) == (400, error(sglang, 400))


def test_generate_refuses_a_stream_inside_a_200(sglang):
    refusal = {"message": STR, "type": "invalid_request_error", "code": 400, "retryable": False}
    assert events(sglang.generate({"max_new_tokens": CONTEXT}, stream=True)) == [{"error": refusal}]


def test_a_response_that_reaches_its_limit_is_incomplete(sglang):
    body = {"model": MODEL, "input": "Hi", "max_output_tokens": 4, "temperature": 0}
    words = text(sglang.ask(messages=[{"role": "user", "content": "Hi"}]))
    content = including({"type": "output_text", "text": words})
    expected = {
        "id": STR,
        "object": "response",
        "model": MODEL,
        "status": "incomplete",
        "incomplete_details": {"reason": "max_output_tokens"},
        "output": [including({"type": "message", "role": "assistant", "content": [content]})],
        "usage": including({"input_tokens": 26, "output_tokens": 4, "total_tokens": 30}),
    }
    assert only(reply(sglang.post("/v1/responses", body)), expected) == expected


def test_a_responses_stream_has_named_and_numbered_events_and_no_done(sglang):
    body = {"model": MODEL, "input": "Hi", "max_output_tokens": 4, "temperature": 0}
    *blocks, rest = sglang.post("/v1/responses", body | {"stream": True}).text.split("\n\n")
    names, data = zip(*(block.split("\ndata: ") for block in blocks), strict=True)
    sent = list(map(json.loads, data))
    assert (list(names), rest) == ([f"event: {each['type']}" for each in sent], "")
    assert [each["sequence_number"] for each in sent] == list(range(len(sent)))
    assert (sent[0]["type"], sent[-1]["type"]) == ("response.created", "response.incomplete")
    deltas = [each["delta"] for each in sent if each["type"] == "response.output_text.delta"]
    assert "".join(deltas) == sent[-1]["response"]["output"][0]["content"][0]["text"] != ""
