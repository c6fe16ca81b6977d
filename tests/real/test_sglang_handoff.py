"""Real SGLang's prefill and decode, over NIXL and over Mooncake on TCP.

The prefill worker has two ranks and balances them in turn, so that a room does not pick the rank.
"""

import pytest

from tests.harness import Cluster, Route, wait_until
from tests.proxy.streams import ask, await_first_token, open_request, request_for, stream, text_of
from tests.real.clusters import add_proxy, cached_tokens, hits, serving
from tests.real.engines import MODEL, START_TIMEOUT, require_mooncake, start_sglang

pytestmark = pytest.mark.timeout(2 * START_TIMEOUT + 120)

GREEDY = {"model": MODEL, "temperature": 0}
LOG = "The harbour log, which was kept by three keepers over forty years of storms, says that"
STORY = [{"role": "user", "content": "Write a short story about a lighthouse."}]
CAPITALS = ["The capital of France is", "The capital of Japan is"]
LOGPROBS = {
    "text": LOG,
    "sampling_params": {"temperature": 0, "max_new_tokens": 3},
    "return_logprob": True,
    "logprob_start_len": 0,
    "top_logprobs_num": 2,
}
REQUESTS = {
    "completion": request_for(LOG, **GREEDY),
    "chat": request_for(STORY, **GREEDY),
    "batch": request_for(CAPITALS, **GREEDY),
    "samples": request_for(STORY, **GREEDY, n=3),
    "logprobs": ("/generate", LOGPROBS),
    "flat logprobs": ("/generate", LOGPROBS | {"return_flat_raw_top_logprobs": True}),
}
TWO_RANKS = ("--dp-size", 2, "--load-balance-method", "round_robin")
OVER_TCP = {"MOONCAKE_PROTOCOL": "tcp", "MC_FORCE_TCP": "1"}


@pytest.fixture(scope="module")
def alone(weights, tmp_path_factory):
    """One aggregated instance's reply to each request. It has ended before the others start."""
    worker = start_sglang("aggregated", weights, tmp_path_factory.mktemp("alone"))
    with worker.process:
        worker.wait_healthy(START_TIMEOUT)
        return {name: worker.post(*request) for name, request in REQUESTS.items()}


@pytest.fixture(scope="module", params=["nixl", "mooncake"])
def cluster(request, alone, weights, tmp_path_factory):
    if request.param == "mooncake":
        require_mooncake()
    backend = ("--disaggregation-transfer-backend", request.param)
    with Cluster(tmp_path_factory.mktemp(request.param)) as cluster:
        workers = [
            start_sglang("context", weights, cluster.logs, *backend, *TWO_RANKS, env=OVER_TCP),
            start_sglang("generation", weights, cluster.logs, *backend, env=OVER_TCP),
        ]
        with serving(cluster, workers, weights):
            add_proxy(cluster, "--max-retries", 0)
            yield cluster


def running(worker) -> int:
    loads = worker.get("/v1/loads?include=core").json()["loads"]
    return sum(load["num_running_reqs"] + load["num_waiting_reqs"] for load in loads)


@pytest.mark.parametrize("name", ["completion", "chat", "batch", "samples"])
def test_greedy_text_through_a_transfer_equals_one_instances(cluster, alone, name):
    response, reference = cluster.proxies[0].post(*REQUESTS[name]), alone[name]
    choices = range(len(reference.json()["choices"]))
    assert [text_of(response, i) for i in choices] == [text_of(reference, i) for i in choices]
    assert response.json()["usage"]["total_tokens"] == reference.json()["usage"]["total_tokens"]
    assert Route.of(response).generation == cluster.workers[1].id


@pytest.mark.parametrize(("name", "prompt"), [("completion", LOG), ("chat", STORY)])
def test_a_stream_has_the_same_text_and_usage(cluster, alone, name, prompt):
    streamed = stream(cluster.proxies[0], prompt, **GREEDY)
    assert (streamed.text(), streamed.done) == (text_of(alone[name]), True)
    assert streamed.usage()[2] == alone[name].json()["usage"]["total_tokens"]


@pytest.mark.parametrize("name", ["logprobs", "flat logprobs"])
def test_logprobs_of_the_prompt_come_from_prefill(cluster, alone, name):
    def logprobs(response):
        meta_info = response.json()["meta_info"]
        return {name: numbers(value) for name, value in meta_info.items() if "logprobs" in name}

    def numbers(value):
        return [n for item in value for n in numbers(item)] if isinstance(value, list) else [value]

    merged, expected = logprobs(cluster.proxies[0].post(*REQUESTS[name])), logprobs(alone[name])
    assert merged == {name: pytest.approx(value, abs=1e-3) for name, value in expected.items()}
    assert merged["input_token_logprobs"]


def test_a_prompt_returns_to_the_rank_that_has_it(cluster):
    proxy, prompts = cluster.proxies[0], [[token] * 100 for token in range(1000, 1004)]
    in_turn, before = cluster.add_proxy("--router", "round_robin"), cached_tokens(proxy)
    first = [Route.of(ask(in_turn, prompt, **GREEDY, max_tokens=2)).context for prompt in prompts]
    assert len(set(first)) == 2
    wait_until(lambda: cached_tokens(proxy) >= before + len(prompts) * 96)
    # Backwards, so that SGLang's own turns would send each to the other rank.
    for prompt, rank in zip(prompts[::-1], first[::-1], strict=True):
        response = ask(proxy, prompt, **GREEDY, max_tokens=2)
        assert (Route.of(response).context, hits(response)) == (rank, (96, 96))


def test_a_client_that_leaves_frees_the_decode_worker(cluster, alone):
    proxy, decode = cluster.proxies[0], cluster.workers[1]
    endless = {"max_tokens": 1900, "ignore_eos": True, "stream": True}  # It would take minutes.
    with open_request(proxy, STORY, **GREEDY, **endless) as sock:
        await_first_token(sock)
        wait_until(lambda: running(decode))
    wait_until(lambda: not running(decode))
    assert text_of(proxy.post(*REQUESTS["chat"])) == text_of(alone["chat"])


def test_a_leg_whose_partner_never_comes_is_aborted_when_the_client_leaves(cluster, alone):
    proxy, (prefill, decode) = cluster.proxies[0], cluster.workers

    def awaiting_transfer():
        (load,) = decode.get("/v1/loads?include=disagg").json()["loads"]
        return sum(n for name, n in load["disaggregation"].items() if name.endswith("queue_reqs"))

    prefill.process.freeze()
    try:
        with open_request(proxy, LOG, **GREEDY):
            wait_until(awaiting_transfer)
    finally:
        prefill.process.thaw()
    wait_until(lambda: not awaiting_transfer() and not running(prefill))
    assert text_of(proxy.post(*REQUESTS["completion"])) == text_of(alone["completion"])


def test_a_refusal_keeps_its_status_and_its_message(cluster):
    response = ask(cluster.proxies[0], STORY, **GREEDY, max_tokens=5000)
    assert response.status_code == 400
    assert "2048" in response.json()["error"]["message"]
