"""The next turn of a long chat is rendered in part, and must come out as if rendered in full."""

import json
from datetime import date
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from controlplane.tokens.blocks import block_keys
from controlplane.tokens.chat_template import ChatTemplate, render_chat
from proxy.prompts import chats
from proxy.prompts.turns import TurnCache
from proxy.protocol.fields import raw

EACH = "{%% for m in messages %%}|%s{%% endfor %%}{%% if tools %%}|tools{%% endif %%}|assistant:"
LAST_USER = (
    "{% set ns = namespace(last=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set ns.last = loop.index %}{% endif %}{% endfor %}"
)
TEMPLATES = {
    "plain": EACH % "{{ m.role }}:{{ m.content }}",
    "first is special": EACH % "{{ 'system!' if loop.first }}{{ m.role }}:{{ m.content }}",
    "last is special": EACH % "{{ m.role }}:{{ m.content }}{{ 'now!' if loop.last }}",
    "drops old thoughts": LAST_USER + EACH % "{{ m.content }}{{ '!' if loop.index > ns.last }}",
    "numbers its messages": EACH % "{{ loop.index }}:{{ m.content }}",
    "tools first": "{{ tools | tojson }}" + EACH % "{{ m.content }}",
    "tools with the last user": LAST_USER
    + EACH % "{{ m.content }}{{ tools | tojson if loop.index == ns.last }}",
    "tools with a final user": EACH
    % "{{ m.content }}{{ tools | tojson if loop.last and m.role == 'user' }}",
    "a turn for each tool": "{% for t in tools or [] %}|{{ t }}{% endfor %}"
    + EACH % "{{ m.content }}",
    "counts in its header": "{{ messages | length }}" + EACH % "{{ m.content }}",
}
messages = st.builds(
    dict, role=st.sampled_from(["user", "assistant", "tool"]), content=st.text("ab|", max_size=2)
)
CALL, RESULT = {"role": "assistant", "tool_calls": [{}]}, {"role": "tool"}
steps = st.text("ab", max_size=2).map(lambda t: [CALL | {"content": t}, RESULT | {"content": t}])


@pytest.fixture(autouse=True, scope="module")
def _every_chat_is_long():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chats, "MIN_BYTES", 0)
        patch.setattr(chats, "MIN_MESSAGES", 1)
        patch.setattr(chats, "MIN_TOOLS_BYTES", 5)
        patch.setattr(chats, "FIRST_CHECKS", 0)  # They would hide the shortcut's mistakes.
        yield


def encode(text):
    return text.encode("utf-32-le")


def renderer(source):
    return partial(render_chat, {"default": ChatTemplate(source, {})})


@pytest.mark.parametrize("template", TEMPLATES)
@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.lists(messages, max_size=4) | steps, min_size=6, max_size=16),
    st.integers(0, 16),
    st.sampled_from([None, 1]),
)
def test_every_turn_has_the_keys_of_the_whole_chat(template, turns, turn_with_tools, indent):
    render = renderer(TEMPLATES[template])
    cache, chat = chats.ChatCache(TurnCache(encode, "|"), render), []
    for turn, news in enumerate(turns):
        chat += news
        tools = [{"name": "a"}, {"name": "b"}] if turn >= turn_with_tools else None
        fields = {"messages": Raw(json.dumps(chat, indent=indent).encode()), "tools": raw(tools)}
        text, prompt = render(fields), cache.prompt(fields, root=7)
        assert prompt.tokens == len(text)
        assert prompt.keys(1) == block_keys(encode(text), 1, 7)[:-1]


def test_the_middle_of_a_chat_is_rendered_once_unless_the_chat_is_forgotten(monkeypatch):
    render, rendered = renderer(TEMPLATES["plain"]), []
    cache = chats.ChatCache(
        TurnCache(encode, "|"), lambda f: rendered.append(render(f)) or rendered[-1]
    )
    chat = [{"role": role, "content": str(i)} for i in range(20) for role in ("user", "assistant")]

    def renderings_of_the_middle(length):
        cache.prompt({"messages": raw(chat[:length])}, root=0)
        return sum("user:5|" in text for text in rendered)

    assert [renderings_of_the_middle(length) for length in (21, 23, 25, 25)] == [1, 1, 1, 1]
    monkeypatch.setattr(chats, "MAX_TOKENS", 10)
    assert [renderings_of_the_middle(length) for length in (27, 29)] == [1, 2]


def test_an_agents_next_step_renders_neither_its_earlier_steps_nor_its_tools():
    render, rendered = renderer(TEMPLATES["tools first"]), []
    cache = chats.ChatCache(
        TurnCache(encode, "|"), lambda f: rendered.append(render(f)) or rendered[-1]
    )
    chat = [{"role": "user", "content": "Task"}]

    def after_steps(count, **limit):
        for _ in range(count):
            chat.extend([CALL | {"content": f"Step {len(chat)}."}, RESULT | {"content": "Done"}])
        fields = {"messages": raw(chat), "tools": raw([{"name": "grep"}])}
        assert cache.prompt(fields, 0, **limit).tokens == len(render(fields))

    with pytest.raises(chats.TooMuchWork):
        after_steps(30, most_bytes=1000)
    after_steps(0)
    rendered.clear()
    after_steps(2, most_bytes=1000)
    assert rendered and not any("grep" in text or "Step 21." in text for text in rendered)


def test_a_chat_that_was_edited_early_on_is_not_taken_for_the_remembered_one():
    render = renderer(TEMPLATES["plain"])
    cache = chats.ChatCache(TurnCache(encode, "|"), render)
    chat = [{"role": role, "content": "a" * 99} for role in ("user", "assistant") * 20]
    cache.prompt({"messages": raw(chat[:-2])}, 0)
    chat[9] = chat[9] | {"content": "b" * 99}
    fields = {"messages": raw(chat)}
    assert cache.prompt(fields, 0).keys(1) == block_keys(encode(render(fields)), 1)[:-1]


def test_a_date_beside_the_tools_is_not_remembered_past_midnight(monkeypatch):
    def render(fields):
        return f"{chats.date.today()}{renderer(TEMPLATES['tools first'])(fields)}"

    cache, chat = chats.ChatCache(TurnCache(encode, "|"), render), PLAIN_ROUND * 10
    for day in (1, 2):
        monkeypatch.setattr(chats, "date", SimpleNamespace(today=partial(date, 2026, 1, day)))
        chat += PLAIN_ROUND
        fields = {"messages": raw(chat), "tools": raw([{"name": "grep"}])}
        assert cache.prompt(fields, 0).keys(1) == block_keys(encode(render(fields)), 1)[:-1]


def test_messages_that_a_template_leaves_out_count_against_the_caches_bound(monkeypatch):
    monkeypatch.setattr(chats, "MAX_TOKENS", 1000)
    cache = chats.ChatCache(TurnCache(encode, "|"), lambda _: "|Nothing")
    for role in "abcdefgh":
        cache.prompt({"messages": raw([{"role": role}] * 400)}, 0)
    assert len(cache._latest._entries) == 1


COUNTS_CALLS = "{% set ns = namespace(calls=0) %}" + EACH % (
    "{{ m.content }}{% if m.tool_calls %}{% set ns.calls = ns.calls + 1 %}{{ ns.calls }}{% endif %}"
)
PLAIN_ROUND = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
CALLING_ROUND = [PLAIN_ROUND[0], PLAIN_ROUND[1] | {"tool_calls": [{}]}]


def wrong_turns(rounds):
    """The turns of a chat at which the cache is wrong about a template that numbers its calls."""
    render = renderer(COUNTS_CALLS)
    cache, chat, wrong = chats.ChatCache(TurnCache(encode, "|"), render), [], []
    for turn, news in enumerate(rounds):
        chat += news
        fields = {"messages": raw(chat)}
        if cache.prompt(fields, 0).keys(1) != block_keys(encode(render(fields)), 1)[:-1]:
            wrong.append(turn)
    return wrong


def test_a_template_that_counts_calls_is_found_out_even_after_many_plain_turns(monkeypatch):
    rounds = [PLAIN_ROUND] * 10 + [CALLING_ROUND, PLAIN_ROUND] * 5
    assert wrong_turns(rounds)
    monkeypatch.setattr(chats, "FIRST_CHECKS", 3)
    assert not wrong_turns(rounds)


def test_a_later_check_ends_the_mistakes_for_good(monkeypatch):
    monkeypatch.setattr(chats, "CHECK_EVERY", 5)
    wrong = wrong_turns([CALLING_ROUND, PLAIN_ROUND] * 20)
    assert wrong and max(wrong) < 15
