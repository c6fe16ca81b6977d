"""Why and where an answer ends: stops, limits, aborts; and the defaults of sampling."""

import pytest

from devengine.simulated import TOKENIZER
from tests.contract.engines import (
    ABSENT,
    ADMIN,
    BLOCK,
    CONTEXT,
    HI,
    LAST_WORD,
    SGLANG_POOL,
    choice,
    choices,
    reply,
    text,
    usage,
)

BEGUN = [*HI, {"role": "assistant", "content": LAST_WORD}]
CONTINUED = {"messages": BEGUN, "continue_final_message": True, "add_generation_prompt": False}
NEVER = "x" * 40  # A stop string that no answer has, and that is longer than four words.


def ending(engine, response):
    last = choices(response)[-1]
    return last["finish_reason"], last[engine.pick(vllm="stop_reason", sglang="matched_stop")]


def chat_of(length):
    return [{"role": "user", "content": " the" * (length - len("Hello.[user:][assistant>"))}]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_is_named_and_cut_off(engine, route, stream):
    whole = text(engine.ask(**route, max_tokens=8))
    stop = whole[9:20]
    response = engine.ask(**route, max_tokens=8, stop=[NEVER, stop], stream=stream)
    assert text(response) == whole[: whole.index(stop)]
    assert ending(engine, response) == ("stop", stop)


def test_a_stop_token_is_named_and_counted_and_has_no_text(engine, route):
    first = engine.output_ids(**route)[0]
    response = engine.ask(**route, stop_token_ids=[first])
    assert (text(response), usage(response)["completion_tokens"]) == ("", 1)
    assert ending(engine, response) == ("stop", first)


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_without_a_limit_ends_by_itself(engine, stream):
    response = engine.ask(**CONTINUED, max_tokens=ABSENT, stream=stream)
    assert ending(engine, response) == ("stop", engine.pick(vllm=None, sglang=TOKENIZER.end_id))
    *words, end = engine.output_ids(**CONTINUED, max_tokens=ABSENT)
    assert (TOKENIZER.decode(words), end) == (text(response), TOKENIZER.end_id)


def test_a_chat_that_stops_without_text_ends_with_no_content(engine):
    *_, last = choices(engine.ask(messages=HI, stop=" ", stream=True))
    assert last["delta"] == engine.pick(vllm={}, sglang={"reasoning_content": None})


def test_with_a_stop_string_only_vllms_text_lags_behind_its_ids(engine):
    response = engine.ask(stop=NEVER, stream=True, return_token_ids=True)
    *going, _ = choices(response)
    for each in going:
        assert each["text"] == engine.pick(vllm="", sglang=TOKENIZER.decode(each["token_ids"]))
    assert text(response) == text(engine.ask())


def test_vllm_sends_a_chats_chunk_without_text_only_for_its_ids(vllm):
    _role, last = choices(vllm.ask(messages=HI, stop=NEVER, stream=True))
    _role, *going, _ = choices(
        vllm.ask(messages=HI, stop=NEVER, stream=True, return_token_ids=True)
    )
    assert last["finish_reason"] == "length"
    assert [each["delta"] for each in going] == [{}] * len(going)


def test_a_completion_without_a_limit_has_16_tokens(engine):
    assert usage(engine.ask(max_tokens=ABSENT))["completion_tokens"] == 16


def test_vllm_takes_a_null_limit_for_none_given(vllm):
    assert usage(vllm.ask(max_tokens=None))["completion_tokens"] == 16


def test_max_completion_tokens_outranks_max_tokens_only_in_a_chat(engine, route):
    used = usage(engine.ask(**route, max_tokens=1, max_completion_tokens=3))
    assert used["completion_tokens"] == (3 if "messages" in route else 1)


@pytest.mark.parametrize("limit", [ABSENT, 10], ids=["none", "too high"])
def test_vllm_lowers_a_limit_to_what_the_context_leaves(vllm, limit):
    response = vllm.ask(messages=chat_of(CONTEXT - 3), max_tokens=limit, ignore_eos=True)
    assert (usage(response)["total_tokens"], choice(response)["finish_reason"]) == (
        CONTEXT,
        "length",
    )


@pytest.mark.parametrize("limit", [ABSENT, 2 * BLOCK], ids=["none", "all that is left"])
def test_sglang_lowers_a_limit_to_keep_a_page_of_its_pool_free(sglang, limit):
    """With `ignore_eos` in place of `min_tokens`, SGLang would keep it in its queue for ever."""
    chat = chat_of(SGLANG_POOL - 2 * BLOCK)
    response = sglang.ask(messages=chat, max_tokens=limit, min_tokens=BLOCK - 2)
    assert usage(response)["completion_tokens"] == BLOCK - 1
    assert choice(response)["finish_reason"] == "length"


def test_sglang_answers_a_chat_for_no_tokens(sglang):
    response = sglang.ask(messages=HI, max_tokens=0)
    assert (usage(response)["completion_tokens"], choice(response)["finish_reason"]) == (
        0,
        "length",
    )


@pytest.mark.parametrize("stream", [False, True])
def test_an_abort_that_comes_first_ends_sglangs_request_with_that_id(sglang, route, stream):
    sglang.post("/abort_request", {"rid": "early"}, headers=ADMIN).raise_for_status()
    response = sglang.ask(**route, rid="early", stream=stream)
    assert (text(response), ending(sglang, response)) == ("", ("abort", None))


def test_the_models_sampling_defaults_reach_all_but_sglangs_completions(engine, route):
    """At temperature 1, the odds of 24 greedy tokens are below one in a billion."""
    greedy = text(engine.ask(**route, max_tokens=24))
    by_default = text(engine.ask(**route, max_tokens=24, temperature=ABSENT))
    assert (by_default == greedy) == (engine.name == "vllm" or "messages" in route)


def test_the_models_sampling_defaults_do_not_reach_generate(sglang):
    limit = {"max_new_tokens": 24}
    greedy = reply(sglang.generate(limit))["text"]
    assert reply(sglang.generate(limit | {"temperature": ABSENT}))["text"] != greedy
