"""Completions and chats, whole and streamed, key by key.

A busy engine may put several tokens into one chunk, so no test counts chunks.
"""

import pytest

from devengine.simulated import prompt_ids
from tests.contract.engines import HI, choice, choices, events, reply, text, usage
from tests.contract.shapes import (
    FINGERPRINT,
    FLOAT,
    IDS,
    INT,
    STR,
    WEIGHTS,
    counts,
    envelope,
    list_of,
    nulls,
)

HI_IDS = prompt_ids("Hi")
CHAT_IDS = prompt_ids("Hello.[user:Hi][assistant>")
CHUNK = "chat.completion.chunk"
GOING = {"index": 0, "logprobs": None, "finish_reason": None}
ENDED = GOING | {"finish_reason": "length"}
NO_HIT = {"prompt_tokens_details": {"cached_tokens": 0}}
NO_REASONING = {"reasoning_tokens": 0, "completion_tokens_details": {"reasoning_tokens": 0}}
VLLM_REPLY = FINGERPRINT | nulls("service_tier kv_transfer_params ec_transfer_params metrics")
VLLM_CHOICE = ENDED | nulls("stop_reason token_ids routed_experts")


def vllm_usage(prompt, created):
    details = {"cached_tokens": 0, "created_cache_tokens": created, "multimodal_tokens": None}
    return counts(prompt, 4) | {"prompt_tokens_details": details, "completion_tokens_details": None}


def test_a_vllm_completion(vllm):
    answer = VLLM_CHOICE | {"text": STR} | nulls("prompt_logprobs prompt_token_ids")
    expected = envelope("text_completion", [answer]) | VLLM_REPLY
    assert reply(vllm.ask()) == expected | {"usage": vllm_usage(len(HI_IDS), None)}


def test_a_vllm_chat(vllm):
    message = {"role": "assistant", "content": STR}
    message |= nulls("refusal annotations audio function_call reasoning")
    expected = envelope("chat.completion", [VLLM_CHOICE | {"message": message}]) | VLLM_REPLY
    expected |= nulls("prompt_logprobs prompt_token_ids prompt_text")
    assert reply(vllm.ask(messages=HI)) == expected | {"usage": vllm_usage(len(CHAT_IDS), 0)}


def test_an_sglang_completion(sglang):
    expected = envelope("text_completion", [ENDED | {"text": STR, "matched_stop": None}])
    expected |= {"usage": counts(len(HI_IDS), 4) | NO_HIT | NO_REASONING, "metadata": WEIGHTS}
    assert reply(sglang.ask()) == expected


def test_an_sglang_chat(sglang):
    message = {"role": "assistant", "content": STR, "reasoning_content": None}
    expected = envelope("chat.completion", [ENDED | {"message": message, "matched_stop": None}])
    expected |= {"usage": counts(len(CHAT_IDS), 4) | NO_HIT | NO_REASONING, "metadata": WEIGHTS}
    assert reply(sglang.ask(messages=HI)) == expected


def test_a_completions_stream_ends_with_its_last_text(engine):
    own = {"text": STR} | engine.pick(
        vllm=nulls("stop_reason prompt_token_ids token_ids"), sglang=nulls("matched_stop")
    )
    each, at_end = engine.pick(vllm=({}, FINGERPRINT), sglang=({"usage": None}, {}))
    *going, last = events(engine.ask(stream=True))
    assert going == [envelope("text_completion", [GOING | own]) | each] * len(going)
    assert last == envelope("text_completion", [ENDED | own]) | each | at_end


def test_a_vllm_chat_stream_opens_with_the_role_and_ends_with_its_last_text(vllm):
    first, *going, last = events(vllm.ask(messages=HI, stream=True))
    role = GOING | {"delta": {"role": "assistant", "content": ""}}
    assert first == envelope(CHUNK, [role]) | nulls("prompt_token_ids prompt_text")
    words = {"delta": {"content": STR}, "token_ids": None}
    assert going == [envelope(CHUNK, [GOING | words])] * len(going)
    assert last == envelope(CHUNK, [ENDED | words | {"stop_reason": None}]) | FINGERPRINT


def test_an_sglang_chat_stream_has_the_role_and_the_finish_in_chunks_of_their_own(sglang):
    def chunk(state, **delta):
        own = {"delta": {"reasoning_content": None} | delta, "matched_stop": None}
        return envelope(CHUNK, [state | own])

    first, *going, last = events(sglang.ask(messages=HI, stream=True))
    assert first == chunk(GOING, role="assistant", content="")
    assert going == list_of(chunk(GOING, content=STR))
    assert last == chunk(ENDED)


def test_a_stream_has_one_id_and_the_whole_replys_text(engine, route):
    response = engine.ask(**route, stream=True)
    assert len({event["id"] for event in events(response)}) == 1
    assert text(response) == text(engine.ask(**route)) != ""


def test_usage_follows_the_finish_in_a_chunk_without_choices(engine, route):
    chat, options = "messages" in route, {"include_usage": True}
    *_, finish, last = events(engine.ask(**route, stream=True, stream_options=options))
    used = counts(len(CHAT_IDS if chat else HI_IDS), 4) | NO_HIT
    if engine.name == "vllm" and chat:
        used["prompt_tokens_details"] = {"cached_tokens": 0, "created_cache_tokens": 0}
    own = engine.pick(vllm={"usage": used} | FINGERPRINT, sglang={"usage": used | NO_REASONING})
    assert finish["choices"][0]["finish_reason"] == "length"
    assert last == envelope(CHUNK if chat else "text_completion", []) | own


def test_continuous_usage_counts_the_tokens_sent_so_far(engine, route):
    chat, options = "messages" in route, {"include_usage": True, "continuous_usage_stats": True}
    *chunks, _ = events(engine.ask(**route, stream=True, stream_options=options))
    if engine.name == "sglang" and chat:
        role, *chunks, finish = chunks
        assert "usage" not in role | finish
    details = engine.pick(
        vllm={"completion_tokens_details": None} if chat else {},
        sglang=NO_REASONING | (NO_HIT if chat else {"prompt_tokens_details": None}),
    )
    words = 0
    for chunk in chunks:
        [each] = chunk["choices"]
        words += len((each["delta"]["content"] if chat else each["text"]).split())
        assert chunk["usage"] == counts(len(CHAT_IDS if chat else HI_IDS), words) | details
    assert words == 4


def test_only_sglang_gives_continuous_usage_that_is_asked_for_alone(engine, route):
    options = {"include_usage": False, "continuous_usage_stats": True}
    chunks = events(engine.ask(**route, stream=True, stream_options=options))
    assert any(chunk.get("usage") for chunk in chunks) == engine.pick(vllm=False, sglang=True)
    assert all(chunk["choices"] for chunk in chunks)


@pytest.mark.parametrize("stream", [False, True])
def test_a_batch_has_n_choices_for_each_prompt(engine, stream):
    response = engine.ask(prompt=[[5, 6], [7]], n=2, temperature=0.5, stream=stream)
    finished = [each["index"] for each in choices(response) if each["finish_reason"]]
    assert sorted(finished) == [0, 1, 2, 3]


def test_a_batch_is_answered_in_order_and_counts_each_prompt_once(engine):
    prompts = [[5, 6], [7]]
    alone = [text(engine.ask(prompt=prompt)) for prompt in prompts]
    assert [each["text"] for each in choices(engine.ask(prompt=prompts))] == alone
    used = usage(engine.ask(prompt=prompts, n=2, temperature=0.5, ignore_eos=True))
    assert (used["prompt_tokens"], used["completion_tokens"]) == (3, 16)


@pytest.mark.parametrize("stream", [False, True])
def test_an_echo_comes_before_the_answer(engine, stream):
    assert text(engine.ask(echo=True, stream=stream)) == "Hi" + text(engine.ask())


def test_vllm_gives_the_echo_alone_for_no_tokens(vllm):
    response = vllm.ask(echo=True, max_tokens=0)
    assert (text(response), usage(response)["completion_tokens"]) == ("Hi", 1)


@pytest.mark.parametrize("count", [0, 1])
def test_a_completions_logprobs(engine, count):
    answer = choice(engine.ask(logprobs=count))
    tokens = [f" {word}" for word in answer["text"].split()]
    tops = [{token: FLOAT} for token in tokens]
    offsets = [len("".join(tokens[:index])) for index in range(4)]
    assert answer["logprobs"] == {"tokens": tokens, "token_logprobs": [FLOAT] * 4} | engine.pick(
        vllm={"text_offset": offsets, "top_logprobs": tops},
        sglang={"text_offset": [-1] * 4, "top_logprobs": tops if count else []},
    )


def test_a_completions_streamed_logprobs_add_up_to_the_whole(engine):
    whole = choice(engine.ask(logprobs=1))["logprobs"]
    parts = [each["logprobs"] for each in choices(engine.ask(logprobs=1, stream=True))]
    assert all(part.keys() == whole.keys() for part in parts)
    for field in ("tokens", "text_offset"):
        assert [item for part in parts for item in part[field]] == whole[field]


def test_an_echos_logprobs_begin_with_the_prompt(engine):
    logprobs = choice(engine.ask(echo=True, logprobs=1, max_tokens=1))["logprobs"]
    assert logprobs["tokens"] == ["H", "i", STR]
    assert logprobs["token_logprobs"] == [None, FLOAT, FLOAT]
    assert logprobs["text_offset"] == engine.pick(vllm=[0, 1, 2], sglang=[-1] * 3)
    assert logprobs["top_logprobs"][0] is None


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("count", [None, 1])
def test_a_chats_logprobs(engine, stream, count):
    response = engine.ask(messages=HI, logprobs=True, top_logprobs=count, stream=stream)
    found = [each["logprobs"] for each in choices(response) if each["logprobs"]]
    entry = {"token": STR, "logprob": FLOAT, "bytes": list_of(INT)}
    entry = entry | {"top_logprobs": [entry] if count else []}
    assert found == list_of({"content": list_of(entry)})
    assert "".join(e["token"] for each in found for e in each["content"]) == text(response)


def test_a_completions_token_ids(engine):
    answer = choice(engine.ask(return_token_ids=True))
    assert (answer["prompt_token_ids"], answer["token_ids"]) == (HI_IDS, prompt_ids(answer["text"]))
    first, *rest = choices(engine.ask(return_token_ids=True, stream=True))
    assert first["prompt_token_ids"] == HI_IDS
    assert not any(each.get("prompt_token_ids") for each in rest)
    assert [token for each in (first, *rest) for token in each["token_ids"]] == answer["token_ids"]


def test_a_vllm_chats_token_ids(vllm):
    response = vllm.ask(messages=HI, return_token_ids=True)
    ids = prompt_ids(text(response))
    assert (reply(response)["prompt_token_ids"], choice(response)["token_ids"]) == (CHAT_IDS, ids)
    first, *rest = events(vllm.ask(messages=HI, return_token_ids=True, stream=True))
    assert first["prompt_token_ids"] == CHAT_IDS
    assert [token for chunk in rest for token in chunk["choices"][0]["token_ids"]] == ids


def test_an_sglang_chats_token_ids(sglang):
    plain = choice(sglang.ask(messages=HI)) | {"prompt_token_ids": CHAT_IDS}
    assert choice(sglang.ask(messages=HI, return_prompt_token_ids=True)) == plain
    with_output = plain | {"response_token_ids": IDS}
    assert choice(sglang.ask(messages=HI, return_token_ids=True)) == with_output


def test_vllm_takes_its_id_from_a_header(vllm, route):
    prefix = "chatcmpl" if "messages" in route else "cmpl"
    assert reply(vllm.ask({"x-request-id": "abc"}, **route))["id"] == f"{prefix}-abc"


def test_sglang_takes_its_id_from_the_body(sglang, route):
    assert reply(sglang.ask(**route, rid="abc"))["id"] == "abc"
