"""The shortcut for long chats beside a full rendering, on over a hundred public templates."""

import re
from collections import Counter
from contextlib import suppress
from random import Random

import pytest

from controlplane.capabilities import Engine
from controlplane.tokens.style import ChatRenderer, ChatStyle
from proxy.prompts import Untokenizable, chats
from proxy.prompts.turns import TurnCache
from tests.controlplane.tokens.chats import CALLING, REPLY, SYSTEM, TOOLS, call, chat, result, say
from tests.controlplane.tokens.rendering import fields_of
from tests.real.templates.public import public_templates

pytestmark = [pytest.mark.timeout(1200), pytest.mark.usefixtures("stopped_clock")]

SPECIAL_TOKEN = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def requests():
    """Long chats, turn by turn. The first have no tools, and use up the checks of plain turns."""
    random = Random(0)
    for number, tools in enumerate([None] * 4 + [TOOLS] * 4):
        messages = [SYSTEM]
        for turn in range(14):
            messages.append(say("user", f"Question {turn} of chat {number}"))
            yield fields_of(chat(*messages, tools=tools))
            if tools and random.random() < 0.6:
                messages += [CALLING | {"tool_calls": [call(number=turn)]}, result(number=turn)]
                yield fields_of(chat(*messages, tools=tools))
            messages.append(REPLY | {"reasoning_content": "I have looked."})
    for number in range(2):  # Agents, with a few tasks of many steps.
        messages = [SYSTEM]
        for step in range(20):
            if step % 10 == 0:
                messages += [REPLY] * bool(step) + [say("user", f"Task {step} of agent {number}")]
                yield fields_of(chat(*messages, tools=TOOLS))
            thought = {"reasoning_content": f"Step {step}."} if random.random() < 0.5 else {}
            messages += [CALLING | thought | {"tool_calls": [call(number=step)]}]
            messages += [result(number=step)]
            yield fields_of(chat(*messages, tools=TOOLS))


def misleads(renderer, rendered):
    """Without the model's vocabulary, the commonest of its special tokens must mark the turns."""
    marks = Counter(mark for _, text in rendered for mark in SPECIAL_TOKEN.findall(text))
    turns = TurnCache(str.encode, marks.most_common(1)[0][0] if marks else "\n")
    cache = chats.ChatCache(turns, lambda fields: renderer.render(fields).text)
    return any(
        b"".join(turn.packed for turn in cache.prompt(fields, 0).turns) != text.encode()
        for fields, text in rendered
    )


@pytest.mark.parametrize("engine", [Engine.VLLM, Engine.SGLANG])
def test_the_checks_catch_every_template_that_misleads_it(engine, monkeypatch):
    monkeypatch.setattr(chats, "MIN_BYTES", 0)
    monkeypatch.setattr(chats, "MIN_TOOLS_BYTES", 0)
    checked, unchecked = [], []
    for name, source in public_templates().items():
        renderer, rendered = ChatRenderer({}, SPECIAL_TOKENS, ChatStyle(engine, source)), []
        for fields in requests():
            with suppress(Untokenizable):
                rendered.append((fields, renderer.render(fields).text))
        checked += [name] * misleads(renderer, rendered)
        with monkeypatch.context() as patch:
            patch.setattr(chats, "_is_check_due", lambda _: False)
            unchecked += [name] * misleads(renderer, rendered)
    print(f"{engine}: without the checks it is wrong on {unchecked}")
    assert unchecked and not checked
