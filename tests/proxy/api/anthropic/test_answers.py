"""What Anthropic's SDK makes of a worker's answers."""

import anthropic
import pytest

from devengine.simulated import expected_text
from tests.proxy.api.chats import SCHEMA, WHOLE_TURN, Turn
from tests.proxy.streams import HELLO

TOOLS = [{"name": "weather", "input_schema": SCHEMA}]


@pytest.fixture(params=["whole", "streamed"])
def create(request, proxy):
    def create(**fields):
        fields = {"model": "simulated", "max_tokens": 12, "messages": HELLO} | fields
        if request.param == "whole":
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    with proxy.anthropic() as client:
        yield create


@pytest.mark.parametrize("engine", ["trtllm", "vllm", "sglang"])
def test_a_pair_of_any_engine_answers(stage, create, engine):
    stage.cast(engine)
    message = create(extra_body={"temperature": 0})
    assert [block.text for block in message.content] == [expected_text(HELLO, 12)]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 12)


def test_a_turn_has_thinking_text_and_calls(model, create):
    model.answer = WHOLE_TURN
    message = create(tools=TOOLS, thinking={"type": "adaptive"})
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text) == (WHOLE_TURN.reasoning, WHOLE_TURN.text)
    assert thinking.signature
    assert [(each.id, each.name, each.input) for each in calls] == [
        ("call_1", "weather", {"city": "Oslo"}),
        ("call_2", "weather", {"city": "Köln"}),
    ]
    assert (message.stop_reason, message.model) == ("tool_use", "simulated")
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (8, 32, 9)


def test_the_sdks_tool_loop_falls_back_from_threads_to_whole_conversations(proxy, model):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Tell the weather."""
        model.answer = Turn("Take a coat.")
        return f"Rain in {city}."

    model.answer = WHOLE_TURN
    with proxy.anthropic() as client:
        loop = client.beta.messages.tool_runner(
            model="simulated", max_tokens=99, messages=HELLO, tools=[weather]
        )
        assert loop.until_done().content[0].text == "Take a coat."
    said = [message["content"] for message in model.asked["messages"]]
    assert said == ["Hello", "I will look.", "Rain in Oslo.", "Rain in Köln."]
