"""What OpenAI's SDK makes of a worker's answers."""

import pytest

from devengine.simulated import expected_text
from tests.proxy.api.chats import SCHEMA, WHOLE_TURN
from tests.proxy.streams import HELLO

TOOLS = [{"type": "function", "name": "weather", "parameters": SCHEMA}]


@pytest.fixture(params=["whole", "streamed"])
def create(request, proxy):
    def create(**fields):
        fields = {"model": "simulated", "input": "Hello"} | fields
        if request.param == "whole":
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as stream:
            events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert events[-1].type == f"response.{events[-1].response.status}"
        return events[-1].response

    with proxy.openai() as client:
        yield create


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
