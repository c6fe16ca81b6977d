"""Old TensorRT-LLM workers refuse `disagg_request_id`, and new ones need it."""

import json
import threading

import pytest

from tests.harness import wait_until
from tests.proxy.scripted import Status, answer
from tests.proxy.streams import ask, open_request

ID = "disagg_request_id"
REFUSAL = [Status(400), json.dumps({"object": "error", "message": f"Not valid: {ID}"})]


def prefilled(**params):
    ticket = {"request_type": "context_only", "ctx_request_id": 1} | params
    choice = {"index": 0, "text": "a", "finish_reason": "length", "disaggregated_params": ticket}
    return [json.dumps({"choices": [choice]})]


@pytest.fixture
def prefill(scripted):
    """It plays its `scripts` in turn, and notes in `got_id` whether each request had an id."""

    def play(body):
        worker.got_id.append(ID in body["disaggregated_params"])
        return worker.scripts.pop(0)

    worker = scripted(play, engine="trtllm", server_role="CONTEXT")
    worker.scripts, worker.got_id = [], []
    scripted(lambda _: [answer("ab")], engine="trtllm", server_role="GENERATION")
    return worker


def test_an_old_worker_is_recognized_by_one_retry(proxy, prefill):
    prefill.scripts += [REFUSAL, prefilled(), prefilled()]
    assert [ask(proxy, "Hello").status_code for _ in range(2)] == [200, 200]
    assert prefill.got_id == [True, False, False]


@pytest.mark.parametrize(
    ("retry", "status"), [(REFUSAL, 400), (prefilled(**{ID: None}), 200)], ids=["refused", "new"]
)
def test_a_refusal_that_merely_quotes_the_id_teaches_nothing(proxy, prefill, retry, status):
    prefill.scripts += [REFUSAL, retry, prefilled()]
    assert [ask(proxy, "Hello").status_code for _ in range(2)] == [status, 200]
    assert prefill.got_id == [True, False, True]


def test_other_requests_keep_their_ids_during_a_retry_and_after_its_client_has_left(proxy, prefill):
    held = threading.Event()
    prefill.scripts += [REFUSAL, [held, *REFUSAL], prefilled(), prefilled()]
    with open_request(proxy, "Hello"):
        wait_until(lambda: len(prefill.got_id) == 2)
        assert ask(proxy, "Hello").is_success
    assert ask(proxy, "Hello").is_success
    held.set()
    assert prefill.got_id == [True, False, True, True]
