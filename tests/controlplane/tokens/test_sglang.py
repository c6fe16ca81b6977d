"""SGLang's rules, one at a time. tests/real/test_templates.py compares them with its own code."""

from functools import partial

import pytest

from controlplane.capabilities import Engine
from controlplane.tokens.chat_template import Rendering, Untokenizable
from controlplane.tokens.style import ChatRenderer, ChatStyle
from tests.controlplane.tokens import rendering
from tests.controlplane.tokens.chats import (
    ASK,
    CALLING,
    CITY,
    CLOCK,
    REPLY,
    TOOLS,
    call,
    chat,
    named,
    parts,
    result,
    say,
    schema,
    tool,
)
from tests.controlplane.tokens.rendering import LOOP, fields_of

seen, render = partial(rendering.seen, Engine.SGLANG), partial(rendering.render, Engine.SGLANG)


def parameters_seen(parameters):
    body = chat(ASK, tools=[tool(name="f", parameters=parameters)])
    return seen("tools[0].function.parameters", body)


def test_a_function_keeps_its_order_of_keys_and_ends_with_null_for_what_it_lacks():
    given = {"function": {"parameters": {}, "strict": None, "unknown": 1, "name": "f"}}
    assert render("{{ tools | tojson }}", chat(ASK, tools=[given])).text == (
        '[{"type": "function", "function": {"parameters": {}, "name": "f", "description": null}}]'
    )


@pytest.mark.parametrize(
    ("choice", "shown"), [("none", None), ("required", TOOLS), (named("clock"), [CLOCK])]
)
def test_only_the_tools_that_may_be_chosen_are_shown(choice, shown):
    assert seen("tools", chat(ASK, tools=TOOLS, tool_choice=choice)) == shown


def test_a_template_that_fails_on_tools_is_given_bare_functions():
    assert render("{{ tools[0].name + '!' }}", chat(ASK, tools=TOOLS)).text == "weather!"


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("VARCHAR(255)", "string"),
        ("int32", "integer"),
        ("list[str]", "array"),
        ("internal", "internal"),
        (["str", "text", "null"], ["string", "null"]),
    ],
)
def test_foreign_types_become_jsons_but_not_in_data(given, shown):
    def parameters(name):
        return schema(type={"anyOf": [{"type": name}], "default": {"type": "int"}})

    assert parameters_seen(parameters(given)) == parameters(shown)


def test_nested_definitions_that_are_used_are_copied_to_the_root():
    used = {"A": {"items": {"$ref": "#/$defs/B"}}, "B": CITY}
    nested = {"$defs": used | {"Unused": CITY}, "$ref": "#/$defs/A"}
    assert parameters_seen(schema(a=nested)) == schema(a=nested) | {"$defs": used}
    ambiguous = schema(a=nested, b={"$defs": {"A": CITY}})
    assert parameters_seen(ambiguous) == ambiguous


@pytest.mark.parametrize("template", [LOOP, "{# image #}"])
def test_parts_are_joined_by_spaces_unless_the_template_seems_to_take_them(template):
    body = chat(say("user", parts("A", "B", cache_control=1)), result(parts("C", "D")), ASK)
    assert seen("messages", body) == [say("user", "A B"), result("C D"), ASK]
    as_parts = [say("user", parts("A", "B")), result("C D"), ASK]
    assert seen("messages", body, template=template) == as_parts


@pytest.mark.parametrize(
    "given",
    [
        REPLY | {"reasoning": "Hm"},
        REPLY | {"reasoning": "No", "reasoning_content": "Hm"},
        say("assistant", [{"type": "thinking", "thinking": "Hm"}, *parts(REPLY["content"])]),
    ],
)
def test_reasoning_is_shown_as_reasoning_content(given):
    assert seen("messages", chat(given)) == [REPLY | {"reasoning_content": "Hm"}]


def test_a_message_keeps_only_known_fields_that_have_a_value():
    developer = {"role": "Developer", "tool_calls": None, "name": "ann", "unknown": 1}
    shown = seen("messages", chat(developer, ASK | {"name": "ann"}, CALLING, result()))
    calls = [call({"city": "Oslo"}) | {"index": None}]
    calling = say("assistant", "", tool_calls=calls)
    assert shown == [say("developer", "", name="ann"), ASK, calling, result()]


def test_an_integer_wider_than_64_bits_becomes_a_float():
    body = chat(CALLING | {"tool_calls": [call(f'{{"a": [{2**64 - 1}, {2**64 + 1}]}}')]}, ASK)
    assert seen("messages[0].tool_calls[0].function.arguments.a", body) == [2**64 - 1, 2.0**64]


def test_an_assistants_last_message_is_the_users_or_starts_the_answer():
    template = "{% for m in messages %}{{ m.role }} {% endfor %}{{ add_generation_prompt }}"
    body = chat(ASK, REPLY, add_generation_prompt=False, add_special_tokens=True)
    assert render(template, body) == Rendering("user user True")
    continued = body | {"continue_final_message": True}
    assert render(template, continued) == Rendering("user True", answer_start="It rains.")


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({}, "  "),
        ({"reasoning_effort": "off"}, "none False False"),
        ({"reasoning": {"effort": "low"}}, "low True True"),
        ({"reasoning": {"enabled": True}}, " True True"),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "low"}, "low False False"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"thinking": 0}}, "low 0 True"),
    ],
)
def test_each_way_to_ask_for_reasoning_sets_the_templates_switches(fields, shown):
    template = "{{ reasoning_effort }} {{ thinking }} {{ enable_thinking }}"
    assert render(template, chat(ASK, **fields)).text == shown


def test_a_default_effort_outranks_the_field_but_not_the_templates_arguments():
    effort = partial(seen, "reasoning_effort", defaults={"reasoning_effort": "high"})
    assert effort(chat(ASK, reasoning_effort="low")) == "high"
    assert effort(chat(ASK, chat_template_kwargs={"reasoning_effort": "low"})) == "low"


def test_nemotrons_low_effort_is_switched_on():
    body = chat(ASK, reasoning_effort="low")
    assert seen("low_effort", body, template="{# truncate_history_thinking #}") is True
    assert seen("low_effort", body) == "undefined"


def test_a_template_from_a_file_has_its_escaped_newlines_replaced():
    renderer = ChatRenderer({}, {}, ChatStyle(Engine.SGLANG, "\na\\nb\n\n"))
    assert renderer.render(fields_of(chat(ASK))).text == "a\nb"


def test_a_chat_that_brings_its_own_ids_is_not_rendered():
    with pytest.raises(Untokenizable, match="input_ids"):
        render("", chat(ASK, input_ids=[1]))


def test_definitions_inside_definitions_do_not_multiply_a_tool():
    nested = {"description": "x" * 10_000}
    for number in range(20):
        nested = {"$defs": {f"d{number}": nested}}
    schema = {"anyOf": [{"$ref": f"#/$defs/d{number}"} for number in range(20)], "not": nested}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    with pytest.raises(Untokenizable, match="nested"):
        rendering.render(Engine.SGLANG, "", {"messages": [ASK], "tools": [tool]})
