import hmac
import json
import time

import httpx
import pytest

from devengine.contracts.trtllm.events import block_hash
from devengine.simulated import expected_text, prompt_ids
from tests.devengine.client import DATA, cached_tokens, choice, events, text, trtllm_prefill
from tests.harness import wait_until

VECTORS = json.loads((DATA / "trtllm-block-hashes.json").read_text())
CONTEXT_ONLY = {"request_type": "context_only"}
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.fixture
def context(devengine):
    return devengine("--role context")


@pytest.fixture
def generation(devengine):
    return devengine("--role generation")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("chat", [False, True])
def test_generation_continues_from_the_transferred_cache(context, generation, prompt, chat, stream):
    asked = [{"role": "user", "content": prompt}] if chat else prompt
    before, pinned = generation.stats(), context.stats()["pinned"]
    body = {"messages" if chat else "prompt": asked, "max_tokens": 9, "stream": stream}
    leg = trtllm_prefill(context, **body)
    assert context.stats()["pinned"] == pinned + 1
    assert text(generation.complete(**leg)) == expected_text(asked, 9)
    after = generation.stats()
    assert after["tokens_computed"] == before["tokens_computed"]
    assert after["tokens_received"] > before["tokens_received"]
    assert context.stats()["pinned"] == pinned


@pytest.mark.parametrize("mistake", ["reuse", "another prompt", "altered"])
def test_a_misused_ticket_is_refused_and_counted(context, generation, prompt, mistake):
    leg, misused = trtllm_prefill(context, prompt=prompt), generation.stats()["misused"]
    if mistake == "reuse":
        generation.complete(**leg).raise_for_status()
    elif mistake == "another prompt":
        leg["prompt"][0] += 1
    else:
        leg["disaggregated_params"]["first_gen_tokens"] = [7]
    assert generation.complete(**leg).json()["code"] == 400
    assert generation.stats()["misused"] == misused + 1


def test_a_request_id_cannot_be_used_twice(context, prompt):
    body = {"prompt": prompt, "disaggregated_params": CONTEXT_ONLY | {"disagg_request_id": 2**62}}
    assert choice(context.complete(**body))["disaggregated_params"]["ctx_request_id"] == 2**62
    assert context.complete(**body).status_code == 400


def test_a_failed_transfer_cuts_a_stream(context, generation, prompt):
    generation.inject(transfer_fails_from=context.port)
    with pytest.raises(httpx.RemoteProtocolError):
        generation.complete(**trtllm_prefill(context, prompt=prompt, stream=True))
    generation.inject(transfer_fails_from=context.port + 1)
    assert generation.complete(**trtllm_prefill(context, prompt=prompt, stream=True)).is_success


def test_there_is_no_hand_off_when_the_first_token_ends_the_answer(context, prompt):
    body = {"prompt": prompt, "stop": expected_text(prompt, 1)}
    answer = choice(context.complete(**body, disaggregated_params=CONTEXT_ONLY))
    assert answer["finish_reason"] == "stop"
    assert answer["disaggregated_params"]["ctx_request_id"] is None


def test_generation_reports_the_prefill_workers_hits_when_told(context, generation, prompt):
    leg = trtllm_prefill(context, prompt=prompt)
    leg["disaggregated_params"]["ctx_usage"] = {"prompt_tokens_details": {"cached_tokens": 64}}
    assert cached_tokens(generation.complete(**leg)) == 64


@pytest.mark.parametrize(
    ("release", "field"), [("early", "disagg_request_id"), ("mid", "ctx_usage")]
)
def test_a_release_refuses_fields_that_came_later(devengine, release, field):
    worker = devengine(f"--release {release}")
    leg = trtllm_prefill(worker, prompt="a", max_tokens=4)
    assert field not in leg["disaggregated_params"]
    assert text(worker.complete(**leg)) == expected_text("a", 4)
    response = worker.complete(prompt="a", disaggregated_params=CONTEXT_ONLY | {field: None})
    assert response.status_code == 400
    assert field in response.json()["error"]


@pytest.mark.parametrize(
    "extra", [{"return_token_ids": True}, {"n": 2}, {"best_of": 2}, {"prompt": ["a", "b"]}]
)
def test_unknown_fields_and_several_choices_are_refused(context, extra):
    body = {"prompt": "a", "disaggregated_params": CONTEXT_ONLY} | extra
    assert context.complete(**body).status_code == 400


@pytest.mark.parametrize("field", [{"store": False}, {"service_tier": "auto"}, {"cache_salt": "s"}])
def test_completions_refuse_fields_that_chats_take(generation, field):
    assert generation.complete(**HELLO, max_tokens=1, **field).is_success
    response = generation.complete(prompt="a", **field)
    assert response.status_code == 400
    assert next(iter(field)) in response.json()["error"]


@pytest.mark.parametrize(
    "body",
    [
        HELLO | {"max_tokens": 1, "max_completion_tokens": 1},
        HELLO | {"top_logprobs": 1},
        HELLO | {"stream_options": {}},
        HELLO | {"stream": True, "stream_options": {"include_obfuscation": False}},
        HELLO | {"tool_choice": TOOL},
        HELLO | {"tool_choice": TOOL, "tools": [TOOL], "prompt_token_ids": [5]},
        HELLO | {"cache_salt": " "},
        {"messages": None, "prompt_token_ids": [5]},
        {"prompt": "a", "suffix": "b"},
        {"prompt": "a", "min_tokens": None},
    ],
    ids=lambda body: "+".join(body),
)
def test_what_upstreams_request_classes_refuse_is_refused(generation, body):
    assert generation.complete(**body).status_code == 400


@pytest.mark.parametrize(("release", "status"), [("mid", 400), ("late", 200)])
def test_only_a_late_release_takes_top_logprobs_0_without_logprobs(devengine, release, status):
    worker = devengine(f"--release {release}")
    assert worker.complete(**HELLO, max_tokens=1, top_logprobs=0).status_code == status


def test_a_completion_with_logprobs_0_gets_none(generation):
    assert choice(generation.complete(prompt="a", max_tokens=1, logprobs=0))["logprobs"] is None
    assert choice(generation.complete(prompt="a", max_tokens=1, logprobs=1))["logprobs"]["tokens"]


def test_a_chats_token_ids_take_the_place_of_its_template(generation):
    response = generation.complete(**HELLO, prompt_token_ids=[5, 6, 7], max_tokens=4)
    assert text(response) == expected_text([5, 6, 7], 4)
    assert response.json()["usage"]["prompt_tokens"] == 3
    assert not response.json().get("prompt_token_ids")


def test_stream_options_include_usage_unless_they_say_otherwise(generation):
    def usages(**options):
        chunks = events(generation.complete(**HELLO, max_tokens=1, stream=True, **options))
        return [chunk["usage"] for chunk in chunks if chunk.get("usage")]

    assert len(usages(stream_options={})) == 1
    assert not usages(stream_options={"include_usage": False, "continuous_usage_stats": True})


def test_an_older_decode_worker_refuses_to_prefill(devengine):
    worker = devengine("--release mid --role generation")
    response = worker.complete(prompt="a", disaggregated_params=CONTEXT_ONLY)
    assert "overlap" in response.json()["message"]


def test_an_abandoned_hand_off_expires(devengine):
    worker = devengine("--transfer-timeout 0.1")
    leg = trtllm_prefill(worker, prompt="a")
    wait_until(lambda: worker.stats().items() >= {"pinned": 0, "expired": 1}.items())
    assert worker.complete(**leg).status_code == 400


def test_a_worker_with_a_key_demands_a_signature(devengine):
    worker = devengine("--internal-request-auth-key 0123456789abcdef", host="::1")
    leg = trtllm_prefill(worker, prompt="a")
    assert "signature" in worker.complete(**leg).json()["message"]
    state = leg["disaggregated_params"]["encoded_opaque_state"]
    signed = f'{{"ctx_info_endpoint":null,"encoded_opaque_state":"{state}"}}'
    digest = hmac.new(b"0123456789abcdef", signed.encode(), "sha256").hexdigest()
    assert worker.complete({"x-trtllm-disagg-auth": f"sha256={digest}"}, **leg).is_success


def test_perf_metrics_drain_and_follow_the_clock_offset(context, devengine):
    generation = devengine("--clock-skew 1000")
    clock = generation.get("/steady_clock_offset").json()
    assert clock["transmit_ts"] > clock["receive_ts"] > time.monotonic() + 900
    generation.post("/steady_clock_offset", json={"offset": -1000})
    leg = trtllm_prefill(context, prompt="a")
    started = time.monotonic()
    generation.complete(**leg)
    [record] = generation.get("/perf_metrics").json()
    timings = record["perf_metrics"]["timing_metrics"]
    assert (
        started < timings["kv_cache_transfer_end"] < timings["last_token_time"] < time.monotonic()
    )
    assert record["ctx_request_id"] == leg["disaggregated_params"]["ctx_request_id"]
    assert generation.get("/perf_metrics").json() == []


@pytest.mark.parametrize("vector", VECTORS["blocks"], ids=lambda vector: vector["name"])
def test_the_block_hash_is_tensorrt_llms(vector):
    arguments = vector["tokens"], vector["parent_hash"], vector["cache_salt_id"]
    assert block_hash(*arguments) == vector["hash"]


def drain(worker):
    return worker.post("/kv_cache_events").json()


@pytest.mark.parametrize(
    "vector", [v for v in VECTORS["chains"] if v["hashes"]], ids=lambda vector: vector["name"]
)
def test_events_announce_the_chain_with_its_partial_block(devengine, vector):
    worker = devengine(f"--block-size {vector['tokens_per_block']} --cache-blocks 4")
    drain(worker)
    worker.inject(restart_kv_events=True)
    worker.complete(prompt=vector["prompt"][:-1], max_tokens=1)
    created, *stored = drain(worker)
    assert (created["event_id"], created["data"]["type"]) == (0, "created")
    blocks = [block for event in stored for block in event["data"]["blocks"]]
    assert [block["block_hash"] for block in blocks] == vector["hashes"]
    assert [t["token_id"] for block in blocks for t in block["tokens"]] == vector["prompt"][:-1]
    assert drain(worker) == []


def test_evictions_are_announced_and_a_dropped_event_leaves_a_gap(devengine):
    worker = devengine("--block-size 4 --cache-blocks 4")
    worker.inject(restart_kv_events=True)
    worker.complete(prompt=prompt_ids("a" * 16), max_tokens=1)
    stored = drain(worker)[-1]
    worker.complete(prompt=prompt_ids("bbbb"), max_tokens=1)
    removed, last = drain(worker)
    assert removed["data"]["block_hashes"] == [stored["data"]["blocks"][-1]["block_hash"]]
    worker.inject(drop_kv_events=1)
    worker.complete(prompt=prompt_ids("cccc"), max_tokens=1)
    assert [event["event_id"] for event in drain(worker)] == [last["event_id"] + 2]


def test_offloaded_blocks_are_announced_and_still_hit(devengine):
    worker = devengine("--block-size 4 --cache-blocks 4")
    worker.inject(restart_kv_events=True)
    worker.complete(prompt="abcd", max_tokens=1)
    [block] = drain(worker)[-1]["data"]["blocks"]
    worker.post("/dev/offload")
    [data] = [event["data"] for event in drain(worker)]
    assert (data["type"], data["block_hash"]) == ("updated", block["block_hash"])
    assert cached_tokens(worker.complete(prompt="abcde", max_tokens=1)) == 4


def test_a_template_gets_a_tools_missing_fields_as_null(context):
    whole = TOOL | {"function": {"name": "f", "description": None, "parameters": None}}
    answer = text(context.complete(**HELLO, tools=[TOOL], max_tokens=4))
    assert answer == expected_text(HELLO["messages"], 4, tools=[whole])
