"""Streams that break while one name stands for old weights and new."""

import json
import shutil

import pytest

from devengine import SIMULATED_TOKENIZER
from tests.proxy.lifecycle.test_authority import TEMPLATE, cast_model
from tests.proxy.lifecycle.test_resume import assert_seamless
from tests.proxy.scripted import DONE, token
from tests.proxy.streams import HELLO, await_first_token, finish_stream, open_request, stream


def other_model(body):
    if not body.get("stream"):  # It is asked to tokenize.
        return [json.dumps({"tokens": [9] * (2 + len(body.get("prompt", "")))})]
    kind = "ids" if isinstance(body.get("prompt"), list) else "text"
    return [token(f"<from {kind}>", "stop"), DONE]


def broken_on(worker, proxy, prompt, **fields):
    """A stream that this worker begins and cuts. Others may take the first few."""
    worker.inject(cut_after=3, times=1)
    for _ in range(8):
        before = worker.stats()["received"]
        streamed = stream(proxy, prompt, **fields)
        if worker.stats()["received"] > before:
            return streamed
    raise AssertionError("the worker got no request")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_stream_stays_with_its_weights_while_some_worker_has_them(stage, proxy, scripted, engine):
    old, _ = stage.cast(engine, record={"kv_traits": {"weight_version": "1"}}, aggregated=2)
    unbroken = stream(proxy, "Hello")
    new = [
        scripted(other_model, tokenizes=True, kv_traits={"weight_version": "2"}) for _ in range(3)
    ]

    assert_seamless(broken_on(old, proxy, "Hello"), unbroken)
    assert not any(b"[" in body for worker in new for body in worker.received)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_chat_goes_back_to_its_worker_rather_than_to_another_vocabulary(
    stage, proxy, scripted, engine
):
    (old,) = stage.cast(engine, aggregated=1)
    unbroken = stream(proxy, HELLO)
    scripted(other_model, tokenizes=True, engine=engine, tokenizer="/models/new")

    moved = broken_on(old, proxy, HELLO, stream_options=None)
    assert (moved.error, moved.text(), moved.done) == (None, unbroken.text(), True)


def test_a_chat_ends_in_an_error_once_only_another_vocabulary_is_left(stage, proxy, scripted):
    (old,) = stage.cast("vllm", flags=("--decode-seconds-per-token", 0.05), aggregated=1)
    old.inject(cut_after=40, times=1)
    sock = open_request(proxy, HELLO, stream=True, max_tokens=100)
    await_first_token(sock)
    scripted(other_model, tokenizes=True, tokenizer="/models/new")
    stage.cluster.etcd.delete(old.key)

    broken = finish_stream(sock)
    assert "vocabulary" in broken.error["message"]
    assert "<from" not in broken.text()


def test_a_completion_goes_on_there_from_its_text(stage, proxy, scripted):
    (old,) = stage.cast("vllm", aggregated=1)
    scripted(other_model, tokenizes=True, tokenizer="/models/new")

    moved = broken_on(old, proxy, "Hello")
    assert moved.done
    assert moved.text().endswith("<from text>")


@pytest.mark.parametrize("engines", [("vllm", "sglang"), ("sglang", "vllm")])
def test_the_same_vocabulary_in_another_folder_serves(stage, proxy, engines):
    (old,) = stage.cast(engines[0], aggregated=1)
    unbroken = stream(proxy, HELLO)
    stage.cast(engines[1], record={"tokenizer": "/models/copy"}, aggregated=1)

    moved = broken_on(old, proxy, HELLO)
    assert (moved.error, moved.text(), moved.done) == (None, unbroken.text(), True)


def test_a_worker_that_only_counts_is_vetted_by_a_sample(stage, proxy):
    _, old = stage.cast("trtllm")
    unbroken = stream(proxy, HELLO)
    elsewhere = {"flags": ("--max-model-len", 9999), "record": {"tokenizer": "/models/copy"}}
    (new,) = stage.cast("trtllm", generation=1, **elsewhere)

    assert_seamless(broken_on(old, proxy, HELLO), unbroken)
    assert "prompt_token_ids" in new.last_request()["body"]


def test_each_name_is_tokenized_by_its_own_workers(proxy, scripted):
    for version in (1, 2):
        reply = [json.dumps({"tokens": [version]})]
        scripted(
            lambda _, reply=reply: reply, tokenizes=True, model="prod", aliases=[f"v{version}"]
        )
    for _ in range(8):
        assert proxy.post("/tokenize", {"model": "v1", "prompt": "x"}).json()["tokens"] == [1]


def test_other_weights_never_say_what_the_prompt_was(stage, proxy, tmp_path):
    (old,) = stage.cast("sglang", aggregated=1)
    unbroken = stream(proxy, HELLO)
    (own := tmp_path / "template.jinja").write_text(TEMPLATE)  # As if it came with the weights.
    stage.cast("sglang", flags=("--chat-template", own), record={"tokenizer": "/v2"}, aggregated=1)

    moved = broken_on(old, proxy, HELLO, stream_options=None)
    assert (moved.text(), moved.done) == (unbroken.text(), True)


@pytest.mark.parametrize("engine", ["sglang", "trtllm"])
def test_a_chat_outlasts_the_last_worker_from_the_old_folder(stage, proxy, tmp_path, engine):
    name, slow = f"moved-{engine}", ("--decode-seconds-per-token", 0.03)
    old = cast_model(stage, engine, name, SIMULATED_TOKENIZER, flags=slow, aggregated=1)
    fields = {"model": name, "max_tokens": 20}
    unbroken = stream(proxy, HELLO, **fields)
    old.inject(stall_after=3, times=1)
    sock = open_request(proxy, HELLO, stream=True, **fields)
    await_first_token(sock)
    copy = shutil.copytree(SIMULATED_TOKENIZER, tmp_path / "copy")
    cast_model(stage, engine, name, copy, flags=slow, aggregated=1)
    stage.cluster.etcd.delete(old.key)

    moved = finish_stream(sock)
    assert (moved.error, moved.text()) == (None, unbroken.text())
