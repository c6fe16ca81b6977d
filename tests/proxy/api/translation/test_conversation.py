"""One conversation gives one prompt, whichever API brings it."""

import copy
import json
import shutil
from functools import partial
from random import Random
from types import SimpleNamespace

import pytest
from msgspec import Raw

from devengine import SIMULATED_TOKENIZER
from proxy.api.anthropic import request
from proxy.api.openai.responses.request import translate_response
from proxy.api.translation import histories
from proxy.api.translation.request import ChatRequest
from proxy.placement import Model
from proxy.prompts.tokenizer import load_tokenizer
from proxy.protocol.errors import BadField
from proxy.protocol.fields import encode, parse_body
from tests.harness import Route
from tests.proxy.api.chats import events_of
from tests.proxy.api.conversations import as_chat, as_message, as_response
from tests.proxy.placement.clients import informed, words
from tests.proxy.streams import text_of

translate_message = partial(request.translate_message, histories.Histories(0))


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
    assert 2000 < usage["input_tokens_details"]["cached_tokens"] <= usage["input_tokens"] == length


def test_a_changing_billing_block_costs_no_cache_and_a_hand_off_is_no_hit(cache_aware):
    system = words(2000)
    answers = [cache_aware.post(*as_message(system, words(5))).json() for _ in range(2)]
    cold, warm = (each["usage"]["cache_read_input_tokens"] for each in answers)
    assert cold < 500 < 1900 < warm


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("engine", ["trtllm", "vllm", "sglang", "lightllm", "openai"])
def test_and_every_engine_gives_the_same_answer(stage, proxy, engine, stream):
    stage.cast(engine, aggregated=1)
    assert_same_answer(proxy, stream)


def test_so_does_a_pair_of_lightllms(cluster):
    cluster.add_agents(*cluster.add_pair("lightllm", register=False))
    proxy = cluster.add_proxy()
    proxy.wait_healthy()
    for stream in (False, True):
        assert_same_answer(proxy, stream, tools=None)  # Its bridge parses no calls.


def assert_same_answer(proxy, stream, **common):
    def post(write, **fields):
        path, body = write("Be brief.", "And in Köln?")
        return proxy.post(path, body | {"temperature": 0} | common | fields)

    expected = text_of(post(as_chat))
    message, response = (post(write, stream=stream) for write in (as_message, as_response))
    if stream:
        said = "".join(event.get("delta", {}).get("text", "") for event in events_of(message))
        response = events_of(response)[-1]["response"]
    else:
        said, response = message.json()["content"][0]["text"], response.json()
    assert said == response["output"][0]["content"][0]["text"] == expected != ""
    assert response["usage"]["output_tokens"] == 2


def placer_with(tokenizer):
    return SimpleNamespace(
        select=lambda _: (Model("m", tokenizer), "m", "", True),
        engines_of=lambda _: (),
        listed_name=lambda _: None,
    )


def translated(translator, body, tokenizer=None):
    placer = placer_with(tokenizer)
    fields = parse_body(json.dumps(body).encode())
    return json.loads(encode(translator(fields, ChatRequest(fields, placer)).bodies[0]))


@pytest.mark.parametrize(
    ("for_late_system", "role"),
    [("m.content", "system"), ("''", "user"), ("raise_exception('Too late.')", "user")],
    ids=["shown", "left out", "refused"],
)
def test_a_late_system_message_keeps_its_place_in_any_template(tmp_path, for_late_system, role):
    shutil.copy(SIMULATED_TOKENIZER / "tokenizer.json", tmp_path)
    each = f"{for_late_system} if m.role == 'system' and not loop.first else m.content"
    template = "{% for m in messages %}{{ " + each + " }}{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(template)
    items = [{"role": each, "content": "a"} for each in ("user", "developer", "user")]
    chat = translated(translate_response, {"input": items}, load_tokenizer(str(tmp_path)))
    assert [each["role"] for each in chat["messages"]] == ["user", role, "user"]


CALL = {"type": "tool_use", "id": "1", "name": "look", "input": {"at": "}"}}
IMAGE = {"type": "image", "source": {"type": "url", "url": "data:,"}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": "]"}
BLOCKS = {
    "user": [RESULT, RESULT | {"content": [IMAGE]}, IMAGE],
    "assistant": [CALL, {"type": "thinking", "thinking": "Hm"}, {"type": "redacted_thinking"}],
    "system": [],
}


@pytest.mark.parametrize("seed", range(12))
def test_a_next_turn_is_translated_or_refused_as_if_it_were_the_first(seed, monkeypatch):
    monkeypatch.setattr(histories, "MIN_BYTES", 0)
    random, messages, known = Random(seed), [], histories.Histories(1e6)

    def outcome(remembered, body):
        fields = parse_body(json.dumps(body, indent=seed % 2 or None).encode())
        chat = ChatRequest(fields, placer_with(None))
        try:
            parsed = request.translate_message(remembered, fields, chat)
        except BadField as refusal:
            return refusal.body
        return encode(parsed.bodies[0]), parsed.headers, chat.conversation.has_images

    opening = {"role": "system", "content": "Be brief."}
    messages += [[], [opening], [{"role": "assistant", "content": []}, opening]][seed % 3]
    messages.append({"role": "user", "content": "Hello"})
    for turn in range(30):
        role = random.choice(["user", "assistant"] * 3 + ["system"])
        blocks = [*BLOCKS[role], {"type": "text", "text": f"Turn {turn}"}]
        messages.append({"role": role, "content": random.choices(blocks, k=random.randint(1, 2))})
        for last in ([], [{"role": "user", "content": [{"type": "odd"}]}], [{"role": "odd"}]):
            body = {"system": f"Day {turn // 9}", "messages": messages + last, "max_tokens": 1}
            assert outcome(known, body) == outcome(histories.Histories(0), body)
    source = Raw(json.dumps(body, indent=seed % 2 or None).partition('"messages": ')[2].encode())
    assert seed % 3 or known.find(source, True)[0].length > 10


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
