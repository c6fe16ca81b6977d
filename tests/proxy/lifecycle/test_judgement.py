"""New work stops on suspicion, and open work is cut only on evidence."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from controlplane.registry.view import Departure, Update
from controlplane.workers import Role, Worker
from devengine.simulated import expected_text
from proxy.upstream.pools import UpstreamSettings, WorkerPools
from tests.harness import Route, wait_until
from tests.proxy.scripted import DONE, FOR_EVER, Scripted, Status, answer, token
from tests.proxy.streams import (
    HELLO,
    IMAGE,
    Stream,
    ask,
    await_first_token,
    finish_stream,
    open_request,
    stream,
    text_of,
)

EXPECTED = expected_text(HELLO, 12)
IMPATIENT = ("--router", "round_robin", "--silence-timeout", 0.5)


def status_of(proxy, worker):
    return proxy.state()["routing"]["workers"][worker.id]


def is_canary(body):
    return body.get("max_tokens") == 4


@pytest.mark.parametrize(
    ("engine", "role", "fault"),
    [
        ("vllm", "aggregated", {"header_delay": 600}),
        ("trtllm", "generation", {"stall_after": 2}),
        ("trtllm", "context", {"stall_after": 0}),
        ("sglang", "generation", {"stall_after": 2}),
        ("sglang", "generation", {"header_delay": 600}),
        ("sglang", "context", {"header_delay": 600}),
    ],
    ids=str,
)
def test_requests_leave_a_wedged_worker_while_etcd_is_away(cluster, engine, role, fault):
    counts = {"aggregated": 2} if role == "aggregated" else {"context": 2, "generation": 2}
    pools = dict(zip(counts, cluster.add_pools(engine=engine, **counts), strict=True))
    wedged, proxy = pools[role][0], cluster.add_proxy(*IMPATIENT)
    cluster.etcd.stop()
    wedged.inject(**fault)
    with ThreadPoolExecutor() as clients:
        assert set(clients.map(lambda _: text_of(ask(proxy, HELLO)), range(4))) == {EXPECTED}
    assert wedged.get("/health").is_success
    assert wedged.stats()["aborted"] > 0

    wait_until(lambda: "no progress" in (status_of(proxy, wedged)["last_fault"] or ""))
    assert wedged.id not in {getattr(Route.of(ask(proxy, HELLO)), role) for _ in range(6)}


def test_a_frozen_worker_loses_even_a_long_prompt_while_etcd_is_away(cluster):
    frozen, _ = (cluster.add_worker("aggregated") for _ in "ab")
    proxy = cluster.add_proxy(*IMPATIENT)
    cluster.etcd.stop()
    frozen.process.freeze()
    prompt = "one two " * 10_000
    with ThreadPoolExecutor() as clients:  # A canary would wait for minutes behind these.
        answers = clients.map(lambda _: ask(proxy, prompt), range(2))
        assert set(map(text_of, answers)) == {expected_text(prompt, 12)}
    assert "health check" in proxy.process.log


def test_a_suspect_is_back_as_soon_as_it_answers_a_canary(cluster):
    wedged, _ = cluster.add_workers("aggregated", 2)
    proxy = cluster.add_proxy(*IMPATIENT)
    wedged.inject(stall_after=1)
    sockets = [open_request(proxy, HELLO) for _ in "ab"]
    wait_until(lambda: status_of(proxy, wedged)["breaker"] == "open")
    for sock in sockets:
        sock.close()
    wedged.inject()
    wait_until(lambda: status_of(proxy, wedged)["breaker"] == "closed")


def test_the_only_worker_being_wedged_ends_in_an_error_that_says_so(cluster):
    cluster.add_worker("aggregated").inject(stall_after=1)
    response = ask(cluster.add_proxy(*IMPATIENT), HELLO, max_tokens=5)
    assert response.status_code == 504
    assert "no progress" in response.json()["error"]["message"]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_long_healthy_answer_is_not_cut(cluster, engine):
    _, decode = cluster.add_pair(engine, flags=("--decode-seconds-per-token", 0.05))
    proxy = cluster.add_proxy(*IMPATIENT, "--max-retries", 0)
    assert text_of(ask(proxy, HELLO, max_tokens=100)) == expected_text(HELLO, 100)
    assert decode.stats()["received"] > 1  # The others were canaries.
    assert decode.stats()["misused"] == 0


def test_nor_is_a_long_prefill_behind_which_the_canary_waits(cluster):
    cluster.add_worker("aggregated", flags=("--prefill-tokens-per-second", 400))
    proxy, prompt = cluster.add_proxy("--silence-timeout", 0.5, "--max-retries", 0), [7] * 1600
    assert text_of(ask(proxy, prompt)) == expected_text(prompt, 12)


def test_nor_on_a_worker_that_refuses_every_canary(cluster):
    proxy = cluster.add_proxy(*IMPATIENT, "--max-retries", 0)
    with Scripted(lambda b: [4.0, answer("a")] if "user" in b else [Status(400), "no"]) as worker:
        worker.join(cluster)
        assert text_of(ask(proxy, "Hello", user="me")) == "a"


def test_the_partners_of_the_only_decode_worker_are_not_blamed_with_it(cluster):
    prefills, (wedged,) = cluster.add_pools(engine="sglang", context=2, generation=1)
    proxy = cluster.add_proxy(*IMPATIENT)
    wedged.inject(header_delay=600)
    with ExitStack() as sockets:
        for _ in prefills:
            sockets.enter_context(open_request(proxy, HELLO, max_tokens=1000))
        wait_until(lambda: status_of(proxy, wedged)["breaker"] == "open")
        before = wedged.stats()["received"]
        wait_until(lambda: wedged.stats()["received"] >= before + 6, "two more rounds of canaries")
        assert {status_of(proxy, prefill)["breaker"] for prefill in prefills} == {"closed"}
    wedged.inject()
    wait_until(lambda: status_of(proxy, wedged)["breaker"] == "closed")


def test_of_one_pair_that_hangs_neither_worker_is_blamed_alone(cluster):
    prefill, decode = cluster.add_pair("sglang")
    proxy = cluster.add_proxy(*IMPATIENT)
    decode.inject(header_delay=600)
    assert "or its partner" in ask(proxy, HELLO, max_tokens=5).json()["error"]["message"]
    assert status_of(proxy, prefill)["breaker"] == "closed"


@pytest.mark.parametrize(
    ("engine", "fields"), [("vllm", {"stop": "never"}), ("openai", {"chat_template": "{{ 1 }}"})]
)
def test_a_stream_whose_ids_cannot_be_known_waits_longer(proxy, scripted, engine, fields):
    ids = {"token_ids": [1]} if engine == "vllm" else {}
    first = {"choices": [{"index": 0, "delta": {"content": "a"}, **ids}]}
    script = [f"data: {json.dumps(first)}\n\n", 3.0, token("b", "stop"), DONE]
    record = {"tokenizer": None} if engine == "vllm" else {}
    scripted(lambda _: script, engine=engine, model=f"only-{engine}", **record)
    wait_until(lambda: any(proxy.state()["routing"]["models"][f"only-{engine}"].values()))
    assert stream(proxy, HELLO, model=f"only-{engine}", **fields).done


def test_progress_that_a_peer_sees_counts_too(cluster):
    def script(body):
        if body.get("stream"):
            return [*[token("a"), 0.1] * 50, token("b", "stop"), DONE]
        return [FOR_EVER] if is_canary(body) else [4.0, answer("a")]

    ours, peer = (cluster.add_proxy("--silence-timeout", 0.7, "--max-retries", 0) for _ in "ab")
    with Scripted(script) as worker:
        worker.join(cluster)
        wait_until(lambda: ours.state()["routing"]["peers"])
        flowing = open_request(peer, "Hello", stream=True)
        assert text_of(ask(ours, "Hello")) == "a"
        assert finish_stream(flowing).done


def test_a_total_timeout_ends_answers_of_any_kind(cluster):
    cluster.add_worker("aggregated", flags=("--decode-seconds-per-token", 0.05))
    proxy = cluster.add_proxy("--total-timeout", 0.5)
    assert text_of(ask(proxy, HELLO, max_tokens=1)) == expected_text(HELLO, 1)
    assert ask(proxy, HELLO, max_tokens=100).status_code == 504
    assert stream(proxy, HELLO, max_tokens=100).error["code"] == "total_timeout"
    cluster.assert_idle()
    assert 'status="504"} 2' in proxy.admin.get("/metrics").text


@pytest.mark.parametrize(
    ("messages", "flags", "moves"),
    [
        (HELLO, (), True),
        ([{"role": "user", "content": [IMAGE]}], (), False),
        (HELLO, ("--no-resume-streams",), False),
    ],
    ids=["text", "image", "no resume"],
)
def test_a_preempted_stream_is_not_held_against_its_worker(cluster, messages, flags, moves):
    worker = cluster.add_worker("aggregated", flags=("--decode-seconds-per-token", 0.02))
    proxy = cluster.add_proxy(*IMPATIENT, *flags)
    flowing = open_request(proxy, "Hello", stream=True, max_tokens=100_000)
    await_first_token(flowing)
    worker.inject(stall_after=3, times=1)
    preempted = open_request(proxy, messages, stream=True)
    if not moves:
        time.sleep(4)  # Longer than any stream may be silent on a worker that makes no progress.
        worker.inject()
    assert finish_stream(preempted).text() == expected_text(messages, 12)
    streams = [seen for seen in worker.stats()["requests"] if seen["body"].get("stream")]
    assert len(streams) == 2 + moves
    assert worker.stats()["received"] - len(streams) == 2 * moves  # To count a prompt and a sample.
    assert status_of(proxy, worker)["breaker"] == "closed"
    flowing.close()


def test_a_stream_whose_parser_has_begun_waits_longer(proxy, scripts):
    reasoning = {"choices": [{"index": 0, "delta": {"reasoning_content": "Hm"}}]}
    scripts.append(
        [token("a"), f"data: {json.dumps(reasoning)}\n\n", 3.0, token("b", "stop"), DONE]
    )
    assert stream(proxy, HELLO).done


def test_a_stream_with_a_number_that_the_proxy_cannot_read_outlasts_a_pause(proxy, scripted):
    first = {"choices": [{"index": 0, "delta": {"content": "a"}, "token_ids": [1]}]}
    scripted(lambda _: [f"data: {json.dumps(first)}\n\n", 3.0, token("b", "stop"), DONE])
    unreadable = [
        '"tools": [{"function": {"parameters": {"maximum": 1e999}}}]',
        '"tools": [{}], "tool_choice": 1e999',
        '"response_format": {"schema": 1e999}',
    ]

    def is_finished(fields):
        body = f'{{"messages": {json.dumps(HELLO)}, "stream": true, {fields}}}'
        return Stream.parse(proxy.post("/v1/chat/completions", content=body).text).done

    with ThreadPoolExecutor() as clients:
        assert all(clients.map(is_finished, unreadable))


def test_a_breakers_trial_ends_at_its_first_token(cluster):
    worker = cluster.add_worker("aggregated", flags=("--decode-seconds-per-token", 0.02))
    proxy = cluster.add_proxy("--max-retries", 0)
    worker.inject(reset=True, times=1)
    assert ask(proxy, HELLO).status_code == 502
    wait_until(lambda: status_of(proxy, worker)["breaker"] == "half_open")
    with open_request(proxy, "Hello", stream=True, max_tokens=100_000) as trial:
        await_first_token(trial)
        assert status_of(proxy, worker)["breaker"] == "closed"


def test_streams_that_flow_outlast_a_mistaken_eviction(cluster):
    worker = cluster.add_worker("aggregated", flags=("--decode-seconds-per-token", 0.03))
    proxy = cluster.add_proxy("--no-resume-streams")
    sock = open_request(proxy, HELLO, stream=True, max_tokens=120)
    await_first_token(sock)
    notice = {"key": worker.key, "record": json.dumps(worker.record), "reason": "?", "time": 0}
    cluster.etcd.put(f"muster/evicted/{worker.id}", notice | {"schema": 1})
    proxy.wait_without(worker)
    assert ask(proxy, HELLO).status_code == 503
    assert finish_stream(sock).text() == expected_text(HELLO, 120)


async def test_a_worker_whose_agent_never_returned_finishes_what_it_has():
    release, links = threading.Event(), WorkerPools(UpstreamSettings(), print)
    with Scripted(lambda _: [release, "whole"]) as scripted:
        worker = Worker(id="w", url=scripted.url, role=Role.AGGREGATED)
        links.apply(Update(revision=1, workers=(worker,)))
        exchange = (await links.to(worker).connect()).send(b"/", b"{}")
        links.apply(Update(revision=2, departures={"w": Departure.VANISHED}))
        release.set()
        await exchange.wait()
        assert exchange.result() == b"whole"
