"""One conversation gives one prompt, whichever API brings it."""

import copy
import json
from random import Random
from types import SimpleNamespace

import pytest

from proxy.api.anthropic.request import translate_message
from proxy.api.openai.responses.request import translate_response
from proxy.api.translation.request import ChatRequest
from proxy.placement import Model
from proxy.protocol.errors import BadField
from proxy.protocol.fields import encode, parse_body
from tests.harness import Route
from tests.proxy.api.chats import SCHEMA, call
from tests.proxy.placement.clients import informed, words

TOOL = {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}
ARGUMENTS = '{"city":"Köln"}'


def as_chat(system, question):
    turn = dict.fromkeys(["reasoning", "reasoning_content"], "Look it up.")
    turn |= {"content": "I will look.", "tool_calls": [call("weather", ARGUMENTS)]}
    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": question},
        {"role": "assistant"} | turn,
        {"role": "tool", "tool_call_id": "call_1", "content": "Rain."},
    ]
    tools = [{"type": "function", "function": TOOL}]
    return "/v1/chat/completions", {"messages": messages, "tools": tools, "max_tokens": 2}


def as_message(system, question):
    billing = f"x-anthropic-billing-header: cch={Random(question).getrandbits(20):x};"
    turn = [
        {"type": "thinking", "thinking": "Look it up.", "signature": "unsigned"},
        {"type": "text", "text": "I will look."},
        {"type": "tool_use", "id": "call_1", "name": "weather", "input": json.loads(ARGUMENTS)},
    ]
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": "Rain."}
    return "/v1/messages", {
        "system": [{"type": "text", "text": billing}, {"type": "text", "text": system}],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": question}]},
            {"role": "assistant", "content": turn},
            {"role": "user", "content": [result]},
        ],
        "tools": [{"name": "weather", "description": "Tells it.", "input_schema": SCHEMA}],
        "max_tokens": 2,
    }


def as_response(system, question):
    thought = [{"type": "reasoning_text", "text": "Look it up."}]
    return "/v1/responses", {
        "instructions": system,
        "input": [
            {"role": "user", "content": question},
            {"type": "reasoning", "summary": [], "content": thought},
            {"role": "assistant", "content": [{"type": "output_text", "text": "I will look."}]},
            {
                "type": "function_call",
                "call_id": "call_1",
                "name": "weather",
                "arguments": ARGUMENTS,
            },
            {"type": "function_call_output", "call_id": "call_1", "output": "Rain."},
        ],
        "tools": [{"type": "function"} | TOOL],
        "max_output_tokens": 2,
    }


def test_the_worker_gets_the_same_chat(proxy, model):
    for write in (as_chat, as_message, as_response):
        proxy.post(*write("Be brief.", "And in Köln?")).raise_for_status()
    assert model.requests == [model.asked] * 3


@pytest.fixture(scope="module")
def cache_aware(module_cluster):
    module_cluster.add_pools(context=2, generation=1, engine="vllm")
    return informed(module_cluster.add_proxy())


def test_so_they_share_a_cache(cache_aware):
    conversation = words(1000), words(1000)
    first, message, response = (
        cache_aware.post(*write(*conversation)) for write in (as_chat, as_message, as_response)
    )
    assert len({Route.of(each).context for each in (first, message, response)}) == 1
    length = first.json()["usage"]["prompt_tokens"]
    usage = message.json()["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == length
    assert usage["cache_read_input_tokens"] > 2000
    usage = response.json()["usage"]
    assert (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"] > 2000) == (
        length,
        True,
    )


def test_a_changing_billing_block_costs_no_cache_and_a_hand_off_is_no_hit(cache_aware):
    system = words(2000)
    answers = [cache_aware.post(*as_message(system, words(5))).json() for _ in range(2)]
    cold, warm = (each["usage"]["cache_read_input_tokens"] for each in answers)
    assert cold < 500 < 1900 < warm


def translated(translator, body, tokenizer=None):
    placer = SimpleNamespace(
        select=lambda _: (Model("m", tokenizer), "m", "", True),
        engines_of=lambda _: (),
        listed_name=lambda _: None,
    )
    fields = parse_body(json.dumps(body).encode())
    return json.loads(encode(translator(fields, ChatRequest(fields, placer)).bodies[0]))


@pytest.mark.parametrize(("is_shown", "role"), [(True, "system"), (False, "user")])
def test_a_late_system_message_stays_in_its_place(is_shown, role):
    items = [{"role": each, "content": "a"} for each in ("user", "developer", "user")]
    tokenizer = SimpleNamespace(shows_late_system=is_shown)
    chat = translated(translate_response, {"input": items}, tokenizer)
    assert [each["role"] for each in chat["messages"]] == ["user", role, "user"]


def places_in(value):
    """Each container with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


@pytest.mark.parametrize(
    ("write", "translator"),
    [(as_message, translate_message), (as_response, translate_response)],
    ids=["messages", "responses"],
)
def test_a_damaged_request_is_translated_or_refused_by_name(write, translator):
    odd = [None, "", "image", "document", "custom", "namespace", "system", 1, 1e300, True, [], {}]
    refusals = set()
    for seed in range(2000):
        random, body = Random(seed), copy.deepcopy(write("a", "b")[1])
        for _ in range(2):
            container, key = random.choice(list(places_in(body)))
            other, other_key = random.choice(list(places_in(body)))
            container[key] = copy.deepcopy(random.choice([*odd, other[other_key]]))
            if random.random() < 0.2:
                del container[key]
        try:
            assert translated(translator, body)["messages"], seed
        except BadField as refusal:
            refusals.add(refusal.param)
    assert len(refusals) > 20
