"""The public port's HTTP, and its limits."""

import gzip
import json
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import parsedate_to_datetime

import pytest

from devengine.simulated import expected_text
from tests.harness import http, wait_until
from tests.proxy.streams import (
    Stream,
    ask,
    await_first_token,
    dial,
    finish_stream,
    open_request,
    read_all,
    text_of,
)

MIB = 1 << 20
BODY = json.dumps({"prompt": "Hello", "max_tokens": 3})
POST = f"POST /v1/completions HTTP/1.1\r\ncontent-length: {len(BODY)}\r\n"
CHUNKED = "POST /v1/completions HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"
CLOSE = "connection: close\r\n"


@pytest.fixture(scope="module")
def worker(module_cluster):
    return module_cluster.add_worker("aggregated", engine="openai")


@pytest.fixture(scope="module")
def strict(module_cluster, worker):
    limits = ("--max-body-bytes", MIB, "--max-buffered-bytes", 2 * MIB, "--max-requests", 4)
    return module_cluster.add_proxy(*limits, "--client-timeout", 1)


@pytest.fixture(autouse=True)
def _nothing_is_left_behind(module_cluster, worker, strict):
    yield
    worker.inject()
    module_cluster.assert_idle()
    assert strict.state()["buffered_bytes"] == 0
    assert "Traceback" not in strict.process.log


def exchange(server, request: str) -> str:
    sock = dial(server)
    sock.sendall(request.encode())
    return read_all(sock)


def statuses(answers: str) -> list[int]:
    return [int(status) for status in re.findall(r"HTTP/1\.1 (\d+)", answers)]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not a JSON object"),
        (b"[1]", "not a JSON object"),
        (b'{"prompt": "a"', "not a JSON object"),
        (b'{"\xff": 1}', "not a JSON object"),
        (b'{"max_tokens": 3}', "`prompt` is required"),
        (b'{"prompt": "a", "stream": "perhaps"}', "`stream`"),
        (b'{"prompt": "a", "n": 1.5}', "`n`"),
        (b'{"prompt": "a", "model": 7}', "`model`"),
        (b'{"prompt": "a", "x": ' + b"[" * 128 + b"]" * 128 + b"}", "128 levels"),
        (b"[" * 500_000, "128 levels"),
        (b'{"x": [' + b"[]," * 50_000 + b"[" * 127, "128 levels"),
        (b'{"prompt": [["a", "b"]]}', "`prompt` must be"),
        (json.dumps(dict.fromkeys(range(1025))).encode(), "1024 fields"),
        (rb'{"prompt": "\ud83d"}', "half of a UTF-16 surrogate pair"),
        (rb'{"prompt": "\uD83D\uDE00 \uD83D and more"}', "uD83D, at byte 25"),
        (rb'{"prompt": "\ude00"}', "half of a UTF-16 surrogate pair"),
        (rb'{"prompt": "\\ud83d", }', "not a JSON object"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_gets_a_400_that_names_the_cause(strict, body, cause):
    response = strict.post("/v1/completions", content=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_brackets_in_text_are_not_nesting(strict):
    prompt = '\\"' + "[{" * 300
    assert text_of(ask(strict, prompt)) == expected_text(prompt, 12)


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("GET", "/nope", 404), ("GET", "/v1/completions", 405), ("POST", "/version", 405)],
)
def test_wrong_routes_get_openais_error_shape(strict, method, path, status):
    response = http().request(method, strict.url + path)
    assert response.status_code == status
    assert path in response.json()["error"]["message"]


def test_the_info_routes(strict, worker):
    assert [model.id for model in strict.openai().models.list()] == ["simulated"]
    assert strict.openai().models.retrieve("simulated").id == "simulated"
    assert strict.get("/version").json()["version"]
    assert strict.get("/cluster_info").json()["is_ready"] is True
    assert exchange(strict, f"HEAD /health HTTP/1.1\r\n{CLOSE}\r\n").endswith("\r\n\r\n")


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_gets_a_json_413(strict, chunked):
    pieces = [b" " * MIB] * 5
    response = strict.post("/v1/completions", content=iter(pieces) if chunked else b"".join(pieces))
    assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")


def test_a_chunked_body_is_served(strict):
    response = strict.post("/v1/completions", content=(c.encode() for c in BODY))
    assert text_of(response) == expected_text("Hello", 3)


@pytest.mark.parametrize(("count", "padding"), [(4, 0), (2, MIB - 200)], ids=["requests", "bytes"])
def test_a_full_replica_refuses_work_but_stays_healthy(strict, worker, count, padding):
    worker.inject(stall_after=1)
    sockets = [open_request(strict, "a", stream=True, user="x" * padding) for _ in range(count)]
    wait_until(lambda: worker.stats()["open"] == count)
    refused = ask(strict, "a" * 1000)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert strict.get("/health").is_success
    worker.inject()
    assert all(finish_stream(sock).done for sock in sockets)


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        ("", []),
        ("POST /v1/completions HTTP/1.1\r\nhost", [408]),
        (f"{POST}\r\n{BODY[:5]}", [408]),
        ("\x16\x03\x01 hello", [400]),
        (f"{POST}transfer-encoding: chunked\r\n\r\n", [400]),
        ("GET / HTTP/1.1\r\nx: " + "y" * MIB, [431]),
        (f"GET /health HTTP/1.1\r\nx: {'y' * 70_000}\r\n\r\n", [431]),
        ("GET /health HTTP/1.1\r\n" + "x: y\r\n" * 20_000 + "\r\n", [431]),
        (f"GET /{'y' * 70_000} HTTP/1.1\r\n\r\n", [414]),
        (f"POST http://muster:80/v1/%63ompletions?a=b{POST[20:]}{CLOSE}\r\n{BODY}", [200]),
        (f"{POST}host: a\r\nhost: b\r\n\r\n{BODY}", [400]),
        (CHUNKED.replace("chunked", "gzip, chunked"), [501]),
        (CHUNKED.replace("1.1", "1.0"), [400]),
        ("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", [505]),
        (f"{POST.replace('1.1', '1.0')}expect: 100-continue\r\n\r\n{BODY}", [200]),
        (f"{POST.replace(str(len(BODY)), str(2 * MIB))}expect: 100-continue\r\n\r\n", [413]),
        (f"{POST.replace(str(len(BODY)), str(MIB))}\r\n{' ' * (MIB - 1)}", [408]),
        (f"{CHUNKED}0\r\nx: " + "y" * MIB, [431]),
        ("CONNECT localhost:1 HTTP/1.1\r\n\r\n", [405]),
        (f"{POST}{CLOSE}expect: 100-continue\r\n\r\n{BODY}", [100, 200]),
        (f"{POST}connection: close, upgrade\r\nupgrade: h2c\r\n\r\n{BODY}", [200]),
        (f"{POST}\r\n{BODY}" * 2, [200]),
    ],
    ids=[
        "silence",
        "slow head",
        "slow body",
        "not HTTP",
        "two lengths",
        "endless header",
        "long header",
        "repeated header",
        "long URL",
        "absolute form",
        "two hosts",
        "unknown coding",
        "chunks in 1.0",
        "HTTP/2",
        "expect in 1.0",
        "expect too much",
        "silent after a fast start",
        "endless trailer",
        "tunnel",
        "expect",
        "HTTP/2 offer",
        "pipelining",
    ],
)
def test_odd_clients_get_an_answer_and_a_close(strict, sent, expected):
    assert statuses(exchange(strict, sent)) == expected


def test_a_client_that_keeps_reading_may_take_longer_than_the_timeout(strict, worker):
    worker.inject(pad_first_event=24 * MIB)
    received = bytearray()
    with open_request(strict, "Hello", stream=True) as sock:
        while piece := sock.recv(MIB // 2, socket.MSG_WAITALL):
            received += piece
            time.sleep(0.06)  # The client's pace.
    assert received.endswith(b"data: [DONE]\n\n")


def test_so_may_one_that_reads_too_slowly_for_our_buffer_to_shrink(strict, worker):
    worker.inject(pad_first_event=8 * MIB)
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16_384)
        sock.connect(("127.0.0.1", strict.port))
        body = BODY.replace("{", '{"stream": true, ')
        sock.sendall(
            f"POST /v1/completions HTTP/1.0\r\ncontent-length: {len(body)}\r\n\r\n".encode()
        )
        sock.sendall(body.encode())
        for _ in range(60):
            sock.recv(8192)
            time.sleep(0.05)  # The client's pace.
        assert read_all(sock).endswith("data: [DONE]\n\n")


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("delay", [0, 1.2])
def test_a_client_that_has_finished_sending_still_gets_its_answer(strict, worker, streamed, delay):
    worker.inject(header_delay=delay)
    sock = open_request(strict, "Hello", stream=streamed)
    sock.shutdown(socket.SHUT_WR)
    head, _, body = read_all(sock).partition("\r\n\r\n")
    assert head.startswith("HTTP/1.1 200 OK\r\n")
    text = Stream.parse(body).text() if streamed else json.loads(body)["choices"][0]["text"]
    assert text == expected_text("Hello", 12)


def test_and_is_noticed_if_it_leaves_later(strict, worker):
    worker.inject(header_delay=60)
    with open_request(strict, "Hello") as sock:
        sock.shutdown(socket.SHUT_WR)
        assert sock.recv(1) == b"H"
    wait_until(lambda: worker.stats()["open"] == 0, timeout=10)


def test_a_body_may_come_in_chunks_of_one_byte(strict):
    body = BODY + " " * 30_000
    chunks = "".join(f"1\r\n{character}\r\n" for character in body)
    request = f"{CHUNKED[:-2]}{CLOSE}\r\n{chunks}0\r\n\r\n"
    assert statuses(exchange(strict, request)) == [200]


def test_a_body_may_start_with_a_byte_order_mark(strict):
    response = strict.post("/v1/completions", content=BODY.encode("utf-8-sig"))
    assert text_of(response) == expected_text("Hello", 3)


def test_a_compressed_body_is_refused_by_name(strict):
    content, headers = gzip.compress(BODY.encode()), {"content-encoding": "gzip"}
    response = strict.post("/v1/completions", content=content, headers=headers)
    assert (response.status_code, response.headers["accept-encoding"]) == (415, "identity")
    assert "Content-Encoding" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "allowed"),
    [
        ("/", {"GET", "HEAD", "POST"}),
        ("/v1/completions", {"POST"}),
        ("/generate", {"POST", "PUT"}),
        ("/version", {"GET", "HEAD"}),
    ],
)
def test_a_405_says_what_is_allowed_and_when(strict, path, allowed):
    response = http().delete(strict.url + path)
    assert (response.status_code, set(response.headers["allow"].split(", "))) == (405, allowed)
    assert abs(parsedate_to_datetime(response.headers["date"]).timestamp() - time.time()) < 60


def test_a_refusal_of_head_has_no_body(strict):
    answer = exchange(strict, f"HEAD /health HTTP/1.1\r\ncontent-length: {MIB}\r\n\r\n")
    assert (statuses(answer), answer[-4:]) == ([413], "\r\n\r\n")


def test_a_connection_serves_one_request_after_another(strict):
    with dial(strict) as sock:
        for _ in range(3):
            sock.sendall(f"{POST}\r\n{BODY}".encode())
            assert statuses(sock.recv(MIB).decode()) == [200]


def test_large_images_pass_beside_a_stream(module_cluster, worker):
    proxy = module_cluster.add_proxy()
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 10 * MIB}}
    messages = [{"role": "user", "content": [image]}]
    sock = open_request(proxy, "Hello", stream=True, max_tokens=2000)
    await_first_token(sock)
    with ThreadPoolExecutor(20) as clients:
        answers = set(clients.map(lambda _: text_of(ask(proxy, messages)), range(20)))
    assert answers == {expected_text(messages, 12)}
    assert finish_stream(sock).text() == expected_text("Hello", 2000)
    module_cluster.assert_idle()
    assert proxy.state()["buffered_bytes"] == 0
