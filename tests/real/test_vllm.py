"""Three real vLLM instances behind agents and two proxies. The last test kills one of them."""

import time

import pytest

from tests.harness import Cluster, Route, wait_until
from tests.proxy.streams import (
    ask,
    await_first_token,
    finish_stream,
    open_request,
    request_for,
    stream,
    text_of,
)
from tests.real.clusters import add_proxy, serving
from tests.real.engines import MODEL, START_TIMEOUT, start_vllm, transferred_tokens

pytestmark = pytest.mark.timeout(START_TIMEOUT + 120)

GREEDY = {"model": MODEL, "temperature": 0}
STORY = [{"role": "user", "content": "Write a short story about a lighthouse."}]


@pytest.fixture(scope="module")
def cluster(module_cluster, weights):
    roles = ("context", "generation", "generation")
    workers = [start_vllm(role, weights, module_cluster.logs) for role in roles]
    with serving(module_cluster, workers, weights):
        module_cluster.add_monitor()
        for _ in range(2):
            add_proxy(module_cluster)
        yield module_cluster


def alone(cluster, prompt, **fields):
    """What one instance says, with no proxy and no hand-off."""
    return ask(cluster.workers[0], prompt, **GREEDY | fields)


@pytest.mark.parametrize("prompt", ["The harbour log says that", STORY])
def test_greedy_text_through_a_transfer_equals_one_instances(cluster, prompt):
    before = sum(map(transferred_tokens, cluster.workers[1:]))
    reference = alone(cluster, prompt)
    for proxy in cluster.proxies:
        streamed = stream(proxy, prompt, **GREEDY)
        assert text_of(ask(proxy, prompt, **GREEDY)) == streamed.text() == text_of(reference)
        assert "token_ids" not in str(streamed.chunks)
    prompt_tokens = reference.json()["usage"]["prompt_tokens"]
    wait_until(lambda: sum(map(transferred_tokens, cluster.workers[1:])) >= before + prompt_tokens)


def test_predicted_hits_equal_reported_ones_over_a_chat(cluster):
    messages, hits = [{"role": "system", "content": "You keep a ship's log. " * 12}], []
    for turn in range(6):
        messages.append({"role": "user", "content": f"What happened on day {turn} of the trip?"})
        response = ask(cluster.proxies[turn % 2], messages, **GREEDY)
        messages.append({"role": "assistant", "content": text_of(response)})
        usage, route = response.json()["usage"], Route.of(response)
        assert route.prompt == usage["prompt_tokens"]
        assert route.predicted_hit == usage["prompt_tokens_details"]["cached_tokens"]
        hits.append(route.predicted_hit)
    print("cached tokens by turn:", hits)
    assert hits == sorted(hits)
    assert hits[0] == 0 < hits[1] < hits[-1]


def test_a_replica_that_starts_late_learns_the_cache_from_vllms_events(cluster):
    prompt = "Only the engine itself has seen this sentence. " * 12
    alone(cluster, prompt)
    proxy = cluster.add_proxy()
    wait_until(lambda: proxy.state()["routing"]["models"][MODEL]["tokenizer"])
    response = ask(proxy, prompt, **GREEDY)
    reported = response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert Route.of(response).predicted_hit == reported > 0


def test_each_prompt_of_a_batch_gets_its_own_answer(cluster):
    batch = ["The capital of France is", "The capital of Japan is"]
    response = ask(cluster.proxies[0], batch, **GREEDY)
    texts = [text_of(response, index) for index in range(2)]
    assert texts == [text_of(alone(cluster, prompt)) for prompt in batch]
    assert ("Paris" in texts[0], "Tokyo" in texts[1]) == (True, True)


def test_samples_equal_those_of_one_instance(cluster):
    sampling = {"n": 3, "temperature": 1, "seed": 5}
    response = ask(cluster.proxies[0], STORY, **GREEDY | sampling)
    reference = alone(cluster, STORY, **sampling)
    texts = [text_of(response, index) for index in range(3)]
    assert texts == [text_of(reference, index) for index in range(3)]
    assert len(set(texts)) > 1
    assert response.json()["usage"]["total_tokens"] == reference.json()["usage"]["total_tokens"]


def test_a_clients_transfer_parameters_never_reach_the_engine(cluster):
    deadly = {"do_remote_prefill": True}  # Alone, it ends the engine's process.
    response = ask(cluster.proxies[0], STORY, **GREEDY, kv_transfer_params=deadly)
    assert text_of(response) == text_of(alone(cluster, STORY))
    assert all(worker.get("/health").is_success for worker in cluster.workers)


def test_a_refusal_keeps_its_status_and_its_message(cluster):
    response = ask(cluster.proxies[0], STORY, **GREEDY, max_tokens=5000, stream=True)
    assert response.status_code == 400
    assert "2048" in response.json()["error"]["message"]


def test_canaries_keep_a_long_answer_that_is_not_streamed_from_being_cut(cluster):
    """It takes several times as long as a wedged worker is given."""
    proxy = cluster.add_proxy("--silence-timeout", 2, "--max-retries", 0)
    started = time.monotonic()
    path, body = request_for(STORY, **GREEDY, max_tokens=300, min_tokens=300)
    response = proxy.post(path, body, timeout=300)
    assert response.json()["usage"]["completion_tokens"] == 300
    print(f"The answer took {time.monotonic() - started:.0f} s")
    assert time.monotonic() - started > 4 * 2
    assert "no new work" not in proxy.process.log


def test_vllms_own_responses_stream_passes_whole(cluster):
    worker = cluster.workers[0]
    record = {"schema": 1, "server_role": "AGGREGATED", "engine": "vllm", "model": MODEL}
    with Cluster(cluster.logs) as other:
        other.etcd.put("trtllm/alone", record | {"url": worker.url})
        responses = other.add_proxy().openai().responses
        events = list(responses.create(model=MODEL, input="Hi", max_output_tokens=16, stream=True))
    assert events[0].type == "response.created"
    assert events[-1].type in ("response.completed", "response.incomplete")
    assert [event.sequence_number for event in events] == list(range(len(events)))


def test_streams_resume_with_the_same_text_when_a_decode_instance_is_killed(cluster):
    requests = [
        (STORY, {}),
        ("Once upon a time", {}),
        (STORY, {"stop": ["a stop that never comes"]}),
        ([{"role": "user", "content": "Describe the sea."}], {"logprobs": True}),
    ] * 2
    options = GREEDY | {"max_tokens": 60, "min_tokens": 60}
    expected = [alone(cluster, prompt, **options | fields) for prompt, fields in requests[:4]] * 2
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    proxy, victim = cluster.add_proxy("--router", "round_robin"), cluster.workers[1]
    sockets = [open_request(proxy, prompt, **options | fields) for prompt, fields in requests[:4]]
    for sock in sockets:
        await_first_token(sock)
    text_of(ask(proxy, "Hi", **GREEDY, max_tokens=1))  # So the others go to the other worker.
    sockets += [open_request(proxy, prompt, **options | fields) for prompt, fields in requests[4:]]
    for sock in sockets:
        await_first_token(sock)

    victim.process.kill()

    for streamed, reference in zip(map(finish_stream, sockets), expected, strict=True):
        assert (streamed.text(), streamed.done) == (text_of(reference), True)
        assert streamed.usage()[:2] == (reference.json()["usage"]["prompt_tokens"], 60)
        assert len({chunk["id"] for chunk in streamed.chunks}) == 1
    assert proxy.process.log.count(f"{victim.id} closed the connection") == 4
    proxy.wait_without(victim)
