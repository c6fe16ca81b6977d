"""From a request to its tokens: chat templates, the tokenize routes, and chats given as ids."""

import json

import pytest

from controlplane.capabilities import Engine
from devengine.simulated import TOKENIZER, prompt_ids
from proxy.engines import ADAPTERS
from proxy.protocol.fields import encode, parse_body
from tests.contract.engines import CONTEXT, HI, choice, reply, usage
from tests.contract.shapes import error


def tool(**function):
    return {"type": "function", "function": function}


def shown(**function):
    return json.dumps(tool(**function))


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
CALL = {"id": "1"} | tool(name="look", arguments='{"far":true}')
RESULT = {"role": "tool", "tool_call_id": "1", "content": PARTS}
BARE = shown(name="look", description=None, parameters=None)
USER = "[user:Hi]"

# A chat's fields, and what vLLM and SGLang put between the greeting and the assistant's turn.
RENDERINGS = {
    "plain": ({}, USER, USER),
    "text parts": ({"messages": [{"role": "user", "content": PARTS}]}, "[user:a\nb]", "[user:a b]"),
    "a developer": (
        {
            "messages": [
                {"role": "system", "content": "s"},
                *HI,
                {"role": "developer", "content": "d"},
            ]
        },
        f"[system:s\n\nd]{USER}",
        f"[system:s]{USER}[developer:d]",
    ),
    "the assistant last": (
        {"messages": [*HI, assistant("a")]},
        f"{USER}[assistant:a]",
        f"{USER}[user:a]",
    ),
    "reasoning": (
        {"messages": [assistant("a", reasoning="r"), *HI]},
        f"[assistant:a thought r]{USER}",
        f"[assistant:a thought r]{USER}",
    ),
    "a call and its result": (
        {"messages": [assistant(None, tool_calls=[CALL]), RESULT]},
        '[assistant: calls {"far": true}][tool:a\nb]',
        '[assistant: calls {"far": true}][tool:a b]',
    ),
    "a bare tool": ({"tools": [tool(name="look")]}, BARE + USER, BARE + USER),
    "a tool's keys": (
        {"tools": [tool(parameters={"type": "object"}, strict=False, name="look", colour="red")]},
        shown(name="look", description=None, parameters={"type": "object"}, strict=False) + USER,
        shown(parameters={"type": "object"}, strict=False, name="look", description=None) + USER,
    ),
    "no tool chosen": ({"tools": [tool(name="look")], "tool_choice": "none"}, BARE + USER, USER),
    "an argument": (
        {"chat_template_kwargs": {"enable_thinking": True}},
        f"(thinking True){USER}",
        f"(thinking True){USER}",
    ),
}
OLD_REASONING = {"messages": [assistant("a", reasoning_content="r", tool_calls=None), *HI]}
# Those, and the chats that an engine's `/tokenize` reads otherwise than its chat route.
CHATS = {case: fields for case, (fields, *_) in RENDERINGS.items()} | {
    "reasoning_content": OLD_REASONING,
    "a null beside it": {"messages": [assistant("a", reasoning_content="r", reasoning=None), *HI]},
    "both names": {"messages": [assistant("a", reasoning="r", reasoning_content="c"), *HI]},
    "an effort": {"reasoning_effort": "none"},
    "no opening": {"add_generation_prompt": False},
}


def prompt_text(engine, **fields):
    """What a chat was answered from."""
    response = engine.ask(**{"messages": HI} | fields, max_tokens=1, return_token_ids=True)
    ids = engine.pick(vllm=reply(response), sglang=choice(response))["prompt_token_ids"]
    assert usage(response)["prompt_tokens"] == len(ids)
    return TOKENIZER.decode(ids)


def tokenized_text(engine, **fields):
    return TOKENIZER.decode(reply(engine.post("/tokenize", {"messages": HI} | fields))["tokens"])


@pytest.mark.parametrize("case", RENDERINGS)
def test_a_chat_is_rendered_in_the_engines_own_way_and_tokenized_alike(engine, case):
    fields, by_vllm, by_sglang = RENDERINGS[case]
    expected = f"Hello.{engine.pick(vllm=by_vllm, sglang=by_sglang)}[assistant>"
    assert prompt_text(engine, **fields) == tokenized_text(engine, **fields) == expected


def test_a_requests_template_arguments_outrank_the_servers(engine):
    assert prompt_text(engine, chat_template_kwargs={"greeting": "Yo."}) == f"Yo.{USER}[assistant>"


def test_a_reasoning_effort_sets_enable_thinking_except_in_vllms_tokenize(engine):
    expected = f"Hello.(thinking False){USER}[assistant>"
    assert prompt_text(engine, reasoning_effort="none") == expected
    tokenized = engine.pick(vllm=f"Hello.{USER}[assistant>", sglang=expected)
    assert tokenized_text(engine, reasoning_effort="none") == tokenized


def test_reasoning_content_reaches_the_template_except_in_vllms_tokenize(engine):
    expected = f"Hello.[assistant:a thought r]{USER}[assistant>"
    assert prompt_text(engine, **OLD_REASONING) == expected
    tokenized = engine.pick(vllm=expected.replace(" thought r", ""), sglang=expected)
    assert tokenized_text(engine, **OLD_REASONING) == tokenized


@pytest.mark.parametrize("case", CHATS)
def test_what_the_proxy_asks_of_tokenize_gives_the_tokens_that_a_chat_is_answered_from(
    engine, case
):
    sent = parse_body(json.dumps({"messages": HI} | CHATS[case]).encode())
    asked = json.loads(encode(ADAPTERS[Engine(engine.name)].tokenize_fields(sent)))
    assert tokenized_text(engine, **asked) == prompt_text(engine, **CHATS[case])


@pytest.mark.parametrize("arguments", ["{", "[1]"])
def test_vllm_empties_the_arguments_of_a_call_that_sglang_refuses(engine, arguments):
    call = CALL | tool(name="look", arguments=arguments)
    messages = [assistant(None, tool_calls=[call]), *HI]
    if engine.name == "vllm":
        expected = f"Hello.[assistant: calls {{}}]{USER}[assistant>"
        assert prompt_text(engine, messages=messages) == expected
    else:
        assert engine.ask(messages=messages).json() == error(engine, 400)


def test_sglang_shows_only_the_tool_that_is_chosen(sglang):
    tools = [tool(name="leap"), tool(name="look")]
    rendered = tokenized_text(sglang, tools=tools, tool_choice=tool(name="look"))
    assert rendered == f"Hello.{BARE}{USER}[assistant>"


def test_a_final_message_is_continued_in_place_by_vllm_and_in_a_new_turn_by_sglang(engine):
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    rendered = prompt_text(engine, messages=[*HI, assistant("a")], **fields)
    assert rendered == f"Hello.{USER}" + engine.pick(vllm="[assistant:a", sglang="[assistant>a")


def test_sglang_heeds_add_generation_prompt_only_when_it_tokenizes(engine):
    closed = f"Hello.{USER}"
    assert tokenized_text(engine, add_generation_prompt=False) == closed
    answered = engine.pick(vllm=closed, sglang=f"{closed}[assistant>")
    assert prompt_text(engine, add_generation_prompt=False) == answered


def test_tokenize_takes_a_text(engine):
    ids = prompt_ids("Hi there")
    own = engine.pick(
        vllm={"max_model_len": CONTEXT, "token_strs": None},
        sglang={"max_model_len": TOKENIZER.max_length},
    )
    expected = {"tokens": ids, "count": len(ids)} | own
    assert reply(engine.post("/tokenize", {"prompt": "Hi there"})) == expected


def test_only_sglang_tokenizes_a_batch(engine):
    response = engine.post("/tokenize", {"prompt": ["a", "bc"]})
    batch = {"tokens": [prompt_ids("a"), prompt_ids("bc")], "count": [1, 2]}
    batch["max_model_len"] = TOKENIZER.max_length
    assert response.json() == engine.pick(vllm=error(engine, 400), sglang=batch)


def test_only_sglang_leaves_special_tokens_out_when_it_detokenizes(engine):
    whole = "<|im_start|> river"
    body = {"tokens": prompt_ids(whole)}
    expected = engine.pick(vllm={"prompt": whole}, sglang={"text": " river"})
    assert reply(engine.post("/detokenize", body)) == expected
    assert (
        whole in reply(engine.post("/detokenize", body | {"skip_special_tokens": False})).values()
    )


@pytest.mark.parametrize(
    ("path", "body"), [("/tokenize", {}), ("/detokenize", {}), ("/detokenize", {"tokens": [-1]})]
)
def test_the_tokenize_routes_refuse_what_they_cannot_read(engine, path, body):
    response = engine.post(path, body)
    assert (response.status_code, response.json()) == (400, error(engine, 400))


def as_ids(engine, ids):
    return engine.pick(
        vllm={"kv_transfer_params": {"prompt_token_ids": ids}}, sglang={"input_ids": ids}
    )


def test_a_chat_goes_on_from_ids_as_it_would_have(engine):
    answer = engine.output_ids(messages=HI, max_tokens=8)
    so_far = prompt_ids(prompt_text(engine)) + answer[:4]
    assert prompt_text(engine, **as_ids(engine, so_far)) == TOKENIZER.decode(so_far)
    assert engine.output_ids(messages=HI, **as_ids(engine, so_far)) == answer[4:]
    assert engine.output_ids(prompt=so_far) == answer[4:]


def test_a_chat_given_as_ids_still_needs_messages(sglang):
    assert sglang.ask(messages=[], input_ids=[5]).status_code == 400


def test_vllm_passes_over_the_ids_of_a_chat_with_an_echo(vllm):
    assert prompt_text(vllm, echo=True, **as_ids(vllm, [5])) == prompt_text(vllm)
