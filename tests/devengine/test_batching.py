"""Workers that batch, over HTTP."""

import json
import random
import time
from itertools import pairwise

import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from devengine.simulated import expected_text
from muster.commands.devengine import command
from tests.devengine import client
from tests.devengine.client import cached_tokens, in_background, text
from tests.harness.waiting import wait_until

POOL = 640
FLAGS = "--batching --block-size 16 --cache-blocks 40 --chunk-tokens 64 --step-seconds 0.001"
PREFILL_LEGS = {"vllm": client.vllm_prefill, "trtllm": client.trtllm_prefill}


def fresh(length):
    return random.SystemRandom().choices(range(1000, 2**20), k=length)


def request(length, max_tokens):
    return {"prompt": fresh(length), "max_tokens": max_tokens}


def right_text(body):
    return expected_text(body["prompt"], body["max_tokens"])


def metrics(worker):
    families = text_string_to_metric_families(worker.get("/metrics").text)
    return {s.name.partition(":")[2]: s.value for family in families for s in family.samples}


def token_times(worker, body, times):
    with worker.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
        for line in reply.iter_lines():
            if line.startswith("data: {") and json.loads(line[6:])["choices"]:
                times.append(time.monotonic())


@pytest.mark.parametrize("engine", ["vllm", "trtllm"])
def test_a_worker_serves_both_legs_and_whole_requests_at_once_through_preemptions(
    devengine, engine
):
    worker = devengine(f"--engine {engine} {FLAGS}")
    partner = devengine(f"--engine {engine} --block-size 16")
    before = worker.stats()

    def in_two_legs(prefill, decode):
        return lambda **body: decode.complete(**PREFILL_LEGS[engine](prefill, **body))

    bodies = [request(60, 250) for _ in range(6)]
    ways = [in_two_legs(worker, partner), in_two_legs(partner, worker), worker.complete] * 2
    replies = [in_background(way, **body) for way, body in zip(ways, bodies, strict=True)]
    assert [text(reply.result()) for reply in replies] == [right_text(body) for body in bodies]
    after = worker.stats()
    assert after["preemptions"] > before["preemptions"]
    assert after["prefills"] - before["prefills"] == 4
    assert after["tokens_received"] > before["tokens_received"]
    if engine == "vllm":
        load = metrics(worker)
        assert load["num_preemptions_total"] == after["preemptions"]
        assert load["kv_cache_usage_perc"] == load["num_requests_running"] == 0
    else:
        [step] = worker.get("/metrics").json()
        assert (step["iter"], step["kvCacheStats"]["freeNumBlocks"]) == (after["steps"], 40)
        assert worker.get("/metrics").json() == []


def test_sglang_hands_off_and_reports_its_load(devengine):
    prefill, decode = (
        devengine(f"--engine sglang --role {r} {FLAGS}") for r in ("prefill", "decode")
    )
    bodies = [request(100, 300) for _ in range(3)]
    replies = [in_background(client.dual_dispatch, prefill, decode, **body) for body in bodies]

    def is_full():
        [load] = decode.get("/v1/loads").json()["loads"]
        return (
            load["num_waiting_reqs"] and load["num_total_tokens"] > POOL > load["num_used_tokens"]
        )

    wait_until(is_full)
    assert [text(reply.result()[1]) for reply in replies] == [right_text(body) for body in bodies]
    assert metrics(decode)["num_retracted_requests_total"] > 0
    assert metrics(prefill)["num_used_tokens"] == metrics(decode)["num_used_tokens"] == 0


def test_the_cache_lives_in_what_running_requests_leave_free(devengine):
    worker = devengine(f"--engine vllm {FLAGS}")
    old = request(321, 1)
    worker.complete(**old)
    worker.complete(**request(16, 290))
    assert cached_tokens(worker.complete(**old)) == 320
    worker.complete(**request(16, 464))
    assert cached_tokens(worker.complete(**old)) == POOL - 480


def test_a_running_request_shares_its_prompt_and_frees_the_pool_when_its_client_leaves(devengine):
    worker = devengine(f"--engine vllm {FLAGS} --token-seconds 0 --kv-token-seconds 0.0005")
    body = request(97, 500) | {"stream": True}
    with worker.http.stream("POST", "/v1/completions", json=body) as reply:
        lines = reply.iter_lines()
        next(lines)
        assert cached_tokens(worker.complete(prompt=body["prompt"], max_tokens=1)) == 96
        assert metrics(worker)["num_requests_running"] == 1
    wait_until(lambda: metrics(worker)["kv_cache_usage_perc"] == 0, timeout=5)


def test_a_pinned_hand_off_holds_the_pool_until_its_transfer_has_taken_its_time(devengine):
    prefill = devengine(f"--engine vllm {FLAGS} --transfer-token-seconds 0.001")
    decode = devengine(f"--engine vllm {FLAGS}")
    body = request(400, 2)
    leg = client.vllm_prefill(prefill, **body)
    assert metrics(prefill)["kv_cache_usage_perc"] == 400 / POOL
    blocked = in_background(prefill.complete, **request(400, 1))
    wait_until(lambda: metrics(prefill)["num_requests_waiting"] == 1)
    started = time.monotonic()
    pulling = in_background(decode.complete, **leg)
    blocked.result().raise_for_status()
    assert time.monotonic() - started > 0.39
    assert text(pulling.result()) == right_text(body)


def test_a_long_prompt_stretches_the_gaps_of_others_one_chunk_at_a_time(devengine):
    worker, times = devengine(f"--engine openai {FLAGS} --token-seconds 0.002"), []
    stream = in_background(token_times, worker, request(1, 300), times)
    wait_until(lambda: times)
    worker.complete(**request(63 * 4, 1)).raise_for_status()
    stream.result()
    assert sum(b - a > 0.064 for a, b in pairwise(times)) >= 3


def test_steps_catch_up_after_the_process_was_held_up(devengine):
    worker, times = devengine(f"--engine openai {FLAGS} --token-seconds 0.002"), []
    stream = in_background(token_times, worker, request(1, 400), times)
    wait_until(lambda: times)
    before = worker.stats()["late_seconds"]
    worker.process.freeze()
    time.sleep(1.5)  # More than the whole answer should take.
    worker.process.thaw()
    stream.result()
    # Had lateness added up, only one step would have been late.
    assert worker.stats()["late_seconds"] - before > 15


def test_a_request_that_the_pool_cannot_hold_is_refused(devengine):
    reply = devengine(f"--engine trtllm {FLAGS}").complete(**request(600, 41))
    assert (reply.status_code, f"{POOL} tokens" in reply.text) == (400, True)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--simulated --step-seconds 1", "it needs --batching"),
        ("--batching", "it needs --simulated"),
        ("--simulated --batching --decode-seconds-per-token 1", "set the pace"),
        ("--simulated --batching --cache-blocks 0", "at least a block"),
        ("--simulated --batching --token-seconds nan", "--token-seconds"),
    ],
)
def test_flags_that_would_not_act_are_refused(flags, complaint):
    result = CliRunner().invoke(command, flags.split())
    assert (result.exit_code, complaint in result.output) == (2, True)
