"""Three real vLLM instances whose agents have `--role any`. The last has no connector."""

import json

import pytest

from tests.harness import Cluster, Route, wait_until
from tests.muster.doctor.visits import Visit
from tests.proxy.streams import ask, await_first_token, open_request, stream, text_of
from tests.real.clusters import add_proxy, serving
from tests.real.engines import MODEL, START_TIMEOUT, start_vllm, transferred_tokens

pytestmark = pytest.mark.timeout(START_TIMEOUT + 300)

GREEDY = {"model": MODEL, "temperature": 0}


@pytest.fixture(scope="module")
def cluster(module_cluster, weights):
    roles = ("any", "any", "aggregated")
    workers = [start_vllm(role, weights, module_cluster.logs) for role in roles]
    workers[-1].record["server_role"] = "any"
    with serving(module_cluster, workers, weights):
        yield module_cluster


def record_of(cluster, worker):
    return json.loads(cluster.etcd.get(worker.key))


def test_only_those_with_a_connector_pass_the_check(cluster):
    wait_until(lambda: all(record_of(cluster, w)["any_role"] for w in cluster.workers[:2]))
    plain = cluster.workers[2]
    record = record_of(cluster, plain)
    assert (record["server_role"], record["any_role"]) == ("AGGREGATED", False)
    assert "no NixlConnector" in record["any_role_failure"]
    assert "no NixlConnector" in plain.agent.process.log


@pytest.mark.parametrize("first", [0, 1])
def test_they_hand_off_in_each_direction_and_serve_whole_with_one_text(cluster, first):
    prefill, decode, plain = cluster.workers[first], cluster.workers[1 - first], cluster.workers[2]
    prompt = f"Entry {first} of the harbour log says that " + "the tide was high and " * 12
    reference, pulled = ask(plain, prompt, **GREEDY), transferred_tokens(decode)

    with Cluster(cluster.logs) as other:  # Its records leave routing no choice.
        for worker, role in ((prefill, "CONTEXT"), (decode, "GENERATION")):
            fixed = {"server_role": role, "any_role": False}
            other.etcd.put(worker.key, record_of(cluster, worker) | fixed)
        proxy = add_proxy(other)
        answer = ask(proxy, prompt, **GREEDY)
        assert (Route.of(answer).context, Route.of(answer).generation) == (prefill.id, decode.id)
        assert text_of(answer) == stream(proxy, prompt, **GREEDY).text() == text_of(reference)
    prompt_tokens = reference.json()["usage"]["prompt_tokens"]
    wait_until(lambda: transferred_tokens(decode) >= pulled + prompt_tokens)

    with Cluster(cluster.logs) as other:
        other.etcd.put(decode.key, record_of(cluster, decode))
        answer = ask(add_proxy(other), prompt, **GREEDY)
        assert (Route.of(answer).aggregated, text_of(answer)) == (decode.id, text_of(reference))


def test_with_targets_a_proxy_both_serves_whole_and_hands_off(cluster):
    *flexible, plain = cluster.workers
    prompts = (f"{n}. The keeper wrote that " + "the wind rose and " * 20 for n in range(12))
    with Cluster(cluster.logs) as other:
        for worker in flexible:
            other.etcd.put(worker.key, record_of(cluster, worker))
        proxy = add_proxy(other, "--ttft-target", 60, "--itl-target", 10)

        def checked(prompt) -> Route:
            answer = ask(proxy, prompt, **GREEDY, max_tokens=6)
            assert text_of(answer) == text_of(ask(plain, prompt, **GREEDY, max_tokens=6))
            return Route.of(answer)

        long = {"stream": True, "max_tokens": 1500, "min_tokens": 1500}
        with open_request(proxy, "Once upon a time", **GREEDY, **long) as decoding:
            await_first_token(decoding)
            assert any(checked(prompt).context for prompt in prompts)
        known = "the tide turned and " * 100  # Cached prompts are not worth a hand-off.
        assert any(checked(known).aggregated for _ in range(40))
        assert "WARNING" not in proxy.process.log


def test_the_doctor_clears_both_directions_and_explains_the_third(cluster):
    *sound, plain = cluster.workers
    visit = Visit(cluster, timeout=280)
    for worker, other in (sound, sound[::-1]):
        assert not visit.having("fault", worker.url)
        detail = visit.having("ok", worker.url)["hand_off"]["detail"]
        assert f"To {other.url}" in detail
        assert f"From {other.url}" in detail
    assert list(visit.having("fault", plain.url)) == ["hand_off"]
