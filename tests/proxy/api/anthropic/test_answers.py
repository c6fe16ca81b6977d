"""What Anthropic's SDK makes of a worker's answers."""

import anthropic
import pytest

from devengine.simulated import expected_text
from tests.proxy.api.chats import SCHEMA, WHOLE_TURN, Turn, call, chunk, events_of, framed
from tests.proxy.scripted import DONE
from tests.proxy.streams import HELLO

TOOLS = [{"name": "weather", "input_schema": SCHEMA}]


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


@pytest.mark.parametrize(
    ("ending", "limit", "reason", "sequence"),
    [
        ({}, 99, "end_turn", None),
        ({"stop_reason": "END"}, 99, "stop_sequence", "END"),
        ({"matched_stop": "END"}, 99, "stop_sequence", "END"),
        ({"matched_stop": 2}, 99, "end_turn", None),
        ({"finish_reason": "length"}, 9, "max_tokens", None),
        ({"finish_reason": "length"}, 99, "model_context_window_exceeded", None),
        ({"finish_reason": "content_filter"}, 99, "refusal", None),
    ],
)
def test_stop_reasons(model, create, ending, limit, reason, sequence):
    model.answer = Turn("Hello", ending=ending)
    message = create(stop_sequences=["END"], max_tokens=limit)
    assert (message.stop_reason, message.stop_sequence) == (reason, sequence)


@pytest.mark.parametrize("engine", ["trtllm", "vllm", "sglang"])
def test_each_engine_tells_which_stop_sequence_it_met(stage, create, engine):
    stage.cast(engine)
    text = expected_text(HELLO, 12)
    stop = text.split()[5]
    message = create(stop_sequences=["never", stop], extra_body={"temperature": 0})
    assert message.content[0].text == text[: text.index(stop)]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", stop)


@pytest.mark.parametrize("finish_reason", ["length", "tool_calls"])
def test_a_call_that_the_limit_has_cut_is_not_to_be_run(model, create, finish_reason):
    ending = {"finish_reason": finish_reason}
    model.answer = Turn(calls=[call("weather", '{"city": "Os')], ending=ending)
    assert create(tools=TOOLS, max_tokens=9).stop_reason == "max_tokens"


@pytest.mark.parametrize("engine", ["trtllm", "vllm", "sglang"])
def test_a_final_message_of_the_assistants_is_continued(stage, create, engine):
    stage.cast(engine)
    text = expected_text(HELLO, 12)
    start = expected_text(HELLO, 4)
    prefill = {"role": "assistant", "content": [{"type": "text", "text": start}]}
    message = create(messages=[*HELLO, prefill], max_tokens=8, extra_body={"temperature": 0})
    assert start + message.content[0].text == text


def test_a_workers_comment_becomes_a_ping(proxy, model):
    model.answer = [*framed([chunk(content="a")]), ": alive\n\n", *framed([chunk("stop")]), DONE]
    response = proxy.post("/v1/messages", {"messages": HELLO, "max_tokens": 9, "stream": True})
    assert {"type": "ping"} in events_of(response)
    assert ": alive" not in response.text


def test_a_limit_that_exceeds_the_context_limits_nothing(stage, create):
    stage.cast("sglang", flags=("--max-model-len", 300), record={"max_model_len": 300})
    message = create(max_tokens=4096)
    usage = message.usage
    assert usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens <= 300
    assert message.stop_reason in ("end_turn", "model_context_window_exceeded")
