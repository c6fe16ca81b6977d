"""The chat that a worker gets for a Responses request, and what happens if none can carry it."""

import json

import pytest

from tests.proxy.api.chats import SCHEMA, call, events_of
from tests.proxy.streams import HELLO, IMAGE

TOOL = {"type": "function", "name": "weather", "parameters": SCHEMA}
FUNCTION = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
PICTURE = {"type": "input_image", "image_url": IMAGE["image_url"]["url"], "detail": "auto"}
CALL = {"type": "function_call", "call_id": "call_1", "name": "weather", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "call_1", "output": "Rain."}


def message(role, *texts):
    kind = "output_text" if role == "assistant" else "input_text"
    content = [{"type": kind, "text": each} for each in texts]
    return {"type": "message", "id": "msg_1", "role": role, "content": content}


def post(proxy, **fields):
    return proxy.post("/v1/responses", {"input": "Hello"} | fields)


def test_a_request_in_the_shape_of_codexs(proxy, model):
    thought = [{"type": "reasoning_text", "text": "Look it up."}]
    response = post(
        proxy,
        input=[
            message("developer", "You code."),
            message("developer", "Ask first.", "Be brief."),
            message("user", "It is Monday."),
            message("user", "Hello"),
            {"type": "reasoning", "summary": [], "content": thought, "encrypted_content": None},
            message("assistant", "I will look.") | {"status": "completed"},
            CALL | {"id": "fc_1", "status": "completed"},
            OUTPUT,
        ],
        tools=[TOOL | {"strict": False}, {"type": "web_search", "external_web_access": False}],
        tool_choice="auto",
        parallel_tool_calls=True,
        reasoning={"summary": "auto"},
        store=False,
        include=["reasoning.encrypted_content"],
        prompt_cache_key="a",
        client_metadata={"thread_id": "a"},
    )
    assert response.headers["x-muster-ignored"] == "tools.web_search"
    turn = dict.fromkeys(["reasoning", "reasoning_content"], "Look it up.")
    turn |= {"content": "I will look.", "tool_calls": [call("weather", "{}")]}
    assert model.asked == {
        "model": "simulated",
        "messages": [
            {"role": "system", "content": "You code.\n\nAsk first.\nBe brief."},
            {"role": "user", "content": "It is Monday."},
            *HELLO,
            {"role": "assistant"} | turn,
            {"role": "tool", "content": "Rain.", "tool_call_id": "call_1"},
        ],
        "tools": [FUNCTION],
        "tool_choice": "auto",
    }


def test_the_images_of_results_follow_the_last_of_them(proxy, model):
    second = {"call_id": "call_2"}
    post(
        proxy, input=[*HELLO, CALL, CALL | second, OUTPUT | {"output": [PICTURE]}, OUTPUT | second]
    )
    roles = [each["role"] for each in model.asked["messages"]]
    assert roles == ["user", "assistant", "tool", "tool", "user"]
    assert model.asked["messages"][-1]["content"] == [IMAGE]


def test_reasoning_without_text_is_its_summary_or_is_left_out(proxy, model):
    summary = [{"type": "summary_text", "text": each} for each in "AB"]
    item = {"type": "reasoning", "encrypted_content": "AAAA"}
    post(proxy, input=[*HELLO, item | {"summary": summary}, CALL, OUTPUT])
    assert model.asked["messages"][1]["reasoning"] == "A\n\nB"
    response = post(proxy, input=[*HELLO, item | {"summary": []}, CALL, OUTPUT])
    assert "reasoning" not in model.asked["messages"][1]
    assert response.headers["x-muster-ignored"] == "input.encrypted_content"


def test_a_custom_tools_grammar_is_shown_to_the_model(proxy, model):
    form = {"type": "grammar", "syntax": "regex", "definition": r"\d+"}
    response = post(proxy, tools=[{"type": "custom", "name": "count", "format": form}])
    assert model.asked["tools"][0]["function"]["description"].endswith("regex grammar:\n\\d+")
    assert response.headers["x-muster-ignored"] == "tools.format"


OPTIONS = [
    ({"tool_choice": "required"}, {"tool_choice": "required"}),
    (
        {"tool_choice": {"type": "function", "name": "weather"}},
        {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
    ),
    (
        {
            "tools": [TOOL, TOOL | {"name": "other"}],
            "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [TOOL]},
        },
        {"tool_choice": "auto"},
    ),
    ({"parallel_tool_calls": False}, {"parallel_tool_calls": False}),
    ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}),
    ({"text": {"format": {"type": "json_object"}}}, {"response_format": {"type": "json_object"}}),
    ({"max_output_tokens": 7, "top_p": 0.5}, {"max_tokens": 7, "top_p": 0.5}),
    ({"instructions": "Hm."}, {"messages": [{"role": "system", "content": "Hm."}, *HELLO]}),
    ({"metadata": {"a": "b"}, "store": True, "truncation": "disabled", "top_logprobs": 0}, {}),
]


def test_options(proxy, model):
    for options, added in OPTIONS:
        assert post(proxy, **{"tools": [TOOL]} | options).is_success, options
        assert model.asked == {"model": "simulated", "messages": HELLO, "tools": [FUNCTION]} | added


def test_an_engine_that_refuses_unknown_fields_gets_none(stage, proxy):
    stage.cast("trtllm")
    options = {"parallel_tool_calls": False, "reasoning": {"effort": "xhigh"}, "store": False}
    assert post(proxy, tools=[TOOL], max_output_tokens=1, **options).is_success


REFUSED = {
    "tools[1].type": {"tools": [TOOL, {"type": "web_search"}]},
    "tools[0].async": {"tools": [TOOL | {"async": True}]},
    "tools[0].name": {"tools": [{"type": "namespace", "name": "a" * 200, "tools": [TOOL]}]},
    "tool_choice.type": {"tool_choice": {"type": "file_search"}},
    "input[0].type": {"input": [{"type": "item_reference", "id": "msg_1"}]},
    "input[0].content[0].type": {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
    "input[1].call_id": {"input": [*HELLO, OUTPUT | {"call_id": None}]},
    "include": {"include": ["message.output_text.logprobs"]},
    "top_logprobs": {"top_logprobs": 2},
    "truncation": {"truncation": "auto"},
    "prompt": {"prompt": {"id": "a"}},
    "prompt_cache_options.prewarm": {"prompt_cache_options": {"prewarm": True}},
    "reasoning.mode": {"reasoning": {"mode": "pro"}},
    "previous_response_id": {"previous_response_id": "resp_1"},
}


def test_what_no_chat_can_carry_is_refused_by_name_where_there_are_only_pairs(stage, proxy):
    stage.cast("vllm")
    for field, fields in REFUSED.items():
        for stream in (False, True):
            response = post(proxy, stream=stream, **fields)
            assert (response.status_code, response.json()["error"]["param"]) == (400, field)


def test_an_aggregated_worker_gets_it_untouched(stage, proxy):
    *_, aggregated = stage.cast("sglang", context=1, generation=1, aggregated=1)
    body = {"input": "Hello", "tools": [{"type": "web_search"}], "max_output_tokens": 2}
    assert proxy.post("/v1/responses", body).is_success
    seen = aggregated.last_request()
    assert (seen["path"], seen["body"]) == ("/v1/responses", body | {"model": "simulated"})


@pytest.mark.parametrize("engine", ["trtllm", "vllm"])
def test_unless_it_lacks_the_route(stage, proxy, engine):
    stage.cast(engine, aggregated=1)
    response = post(proxy, truncation="auto")
    assert (response.status_code, response.json()["error"]["param"]) == (400, "truncation")


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"include_reasoning": False}, "include_reasoning"),
        ({"max_tool_calls": 0}, "max_tool_calls"),
        ({"reasoning": {"enabled": False}}, "reasoning.enabled"),
        ({"input": [message("assistant", "") | {"tool_calls": [{}]}]}, "input[0].tool_calls"),
        ({"input": [CALL | {"async": True}]}, "input[0].async"),
        ({"input": [CALL | {"caller": {"type": "program"}}]}, "input[0].caller.type"),
        ({"input": [{"type": "reasoning", "content": "Hm", "status": "incomplete"}]}, "input"),
        ({"tools": [TOOL | {"input_schema": SCHEMA}]}, "tools[0].input_schema"),
        ({"text": {"format": {"type": "json_object", "schema": SCHEMA}}}, "text.format.schema"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_neither_a_false_value_nor_a_nested_field_is_dropped_in_silence(stage, proxy, fields, name):
    stage.cast("vllm")
    assert post(proxy, top_logprobs=0, background=False, prompt=None).status_code == 200
    response = post(proxy, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, name)


def test_an_unfinished_last_message_is_continued(proxy, model):
    begun = message("assistant", "The answer is")
    for status, is_continued in (("completed", None), ("incomplete", True)):
        post(proxy, input=[*HELLO, begun | {"status": status}]).raise_for_status()
        assert model.asked.get("continue_final_message") is is_continued


def test_texts_around_a_call_stay_apart(proxy, model):
    turn = [message("assistant", "Looking."), CALL, message("assistant", "Waiting.")]
    post(proxy, input=[*HELLO, *turn, OUTPUT]).raise_for_status()
    assert model.asked["messages"][1]["content"] == "Looking.\n\nWaiting."


def test_a_body_with_windows_line_ends_gives_a_sound_stream(proxy, model):
    body = json.dumps({"input": "Hello", "stream": True, "tools": [TOOL]}, indent=2)
    response = proxy.post("/v1/responses", content=body.replace("\n", "\r\n"))
    assert b"\r" not in response.content
    assert events_of(response)[-1]["response"]["tools"] == [TOOL]
