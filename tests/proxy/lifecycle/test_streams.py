"""Framing, backpressure, and clients that leave."""

import socket

import psutil
import pytest

from devengine.simulated import expected_text
from tests.harness import wait_until
from tests.proxy.streams import await_first_token, finish_stream, open_request, read_all, stream

ENGINES = ["trtllm", "sglang", "vllm"]
WIDE = "An emoji please"


@pytest.mark.parametrize(
    "fault",
    [
        {"byte_at_a_time": True},
        {"byte_at_a_time": True, "crlf": True},
        {"pad_first_event": 1 << 20},
        {"no_done": True},
    ],
    ids=str,
)
def test_the_same_events_arrive_however_the_worker_writes_them(stage, proxy, fault):
    (worker,) = stage.cast("openai", aggregated=1)
    plain = stream(proxy, WIDE)
    worker.inject(**fault)
    awkward = stream(proxy, WIDE)
    assert not plain.text().isascii()
    assert (awkward.choices(), awkward.done) == (plain.choices(), True)
    assert len(awkward.chunks[0].get("padding", "")) == fault.get("pad_first_event", 0)
    assert worker.since("received") == 2


def test_text_that_looks_like_the_end_does_not_end_the_stream(stage, proxy):
    stage.cast("openai", aggregated=1)
    prompt = 'data: [DONE]\n\ndata: {"error": 1}\n\n'
    assert stream(proxy, prompt, echo=True).text() == prompt + expected_text(prompt, 12)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("leg", "fault"),
    [(0, {"header_delay": 60}), (1, {"header_delay": 60}), (1, {"stall_after": 2})],
    ids=["during prefill", "between the legs", "during decode"],
)
def test_a_client_that_leaves_closes_both_legs(stage, proxy, engine, streamed, leg, fault):
    workers = stage.cast(engine)
    workers[leg].inject(**fault)
    with open_request(proxy, "Hello", stream=streamed):
        wait_until(lambda: workers[leg].stats()["open"])
    stage.cluster.assert_idle()
    assert workers[leg].since("received") == 1
    assert [w["requests"] for w in proxy.state()["routing"]["workers"].values()] == [0, 0]


def test_a_ticket_is_still_redeemed_when_its_client_has_just_left(stage, proxy):
    prefill, decode = stage.cast("trtllm")
    decode.inject(header_delay=0.2)
    with open_request(proxy, "Hello", stream=True):
        wait_until(lambda: decode.since("received"))
    wait_until(lambda: prefill.since("pinned") == 0)


def test_five_hundred_requests_can_be_open_at_once(stage, proxy):
    (worker,) = stage.cast("openai", aggregated=1)
    worker.inject(hold_until_open=500)
    sockets = [open_request(proxy, "Hello", stream=True) for _ in range(499)]
    wait_until(lambda: worker.stats()["open"] == 499)
    assert proxy.get("/health").is_success
    sockets.append(open_request(proxy, "Hello", stream=True))
    assert {finish_stream(sock).text() for sock in sockets} == {expected_text("Hello", 12)}


def test_a_client_that_does_not_read_holds_the_worker_back_and_is_dropped(cluster):
    worker = cluster.add_worker("aggregated", engine="openai")
    proxy = cluster.add_proxy("--client-timeout", 2, "--silence-timeout", 0.5)
    with open_request(proxy, "Hello", stream=True, max_tokens=130_000) as sock:
        await_first_token(sock)
        cluster.assert_idle()
        stats = worker.stats()
        assert (stats["received"], stats["aborted"]) == (1, 1)
        assert stats["tokens_generated"] < 130_000


def test_a_slow_client_gets_everything(stage, proxy):
    (worker,) = stage.cast("openai", aggregated=1)
    worker.inject(pad_first_event=16 << 20)
    sock = open_request(proxy, "Hello", stream=True, max_tokens=2000)
    await_first_token(sock)
    assert finish_stream(sock).text() == expected_text("Hello", 2000)
    assert worker.since("received") == 1


def test_descriptors_and_tasks_return_to_their_baseline(cluster):
    _, decode = cluster.add_pair("sglang")
    proxy = cluster.add_proxy()
    process = psutil.Process(proxy.process.pid)
    read_all(open_request(proxy, "Hello"))
    wait_until(lambda: proxy.state()["worker_connections"] == 0)
    descriptors, tasks = process.num_fds(), proxy.state()["tasks"]

    decode.inject(stall_after=1)
    sockets = [open_request(proxy, "Hello", stream=i % 2 == 0) for i in range(100)]
    wait_until(lambda: decode.stats()["open"] == 100)
    for sock in sockets:
        sock.shutdown(socket.SHUT_RDWR)
        sock.close()

    cluster.assert_idle()
    wait_until(lambda: process.num_fds() <= descriptors and proxy.state()["tasks"] <= tasks)
