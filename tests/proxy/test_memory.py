"""Whatever clients and workers send, a proxy grows by no more than 1.5 times its budget."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import repeat

import httpx
import pytest

from devengine import SIMULATED_TOKENIZER
from proxy.budget import SEQUENCE_BYTES
from tests.harness import wait_until
from tests.proxy.api.chats import chunk, framed
from tests.proxy.scripted import DONE, FOR_EVER, Scripted, Status, answer, token
from tests.proxy.streams import HELLO, Stream, dial, open_request, read_all, stall, upload

MIB = 1 << 20
BUDGET = 64 * MIB
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def small(module_cluster):
    flags = ("--max-buffered-bytes", BUDGET, "--tokenizer", SIMULATED_TOKENIZER)
    flags += ("--lightllm-api", "tgi")
    return module_cluster.add_proxy(*flags, "--wait-for-worker", 0, "--max-retries", 1, cold=True)


@pytest.fixture
def serving(module_cluster, small):
    """Starts a scripted worker. Afterwards, checks the proxy's peak and that all is free again."""

    @contextmanager
    def worker(script_for, **record):
        with Scripted(script_for) as scripted:
            yield scripted.join(module_cluster, **record)
            scripted.leave(module_cluster)

    with ExitStack() as workers:

        def start(script_for, **record):
            started = workers.enter_context(worker(script_for, **record))
            wait_until(lambda: small.state()["routing"]["models"]["simulated"]["tokenizer"])
            small.process.reset_peak_memory()
            start.idle = start.at_rest = small.process.memory()
            return started

        yield start
    wait_until(lambda: small.state()["buffered_bytes"] == small.state()["requests"] == 0)
    growth = small.process.memory("VmHWM") - start.idle
    print(f"The proxy grew by {growth / BUDGET:.2f} budgets")
    assert growth <= 1.5 * BUDGET
    wait_until(lambda: small.process.memory() - start.at_rest < BUDGET / 4, timeout=10)
    assert "Traceback" not in small.process.log


def chat_of(size, **fields):
    messages = [{"role": "user", "content": "one two " * (size // 8)}]
    return json.dumps({"model": "simulated", "messages": messages} | fields).encode()


def post_together(proxy, path, body, count):
    def post(_):
        return proxy.post(path, content=body).status_code

    with ThreadPoolExecutor(count) as clients:
        return sorted(clients.map(post, range(count)))


ENDINGS = {
    "no decode worker": (503, [], {"server_role": "CONTEXT"}, {}),
    "an answer": (200, [answer("a")], {}, {}),
    "a bad field": (400, [], {}, {"n": "many"}),
    "the worker's refusal": (400, [Status(400), "no"], {}, {}),
    "the worker's failure": (502, [Status(500), "no"], {}, {}),
    "a busy worker": (429, [Status(429), "no"], {}, {}),
    "a hang-up": (502, [], {}, {}),
    "a failed sample": (502, [Status(500), "no"], {}, {"n": 2}),
    "an error event": (502, ['data: {"error": "no"}\n\n'], {}, {"stream": True}),
    "a broken stream": (200, [token("a")], {}, {"stream": True}),
    "nobody listening": (502, [], {"url": "http://127.0.0.1:1"}, {}),
}


@pytest.mark.parametrize(("status", "script", "record", "fields"), ENDINGS.values(), ids=ENDINGS)
def test_a_body_is_freed_however_its_request_ends(small, serving, status, script, record, fields):
    serving(lambda _: script, **record)
    body = chat_of(16 * MIB, **fields)
    assert {small.post(CHAT, content=body).status_code for _ in range(8)} == {status}


@pytest.mark.parametrize("engine", ["trtllm", "sglang"])
def test_so_it_is_when_a_hand_off_fails(small, serving, engine):
    for role in ("CONTEXT", "GENERATION"):
        serving(lambda _: [Status(500), "no"], server_role=role, engine=engine)
    body = chat_of(16 * MIB)
    assert {small.post(CHAT, content=body).status_code for _ in range(8)} == {502}


def test_so_it_is_when_the_client_leaves(small, serving):
    worker = serving(lambda _: [FOR_EVER])
    for sent in range(1, 9):
        with open_request(small, "a" * 16 * MIB):
            wait_until(lambda sent=sent: len(worker.received) == sent)
        wait_until(lambda: small.state()["buffered_bytes"] == 0)


def test_so_it_is_on_a_route_that_is_not_inference(small, serving):
    serving(lambda _: [])
    body = json.dumps({"text": "a" * 16 * MIB}).encode()
    assert {small.post("/tokens", content=body).status_code for _ in range(8)} == {503}


@pytest.mark.parametrize("size", [MIB // 2, 4 * MIB, 30 * MIB])
def test_large_bodies_together_are_served_or_refused(small, serving, size):
    serving(lambda _: [0.3, answer("a")])
    statuses = post_together(small, CHAT, chat_of(size), 12)
    assert statuses[0] == 200
    assert set(statuses) <= {200, 429}


def test_prompts_that_are_costly_to_tokenize_are_still_served(small, serving):
    serving(lambda _: [answer("a")])
    for number in range(8):
        if number == 2:  # The tokens of recent chats have filled their share, and are kept.
            serving.at_rest = small.process.memory()
        messages = [{"role": "user", "content": f"{number} {i}"} for i in range(6000)]
        for body in ({"prompt": str(number) + "A" * MIB}, {"messages": messages}):
            path = CHAT if "messages" in body else COMPLETIONS
            assert set(post_together(small, path, json.dumps(body), 3)) == {200}


def test_many_samples_share_one_prompt(small, serving):
    serving(lambda _: [0.5, answer("a")])
    response = small.post(CHAT, content=chat_of(600_000, n=256))
    assert len(response.json()["choices"]) == 256


def many(unit: bytes) -> bytes:
    return unit * (30 * MIB // len(unit))


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (COMPLETIONS, lambda: b'{"prompt": [%b"a"]}' % many(b'"a",'), "Prompts times"),
        ("/generate", lambda: b'{"text": ["a"], "x": [%b1]}' % many(b"1,"), "Prompts times"),
        (COMPLETIONS, lambda: json.dumps(dict.fromkeys(range(2_000_000))), "1024 fields"),
        (COMPLETIONS, lambda: b'{"prompt": "a", "model": "%b"}' % many(b"a"), "`model`"),
        (COMPLETIONS, lambda: b'{"prompt": "a", "n": [%b1]}' % many(b"[],"), "`n`"),
        (COMPLETIONS, lambda: b'{"vllm_xargs": {"a": [%b1]}}' % many(b"[],"), "`vllm_xargs`"),
        ("/generate", lambda: b'{"inputs": "a", "parameters": [%b1]}' % many(b"1,"), "`param"),
        (COMPLETIONS, lambda: many(b"["), "128 levels"),
    ],
    ids=["prompts", "column", "fields", "model", "n", "xargs", "parameters", "depth"],
)
def test_decoding_stops_at_a_limit(small, serving, path, body, cause):
    serving(lambda _: [])
    response = small.post(path, content=body())
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_a_large_schema_is_not_decoded(small, serving):
    answers = iter([[token("a")], [token("a"), token("b", "stop"), DONE]])
    serving(lambda _: next(answers))
    body = b'{"prompt": "a", "stream": true, "guided_choice": [%b{}]}' % many(b"{},")
    assert Stream.of(small.post(COMPLETIONS, content=body)).text() == "ab"  # By a replay.


@pytest.mark.parametrize(
    ("start", "streamed"),
    [(['{"choices": "'], False), ([Status(500), "a"], False), (["data: "], True)],
    ids=["answer", "error", "event"],
)
def test_a_worker_that_never_stops_talking_is_cut_off(small, serving, start, streamed):
    serving(lambda _: [*start, *repeat(b"a" * MIB, 300)])
    body = json.dumps({"prompt": "a", "stream": streamed})
    assert set(post_together(small, COMPLETIONS, body, 6)) <= {429, 502}


@pytest.mark.parametrize("streamed", [False, True])
def test_answers_that_clients_do_not_read_are_counted(small, serving, streamed):
    text = "a" * 12 * MIB
    script = [token(text).encode(), token("b", "stop"), DONE] if streamed else [answer(text)]
    worker = serving(lambda _: script)
    with ExitStack() as sockets:
        for _ in range(12):
            sock = sockets.enter_context(open_request(small, "a", stream=streamed))
            with suppress(ConnectionError):
                sock.recv(1, socket.MSG_PEEK)
        assert len(worker.received) >= 5


def sweep(proxy, **fields):
    """Ask for ever more MiB. The proxy's peak is at the last size that it lets through."""
    for size in (1, 4, 7, 10, 13, 16, 19, 24):
        content = proxy.post(COMPLETIONS, {"prompt": str(size)} | fields).content
        is_served = len(content) > size * MIB and b'"error"' not in content
        assert is_served or (size > 1 and b"limit" in content)


WIDE = "\N{EURO SIGN}\N{GRINNING FACE}"


@pytest.mark.parametrize(
    ("streamed", "samples", "ending"),
    [
        (True, 1, ""),
        (True, 1, WIDE),
        (True, 2, ""),
        (True, 2, json.dumps(WIDE)[1:-1]),
        (False, 2, WIDE),
    ],
    ids=["event", "wide event", "merged events", "merged escapes", "merged answers"],
)
def test_the_copies_made_in_decoding_text_are_counted(small, serving, streamed, samples, ending):
    def script_for(body):
        text = "a" * (int(body["prompt"]) * MIB // samples) + ending
        script = [token("TEXT"), token("b", "stop"), DONE] if streamed else [answer("TEXT")]
        return [step.replace("TEXT", text) for step in script]

    serving(script_for, engine="openai")  # Nothing rewrites its events.
    sweep(small, stream=streamed, n=samples)


def test_so_are_the_values_in_an_event_that_is_passed_on(small, serving):
    def script_for(body):
        calls = b'{"index":0},' * (int(body["prompt"]) * MIB // 12)
        event = b'data: {"choices": [{"delta": {"tool_calls": [%b{}]}}]}\n\n' % calls
        return [event, token("b", "stop"), DONE]

    serving(script_for, engine="openai")
    sweep(small, stream=True)


def test_so_is_a_prefill_workers_answer_that_becomes_a_stream(small, serving):
    for role in ("CONTEXT", "GENERATION"):
        serving(
            lambda body: [answer("a" * int(body["prompt"]) * MIB + WIDE)],
            server_role=role,
            engine="trtllm",
        )
    sweep(small, stream=True)


@pytest.mark.parametrize("error", ["null", "false", "0.0", '""', "[ ]", "{ }"])
def test_an_empty_error_in_a_200_is_none(small, serving, error):
    serving(lambda _: [f'{{"error": {error}, {answer("a")[1:]}'])
    assert small.post(COMPLETIONS, {"prompt": "a"}).status_code == 200


@pytest.mark.parametrize(("code", "status"), [(400, 400), (429, 429), ("broken", 502)])
def test_a_large_error_in_a_200_is_read_only_for_its_code(small, serving, code, status):
    serving(lambda _: [json.dumps({"error": {"message": "a" * 24 * MIB + WIDE, "code": code}})])
    assert small.post(COMPLETIONS, {"prompt": "a"}).status_code == status


@pytest.mark.parametrize("size", [10, 200_000, MIB])
def test_an_error_in_a_200_that_cannot_be_decoded_is_still_an_error(small, serving, size):
    serving(lambda _: [b'{"error": {"message": "\xff%b"}}' % (b"a" * size)])
    assert small.post(COMPLETIONS, {"prompt": "a"}).status_code == 502


@pytest.mark.parametrize(("events", "allowed"), [(20, ()), (600, httpx.RemoteProtocolError)])
def test_prompt_logprobs_are_counted_for_each_event_that_repeats_them(
    small, serving, events, allowed
):
    prefilled = json.dumps({"meta_info": {"input_token_logprobs": [[-1.5, 1000, None]] * 10_000}})
    last = 'data: {"meta_info": {"finish_reason": {"type": "stop"}}}\n\n'
    serving(lambda _: [prefilled], server_role="CONTEXT", engine="sglang")
    burst = 'data: {"text": "a"}\n\n' * events + last + DONE
    serving(lambda _: [burst], server_role="GENERATION", engine="sglang")
    with suppress(allowed):  # A client that falls behind by the whole budget is dropped.
        response = small.post("/generate", {"text": "a", "stream": True, "return_logprob": True})
        assert response.text.count("input_token_logprobs") == events + 1


@pytest.mark.parametrize("pieces", [50, 300, 1200])
def test_the_text_for_the_last_event_of_a_tgi_stream_is_counted(small, serving, pieces):
    text = "a" * 100_000 + WIDE
    piece = token(text).encode()
    serving(lambda _: [*repeat(piece, pieces), token("b", "stop"), DONE], engine="sglang")

    def last_event():
        response = small.post("/generate_stream", {"inputs": "a"})
        return json.loads(response.content.rpartition(b"data:")[2])

    if pieces == 50:
        assert last_event()["generated_text"] == text * pieces + "b"
    else:
        fills_budget = pieces * len(text) > BUDGET  # Then a slow reader is dropped.
        with suppress(httpx.RemoteProtocolError if fills_budget else ()):
            assert "error" in last_event()


@pytest.mark.parametrize("size", [100_000, MIB])
def test_an_event_is_counted_however_short_the_read_that_ends_it(small, serving, size):
    event, has_the_start, measured = token("a" * size + "!"), threading.Event(), threading.Event()
    serving(lambda _: [event[:-10], has_the_start, event[-10:], measured, token("b", "stop"), DONE])
    with open_request(small, "a", stream=True) as sock, sock.makefile("rb") as lines:
        wait_until(lambda: small.state()["buffered_bytes"] > size + SEQUENCE_BYTES)
        has_the_start.set()
        assert any(b"a!" in line for line in lines)
        # It is kept twice: as the stream's first event, and as its text.
        assert small.state()["buffered_bytes"] > 2 * size
        measured.set()
        assert lines.read().endswith(DONE.encode())


TRANSLATED = {"/v1/messages": "messages", "/v1/responses": "input"}
CHAT_ANSWER = json.dumps({"choices": [{"message": {"content": "a"}, "finish_reason": "stop"}]})


@pytest.mark.parametrize("path", TRANSLATED)
@pytest.mark.parametrize(
    ("content", "count"),
    [("😀\n" + "a" * 4 * MIB, 1), ([{"type": "text", "text": "a"}] * 2, 15_000)],
    ids=["wide text", "many parts"],
)
def test_translating_is_counted_and_keeps_nothing(small, serving, path, content, count):
    serving(lambda _: [CHAT_ANSWER])
    limit = {"max_tokens": 1} if path == "/v1/messages" else {}
    messages = [{"role": "user", "content": content}] * count
    body = json.dumps({TRANSLATED[path]: messages} | limit)
    for _ in range(2):
        statuses = post_together(small, path, body, 4)
        assert (statuses[0], set(statuses) - {200, 429}) == (200, set())
    body = json.dumps({TRANSLATED[path]: messages * 4} | limit)
    # A Responses request is then passed on as it is.
    assert small.post(path, content=body).status_code == (413 if limit else 200)


def test_a_billing_line_without_an_end_takes_no_more(small, serving):
    serving(lambda _: [CHAT_ANSWER])
    system = "x-anthropic-billing-header:" + "a=;" * MIB
    body = {"system": system, "messages": HELLO, "max_tokens": 1}
    assert small.post("/v1/messages", body).status_code == 200


@pytest.mark.parametrize("path", TRANSLATED)
def test_so_are_the_arguments_that_a_translated_stream_keeps(small, serving, path):
    call = {"index": 0, "function": {"name": "f", "arguments": "a" * 50_000}}
    serving(lambda _: repeat(framed([chunk(tool_calls=[call])])[0], 4000))
    limit = {"max_tokens": 1} if path == "/v1/messages" else {}
    body = {TRANSLATED[path]: HELLO, "stream": True} | limit
    assert "this proxy's limit" in small.post(path, body).text[-2000:].lower()


def test_a_stream_outlasts_the_room_for_its_transcript(small, serving):
    piece = token("a" * 100_000).encode()
    serving(lambda _: [*repeat(piece, 1200), token("b", "stop"), DONE])
    assert read_all(open_request(small, "a", stream=True)).endswith(DONE)


def test_unfinished_heads_have_a_share_of_their_own(small, serving):
    serving(lambda _: [answer("a")])
    head = b"POST / HTTP/1.1\r\n" + b"".join(b"%d: %b\r\n" % (i, b"a" * 50) for i in range(990))
    with ExitStack() as sockets:
        for _ in range(900):
            sockets.enter_context(dial(small)).sendall(head)
        headers = {f"x-{number}": "a" for number in range(40)}
        assert small.post(CHAT, content=chat_of(MIB), headers=headers).status_code == 200


def test_stalled_uploads_are_charged_for_their_connections(small, serving):
    serving(lambda _: [])
    with ExitStack() as sockets:
        for _ in range(100):
            stall(sockets, small, upload(COMPLETIONS, 2, 1))
        wait_until(lambda: small.state()["buffered_bytes"] > 100 * 8000)


def test_a_batch_that_outgrows_the_budget_is_refused_and_not_retried(small, serving):
    worker = serving(lambda _: [answer("a" * 4 * MIB).encode()])
    assert small.post(COMPLETIONS, {"prompt": "a", "n": 30}).status_code == 413
    assert len(worker.received) <= 30
