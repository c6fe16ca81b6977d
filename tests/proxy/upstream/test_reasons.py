"""What a worker or the kernel said reaches the client, less addresses, in its own API's shape."""

import json
from email.utils import formatdate
from time import time

import openai
import pytest

from controlplane.workers import Role, Worker
from proxy.upstream.addresses import hide_addresses
from proxy.upstream.errors import WorkerError
from tests.harness import free_port
from tests.proxy.scripted import DONE, Status, token
from tests.proxy.streams import (
    HELLO,
    NATIVE,
    ask,
    await_first_token,
    finish_stream,
    open_request,
    stream,
)

WORKER = Worker(id="w", url="http://gpu-7:8001", role=Role.DECODE)


def error(message):
    return json.dumps({"error": {"message": message}})


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("streamed", [False, True])
def test_busy_workers_are_asked_once_each_and_the_soonest_is_quoted(
    proxy, scripted, status, streamed
):
    workers = [
        scripted(lambda _, s=seconds: [Status(status, {"retry-after": s}), error(f"Wait {s}")])
        for seconds in ("12", "9")
    ]
    response = ask(proxy, HELLO, stream=streamed)
    assert (response.status_code, response.headers["retry-after"]) == (status, "9")
    assert response.json()["error"]["message"].endswith(": Wait 9")
    assert [len(worker.received) for worker in workers] == [1, 1]


@pytest.mark.parametrize("engine", ["trtllm", "sglang"])
@pytest.mark.parametrize("role", ["context", "generation"])
def test_so_are_those_of_either_role(stage, proxy, engine, role):
    workers = stage.cast(engine, context=2, generation=2)
    busy = workers[:2] if role == "context" else workers[2:]
    for worker in busy:
        worker.inject(status=429)
    assert ask(proxy, HELLO).status_code == 429
    assert [worker.since("received") for worker in busy] == [1, 1]


@pytest.mark.parametrize(
    ("header", "seconds"),
    [(b"9", 9), (b"1e99", 3600), (b"-1", 1), (b"soon", 1), (b"nan", 1), (b"\xff", 1)],
)
def test_any_retry_after_becomes_a_usable_one(header, seconds):
    assert (
        WorkerError.from_body(429, b"", header).classify(WORKER).client_error.retry_after == seconds
    )


def test_retry_after_may_be_a_date():
    date = formatdate(time() + 60, usegmt=True).encode()
    assert 50 < WorkerError.from_body(503, b"", date).retry_after <= 60


def test_a_failure_is_quoted_to_the_client_and_not_to_the_log(proxy, scripted):
    scripted(lambda _: [Status(500), error("Out of memory on 10.0.0.5:8001 for 'my prompt'")])
    message = ask(proxy, HELLO).json()["error"]["message"]
    assert message.endswith("status 500: Out of memory on <worker> for 'my prompt'")
    assert "my prompt" not in proxy.process.log


def test_but_not_one_that_may_quote_our_key(proxy, scripted):
    scripted(lambda _: [Status(401), error("Wrong key: sk-123")])
    message = ask(proxy, HELLO).json()["error"]["message"]
    assert "--worker-api-key" in message
    assert "sk-123" not in message


def test_the_kernels_reason_reaches_the_client_and_the_state(proxy, scripted):
    worker = scripted(lambda _: [], url=f"http://127.0.0.1:{free_port()}")
    reason = "could not be reached: connection refused"
    assert ask(proxy, HELLO).json()["error"]["message"] == f"The aggregated worker {reason}."
    assert proxy.state()["routing"]["workers"][worker.id]["last_fault"] == reason


@pytest.mark.parametrize(
    "said",
    [
        "gpu-7 is full",
        "no route to prefill-2.internal:8998",
        "tcp://prefill:5600 timed out",
        "GET http://prefill:80/route failed",
        "Connect call failed ('prefill-2', 8998)",
        "HTTPConnectionPool(host='prefill-2', port=8998)",
        '{"remote_host": "prefill-2"}',
        "peer fd00::5 went away",
        "peer 10.0.0.5 went away",
    ],
)
def test_an_address_is_hidden_in_any_form(said):
    hidden = hide_addresses(said, WORKER)
    assert "<worker>" in hidden
    assert not any(part in hidden for part in ("gpu-7", "prefill", "fd00", "10.0"))


@pytest.mark.parametrize(
    "said",
    [
        "max_tokens:4096 is too large at 12:30:45",
        "scheduler.py:1234 raised",
        "cannot fetch https://example.com/cat.png",
        "std::bad_alloc in c10::cuda::add",
    ],
)
def test_other_text_stays(said):
    assert hide_addresses(said, WORKER) == said


def event(kind, number, **fields):
    return (
        f"event: {kind}\ndata: {json.dumps({'type': kind, 'sequence_number': number} | fields)}\n\n"
    )


BEGUN = [
    event("response.created", 0, response={"id": "resp_1", "status": "in_progress"}),
    event("response.output_text.delta", 1, delta="a"),
]
FAILED = {"id": "resp_1", "error": {"code": "server_error", "message": "No GPU at 10.0.0.5"}}


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        ([], "did not finish"),
        ([DONE], "did not finish"),
        (["event: response.output_text.delta\ndata: {"], "did not finish"),
        ([f"data: {error('No GPU at 10.0.0.5')}\n\n"], "No GPU at <worker>"),
        ([event("error", 2, message="No GPU at 10.0.0.5")], "No GPU at <worker>"),
        ([event("response.failed", 2, response=FAILED)], "No GPU at <worker>"),
    ],
    ids=["closed", "done", "half an event", "chat's error", "error", "failed"],
)
def test_a_responses_stream_that_ends_early_says_so_in_its_own_words(
    proxy, scripted, ending, reason
):
    scripted(lambda _: [*BEGUN, *ending])
    text = proxy.post("/v1/responses", NATIVE).text
    events = [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: ")]
    assert [each["type"] for each in events[2:]] == ["error", "response.failed"]
    assert [each["sequence_number"] for each in events] == [0, 1, 2, 3]
    response = events[-1]["response"]
    assert (response["id"], response["status"]) == ("resp_1", "failed")
    assert reason in response["error"]["message"]
    with pytest.raises(openai.APIError, match=reason):
        list(proxy.openai().responses.create(model="simulated", **NATIVE))


def test_a_responses_stream_without_output_is_retried_unseen(proxy, scripts):
    whole = [*BEGUN, event("response.completed", 2, response={})]
    scripts += [BEGUN[:1], whole]
    assert proxy.post("/v1/responses", NATIVE).text == "".join(whole)


@pytest.mark.parametrize("ending", [[], [token("", "abort"), DONE], [token("b", "stop")]])
def test_a_beam_search_that_ends_early_is_not_called_done(proxy, scripts, ending):
    scripts.append([token("a"), *ending])
    broken = stream(proxy, "Hello", use_beam_search=True)
    assert (broken.done, broken.error["code"]) == (False, "worker_error")


@pytest.mark.parametrize("finished", [False, True])
def test_nor_is_a_lightllm_servers_own_stream(proxy, scripted, finished):
    events = [
        f"data:{json.dumps({'token': {}, 'finished': last})}\n\n" for last in (False, finished)
    ]
    scripted(lambda _: events, engine="lightllm")
    body = {"inputs": "a", "parameters": {"stop_sequences": [[1]]}}
    *_, last, _ = proxy.post("/generate_stream", body).text.split("\n\n")
    assert last.startswith('data:{"token"' if finished else 'data:{"error"')


def test_a_stream_that_is_cut_by_a_shutdown_is_told_so(cluster):
    cluster.add_worker("aggregated").inject(stall_after=2)
    proxy = cluster.add_proxy("--shutdown-delay", 0, "--shutdown-timeout", 0.2)
    sock = open_request(proxy, HELLO, stream=True)
    await_first_token(sock)
    assert proxy.process.terminate() == 0
    assert finish_stream(sock).error["code"] == "shutting_down"
    assert "Traceback" not in proxy.process.log


def test_server_info_shows_no_command_line_and_no_address(proxy, scripted):
    info = {
        "launch_command": "sglang serve --host gpu-7 --api-key sk-1",
        "tp_size": 2,
        "version": "1.0.1",
        "internal_states": [{"launch_command": "--host gpu-7", "new_peer": "tcp://gpu-7:1"}],
    }
    scripted(lambda _: [], engine="sglang", pages={"/get_server_info": json.dumps(info)})
    assert proxy.get("/server_info").json() == {
        "tp_size": 2,
        "version": "1.0.1",
        "internal_states": [{"new_peer": "tcp://<worker>"}],
    }
