"""The next turn of a long chat is rendered in part, and must come out as if rendered in full."""

from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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
    "counts in its header": "{{ messages | length }}" + EACH % "{{ m.content }}",
}
messages = st.builds(
    dict, role=st.sampled_from(["user", "assistant", "tool"]), content=st.text("ab|", max_size=2)
)


@pytest.fixture(autouse=True, scope="module")
def _every_chat_is_long():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chats, "MIN_BYTES", 0)
        patch.setattr(chats, "MIN_MESSAGES", 1)
        yield


def encode(text):
    return text.encode("utf-32-le")


def renderer(source):
    return partial(render_chat, {"default": ChatTemplate(source, {})})


@pytest.mark.parametrize("template", TEMPLATES)
@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.tuples(st.lists(messages, max_size=4), st.booleans()), max_size=10))
def test_every_turn_has_the_keys_of_the_whole_chat(template, turns):
    render = renderer(TEMPLATES[template])
    cache, chat = chats.ChatCache(TurnCache(encode, "|"), render), []
    for news, with_tools in turns:
        chat += news
        fields = {"messages": raw(chat), "tools": raw([{}] if with_tools else None)}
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
