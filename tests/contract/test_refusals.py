"""Requests that an engine refuses, and those that only the other one does."""

import pytest

from tests.contract.engines import ABSENT, CONTEXT, HI, SGLANG_POOL, events
from tests.contract.shapes import error

TOOL = {"type": "function", "function": {"name": "look"}}
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{"}}
BOTH, VLLM, SGLANG, NEITHER = {"vllm", "sglang"}, {"vllm"}, {"sglang"}, set()

# The fields of a request, and who refuses it.
ON_EITHER_ROUTE = [
    ({"max_tokens": -1}, BOTH),
    ({"max_tokens": "many"}, BOTH),
    ({"max_tokens": "2"}, NEITHER),
    ({"max_tokens": CONTEXT + 1}, BOTH),
    ({"max_tokens": CONTEXT + 1, "stream": True}, BOTH),
    ({"min_tokens": 5}, BOTH),
    ({"temperature": -1}, BOTH),
    ({"top_p": 0}, BOTH),
    ({"top_p": 2}, BOTH),
    ({"min_p": 2}, BOTH),
    ({"top_k": -5}, VLLM),
    ({"presence_penalty": 3}, BOTH),
    ({"frequency_penalty": -3}, BOTH),
    ({"repetition_penalty": 0}, BOTH),
    ({"n": 0}, BOTH),
    ({"n": 2}, VLLM),  # It is greedy.
    ({"stop": [""]}, VLLM),
    ({"stream": None}, SGLANG),
    ({"stream_options": {"include_usage": True}}, VLLM),
    ({"model": None}, SGLANG),
    ({"model": ABSENT}, NEITHER),
    ({"cache_salt": ""}, VLLM),
    ({"cache_salt": 5}, BOTH),
    ({"unheard_of": 1}, NEITHER),
]
ON_COMPLETIONS = [
    ({"prompt": ABSENT}, BOTH),
    ({"prompt": ""}, BOTH),
    ({"prompt": []}, BOTH),
    ({"prompt": 5}, BOTH),
    ({"prompt": [5] * CONTEXT}, BOTH),
    ({"prompt": [5] * (SGLANG_POOL - 5), "max_tokens": 1}, SGLANG),
    ({"prompt": [5] * (SGLANG_POOL - 7), "max_tokens": 8}, SGLANG),
    ({"max_tokens": 0}, BOTH),
    ({"max_tokens": None}, SGLANG),
    ({"n": None}, BOTH),
    ({"temperature": None}, SGLANG),
    ({"top_p": None}, SGLANG),
    ({"logprobs": -2}, BOTH),
    ({"logprobs": 21}, VLLM),
]
ON_CHATS = [
    ({"messages": ABSENT}, BOTH),
    ({"messages": []}, BOTH),
    ({"messages": [{"content": "Hi"}]}, BOTH),
    ({"messages": [{"role": "user", "content": 5}]}, BOTH),
    ({"messages": [{"role": "user"}]}, SGLANG),
    ({"messages": [{"role": "wizard", "content": "Hi"}]}, SGLANG),
    ({"messages": [*HI, {"role": "assistant", "tool_calls": [CALL]}, *HI]}, SGLANG),
    ({"max_tokens": 0}, VLLM),
    ({"n": None}, SGLANG),
    ({"temperature": None}, NEITHER),
    ({"logprobs": None}, SGLANG),
    ({"top_logprobs": 1}, VLLM),
    ({"continue_final_message": True}, VLLM),
    ({"chat_template": "{{ 1 }}"}, VLLM),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, BOTH),
    ({"tools": [TOOL]}, NEITHER),
    ({"tools": []}, VLLM),
    ({"tools": [{"type": "function"}]}, BOTH),
    ({"tool_choice": "auto"}, VLLM),
    ({"tool_choice": "none"}, NEITHER),
    ({"tool_choice": "required"}, BOTH),
    ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "leap"}}}, BOTH),
    ({"kv_transfer_params": {"prompt_token_ids": []}}, VLLM),
    ({"return_token_ids": True, "stream": True}, SGLANG),
    ({"return_prompt_token_ids": True, "stream": True}, SGLANG),
]
CASES = [
    pytest.param(route | fields, refusers, id=f"{name} {str(fields)[:60]}")
    for name, route, own in (
        ("completion", {}, ON_COMPLETIONS),
        ("chat", {"messages": HI}, ON_CHATS),
    )
    for fields, refusers in ON_EITHER_ROUTE + own
]


@pytest.mark.parametrize(("fields", "refusers"), CASES)
def test_a_request_is_refused_with_a_400_or_served(engine, fields, refusers):
    response = engine.ask(**fields)
    if engine.name in refusers:
        assert (response.status_code, response.json()) == (400, error(engine, 400))
    else:
        assert response.status_code == 200, response.text


@pytest.mark.parametrize(
    ("body", "content_type"),
    [("{", "application/json"), ("[]", "application/json"), ('{"prompt": "Hi"}', "text/plain")],
)
def test_a_body_must_be_a_json_object_and_say_so(engine, body, content_type):
    response = engine.post("/v1/completions", content=body, headers={"content-type": content_type})
    assert (response.status_code, response.json()) == (400, error(engine, 400))


@pytest.mark.parametrize("token", [-1, 2**31])
def test_vllm_refuses_an_id_outside_the_vocabulary(vllm, token):
    """SGLang is not asked: it would exit."""
    response = vllm.ask(prompt=[5, token])
    assert (response.status_code, response.json()) == (400, error(vllm, 400))


def test_a_prompt_that_is_too_long_is_told_the_context_length(engine):
    assert "maximum context length is" in engine.ask(prompt=[5] * (CONTEXT + 1)).text


@pytest.mark.parametrize(("rank", "refusers"), [("0", NEITHER), ("3", BOTH), ("first", SGLANG)])
def test_a_rank_must_exist(engine, rank, refusers):
    status = engine.ask({"x-data-parallel-rank": rank}).status_code
    assert status == (400 if engine.name in refusers else 200)


def test_vllm_refuses_a_streams_rank_inside_a_200(vllm):
    assert events(vllm.ask({"x-data-parallel-rank": "3"}, stream=True)) == [error(vllm, 400)]


@pytest.mark.parametrize(
    ("path", "status", "detail"),
    [("/nothing", 404, "Not Found"), ("/v1/completions", 405, "Method Not Allowed")],
)
def test_an_unknown_route_or_method(engine, path, status, detail):
    response = engine.get(path)
    assert (response.status_code, response.json()) == (status, {"detail": detail})


@pytest.mark.parametrize("path", ["/abort_request", "/flush_cache", "/load_lora_adapter"])
def test_sglang_with_an_admin_key_wants_it(sglang, path):
    response = sglang.post(path, {"rid": "none"})
    assert (response.status_code, response.json()) == (401, {"error": "Unauthorized"})
