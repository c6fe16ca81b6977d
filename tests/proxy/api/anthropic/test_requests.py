"""The chat that a worker gets for a message, and what is refused instead."""

import pytest

from devengine.simulated import prompt_ids
from tests.proxy.api.chats import SCHEMA, USAGE, call
from tests.proxy.streams import HELLO, IMAGE

CACHED = {"cache_control": {"type": "ephemeral"}}
TOOL = {"name": "weather", "input_schema": SCHEMA}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
USE = {"type": "tool_use", "id": "call_1", "name": "weather", "input": {"city": "Oslo"}}


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def result(content, **fields):
    return {"type": "tool_result", "tool_use_id": "call_1", "content": content} | fields


def tool_message(content):
    return {"role": "tool", "content": content, "tool_call_id": "call_1"}


def post(proxy, **fields):
    return proxy.post("/v1/messages", {"messages": HELLO, "max_tokens": 9} | fields)


def test_a_request_in_the_shape_of_claude_codes(proxy, model):
    billing = text("x-anthropic-billing-header: cc_version=2.1.9.a1f; cch=7c1e2;")
    thinking = {"type": "thinking", "thinking": "Look it up.", "signature": "unsigned"}
    response = post(
        proxy,
        model="claude-sonnet",
        system=[billing, text("You code.") | CACHED, text("Be brief.") | CACHED],
        messages=[
            user(text("A reminder."), text("Hello")),
            assistant(thinking, text("I will look."), USE | {"caller": {"type": "direct"}}),
            user(result("Rain.") | CACHED, text("Go on.")),
        ],
        tools=[TOOL | {"description": "Tells it.", "eager_input_streaming": True} | CACHED],
        metadata={"user_id": '{"session_id": "a"}'},
        max_tokens=32_000,
        temperature=1,
        thinking={"type": "enabled", "budget_tokens": 31_999},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    assert response.json()["model"] == "claude-sonnet"
    assert response.headers["x-muster-ignored"] == "thinking.budget_tokens"
    function = {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}
    thought = dict.fromkeys(["reasoning", "reasoning_content"], "Look it up.")
    calls = [call("weather", '{"city":"Oslo"}')]
    expected = {
        "model": "simulated",
        "messages": [
            {"role": "system", "content": [text("You code."), text("Be brief.")]},
            user(text("A reminder."), text("Hello")),
            {"role": "assistant", "content": "I will look.", "tool_calls": calls} | thought,
            tool_message("Rain."),
            {"role": "user", "content": "Go on."},
        ],
        "tools": [{"type": "function", "function": function}],
        "max_tokens": 32_000,
        "temperature": 1,
        "reasoning_effort": "high",
        "chat_template_kwargs": {"enable_thinking": True, "thinking": True},
    }
    assert model.asked == expected


DOCUMENT = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Rain."}}
BLOCKS = {
    "an image": ([PICTURE, text("This?")], [user(IMAGE, text("This?"))]),
    "an image's address": (
        [{"type": "image", "source": {"type": "url", "url": IMAGE["image_url"]["url"]}}],
        [user(IMAGE)],
    ),
    "an image in a result": (
        [result([text("A map."), PICTURE])],
        [tool_message("A map."), user(IMAGE)],
    ),
    "an error": ([result("No such city.", is_error=True)], [tool_message("Error: No such city.")]),
    "a failure": ([result([text("No.")], status="failed")], [tool_message("Error: No.")]),
    "an empty result": ([result(None)], [tool_message("")]),
    "text before a result": (
        [text("Go on."), result("Rain.")],
        [tool_message("Rain."), {"role": "user", "content": "Go on."}],
    ),
    "a document": ([DOCUMENT], [user(text("Notes"), text("Rain."))]),
}


def test_the_users_blocks(proxy, model):
    for name, (blocks, expected) in BLOCKS.items():
        assert post(proxy, messages=[*HELLO, assistant(USE), user(*blocks)]).is_success, name
        assert model.asked["messages"][2:] == expected, name


def test_redacted_thinking_is_left_out_and_the_client_is_told(proxy, model):
    redacted = {"type": "redacted_thinking", "data": "AAAA"}
    response = post(proxy, messages=[*HELLO, assistant(redacted, text("Hi.")), *HELLO])
    assert response.headers["x-muster-ignored"] == "redacted_thinking"
    assert model.asked["messages"][1] == {"role": "assistant", "content": "Hi."}


FORMAT = {"name": "output", "schema": SCHEMA, "strict": True}
OPTIONS = [
    ({"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
    ({"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
    (
        {"tool_choice": {"type": "tool", "name": "weather"}},
        {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
    ),
    (
        {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
        {"tool_choice": "auto", "parallel_tool_calls": False},
    ),
    (
        {"thinking": {"type": "disabled"}},
        {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
    ),
    (
        {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        {"response_format": {"type": "json_schema", "json_schema": FORMAT}},
    ),
    ({"stop_sequences": ["END"], "top_k": 5}, {"stop": ["END"], "top_k": 5}),
    (CACHED | {"service_tier": "auto", "container": None}, {}),
]


def test_options(proxy, model):
    post(proxy, tools=[TOOL])
    plain = model.asked
    for options, added in OPTIONS:
        assert post(proxy, tools=[TOOL], **options).is_success, options
        assert model.asked == plain | added


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf"}}
REFUSED = {
    "max_tokens": {"max_tokens": None},
    "messages": {"messages": []},
    "messages[0].role": {"messages": [{"role": "tool", "content": "a"}]},
    "messages[0].content[1].text": {"messages": [user(text("a"), text(1))]},
    "messages[0].content[0].source.type": {"messages": [user(PDF)]},
    "messages[0].content[0].citations": {
        "messages": [user(DOCUMENT | {"citations": {"enabled": True}})]
    },
    "messages[0].content[0].status": {"messages": [user(result("a", status="running"))]},
    "messages[1].content[0].type": {"messages": [*HELLO, assistant({"type": "compaction"})]},
    "messages[1].content[0].input": {"messages": [*HELLO, assistant(USE | {"input": []})]},
    "messages[1].clear_at": {
        "messages": [*HELLO, {"role": "system", "content": "a", "clear_at": "next_user_message"}]
    },
    "system[0].type": {"system": [PICTURE]},
    "tools[0].type": {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
    "tools[1].name": {"tools": [TOOL, TOOL]},
    "tool_choice": {"tool_choice": {"type": "any"}},
    "tool_choice.name": {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "other"}},
    "thinking.type": {"thinking": {"type": "between_tools"}},
    "output_config.task_budget": {"output_config": {"task_budget": {"total": 1}}},
    "context_management.edits[0].type": {
        "context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}
    },
    "mcp_servers": {"mcp_servers": [{"name": "a"}]},
}


@pytest.mark.parametrize("field", REFUSED)
def test_what_no_chat_can_carry_is_refused_by_name(proxy, field):
    response = post(proxy, **REFUSED[field])
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["message"].startswith(f"`{field}` ")


@pytest.mark.parametrize("engine", ["trtllm", "vllm", "sglang"])
def test_a_count_is_what_the_message_is_charged(stage, proxy, engine):
    stage.cast(engine)
    prompt = {"model": "simulated", "system": "Be brief.", "messages": HELLO, "tools": [TOOL]}
    with proxy.anthropic() as client:
        count = client.messages.count_tokens(**prompt).input_tokens
        usage = client.messages.create(**prompt, max_tokens=1).usage
    assert count == usage.input_tokens + usage.cache_read_input_tokens > len(prompt_ids(HELLO))


def test_only_a_worker_can_count_an_image(proxy, model):
    with proxy.anthropic() as client:
        count = client.beta.messages.count_tokens(model="simulated", messages=[user(PICTURE)])
    assert (count.input_tokens, model.asked["max_tokens"]) == (USAGE["prompt_tokens"], 1)


def test_models_are_listed_in_pages(proxy, scripted):
    scripted(lambda _: [], aliases=["a", "org/b"], max_model_len=4096)
    with proxy.anthropic() as client, proxy.openai() as other:
        names = [each.id for each in client.models.list(limit=2)]
        assert names == [each.id for each in other.models.list()] == ["simulated", "a", "org/b"]
        assert [each.id for each in client.models.list(before_id="a").data] == ["simulated"]
        card = client.models.retrieve("org/b")
    assert (card.type, card.display_name, card.max_input_tokens) == ("model", "org/b", 4096)
    assert card.created_at.tzinfo
