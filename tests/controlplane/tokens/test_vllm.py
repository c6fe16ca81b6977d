"""vLLM's rules, one at a time. tests/real/test_templates.py compares them with vLLM's own code."""

from functools import partial

import pytest

from controlplane.capabilities import Engine
from controlplane.tokens.chat_template import Untokenizable
from tests.controlplane.tokens import rendering
from tests.controlplane.tokens.chats import (
    ASK,
    CALLING,
    REPLY,
    SYSTEM,
    TOOLS,
    call,
    chat,
    named,
    parts,
    result,
    say,
    tool,
)
from tests.controlplane.tokens.rendering import LOOP

seen, render = partial(rendering.seen, Engine.VLLM), partial(rendering.render, Engine.VLLM)


def test_a_tool_has_a_fixed_order_of_keys_and_null_for_what_it_lacks():
    given = {"function": {"strict": True, "unknown": 1, "name": "f"}, "type": "function"}
    assert render("{{ tools | tojson }}", chat(ASK, tools=[given])).text == (
        '[{"type": "function", "function": '
        '{"name": "f", "description": null, "parameters": null, "strict": true}}]'
    )


def test_a_deferred_tool_defers_its_function():
    body = chat(ASK, tools=[tool(name="f") | {"defer_loading": True}])
    assert seen("tools[0].function.defer_loading", body) is True


@pytest.mark.parametrize("choice", ["none", "required", named("clock")])
def test_tool_choice_hides_no_tool(choice):
    assert seen("tools", chat(ASK, tools=TOOLS, tool_choice=choice)) == TOOLS


def test_a_developer_joins_the_system_message_unless_the_template_names_that_role():
    body = chat(SYSTEM, ASK, say("developer", "Be kind."))
    assert seen("messages", body) == [say("system", "Be brief.\n\nBe kind."), ASK]
    assert seen("messages[2].role", body, template="{# 'developer' #}") == "developer"


def test_parts_are_joined_by_lines_unless_the_template_loops_over_them():
    body = chat(say("user", parts("A", "", "B", cache_control=1)), say("user", "C"))
    assert seen("messages", body) == [say("user", "A\nB"), say("user", "C")]
    assert seen("messages", body, template=LOOP) == [body["messages"][0], say("user", parts("C"))]


def test_a_part_loses_its_null_text_and_its_fields_for_media():
    body = chat(say("user", parts(None, "A", image_url=None)))
    assert seen("messages", body, template=LOOP) == [say("user", parts("A"))]


def test_a_tools_result_is_text_for_any_template():
    assert seen("messages", chat(result(parts("A", "B"))), template=LOOP) == [result("A\nB")]


MACRO = "{% macro show(body) %}{% for part in body %}{% endfor %}{% endmacro %}"


@pytest.mark.parametrize(
    ("template", "takes_parts"),
    [
        (MACRO + "{% for m in messages %}{{ show(m.content) }}{% endfor %}", True),
        (MACRO + "{% for m in messages %}{{ show(body=m['content']) }}{% endfor %}", True),
        (MACRO + "{% for m in messages %}{{ show(m.role) }}{% endfor %}", False),
        ("{% set rest = messages[1:] %}" + LOOP.replace("messages", "rest | list"), True),
        ("{% for part in content %}{% endfor %}", True),
        (MACRO.replace("body", "content"), False),
        ("{% for part in messages[0].content %}{% endfor %}", False),
        ("{% set ns = namespace() %}{% set ns.all = messages %}" + LOOP, False),
    ],
)
def test_loops_over_content_are_found_as_vllm_finds_them(template, takes_parts):
    assert seen("(messages[0].content is string)", chat(ASK), template=template) != takes_parts


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_is_shown_under_both_names(name):
    both = {"reasoning": "Hm", "reasoning_content": "Hm"}
    assert seen("messages", chat(REPLY | {name: "Hm"})) == [REPLY | both]


@pytest.mark.parametrize("calls", [None, []])
def test_a_message_keeps_only_known_fields_that_have_a_value(calls):
    given = {"role": "assistant", "tool_calls": calls, "name": "bot", "unknown": 1}
    assert seen("messages", chat(given)) == [say("assistant", "", name="bot")]


@pytest.mark.parametrize(
    ("arguments", "parsed"),
    [
        ('{"a": 1}', {"a": 1}),
        ('{"a": Infinity}', {"a": float("inf")}),
        *((arguments, {}) for arguments in ("", "{broken", "[1]")),
    ],
)
def test_arguments_always_become_an_object(arguments, parsed):
    body = chat(CALLING | {"tool_calls": [call(arguments)]})
    assert seen("messages[0].tool_calls", body) == [call(parsed)]


def test_claude_codes_billing_line_is_dropped_from_a_system_message():
    text = "x-anthropic-billing-header: cch=1\nBe brief."
    assert seen("messages", chat(say("system", text), say("user", text))) == [
        SYSTEM,
        say("user", text),
    ]


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, "default"),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, False),
        ({"chat_template_kwargs": {"enable_thinking": None}}, "default"),
    ],
)
def test_an_effort_switches_thinking(fields, thinks):
    defaults = {"enable_thinking": "default"}
    assert seen("enable_thinking", chat(ASK, **fields), defaults=defaults) == thinks


@pytest.mark.parametrize(("shown", "text"), [("m.content", "<a "), ("m.content | trim", "<a")])
def test_a_continued_message_ends_the_text_even_if_its_words_come_again(shown, text):
    template = f"{{% for m in messages %}}<{{{{ {shown} }}}}> a {{% endfor %}}"
    body = chat(say("assistant", "a "), continue_final_message=True, add_generation_prompt=False)
    assert render(template, body).text == text


@pytest.mark.parametrize(
    "body",
    [
        chat(ASK, truncate_prompt_tokens=5),
        chat(ASK, chat_template_kwargs={"chat_template": "x"}),
        chat(REPLY, continue_final_message=True),
        chat(CALLING | {"tool_calls": [call('{"a": "\\ud83d"}')]}),
    ],
)
def test_what_cannot_be_known_is_not_guessed(body):
    with pytest.raises(Untokenizable):
        render("{{ messages[0].content }}", body)
