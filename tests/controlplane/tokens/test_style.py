"""What holds for the rules of every engine, and TensorRT-LLM's few."""

from contextlib import suppress
from functools import partial

import pytest

from controlplane.capabilities import Engine
from controlplane.tokens.chat_template import (
    TEMPLATE_FIELDS,
    ChatTemplate,
    Untokenizable,
    in_folder,
    read_templates,
)
from controlplane.tokens.style import ChatRenderer, ChatStyle
from tests.controlplane.tokens.chats import (
    ASK,
    CALLING,
    REPLY,
    TOOLS,
    RandomChats,
    call,
    chat,
    parts,
    say,
    tool,
)
from tests.controlplane.tokens.rendering import LOOP, fields_of, render, seen

EVERYTHING = "{{ [messages, tools, documents, thinking, reasoning_effort, add_generation_prompt] }}"


def renderer_for(engine, source):
    return ChatRenderer({"default": ChatTemplate(source, {})}, {}, ChatStyle(engine))


def spoil(value, random):
    """The same JSON, with something of another shape here and there."""
    if random.random() < 0.03:
        return random.choice([None, 1, 10**400, "", "text", [], [[]], {}, {"type": []}])
    if isinstance(value, dict):
        return {key: spoil(each, random) for key, each in value.items() if random.random() < 0.98}
    return [spoil(each, random) for each in value] if isinstance(value, list) else value


@pytest.mark.parametrize("source", [EVERYTHING, LOOP + EVERYTHING])
@pytest.mark.parametrize("engine", Engine)
def test_a_malformed_chat_is_rendered_or_untokenizable(engine, source):
    random, renderer = RandomChats(1), renderer_for(engine, source)
    for _ in range(200):
        body = {name: spoil(value, random) for name, value in random.body().items()}
        with suppress(Untokenizable):
            assert isinstance(renderer.render(fields_of(body)).text, str)


@pytest.mark.parametrize("engine", Engine)
def test_the_text_depends_on_no_field_that_the_cache_of_chats_overlooks(engine):
    random, renderer = RandomChats(2), renderer_for(engine, EVERYTHING)
    for _ in range(200):
        fields = fields_of(random.body())
        listed = {name: fields[name] for name in ("messages", *TEMPLATE_FIELDS) if name in fields}
        with suppress(Untokenizable):
            assert renderer.render(fields).text == renderer.render(listed).text


@pytest.mark.parametrize("engine", Engine)
def test_an_image_is_untokenizable(engine):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    with pytest.raises(Untokenizable, match="not text"):
        render(engine, "", chat(say("user", [image])))


@pytest.mark.parametrize("engine", Engine)
def test_every_engine_but_sglang_takes_the_template_for_tools(engine, tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("tools")
    (tmp_path / "chat_template.jinja").write_text("default")
    renderer = ChatRenderer(read_templates(partial(in_folder, tmp_path)), {}, ChatStyle(engine))
    texts = [renderer.render(fields_of(chat(ASK, tools=tools))).text for tools in (None, TOOLS)]
    assert texts == ["default", "default" if engine is Engine.SGLANG else "tools"]


def test_tensorrt_llm_gives_any_template_text_and_the_fields_that_it_knows():
    given = say("user", parts("A", "", "B"), name="ann"), REPLY | {"reasoning": "Hm"}, CALLING
    shown = [
        say("user", "A\nB"),
        REPLY | {"reasoning_content": "Hm"},
        say("assistant", "", tool_calls=[call({"city": "Oslo"})]),
    ]
    body = chat(*given, tools=[tool(name="f")], reasoning_effort="low")
    look = partial(seen, Engine.TRTLLM, body=body, template=LOOP)
    assert look("messages") == [message | {"media": []} for message in shown]
    assert look("tools") == [tool(name="f", description=None, parameters=None)]
    assert look("reasoning_effort") == "undefined"
