"""Two aggregated SGLang instances behind agents and two proxies. The last test kills one."""

import json

import pytest

from tests.harness import Route, wait_until
from tests.proxy.streams import (
    Stream,
    ask,
    await_first_token,
    finish_stream,
    open_request,
    stream,
    text_of,
)
from tests.real.clusters import add_proxy, cached_tokens, hits, serving
from tests.real.engines import MODEL, START_TIMEOUT, start_sglang

pytestmark = pytest.mark.timeout(START_TIMEOUT + 120)

PAGE = 16
GREEDY = {"model": MODEL, "temperature": 0}
STORY = [{"role": "user", "content": "Write a short story about a lighthouse."}]
SAMPLING = {"sampling_params": {"temperature": 0, "max_new_tokens": 6}}


@pytest.fixture(scope="module")
def cluster(module_cluster, weights):
    workers = [start_sglang("aggregated", weights, module_cluster.logs) for _ in range(2)]
    with serving(module_cluster, workers, weights):
        module_cluster.add_monitor()
        for _ in range(2):
            add_proxy(module_cluster)
        yield module_cluster


def alone(cluster, prompt, **fields):
    """What one instance says, with no proxy."""
    return ask(cluster.workers[0], prompt, **GREEDY | fields)


def test_an_agent_learns_what_the_engine_is(cluster):
    record = json.loads(cluster.etcd.items("trtllm/")[cluster.workers[0].key])
    expected = {"engine": "sglang", "server_role": "AGGREGATED", "model": MODEL}
    expected |= {"version": "1.0.1", "max_model_len": 2048, "cache_tokens": 4096}
    assert {name: record[name] for name in expected} == expected
    assert record["feed_url"]


@pytest.mark.parametrize("prompt", ["The harbour log says that", STORY])
def test_greedy_text_through_a_proxy_equals_the_engines_own(cluster, prompt):
    proxy, reference = cluster.proxies[0], alone(cluster, prompt)
    streamed = stream(proxy, prompt, **GREEDY)
    assert text_of(ask(proxy, prompt, **GREEDY)) == streamed.text() == text_of(reference)
    assert streamed.usage()[2] == reference.json()["usage"]["total_tokens"]


def test_predicted_hits_equal_reported_ones_over_a_chat(cluster):
    messages, seen = [{"role": "system", "content": "You keep a ship's log. " * 12}], []
    for turn in range(6):
        messages.append({"role": "user", "content": f"What happened on day {turn} of the trip?"})
        proxy, following = cluster.proxies[turn % 2], cluster.proxies[1 - turn % 2]
        known = cached_tokens(following)
        response = ask(proxy, messages, **GREEDY)
        messages.append({"role": "assistant", "content": text_of(response)})
        usage, (predicted, reported) = response.json()["usage"], hits(response)
        assert (Route.of(response).prompt, predicted) == (usage["prompt_tokens"], reported)
        seen.append(reported)
        # SGLang announces an answer's pages a moment after it has sent the answer.
        known += (usage["total_tokens"] - 1) // PAGE * PAGE - reported
        wait_until(lambda proxy=following, known=known: cached_tokens(proxy) >= known)
    print("cached tokens by turn:", seen)
    assert seen == sorted(seen)
    assert seen[0] == 0 < seen[1] < seen[-1]


def test_a_replica_that_starts_late_learns_the_cache_from_sglangs_events(cluster):
    prompt, worker = "Only the engine itself has seen this sentence. " * 12, cluster.workers[1]
    ask(worker, prompt, **GREEDY)
    response = ask(add_proxy(cluster), prompt, **GREEDY)
    predicted, reported = hits(response)
    assert Route.of(response).aggregated == worker.id
    assert predicted == reported > 0


def test_generate_answers_as_the_engine_does_whole_streamed_and_in_a_batch(cluster):
    proxy, prompts = cluster.proxies[0], ["The capital of France is", "The capital of Japan is"]
    own = cluster.workers[0].post("/generate", SAMPLING | {"text": prompts}).json()
    texts = [reply["text"] for reply in own]
    batch = proxy.post("/generate", SAMPLING | {"text": prompts}).json()
    assert [reply["text"] for reply in batch] == texts
    one = SAMPLING | {"text": prompts[0]}
    assert proxy.post("/generate", one).json()["output_ids"] == own[0]["output_ids"]
    streamed = Stream.of(proxy.post("/generate", one | {"stream": True}))
    assert (streamed.chunks[-1]["text"], streamed.done) == (texts[0], True)


def test_the_routes_that_describe_a_server_answer_without_its_addresses(cluster):
    proxy = cluster.proxies[0]
    assert proxy.get("/health_generate").status_code == 200
    for prefix in ("/", "/get_"):
        assert proxy.get(prefix + "model_info").json()["is_generation"] is True
        info = proxy.get(prefix + "server_info")
        assert info.json()["served_model_name"] == MODEL
        assert "127.0.0.1" not in info.text


def test_a_flush_empties_every_workers_cache_and_the_proxy_learns_of_it(cluster):
    proxy, prompt = cluster.proxies[0], "Nothing of this is kept for long. " * 8
    ask(proxy, prompt, **GREEDY)
    wait_until(lambda: cached_tokens(proxy))
    flushed = proxy.admin.post("/flush_cache").json()
    assert (len(flushed["flushed"]), flushed["failed"]) == (2, {})
    wait_until(lambda: not cached_tokens(proxy))
    assert hits(ask(proxy, prompt, **GREEDY)) == (0, 0)


def test_a_refusal_keeps_its_status_and_its_message(cluster):
    response = ask(cluster.proxies[0], STORY, **GREEDY, max_tokens=5000, stream=True)
    assert response.status_code == 400
    assert "2048" in response.json()["error"]["message"]


def test_streams_resume_with_the_same_text_when_an_instance_is_killed(cluster):
    requests = [
        (STORY, {}),
        ("Once upon a time", {}),
        (STORY, {"stop": ["a stop that never comes"]}),
        ([{"role": "user", "content": "Describe the sea."}], {"logprobs": True}),
    ]
    options = GREEDY | {"max_tokens": 80, "min_tokens": 80}
    expected = [alone(cluster, prompt, **options | fields) for prompt, fields in requests]
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    proxy, victim = add_proxy(cluster, "--router", "round_robin"), cluster.workers[1]
    sockets = []
    for prompt, fields in requests:
        for _ in cluster.workers:  # In turn, so that each worker has each request.
            sockets.append(open_request(proxy, prompt, **options | fields))
            await_first_token(sockets[-1])

    victim.process.kill()

    for index, streamed in enumerate(map(finish_stream, sockets)):
        reference = expected[index // 2]
        assert (streamed.text(), streamed.done) == (text_of(reference), True)
        assert streamed.usage()[:2] == (reference.json()["usage"]["prompt_tokens"], 80)
        assert len({chunk["id"] for chunk in streamed.chunks}) == 1
    assert proxy.process.log.count(f"{victim.id} closed the connection") == len(requests)
    proxy.wait_without(victim)
