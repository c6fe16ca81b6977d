"""What real vLLM and SGLang make of the chats that stand for Messages and Responses."""

import anthropic
import openai
import pytest

from tests.harness import Cluster
from tests.proxy.api.conversations import as_chat, as_message, as_response
from tests.real import reciter
from tests.real.clusters import add_proxy, serving
from tests.real.engines import MODEL, START_TIMEOUT

pytestmark = pytest.mark.timeout(START_TIMEOUT + 120)

QUESTION = [{"role": "user", "content": "What is the weather, and the time?"}]
TOOLS = [
    {"name": tool["function"]["name"], "input_schema": tool["function"]["parameters"]}
    for tool in reciter.TOOLS
]


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def proxy(request, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp(request.param)) as cluster:
        worker = reciter.start(request.param, "aggregated", cluster.logs)
        with serving(cluster, [worker], reciter.weights()):
            yield add_proxy(cluster)


@pytest.fixture
def ask(proxy):
    def ask(**fields):
        fields = {"model": MODEL, "messages": QUESTION, "max_tokens": 500} | fields
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    with proxy.anthropic() as client:
        yield ask


def test_one_conversation_is_one_prompt(proxy):
    conversation = "Be brief.", "And in Köln?"
    chat, message, response = (
        proxy.post(*write(*conversation)).json()["usage"]
        for write in (as_chat, as_message, as_response)
    )
    length, cached = chat["prompt_tokens"], message["cache_read_input_tokens"]
    assert message["input_tokens"] + cached == response["input_tokens"] == length
    assert length - 128 <= cached == response["input_tokens_details"]["cached_tokens"] > 0
    counted = proxy.post("/v1/messages/count_tokens", as_message(*conversation)[1])
    assert counted.json() == {"input_tokens": length}


def test_thinking_can_be_turned_off_and_calls_limited_to_one(ask):
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    message = ask(tools=TOOLS, tool_choice=choice, thinking={"type": "disabled"})
    assert [block.type for block in message.content] == ["text", "tool_use"]


def test_a_turn_as_claude_code_asks_for_it(ask):
    options = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    message = ask(tools=TOOLS, max_tokens=2 * reciter.CONTEXT, **options)
    assert [block.type for block in message.content] == ["thinking", "text", *["tool_use"] * 2]
    assert message.stop_reason == "tool_use"


def test_a_stop_sequence_is_named(ask):
    message = ask(stop_sequences=["likely"])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "likely")


def test_a_prefill_is_continued(ask):
    start, stop = "Let me look:", " is likely"
    messages = [*QUESTION, {"role": "assistant", "content": start}]
    message = ask(messages=messages, stop_sequences=[stop])
    assert start + message.content[0].text == reciter.CALLS.text.partition(stop)[0]


def test_an_overflow_is_told_in_each_apis_words(proxy, ask):
    messages = QUESTION * (reciter.CONTEXT // 8)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(messages=messages)
    with proxy.openai() as client, pytest.raises(openai.BadRequestError) as raised:
        client.responses.create(model=MODEL, input=messages)
    assert raised.value.code == "context_length_exceeded"
