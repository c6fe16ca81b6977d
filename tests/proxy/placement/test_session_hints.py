"""How clients name their sessions, and what else of theirs must not cost them their cache."""

import json

import pytest
from msgspec import Raw

from devengine.simulated import expected_text
from proxy.api.billing import without_billing_line
from tests.harness import Route
from tests.proxy.placement.clients import informed, words
from tests.proxy.streams import HELLO, ask, request_for, text_of

BILLING = "x-anthropic-billing-header: cc_version=2.1.9.a1f; cc_entrypoint=cli; cch=7c1e2;"
HEADERS = ["x-session-id", "x-session-affinity", "session-id", "x-claude-code-session-id"]


@pytest.fixture(scope="module")
def proxy(module_cluster):
    module_cluster.add_workers("aggregated", 3)
    return informed(module_cluster.add_proxy())


def chat(proxy, text: str, *, tokenizable=False, headers=None, **fields) -> Route:
    fields |= {} if tokenizable else {"truncate_prompt_tokens": 4096}
    path, body = request_for([{"role": "user", "content": text}], **fields)
    return Route.of(proxy.post(path, body, headers=headers).raise_for_status())


@pytest.mark.parametrize("carrier", [*HEADERS, "prompt_cache_key"])
def test_a_session_finds_its_worker_once_its_chat_cannot_be_tokenized(proxy, carrier):
    name = {carrier: f"by {carrier}"}
    hint = {"headers": name} if carrier in HEADERS else name
    home = chat(proxy, words(2000), tokenizable=True, **hint).aggregated
    assert [chat(proxy, words(2000), **hint).aggregated for _ in range(3)] == [home] * 3


@pytest.mark.parametrize(
    ("path", "hint", "headers"),
    [
        ("/v1/messages", {"metadata": {"user_id": "a session"}}, {}),
        ("/v1/messages", {}, {"x-claude-code-session-id": "of messages"}),
        ("/v1/responses", {"prompt_cache_key": "a key"}, {}),
        ("/v1/responses", {}, {"session-id": "of responses"}),
    ],
    ids=["user_id", "messages' header", "prompt_cache_key", "responses' header"],
)
def test_so_does_a_session_of_the_agents_apis(proxy, path, hint, headers):
    """Each request has another image in front, so only the hint links them."""

    def worker():
        url, text = f"data:image/png;base64,{words(4)}", {"type": "text", "text": words(2000)}
        if path == "/v1/messages":
            image = {"type": "image", "source": {"type": "url", "url": url}}
            body = {"messages": [{"role": "user", "content": [image, text]}], "max_tokens": 1}
        else:
            image = {"type": "input_image", "image_url": url}
            body = {"input": [{"role": "user", "content": [image, text]}], "max_output_tokens": 1}
        return Route.of(proxy.post(path, body | hint, headers=headers).raise_for_status())

    assert len({worker().aggregated for _ in range(6)}) == 1


def test_a_hint_is_ignored_for_prompts_that_can_be_tokenized(proxy):
    routes = [chat(proxy, words(2000), tokenizable=True, prompt_cache_key="k") for _ in range(12)]
    assert len({route.aggregated for route in routes}) > 1


def test_a_cache_key_that_is_no_string_is_left_to_the_engine(proxy):
    assert ask(proxy, HELLO, prompt_cache_key=[1]).status_code == 200


@pytest.mark.parametrize("engine", ["trtllm", "vllm", "sglang"])
@pytest.mark.parametrize("roles", [{}, {"aggregated": 1}], ids=["pair", "aggregated"])
def test_no_engine_refuses_a_cache_key_or_is_shown_a_billing_line(stage, engine, roles):
    stage.cast(engine, **roles)
    answer = ask(stage.proxy, [system(f"{BILLING}\nBe brief."), *HELLO], prompt_cache_key="k")
    assert text_of(answer) == expected_text([system("Be brief."), *HELLO], 12)


def system(content) -> dict:
    return {"role": "system", "content": content}


def parts(*texts: str) -> list[dict]:
    return [{"cache_control": {"type": "ephemeral"}, "type": "text", "text": t} for t in texts]


@pytest.mark.parametrize("indent", [None, 4])
@pytest.mark.parametrize(
    ("sent", "kept"),
    [
        ([system(f"{BILLING}\n\nBe brief.\nÉ"), *HELLO], [system("Be brief.\nÉ"), *HELLO]),
        ([system(f"{BILLING}Be brief.\nNow.")], [system("Be brief.\nNow.")]),
        ([system("x-anthropic-billing-header: any thing\nBe brief.")], [system("Be brief.")]),
        ([system(parts(BILLING, "A", "B")), *HELLO], [system(parts("A", "B")), *HELLO]),
        ([system(parts(f"{BILLING}\nA")), *HELLO], [system(parts("A")), *HELLO]),
        ([system(f"{BILLING} lang=fr is required.")], [system("lang=fr is required.")]),
        ([system(f"{BILLING[:-1]}\nBe brief.")], [system("Be brief.")]),
        ([system(f"{BILLING[:-1]}\r\nBe brief.")], [system("Be brief.")]),
        ([system(f"{BILLING}LANG=fr\nBe brief.")], [system("LANG=fr\nBe brief.")]),
        ([system(BILLING), system("A"), *HELLO], [system("A"), *HELLO]),
        ([system(parts(BILLING))], []),
        ([{"role": "user", "content": BILLING}], None),
        ([system(f'Explain "{BILLING}"')], None),
        ([system("A"), system(BILLING)], None),
        ([system([BILLING, 1])], None),
        ([BILLING], None),
        (system(BILLING), None),
    ],
)
def test_only_a_billing_line_that_opens_the_system_prompt_is_dropped(sent, kept, indent):
    result = without_billing_line(Raw(json.dumps(sent, indent=indent).encode()))
    assert (result and json.loads(bytes(result))) == kept
