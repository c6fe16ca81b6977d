"""Prefill on one worker and decode on another, with the requests that a proxy sends."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from devengine.simulated import TOKENIZER
from tests.contract.engines import (
    ADMIN,
    BLOCK,
    CONTEXT,
    HI,
    cached_tokens,
    choice,
    fresh_ids,
    reply,
    text,
    usage,
)
from tests.contract.shapes import FLOAT, INT, STR, error
from tests.harness import wait_until

REMOTE_DECODE = {"kv_transfer_params": {"do_remote_decode": True}}
LENGTH = 2 * BLOCK + 5


@pytest.fixture
def vllm_prefill(vllm, start_engine):
    return start_engine("vllm", "context")


def ticket_from(prefill, **fields):
    return reply(prefill.ask(**fields | REMOTE_DECODE | {"max_tokens": 1}))["kv_transfer_params"]


def handed_off(prefill, decode, **fields):
    ticket = ticket_from(prefill, **fields | {"stream": False})
    return decode.ask(**fields, kv_transfer_params=ticket)


def transferred(decode):
    return sum(
        sample.value
        for family in text_string_to_metric_families(decode.get("/metrics").text)
        for sample in family.samples
        if sample.labels.get("source") == "external_kv_transfer"
    )


def test_vllms_prefill_gives_a_ticket(vllm, vllm_prefill):
    prompt = fresh_ids(LENGTH)
    ticket = ticket_from(vllm_prefill, prompt=prompt)
    assert ticket == {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_block_ids": [[INT] * 3],
        "remote_engine_id": STR,
        "remote_request_id": STR,
        "remote_host": "127.0.0.1",
        "remote_port": INT,
        "tp_size": 1,
        "dcp_size": 1,
        "pp_size": 1,
        "remote_num_tokens": LENGTH,
        "remote_blocks_expiry_time": None,
        "transfer_mode": "pull",
        "remote_prefill_cached_tokens": 0,
    }
    assert reply(vllm.ask(prompt=prompt, kv_transfer_params=ticket))["kv_transfer_params"] is None


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("adapter", [False, True])
def test_vllms_decode_gives_the_whole_answer(vllm, vllm_prefill, stream, adapter):
    fields = {"messages": [{"role": "user", "content": TOKENIZER.decode(fresh_ids(LENGTH))}]}
    fields |= {"model": vllm.adapter_name} if adapter else {}
    response = handed_off(vllm_prefill, vllm, **fields, stream=stream)
    assert text(response) == text(vllm_prefill.ask(**fields))


def test_vllms_decode_pulls_only_what_it_lacks_and_reports_prefills_hit(vllm, vllm_prefill):
    prompt = fresh_ids(LENGTH)
    vllm_prefill.ask(prompt=prompt[: BLOCK + 1])
    for hit, pulled in ((BLOCK, LENGTH), (2 * BLOCK, LENGTH - 2 * BLOCK)):
        total = transferred(vllm) + pulled
        assert cached_tokens(handed_off(vllm_prefill, vllm, prompt=prompt)) == hit
        wait_until(lambda total=total: transferred(vllm) == total)


def test_without_prefills_count_vllms_decode_reports_the_whole_prompt_as_a_hit(vllm, vllm_prefill):
    prompt = fresh_ids(LENGTH)
    ticket = ticket_from(vllm_prefill, prompt=prompt)
    del ticket["remote_prefill_cached_tokens"]
    assert cached_tokens(vllm.ask(prompt=prompt, kv_transfer_params=ticket)) == LENGTH


def test_a_chat_given_as_ids_is_handed_off_with_them_on_both_legs(vllm, vllm_prefill):
    ids = {"prompt_token_ids": fresh_ids(LENGTH)}
    asked = REMOTE_DECODE["kv_transfer_params"] | ids
    ticket = reply(vllm_prefill.ask(messages=HI, kv_transfer_params=asked))["kv_transfer_params"]
    assert "prompt_token_ids" not in ticket
    response = vllm.ask(messages=HI, kv_transfer_params=ticket | ids)
    assert text(response) == text(vllm_prefill.ask(prompt=ids["prompt_token_ids"]))


def test_vllms_prefill_that_ends_in_a_stop_still_gives_a_ticket(vllm, vllm_prefill):
    prompt = fresh_ids(LENGTH)
    stops = vllm_prefill.output_ids(prompt=prompt, max_tokens=1)
    response = handed_off(vllm_prefill, vllm, prompt=prompt, stop_token_ids=stops)
    assert choice(response)["finish_reason"] == "stop"


def test_vllms_prefill_keeps_its_limit_and_streams_no_ticket(vllm_prefill):
    response = vllm_prefill.ask(**REMOTE_DECODE, stream=True)
    assert text(response) == text(vllm_prefill.ask())
    assert "remote_host" not in response.text


def test_vllms_decode_refuses_as_any_worker_does(vllm, vllm_prefill):
    response = handed_off(vllm_prefill, vllm, max_tokens=CONTEXT + 1)
    assert (response.status_code, response.json()) == (400, error(vllm, 400))


def test_vllm_cannot_pull_from_itself(vllm):
    assert handed_off(vllm, vllm, prompt=fresh_ids(LENGTH)).status_code == 500
    assert vllm.ask().is_success


@pytest.fixture
def sglang_pair(start_engine):
    return start_engine("sglang", "context"), start_engine("sglang", "generation")


def room_of(prefill):
    port = reply(prefill.get("/server_info"))["disaggregation_bootstrap_port"]
    room = random.SystemRandom().randrange(1, 2**62)
    return {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": room}


def both_legs(pair, method="ask", **fields):
    fields |= room_of(pair[0])
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda worker: getattr(worker, method)(**fields), pair))


def test_sglangs_workers_say_which_role_they_have(sglang_pair):
    infos = [reply(worker.get("/server_info")) for worker in sglang_pair]
    assert [info["disaggregation_mode"] for info in infos] == ["prefill", "decode"]
    assert infos[0]["load_balance_method"] == "follow_bootstrap_room"


@pytest.mark.parametrize("stream", [False, True])
def test_sglangs_prefill_gives_the_first_token_and_decode_all(sglang_pair, route, stream):
    first, whole = map(text, both_legs(sglang_pair, **route, stream=stream))
    assert (whole.split()[:1], len(whole.split())) == (first.split(), 4)


def test_sglangs_decode_reports_prefills_hit(sglang_pair):
    prompt = fresh_ids(LENGTH)
    for hit in (0, 2 * BLOCK):
        assert list(map(cached_tokens, both_legs(sglang_pair, prompt=prompt))) == [hit, hit]


def test_only_sglangs_prefill_scores_the_prompt(sglang_pair):
    legs = both_legs(sglang_pair, "generate", return_logprob=True, logprob_start_len=0)
    prefill, decode = (reply(leg)["meta_info"] for leg in legs)
    assert prefill["input_token_logprobs"] == [[None, INT, None], [FLOAT, INT, None]]
    assert prefill["finish_reason"] == {"type": "length", "length": 0, "ignored_stop": None}
    assert (decode["input_token_logprobs"], len(decode["output_token_logprobs"])) == ([], 4)


def test_without_a_room_sglang_serves_only_one_token_from_prefill(sglang_pair):
    prefill, decode = sglang_pair
    assert usage(prefill.ask(max_tokens=1))["completion_tokens"] == 1
    for response in (prefill.ask(), decode.ask(max_tokens=1)):
        assert (response.status_code, response.json()) == (400, error(prefill, 400))


def test_sglang_hands_off_only_one_choice(sglang_pair):
    assert [leg.status_code for leg in both_legs(sglang_pair, n=2)] == [400, 400]


@pytest.mark.parametrize("leg", [0, 1], ids=["prefill", "decode"])
def test_a_lone_leg_waits_until_sglang_is_told_to_abort_it(sglang_pair, leg):
    worker, room = sglang_pair[leg], room_of(sglang_pair[0])
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(worker.ask, **room, rid="lone")
        worker.post("/abort_request", {"rid": "lone"}, headers=ADMIN).raise_for_status()
        assert choice(waiting.result())["finish_reason"] == "abort"
