"""A proxy, two bridges and their workers, in each version of the protocol."""

import asyncio
import contextlib
import itertools
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from controlplane.net import serving
from devengine.simulated import WORDS, expected_ids, expected_text, prompt_ids
from tests.harness import Cluster, Route, Service, http, wait_until
from tests.proxy.streams import stream

CONTEXT_LENGTH = 4096
PATIENCE = 5
CHAT = [{"role": "user", "content": "Say something"}]
ROOMS = itertools.count(8, 8)


@pytest.fixture(scope="module", params=[("nixl", "127.0.0.1"), ("1.2", "::1")], ids=lambda p: p[0])
def stage(request, tmp_path_factory):
    release, host = request.param
    with Cluster(tmp_path_factory.mktemp("bridge"), host=host, secret="hush") as cluster:
        prefill, decode = cluster.add_pair(
            "lightllm",
            flags=["--release", release, "--max-model-len", CONTEXT_LENGTH],
            agent=["--bridge-timeout", PATIENCE, "--worker-api-key", "key"],
        )
        proxy = cluster.add_proxy("--worker-api-key", "key", "--max-retries", 0)
        yield SimpleNamespace(
            release=release,
            host=host,
            cluster=cluster,
            context=prefill,
            generation=decode,
            proxy=proxy,
        )


@pytest.fixture(autouse=True)
def nothing_is_left_behind(stage):
    yield
    stage.cluster.assert_idle()
    for worker in stage.cluster.workers:
        worker.inject()
        assert worker.stats()["misused"] == 0
        assert "Traceback" not in worker.agent.process.log + worker.process.log


def record(stage, worker):
    return stage.cluster.etcd.records("trtllm/")[worker.id]


def bridge(stage, worker):
    return Service(record(stage, worker)["url"], worker.process, {"authorization": "Bearer key"})


def leg(stage, **fields):
    """A body as a proxy would send it to both bridges."""
    room = next(ROOMS)
    pairing = {"bootstrap_host": stage.host, "bootstrap_port": stage.context.agent.port}
    return {"prompt": "Hi", "rid": str(room), "bootstrap_room": room} | pairing | fields


def both_legs(stage, body):
    bridges = [bridge(stage, worker) for worker in (stage.context, stage.generation)]
    with ThreadPoolExecutor() as threads:
        return list(threads.map(lambda each: each.post("/v1/completions", body), bridges))


def grown(worker, before, counter):
    return worker.stats()[counter] - before[counter]


def stall_both_workers(stage):
    """Before their first tokens. Returns the condition that the next request has got that far."""
    for worker in stage.cluster.workers:
        worker.inject(stall_after=0)
    before = stage.generation.stats()["tokens_received"]
    return lambda: stage.generation.stats()["tokens_received"] > before


def test_the_greeting_becomes_the_worker_s_record(stage):
    found = record(stage, stage.context)
    assert (found["engine"], found["server_role"]) == ("lightllm", "CONTEXT")
    assert (found["model"], found["version"]) == ("simulated", stage.release)
    assert found["pairing"] == record(stage, stage.generation)["pairing"]
    assert found["kv_traits"]["weights"] == found["tokenizer"]
    assert stage.proxy.get("/v1/models").json()["data"][0]["max_model_len"] == CONTEXT_LENGTH


def test_the_worker_itself_generates_nothing_over_http(stage):
    assert stage.context.post("/generate", {"inputs": "Hi", "parameters": {}}).status_code == 417


@pytest.mark.parametrize("prompt", ["Once upon a time", "an emoji", [5, 6, 7], [300]])
def test_a_completion_is_prefilled_on_one_and_decoded_on_the_other(stage, prompt):
    before = stage.generation.stats()["tokens_computed"]
    response = stage.proxy.complete(prompt, max_tokens=30)
    assert response.json()["choices"][0]["text"] == expected_text(prompt, 30)
    assert response.json()["usage"]["prompt_tokens"] == len(prompt_ids(prompt))
    assert Route.of(response).context == stage.context.id
    assert stage.generation.stats()["tokens_computed"] - before == (prompt == [300])


def test_a_chat_is_rendered_by_the_bridge_and_streamed(stage):
    events = stage.proxy.openai().chat.completions.create(
        model="simulated",
        messages=CHAT,
        stream=True,
        logprobs=True,
        stream_options={"include_usage": True},
        extra_body={"chat_template_kwargs": {"enable_thinking": True}},
    )
    *chunks, last = events
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(c.delta.content for c in choices) == expected_text(CHAT, enable_thinking=True)
    assert (choices[0].delta.role, choices[-1].finish_reason) == ("assistant", "stop")
    assert choices[0].logprobs.content[0].logprob < 0
    assert last.usage.completion_tokens == len(expected_ids(CHAT, enable_thinking=True))


def test_a_stop_string_across_tokens_is_trimmed(stage):
    stop = expected_text("Stop", 6)[len(expected_text("Stop", 3)) + 2 : -1]
    [choice] = stage.proxy.complete("Stop", max_tokens=20, stop=[stop]).json()["choices"]
    assert choice["text"] == expected_text("Stop", 20, stop=[stop])
    assert choice["finish_reason"] == "stop"


def test_samples_are_split_and_their_parameters_arrive(stage):
    reply = stage.proxy.complete("Dice", n=2, seed=5, temperature=0.5, top_k=40).json()
    texts = [choice["text"] for choice in reply["choices"]]
    assert texts == [expected_text("Dice", 4, seed=seed) for seed in (5, 6)]
    for worker, limit in ((stage.context, 1), (stage.generation, 4)):
        sent = worker.stats()["requests"][-1]["body"]["parameters"]
        assert (sent["temperature"], sent["top_k"], sent["max_new_tokens"]) == (0.5, 40, limit)


def test_prefill_s_cache_hit_is_reported(stage):
    prompt = list(range(300, 400))
    replies = [stage.proxy.complete(prompt).json() for _ in range(2)]
    assert [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies] == [0, 96]


def test_prefill_may_end_silently_when_decode_has_the_whole_prompt(stage):
    prompt = list(range(400, 465))  # Two blocks, and the token that is always computed.
    stage.proxy.complete(prompt)
    before = stage.context.stats()["tokens_generated"]
    assert stage.proxy.complete(prompt).json()["choices"][0]["text"] == expected_text(prompt, 4)
    assert stage.context.stats()["tokens_generated"] == before


def test_many_requests_share_the_sockets(stage):
    prompts = [f"{number} {WORDS[number]}" for number in range(24)]
    choices = stage.proxy.complete(prompts, max_tokens=50).json()["choices"]
    assert [choice["text"] for choice in choices] == [expected_text(p, 50) for p in prompts]


def test_a_bad_parameter_never_reaches_a_worker(stage):
    before = [worker.stats()["received"] for worker in stage.cluster.workers]
    response = stage.proxy.complete(stop=["x" * 300])
    assert (response.status_code, response.json()["error"]["param"]) == (400, "stop")
    assert [worker.stats()["received"] for worker in stage.cluster.workers] == before


@pytest.mark.parametrize("prompt", [" river" * CONTEXT_LENGTH, [5] * CONTEXT_LENGTH], ids=type)
def test_a_prompt_that_the_worker_would_drop_in_silence_is_a_400(stage, prompt):
    response = stage.proxy.complete(prompt)
    assert response.status_code == 400
    assert response.json()["error"]["code"] == "context_length_exceeded"


def test_a_failure_that_the_worker_keeps_to_itself_is_a_clear_error(stage):
    stage.generation.inject(status=500)
    responses = both_legs(stage, leg(stage))
    assert 504 in [response.status_code for response in responses]
    messages = " ".join(response.json()["error"]["message"] for response in responses)
    assert f"room for the prompt within {PATIENCE} s" in messages


def test_a_failed_transfer_is_an_error_whether_or_not_the_release_reports_it(stage):
    stage.generation.inject(transfer_fails_from=stage.context.port)
    _, response = both_legs(stage, leg(stage))
    assert response.status_code == 502
    assert "could not transfer the KV cache" in response.json()["error"]["message"]


@pytest.mark.parametrize(("length", "prefills"), [(40, 2), (33, 1)], ids=["evicted", "cached"])
def test_an_answer_without_a_limit_fills_the_context_in_rounds(stage, length, prefills):
    """The devengine caches whole blocks, so only after 33 tokens does it hold a round's prompt."""
    prompt, count = list(range(300, 300 + length))[::-1], CONTEXT_LENGTH - length
    before = stage.context.stats()["received"]
    answer = stream(stage.proxy, prompt, max_tokens=None, ignore_eos=True)
    assert answer.text() == expected_text(prompt, count)
    assert answer.usage() == (length, count, CONTEXT_LENGTH)
    sent = [seen["body"]["parameters"] for seen in stage.generation.stats()["requests"][-2:]]
    assert [parameters["max_new_tokens"] for parameters in sent] == [2048, count - 2048]
    assert stage.context.stats()["received"] - before == prefills


def test_an_abort_reaches_a_later_round(stage):
    before = stage.generation.stats()
    stage.generation.inject(stall_after=2047)
    body = leg(stage, max_tokens=2100, ignore_eos=True)
    with ThreadPoolExecutor() as threads:
        legs = threads.submit(both_legs, stage, body)
        wait_until(lambda: grown(stage.generation, before, "tokens_generated") == 2047)
        stage.generation.inject(stall_after=1)  # This also frees the first round.
        wait_until(lambda: grown(stage.generation, before, "tokens_generated") == 2049)
        bridge(stage, stage.generation).post("/abort_request", {"rid": body["rid"]})
        assert [response.status_code for response in legs.result()] == [200, 499]
    wait_until(lambda: grown(stage.generation, before, "aborted") == 1)


def test_a_client_that_leaves_aborts_both_workers(stage):
    before = [worker.stats()["aborted"] for worker in stage.cluster.workers]
    handed_over = stall_both_workers(stage)
    with socket.create_connection((stage.host, stage.proxy.port)) as client:
        body = b'{"prompt":"Leaving","stream":true}'
        head = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n"
        client.sendall(head % len(body) + body)
        wait_until(handed_over)
    stage.cluster.assert_idle()
    assert [worker.stats()["aborted"] - 1 for worker in stage.cluster.workers] == before


async def test_clients_that_leave_at_any_moment_leave_nothing_open(stage):
    async def leave(delay):
        body = {"prompt": f"{delay}", "max_tokens": 1000, "stream": True}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(delay):
                await client.post(stage.proxy.url + "/v1/completions", json=body)

    stage.generation.inject(stall_after=3)
    async with serving.control_client(None) as client:
        for _ in range(4):
            await asyncio.gather(
                *(leave(milliseconds / 1000) for milliseconds in range(5, 150, 15))
            )
    stage.cluster.assert_idle()
    stage.generation.inject()
    assert stage.proxy.complete().is_success


@pytest.mark.parametrize("side", ["context", "generation"])
def test_an_abort_at_one_bridge_reaches_the_other_worker(stage, side):
    body = leg(stage)
    handed_over = stall_both_workers(stage)
    with ThreadPoolExecutor() as threads:
        legs = threads.submit(both_legs, stage, body)
        wait_until(handed_over)
        bridge(stage, getattr(stage, side)).post("/abort_request", {"rid": body["rid"]})
        assert sorted(response.status_code for response in legs.result()) == [499, 502]


def test_calls_between_bridges_need_the_cluster_secret(stage):
    room = f"{stage.context.agent.url}/pd/rooms/{next(ROOMS)}"
    posts = [("POST", room + "/decode"), ("POST", room + "/round")]
    for method, url in (("GET", room), *posts, ("DELETE", room)):
        response = http().request(method, url, headers={"authorization": "Bearer key"})
        assert response.status_code == 401
    assert http().delete(room, headers=stage.context.agent.headers).status_code == 200


def test_a_bridge_needs_the_workers_key(stage):
    response = bridge(stage, stage.context).post("/v1/completions", leg(stage), headers={})
    assert response.status_code == 401


def test_a_generation_bridge_dials_only_registered_bridges(stage):
    with serving.bind(stage.host, 0) as stranger:
        body = leg(stage, bootstrap_port=stranger.getsockname()[1])
        response = bridge(stage, stage.generation).post("/v1/completions", body)
        assert "No registered context bridge" in response.json()["error"]["message"]
        assert select.select([stranger], [], [], 0)[0] == []


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/generate", {"regular_constraint": "[a-z ]+"}),
        ("/generate", {"guided_json": '{"type": "object"}'}),
        ("/generate_stream", {"guided_grammar": "json"}),
        ("/", {"allowed_token_ids": [5]}),
        ("/v1/completions", {"guided_json": {"type": "object"}}),
        ("/v1/chat/completions", {"response_format": {"type": "json_object"}}),
    ],
)
def test_a_schema_or_grammar_is_refused_since_the_workers_would_ignore_it(stage, path, field):
    native = {"inputs": "Hi", "parameters": field}
    openai = field | ({"messages": CHAT} if "chat" in path else {"prompt": "Hi"})
    response = stage.proxy.post(path, openai if "v1" in path else native)
    assert (response.status_code, response.json()["error"]["param"]) == (400, *field)


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
def test_the_agents_apis_refuse_tools_since_calls_would_come_as_text(stage, streamed):
    function, schema = {"name": "f"}, {"type": "object"}
    common = {"model": "simulated", "stream": streamed}
    message = {"messages": CHAT, "max_tokens": 8, "tools": [function | {"input_schema": schema}]}
    response = {"input": "Hi", "tools": [function | {"type": "function", "parameters": schema}]}
    for path, body in (("/v1/messages", message), ("/v1/responses", response)):
        refusal = stage.proxy.post(path, common | body)
        assert refusal.status_code == 400
        assert "`tools` needs an aggregated worker" in refusal.json()["error"]["message"]
    chat = {
        "messages": CHAT,
        "max_tokens": 8,
        "tools": [{"type": "function", "function": function}],
    }
    assert stage.proxy.post("/v1/chat/completions", common | chat).status_code == 200


def test_lightllm_s_details_have_the_worker_s_token_ids(stage):
    stop = expected_text("Hi", 3).removeprefix(expected_text("Hi", 2))
    body = {"inputs": "Hi", "parameters": {"stop_sequences": stop, "return_details": True}}
    reply = stage.proxy.post("/generate", body).json()
    assert reply["generated_text"] == [expected_text("Hi", 2)]
    assert [token["id"] for token in reply["tokens"]] == expected_ids("Hi", 3)


def test_multimodal_input_is_refused_by_name(stage):
    body = {"inputs": "Hi", "parameters": {}, "multimodal_params": {"images": [{"type": "url"}]}}
    response = stage.proxy.post("/generate", body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "multimodal_params")
