"""A stream that has begun waits for what it needs, and its client is kept alive meanwhile."""

import fcntl
import shutil
import signal
import socket
import threading
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from devengine import SIMULATED_TOKENIZER
from devengine.simulated import expected_text
from tests.harness import wait_until
from tests.proxy.scripted import DONE, FOR_EVER, Scripted, Status, token
from tests.proxy.streams import (
    HELLO,
    Stream,
    ask,
    await_first_token,
    finish_stream,
    open_request,
    request_for,
    stream,
)

COMMENT = ": still here\n\n"
END = [token("b", "stop"), DONE]


@pytest.fixture(scope="module")
def proxies(module_cluster):
    flags = ("--silence-timeout", 1, "--ping-interval", 0.5, "--max-retries", 0)
    return module_cluster.add_proxy(*flags), module_cluster.add_proxy(*flags, "--early-pings")


@pytest.fixture
def playing(module_cluster, proxies):
    with ExitStack() as workers:

        def play(*scripts):
            pending = list(scripts)
            worker = workers.enter_context(
                Scripted(lambda b: pending.pop(0) if b.get("stream") else ["{}"])
            )
            workers.callback(worker.leave, module_cluster)
            return worker.join(module_cluster)

        yield play


def test_a_workers_comments_reach_the_client_and_extend_the_deadline(proxies, playing):
    worker = playing([COMMENT, token("a"), *[0.2, COMMENT] * 12, *END])
    streamed = stream(proxies[0], "Hello")
    assert streamed.text() == "ab"
    assert streamed.comments.count(COMMENT.strip()) == 12  # Not the one before the first token.
    assert len(worker.received) == 1


def test_but_not_for_ever(proxies, playing):
    playing([token("a"), *[0.2, COMMENT] * 1000], END)
    assert stream(proxies[0], "Hello").text() == "ab"


def test_the_proxy_pings_a_quiet_stream_itself(proxies, playing):
    playing([token("a"), 2.5, *END])
    path, body = request_for("Hello", stream=True, echo=True)  # It cannot move, and so it waits.
    response = proxies[0].post(path, body, timeout=httpx.Timeout(30, read=2))
    assert (Stream.of(response).text(), set(Stream.of(response).comments)) == ("ab", {": ping"})


def test_lightllms_clients_are_pinged_with_empty_lines(proxies, playing):
    playing([token("a"), *[0.2, COMMENT] * 3, *END])
    lines = proxies[0].post("/generate_stream", {"inputs": "Hello"}).text.split("\n")
    assert lines.count("") >= 2 + 3
    assert all(line.startswith("data:{") for line in lines if line)


def test_only_early_pings_commit_the_200_before_the_first_token(proxies, playing):
    slow_failure = [1.8, Status(400), "no"]
    playing(slow_failure, slow_failure, [Status(400), "no"], [COMMENT, token("a"), *END])
    plain, early = proxies
    assert ask(plain, "Hello", stream=True).status_code == 400
    committed = stream(early, "Hello")
    assert (committed.error["message"], committed.done) == ("no", False)
    assert committed.comments
    assert ask(early, "Hello", stream=True).status_code == 400  # It came before any ping.
    assert stream(early, "Hello").comments[0] == COMMENT.strip()


def test_a_resume_waits_as_long_as_a_busy_worker_asks(proxies, playing):
    busy = [Status(429, {"retry-after": "1"}), "full"]
    worker = playing([token("a")], busy, busy, END)
    assert stream(proxies[0], "Hello").text() == "ab"
    assert len(worker.received) == 4


def test_a_resume_waits_behind_a_port_forwarder_that_hangs_up(proxies, playing):
    playing([token("a")], *[[]] * 5, END)
    assert stream(proxies[0], "Hello").text() == "ab"


@pytest.mark.parametrize("evicted", [False, True])
def test_streams_wait_while_every_decode_worker_restarts(cluster, evicted):
    cluster.add_worker("context")
    worker = cluster.add_worker("generation", flags=("--decode-seconds-per-token", 0.02))
    proxy = cluster.add_proxy()
    sockets = [open_request(proxy, HELLO, stream=True, max_tokens=60) for _ in range(5)]
    for sock in sockets:
        await_first_token(sock)
    worker.process.kill()
    if evicted:
        cluster.etcd.delete(worker.key)
    wait_until(lambda: received_so_far(sockets[0]).count(b": ping") >= 3)  # Past --wait-for-worker.
    worker.process.start()
    cluster.register(worker)
    assert {finish_stream(sock).text() for sock in sockets} == {expected_text(HELLO, 60)}


def test_the_wait_has_an_end_that_gives_both_reasons(cluster):
    proxy, gone = cluster.add_proxy("--wait-for-restart", 0.5), threading.Event()
    with Scripted(lambda _: [token("a"), gone]) as worker:
        worker.join(cluster)
        sock = open_request(proxy, "Hello", stream=True)
        await_first_token(sock)
        worker.leave(cluster)
        gone.set()
        message = finish_stream(sock).error["message"]
    assert "did not finish its stream" in message
    assert "has no worker" in message


@contextmanager
def unreadable_for_now(path):
    """Opening a file blocks while someone has a lease on it. Its holder is told by a signal."""
    with path.open("r+") as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # Which is ignored.
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield


def received_so_far(sock) -> bytes:
    return sock.recv(1 << 20, socket.MSG_PEEK)


def test_a_resume_waits_for_the_tokenizer_to_load(cluster, tmp_path):
    folder = shutil.copytree(SIMULATED_TOKENIZER, tmp_path / "slow")
    worker = cluster.add_worker("aggregated", engine="sglang")
    with unreadable_for_now(folder / "tokenizer.json"):
        proxy = cluster.add_proxy("--tokenizer", folder, "--ping-interval", 0.5)
        worker.inject(cut_after=3, times=1)
        sock = open_request(proxy, HELLO, stream=True)
        wait_until(lambda: b": ping" in received_so_far(sock))
        assert proxy.state()["routing"]["models"]["simulated"]["tokenizer"] is None
    assert finish_stream(sock).text() == expected_text(HELLO, 12)


def test_a_resume_keeps_its_place_in_a_full_queue(cluster):
    proxy, broken = cluster.add_proxy("--max-queue", 1), threading.Event()
    scripts = {"first": [token("a"), broken], "queued": [FOR_EVER], "firsta": END}
    with Scripted(lambda body: scripts[body["prompt"]]) as worker, ExitStack() as sockets:
        worker.join(cluster, engine="openai")
        first = open_request(proxy, "first", stream=True)
        await_first_token(first)
        for _ in range(2):
            sockets.enter_context(open_request(proxy, "queued", stream=True))
        wait_until(lambda: len(worker.received) == 3)
        assert ask(proxy, "queued", stream=True).status_code == 429
        broken.set()
        assert finish_stream(first).text() == "ab"
