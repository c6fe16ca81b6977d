"""Failures before the first token."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from devengine.simulated import expected_text
from proxy.lifecycle.retries import RetryBudget
from tests.harness import Route, free_port, wait_until
from tests.proxy.streams import HELLO, ask, stream, text_of

ENGINES = ["trtllm", "sglang", "vllm"]
EXPECTED = expected_text(HELLO, 12)
FAULTS = [
    {"status": 500},
    {"status": 503},
    {"reset": True},
    {"null_body": True},
    {"error_after": 0},
    {"finish_error_after": 0},
]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("fault", FAULTS, ids=str)
@pytest.mark.parametrize("leg", [0, 2], ids=["context", "generation"])
def test_a_failed_leg_is_retried_elsewhere_from_a_fresh_prefill(stage, proxy, engine, fault, leg):
    if engine == "trtllm" and leg == 0 and "error_after" in fault:
        fault = {"status": 502}  # Its own form of this error is a 400, which is the client's.
    broken = stage.cast(engine, context=2, generation=2)[leg]
    broken.inject(**fault)
    for _ in range(3):
        streamed = stream(proxy, HELLO)
        assert (streamed.text(), streamed.done) == (EXPECTED, True)
        assert sum(bool(c["delta"].get("role")) for c in streamed.choices()) == 1
        assert text_of(ask(proxy, HELLO)) == EXPECTED
    assert broken.since("received") > 0


def test_tensorrt_llms_400_after_an_accepted_prefill_is_retried_once(stage, proxy):
    prefill, decode = stage.cast("trtllm")
    decode.inject(status=400, times=1)
    assert text_of(ask(proxy, HELLO)) == EXPECTED
    decode.inject(status=400)
    assert ask(proxy, HELLO).status_code == 400
    assert prefill.since("received") == 4


def test_an_undelivered_ticket_goes_to_another_decode_worker(stage, proxy):
    prefill, _ = stage.cast("trtllm")
    stage.cast("trtllm", generation=1, record={"url": f"http://127.0.0.1:{free_port()}"})
    for _ in range(4):
        assert text_of(ask(proxy, HELLO)) == EXPECTED
    assert (prefill.since("received"), prefill.since("pinned")) == (4, 0)


@pytest.mark.parametrize("fault", [{"status": 400}, {"status": 500}, {"reset": True}], ids=str)
@pytest.mark.parametrize("leg", [0, 1], ids=["context", "generation"])
def test_when_one_leg_of_a_dual_dispatch_fails_the_other_is_aborted(stage, proxy, fault, leg):
    workers = stage.cast("sglang")
    failing, partner = workers[leg], workers[1 - leg]
    failing.inject(**fault, times=1, header_delay=0.2)
    response = ask(proxy, HELLO, stream=True)
    assert response.status_code == (400 if fault == {"status": 400} else 200)
    wait_until(lambda: partner.since("abort_calls") == 1)
    legs = [r["body"] for r in partner.stats()["requests"] if r["path"].startswith("/v1/")]
    rooms = [body["bootstrap_room"] for body in legs[-partner.since("received") :]]
    assert len(set(rooms)) == len(rooms) == (1 if fault == {"status": 400} else 2)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_reset_of_a_reused_connection_costs_nothing(stage, proxy, engine):
    workers = stage.cast(engine, context=1, generation=2)
    workers[1].inject(reset_reused_connections=True)
    responses = [ask(proxy, HELLO) for _ in range(12)]
    assert {text_of(response) for response in responses} == {EXPECTED}
    assert breakers(proxy) == {"closed"}


def test_traffic_leaves_a_worker_whose_answers_end_in_error_despite_its_health(stage, proxy):
    broken, _ = stage.cast("vllm", aggregated=2)
    broken.inject(finish_error_after=3)
    assert {text_of(ask(proxy, HELLO)) for _ in range(30)} == {EXPECTED}
    assert broken.get("/health").is_success
    assert broken.since("received") <= 5


def test_a_request_that_fails_everywhere_opens_no_breaker(stage, proxy):
    workers = stage.cast("vllm", aggregated=2)
    for worker in workers:
        worker.inject(status=500)
    for _ in range(4):
        response = ask(proxy, HELLO)
        assert (response.status_code, response.json()["error"]["type"]) == (502, "server_error")
        assert "127.0.0.1" not in response.text
    assert sum(worker.since("received") for worker in workers) == 4 * (1 + 3)
    assert breakers(proxy) == {"closed"}


@pytest.mark.parametrize("engine", ENGINES)
def test_one_bad_pair_leaves_both_of_its_workers_in_use(stage, proxy, engine):
    prefill, _, decode, _ = stage.cast(engine, context=2, generation=2)
    decode.inject(transfer_fails_from=prefill.port)
    routes = [Route.of(ask(proxy, HELLO).raise_for_status()) for _ in range(40)][-16:]
    assert prefill.id in {route.context for route in routes}
    assert decode.id in {route.generation for route in routes}


def test_prefill_never_starts_without_a_decode_worker(stage, proxy):
    (prefill,) = stage.cast(context=1)
    for response in (ask(proxy, HELLO), proxy.get("/health")):
        assert response.status_code == 503
        assert "generation" in response.json()["error"]["message"]
    assert prefill.since("received") == 0


@pytest.mark.parametrize("engine", ENGINES)
def test_nor_while_the_only_one_is_dead_and_not_yet_evicted(stage, proxy, engine):
    (prefill,) = stage.cast(engine, context=1)
    stage.cast(engine, generation=1, record={"url": f"http://127.0.0.1:{free_port()}"})
    assert ask(proxy, HELLO).json()["error"]["code"] == "worker_unreachable"
    assert prefill.since("received") == 0


def test_a_worker_that_lacks_the_model_in_its_record_is_at_fault(stage, proxy):
    lacking, _ = stage.cast("vllm", aggregated=2)
    lacking.inject(status=404)
    assert {text_of(ask(proxy, HELLO)) for _ in range(4)} == {EXPECTED}


def test_only_streams_have_a_first_token_deadline(cluster):
    worker = cluster.add_worker("aggregated")
    proxy = cluster.add_proxy("--first-token-timeout", 0.3, "--max-retries", 0)
    worker.inject(header_delay=1.5)
    assert ask(proxy, HELLO, stream=True).status_code == 504
    assert text_of(ask(proxy, HELLO)) == EXPECTED


def test_a_healthy_stream_outlives_every_deadline(cluster):
    cluster.add_pair(flags=("--decode-seconds-per-token", 0.05))
    proxy = cluster.add_proxy(
        "--first-token-timeout", 1, "--silence-timeout", 1, "--max-retries", 0
    )
    assert stream(proxy, HELLO, max_tokens=50).text() == expected_text(HELLO, 50)
    assert cluster.workers[1].stats()["received"] == 1


def test_a_request_that_is_not_streamed_moves_when_its_worker_is_evicted(cluster):
    cluster.add_worker("context")
    frozen = cluster.add_worker("generation")
    frozen.inject(stall_after=1)
    proxy = cluster.add_proxy()
    cluster.add_monitor("--probe-interval", 0.2, "--probe-timeout", 1)
    with ThreadPoolExecutor() as background:
        answer = background.submit(ask, proxy, HELLO)
        wait_until(lambda: frozen.stats()["open"])
        cluster.add_worker("generation")
        frozen.process.freeze()
        assert text_of(answer.result()) == EXPECTED


def test_the_retry_budget_runs_out_and_is_earned_back():
    budget = RetryBudget(now=0)
    assert sum(budget.spend(0) for _ in range(1000)) == budget.RESERVE
    budget.requests += 50
    assert sum(budget.spend(1) for _ in range(1000)) == 50 / 5 + budget.PER_SECOND


def breakers(proxy):
    return {worker["breaker"] for worker in proxy.state()["routing"]["workers"].values()}
