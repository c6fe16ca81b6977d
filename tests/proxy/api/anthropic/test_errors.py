"""Whatever goes wrong, Anthropic's clients are told in their own shape."""

import json

import anthropic
import pytest

from tests.proxy.api.chats import Turn, call, chunk, framed
from tests.proxy.scripted import Status
from tests.proxy.streams import HELLO, dial, read_all, upload


def told(attempt) -> tuple[int, str, str]:
    with pytest.raises(anthropic.APIStatusError) as raised:
        attempt()
    body = raised.value.body
    assert (body["type"], set(body["error"])) == ("error", {"type", "message"})
    assert raised.value.request_id
    return raised.value.status_code, body["error"]["type"], body["error"]["message"]


@pytest.mark.parametrize(
    ("said", "status", "kind"),
    [
        (400, 400, "invalid_request_error"),
        (429, 429, "rate_limit_error"),
        (503, 503, "overloaded_error"),
        (500, 502, "api_error"),
    ],
)
def test_a_workers_error(model, create, said, status, kind):
    model.answer = [Status(said), json.dumps({"error": {"message": "Not now."}})]
    *shape, message = told(create)
    assert (shape, "Not now." in message) == ([status, kind], True)


def test_no_worker(create):
    assert told(create)[:2] == (503, "overloaded_error")


def test_what_is_not_there(proxy, scripted, create):
    scripted(lambda _: [])
    scripted(lambda _: [], model="other")
    with proxy.anthropic() as client:
        for attempt in (
            lambda: create(model="unknown"),
            lambda: client.messages.count_tokens(model="unknown", messages=HELLO),
            lambda: client.models.retrieve("unknown"),
            client.messages.batches.list,
        ):
            assert told(attempt)[:2] == (404, "not_found_error")


def test_what_the_server_refuses_by_itself(proxy):
    sock = dial(proxy)
    sock.sendall(upload("/v1/messages?beta=true", 1 << 30, 0))
    head, _, body = read_all(sock).partition("\r\n\r\n")
    assert head.startswith("HTTP/1.1 413")
    assert json.loads(body)["error"]["type"] == "request_too_large"
    for response in (proxy.get("/v1/messages"), proxy.post("/v1/messages", content=b"{")):
        assert (response.is_client_error, response.json()["type"]) == (True, "error")


def test_a_stream_that_cannot_go_on_ends_in_an_error(proxy, model):
    model.answer = [*framed([chunk(content="Hel")]), 'data: {"choices": [{"delta": 1}]}\n\n']
    with proxy.anthropic() as client:
        events = client.messages.create(model="m", messages=HELLO, max_tokens=9, stream=True)
        assert next(events).type == "message_start"
        assert told(lambda: list(events))[:2] == (200, "api_error")


def test_a_call_whose_input_is_broken_is_an_error(model, create):
    model.answer = Turn(calls=[call("weather", '{"city": ')])
    assert told(create)[1] == "api_error"


@pytest.mark.parametrize(
    ("length", "words"),
    [(400, "prompt is too long: "), (150, "input length and `max_tokens` exceed context limit: ")],
)
def test_an_overflow_has_the_words_that_claude_code_acts_on(stage, create, length, words):
    stage.cast("sglang", flags=("--max-model-len", 300), record={"max_model_len": 300})
    messages = [{"role": "user", "content": " the" * length}]
    status, _, message = told(lambda: create(messages=messages, max_tokens=200))
    assert (status, message[: len(words)], " > 300" in message) == (400, words, True)
