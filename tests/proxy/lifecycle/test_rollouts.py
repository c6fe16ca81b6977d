"""Streams that break while one name stands for old weights and new."""

import json

import pytest

from tests.proxy.lifecycle.test_resume import assert_seamless
from tests.proxy.scripted import DONE, token
from tests.proxy.streams import HELLO, stream


def other_model(body):
    if not body.get("stream"):  # It is asked to tokenize.
        return [json.dumps({"tokens": [9, 9]})]
    kind = "ids" if isinstance(body.get("prompt"), list) else "text"
    return [token(f"<from {kind}>", "stop"), DONE]


def broken_on(worker, proxy, prompt):
    """A stream that this worker begins and cuts. Others may take the first few."""
    worker.inject(cut_after=3, times=1)
    for _ in range(8):
        before = worker.stats()["requests"]
        streamed = stream(proxy, prompt)
        if worker.stats()["requests"] > before:
            return streamed
    raise AssertionError("the worker got no request")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_stream_stays_with_its_weights_while_some_worker_has_them(stage, proxy, scripted, engine):
    old, _ = stage.cast(engine, record={"kv_traits": {"weight_version": "1"}}, aggregated=2)
    unbroken = stream(proxy, "Hello")
    new = [scripted(other_model, kv_traits={"weight_version": "2"}) for _ in range(3)]

    assert_seamless(broken_on(old, proxy, "Hello"), unbroken)
    assert not any(b"[" in body for worker in new for body in worker.received)


def test_ids_never_reach_a_worker_with_another_vocabulary(stage, proxy, scripted):
    (old,) = stage.cast("vllm", aggregated=1)
    unbroken = stream(proxy, HELLO)
    scripted(other_model, tokenizer="/models/new")

    broken = broken_on(old, proxy, HELLO)
    assert "another tokenizer" in broken.error["message"]
    assert unbroken.text().startswith(broken.text())


def test_a_completion_goes_on_there_from_its_text(stage, proxy, scripted):
    (old,) = stage.cast("vllm", aggregated=1)
    scripted(other_model, tokenizer="/models/new")

    moved = broken_on(old, proxy, "Hello")
    assert moved.done
    assert moved.text().endswith("<from text>")


@pytest.mark.parametrize("engines", [("vllm", "sglang"), ("sglang", "vllm")])
def test_the_same_vocabulary_in_another_folder_serves(stage, proxy, engines):
    (old,) = stage.cast(engines[0], aggregated=1)
    unbroken = stream(proxy, HELLO)
    stage.cast(engines[1], record={"tokenizer": "/models/copy"}, aggregated=1)

    moved = broken_on(old, proxy, HELLO)
    assert (moved.text(), moved.done) == (unbroken.text(), True)
