"""The proxy's tokens beside those of real vLLM and SGLang, on over a hundred public templates."""

from collections import Counter

import httpx
import pytest

from controlplane.capabilities import Engine
from tests.controlplane.tokens.chats import AGENT_CHATS, RandomChats
from tests.controlplane.tokens.rendering import LOOP
from tests.real.engines import MODEL, START_TIMEOUT, start_sglang, start_vllm
from tests.real.templates.comparison import (
    Setup,
    engine_ids,
    make_model,
    proxy_ids,
    tokenizers_for,
)
from tests.real.templates.public import public_templates

pytestmark = [pytest.mark.timeout(2 * START_TIMEOUT), pytest.mark.usefixtures("stopped_clock")]

STARTS = {Engine.VLLM: start_vllm, Engine.SGLANG: start_sglang}
DEFAULTS = [{}, {"enable_thinking": False}, {"reasoning_effort": "high", "thinking": True}]
# It shows all that a template is given, and so any difference that some template could show.
EVERYTHING = (
    "{{ messages | tojson }}{{ tools | tojson }}{# content #}"
    "{{ [documents, reasoning_effort, thinking, enable_thinking, add_generation_prompt] }}"
)


@pytest.fixture(scope="module")
def model(weights, tmp_path_factory):
    return make_model(weights, tmp_path_factory.mktemp("model"))


def agent_setups():
    bodies = list(AGENT_CHATS.values())
    return [Setup(name, template, bodies) for name, template in public_templates().items()]


def random_setups():
    random = RandomChats(0)

    def setup(name, template, count):
        bodies = [random.body() for _ in range(count)]
        return Setup(name, template, bodies, random.random() < 0.3, random.choice(DEFAULTS))

    return [
        *(setup(name, template, 25) for name, template in public_templates().items()),
        setup("everything", EVERYTHING, 400),
        setup("everything as parts", LOOP + "{# 'developer' #}" + EVERYTHING, 400),
    ]


@pytest.mark.parametrize("make_setups", [agent_setups, random_setups])
@pytest.mark.parametrize("engine", STARTS)
async def test_a_chat_has_the_engines_tokens(engine, make_setups, model, tmp_path):
    setups, cases, unequal = make_setups(), 0, Counter()
    answers = engine_ids(engine, model, setups, tmp_path)
    tokenizers = tokenizers_for(engine, model, setups)
    for setup, expected, tokenizer in zip(setups, answers, tokenizers, strict=True):
        for body, ids in zip(setup.bodies, expected, strict=True):
            if ids is not None:
                cases += 1
                unequal[setup.name] += await proxy_ids(tokenizer, body) != ids
    print(f"{engine}: {cases - unequal.total()} of {cases} equal, on {len(unequal)} templates")
    assert cases > sum(len(setup.bodies) for setup in setups) / 2
    assert not +unequal


@pytest.mark.parametrize("engine", STARTS)
def test_a_running_server_agrees_with_its_code_run_alone(engine, model, tmp_path):
    bodies = list(AGENT_CHATS.values())
    setup = Setup("", public_templates()["Qwen-Qwen3-0.6B"], bodies, overrides=True)
    (expected,) = engine_ids(engine, model, [setup], tmp_path)
    (file := tmp_path / "template.jinja").write_text(setup.template)
    flags, asking = ["--chat-template", file], {"return_prompt_token_ids": True}
    if engine is Engine.VLLM:
        flags += ["--enable-auto-tool-choice", "--tool-call-parser", "pythonic"]
        asking = {"return_token_ids": True}
    worker = STARTS[engine]("aggregated", model, tmp_path, *flags)
    with worker.process:
        worker.wait_healthy(START_TIMEOUT)
        for (name, body), ids in zip(AGENT_CHATS.items(), expected, strict=True):
            if body.get("tool_choice", "none") != "none" or "response_format" in body:
                continue  # Forcing a form takes a grammar, which these servers lack on a CPU.
            request = body | asking | {"model": MODEL, "max_tokens": 1}
            url = f"{worker.url}/v1/chat/completions"
            reply = httpx.post(url, json=request, timeout=START_TIMEOUT).json()
            first_choice = reply.get("choices", [{}])[0]
            assert (reply | first_choice).get("prompt_token_ids") == ids, name
