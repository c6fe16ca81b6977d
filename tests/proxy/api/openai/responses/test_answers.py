"""What OpenAI's SDK makes of a worker's answers."""

import json

import openai
import pydantic
import pytest

from devengine.simulated import expected_text
from tests.proxy.api.chats import SCHEMA, WHOLE_TURN, Turn, call, chunk, events_of, framed
from tests.proxy.scripted import Status
from tests.proxy.streams import HELLO

TOOLS = [{"type": "function", "name": "weather", "parameters": SCHEMA}]


@pytest.mark.parametrize("engine", ["trtllm", "vllm", "sglang"])
def test_a_pair_of_any_engine_answers(stage, create, engine):
    stage.cast(engine)
    response = create(max_output_tokens=12, temperature=0)
    assert response.output_text == expected_text(HELLO, 12)
    assert (response.status, response.usage.output_tokens) == ("incomplete", 12)
    assert response.incomplete_details.reason == "max_output_tokens"


def test_a_turn_has_reasoning_text_and_calls(model, create):
    model.answer = WHOLE_TURN
    response = create(tools=TOOLS)
    reasoning, _, *calls = response.output
    assert [part.text for part in reasoning.content] == [WHOLE_TURN.reasoning]
    assert response.output_text == WHOLE_TURN.text
    assert [(each.call_id, each.name, each.arguments) for each in calls] == [
        ("call_1", "weather", '{"city": "Oslo"}'),
        ("call_2", "weather", '{"city": "Köln"}'),
    ]
    assert {response.status, *(item.status for item in response.output)} == {"completed"}
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (40, 9, 49)
    assert usage.input_tokens_details.cached_tokens == 32
    assert usage.output_tokens_details.reasoning_tokens == 4


def test_a_stream_has_the_whole_sequence_of_events(proxy, model):
    model.answer = Turn("a", "b", [call("weather", "{}")])
    events = events_of(proxy.post("/v1/responses", {"input": "a", "stream": True}))
    part = ["output_item.added", "content_part.added", "{}.delta", "{}.done", "content_part.done"]
    assert [event["type"].removeprefix("response.") for event in events] == [
        *("created", "in_progress"),
        *(name.format("reasoning_text") for name in [*part, "output_item.done"]),
        *(name.format("output_text") for name in [*part, "output_item.done"]),
        *("output_item.added", *["function_call_arguments.delta"] * 2),
        *("function_call_arguments.done", "output_item.done", "completed"),
    ]


def test_custom_tools_and_namespaces_come_back_as_the_client_knows_them(model, create):
    patch = 'Say "hi".\n'
    calls = [call("patch", json.dumps({"input": patch})), call("sky__weather", "{}", "call_2")]
    model.answer = Turn(calls=calls)
    namespace = {"type": "namespace", "name": "sky", "description": "Above.", "tools": TOOLS}
    tools = [{"type": "custom", "name": "patch"}, namespace]
    custom, function = output = create(tools=tools).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", patch)
    assert (function.namespace, function.name) == ("sky", "weather")
    offered = [tool["function"]["name"] for tool in model.asked["tools"]]
    assert offered == ["patch", "sky__weather"]
    create(tools=tools, input=[*HELLO, *output])
    assert model.asked["messages"][-1]["tool_calls"] == calls


def test_the_sdk_parses_structured_output(proxy, model):
    class Place(pydantic.BaseModel):
        city: str

    model.answer = Turn('{"city": "Oslo"}')
    with proxy.openai() as client:
        response = client.responses.parse(model="simulated", input="Where?", text_format=Place)
    assert response.output_parsed == Place(city="Oslo")
    form = model.asked["response_format"]["json_schema"]
    assert (form["name"], form["strict"], form["schema"]["required"]) == ("Place", True, ["city"])


def test_the_item_that_the_limit_has_cut_is_incomplete(model, create):
    model.answer = Turn("a", calls=[call("weather", '{"ci')], ending={"finish_reason": "length"})
    response = create(tools=TOOLS)
    assert [item.status for item in response.output] == ["completed", "incomplete"]
    assert response.status == "incomplete"


def test_a_stream_that_cannot_go_on_fails(proxy, model):
    model.answer = [*framed([chunk(content="Hel")]), 'data: {"choices": [{"delta": 1}]}\n\n']
    events = events_of(proxy.post("/v1/responses", {"input": "a", "stream": True}))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    assert events[-1]["response"]["id"] == events[0]["response"]["id"]
    with proxy.openai() as client, pytest.raises(openai.APIError):
        list(client.responses.create(model="simulated", input="a", stream=True))


def test_an_overflow_has_the_code_that_agents_act_on(proxy, model, create):
    model.answer = [Status(400), '{"message": "The maximum context length is 9 tokens."}']
    with pytest.raises(openai.BadRequestError) as raised:
        create()
    assert raised.value.code == "context_length_exceeded"
    from_codex = {"input": "a", "stream": True, "client_metadata": {"thread_id": "a"}}
    failed = events_of(proxy.post("/v1/responses", from_codex))[-1]
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
