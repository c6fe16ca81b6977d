"""Answers that the devengine never gives, from a worker that follows a script."""

import pytest

from tests.proxy.scripted import DONE, token
from tests.proxy.streams import NATIVE, ask, stream


def test_events_without_text_are_not_silence(proxy, scripts):
    scripts.append([token("a"), *[0.3, token("")] * 9, token("b", "stop"), DONE])
    assert stream(proxy, "Hello").text() == "ab"


@pytest.mark.parametrize("cut_short", [[DONE], [token("a"), DONE]])
def test_done_without_a_finish_reason_is_a_failure(proxy, scripts, cut_short):
    scripts += [cut_short, [token("b", "stop"), DONE]]
    assert stream(proxy, "Hello").finish_reasons() == ["stop"]


@pytest.mark.parametrize("body", ['["oops"]', "{}", "<html>"])
def test_a_body_that_is_no_answer_is_retried(proxy, scripts, body):
    scripts += [[body], ['{"choices": [{"text": "a"}]}']]
    assert ask(proxy, "Hello").json() == {"choices": [{"text": "a"}]}


def test_pythons_infinity_is_not_a_failure(proxy, scripts):
    scripts += [['{"choices": [{"text": "a", "logprobs": -Infinity}]}']] * 2
    assert [choice["text"] for choice in ask(proxy, "Hello", n=2).json()["choices"]] == ["a", "a"]


def test_named_events_keep_their_names(proxy, scripts):
    event = 'event: response.completed\ndata: {"type": "response.completed"}\n\n'
    scripts.append([event])
    assert proxy.post("/v1/responses", NATIVE).text == event


@pytest.mark.parametrize(
    "body",
    [
        '{"choices": [null]}',
        '{"choices": Infinity}',
        '{"choices": [{"text": "a"}], "usage": ["a"]}',
        '{"choices": [{"text": "a"}], "usage": {"prompt_tokens": {}}}',
        '{"choices": [{"text": "\\ud83d"}]}',
    ],
)
def test_answers_that_cannot_be_merged_are_the_workers_fault(proxy, scripted, body):
    scripted(lambda request: [f"data: {body}\n\n", DONE] if request.get("stream") else [body])
    for streamed in (False, True):
        response = ask(proxy, "Hello", n=2, stream=streamed)
        assert '"code":"worker_error"' in response.text


@pytest.mark.parametrize(
    "event",
    [
        b'{"error": {"message": "No GPU", "code": Infinity}}',
        b'{"error": {"message": "No GPU \\ud83d", "param": "\\ud83d", "code": 400}}',
        b'{"type": "response.failed", "response": {"error": {"message": "No GPU", "\xe3": 1}}}',
    ],
)
def test_an_error_that_is_not_quite_json_is_still_an_error(proxy, scripted, event):
    scripted(lambda _: [b"data: %b\n\n" % event])
    response = proxy.post("/v1/responses", NATIVE)
    assert "No GPU" in response.json()["error"]["message"]
