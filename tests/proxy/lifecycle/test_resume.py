"""A stream that breaks goes on elsewhere, and the client cannot tell."""

from itertools import product

import openai
import pytest

from devengine.simulated import expected_text, prompt_ids
from proxy.lifecycle.retries import RetryBudget
from tests.proxy.streams import (
    HELLO,
    PROMPTS,
    Stream,
    await_first_token,
    finish_stream,
    open_request,
    stream,
)

ENGINES = ["trtllm", "sglang", "vllm", "openai"]
BREAKS = [
    {"cut_after": 5},
    {"cut_after": 5, "cut_inside_event": True},
    {"error_after": 5},
    {"finish_error_after": 5},
]


def decoder(stage, engine, **options):
    """The one worker that decodes. Its faults are set to strike a limited number of times."""
    counts = {"aggregated": 1} if engine == "openai" else {}
    return stage.cast(engine, **counts, **options)[-1]


def assert_seamless(resumed, unbroken):
    assert (resumed.error, resumed.done) == (None, True)
    assert resumed.text() == unbroken.text()
    assert resumed.finish_reasons() == unbroken.finish_reasons()
    assert resumed.usage() == unbroken.usage()
    assert len({(c["id"], c["object"], c["created"], c["model"]) for c in resumed.chunks}) == 1
    assert roles(resumed) == roles(unbroken)
    assert field_names(resumed) <= field_names(unbroken) | {"logprobs", "stop_reason"}


def roles(streamed):
    return [c["delta"]["role"] for c in streamed.choices() if c.get("delta", {}).get("role")]


def field_names(streamed):
    return {name for part in streamed.chunks + streamed.choices() for name in part}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("prompt", [*PROMPTS, [5, 6, 7]])
def test_the_client_sees_one_stream(stage, proxy, engine, prompt):
    worker = decoder(stage, engine)
    unbroken = stream(proxy, prompt)
    assert unbroken.text() == expected_text(prompt, 12)
    for fault in BREAKS:
        worker.inject(**fault, times=1)
        assert_seamless(stream(proxy, prompt), unbroken)
    # Where nothing else shows that our tokens are the engine's, it is asked for its counts.
    probes = {("openai", "chat"): 2, ("openai", "ids"): 1, ("trtllm", "ids"): 1}
    kind = "chat" if prompt == HELLO else "text" if prompt == "Hello" else "ids"
    assert worker.since("received") == 1 + (2 + probes.get((engine, kind), 0)) * len(BREAKS)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("prompt", PROMPTS)
def test_a_stream_survives_several_breaks(stage, proxy, engine, prompt):
    worker = decoder(stage, engine)
    unbroken = stream(proxy, prompt)
    worker.inject(cut_after=2, times=5)
    assert_seamless(stream(proxy, prompt), unbroken)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("stop", [[], ["never said"]])
def test_a_break_at_any_token_leaves_characters_whole(stage, proxy, engine, stop):
    worker, prompt = decoder(stage, engine), [{"role": "user", "content": "An emoji please"}]
    unbroken = stream(proxy, prompt, max_tokens=20, stop=stop)
    assert not unbroken.text().isascii()
    for tokens in range(1, 21):
        worker.inject(cut_after=tokens, times=1)
        assert_seamless(stream(proxy, prompt, max_tokens=20, stop=stop), unbroken)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("prompt", PROMPTS)
def test_a_stop_string_is_honoured_across_the_break(stage, proxy, engine, prompt):
    worker = decoder(stage, engine)
    stop = " " + " ".join(expected_text(prompt, 12).split()[4:7])
    unbroken = stream(proxy, prompt, stop=stop)
    assert (unbroken.text(), unbroken.finish_reasons()) == (expected_text(prompt, 4), ["stop"])
    for tokens in range(1, 7):
        worker.inject(cut_after=tokens, times=1)
        assert_seamless(stream(proxy, prompt, stop=stop), unbroken)


@pytest.mark.parametrize(
    ("engine", "prompt"),
    # An unknown server's default for completions is unknown.
    [case for case in product(ENGINES, PROMPTS) if case != ("openai", "Hello")],
)
def test_without_max_tokens_the_engines_default_still_holds(stage, proxy, engine, prompt):
    worker = decoder(stage, engine)
    path = "/v1/completions" if prompt == "Hello" else "/v1/chat/completions"
    body = {"prompt" if prompt == "Hello" else "messages": prompt, "stream": True}
    body["stream_options"] = {"include_usage": True}
    unbroken = Stream.of(proxy.post(path, body))
    worker.inject(cut_after=3, times=1)
    assert_seamless(Stream.of(proxy.post(path, body)), unbroken)


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_a_chats_logprobs_go_on_in_a_chats_shape(stage, proxy, engine):
    def logprobs():
        choices = stream(proxy, HELLO, logprobs=True).choices()
        entries = [e for c in choices if c.get("logprobs") for e in c["logprobs"]["content"]]
        return [(entry["token"], entry["logprob"]) for entry in entries]

    worker = decoder(stage, engine)
    unbroken = logprobs()
    worker.inject(cut_after=5, times=1)
    assert logprobs() == unbroken
    assert len(unbroken) == 12


@pytest.mark.parametrize(("engine", "prompt"), [("trtllm", "Hello"), ("vllm", HELLO)])
def test_text_or_the_engines_own_ids_need_no_tokenizer(stage, proxy, engine, prompt):
    worker = decoder(
        stage,
        engine,
        flags=("--served-model-name", "unknown"),
        record={"tokenizer": None, "model": "unknown"},
    )
    unbroken = stream(proxy, prompt, model="unknown")
    assert proxy.state()["routing"]["models"]["unknown"]["tokenizer"] is None
    worker.inject(cut_after=5, times=1)
    assert_seamless(stream(proxy, prompt, model="unknown"), unbroken)


@pytest.mark.parametrize("inside_event", [False, True])
def test_a_stream_that_is_not_safe_to_resume_raises(stage, proxy, inside_event):
    worker = decoder(stage, "vllm")
    worker.inject(cut_after=5, cut_inside_event=inside_event)
    request = {"model": "simulated", "prompt": "Hello", "max_tokens": 12, "echo": True}
    with pytest.raises(openai.APIError, match="echoes"):
        list(proxy.openai().completions.create(**request, stream=True))
    broken = Stream.of(proxy.post("/v1/completions", request | {"stream": True}))
    assert (broken.done, broken.error["code"]) == (False, "worker_cut")
    assert worker.since("received") == 2


def test_a_stream_that_breaks_every_worker_is_given_up(stage, proxy):
    worker = decoder(stage, "trtllm")
    worker.inject(cut_after=1)
    broken = stream(proxy, "Hello", max_tokens=100)
    assert worker.since("received") == 1 + 8
    assert (broken.done, broken.error["code"]) == (False, "worker_cut")
    assert expected_text("Hello", 100).startswith(broken.text())


def test_broken_streams_do_not_wait_for_the_retry_budget(stage, proxy):
    (worker,) = stage.cast("vllm", aggregated=1)
    count = int(RetryBudget.RESERVE) + 200
    worker.inject(hold_until_open=count, error_after=2, times=count)
    sockets = [open_request(proxy, "Hello", stream=True, max_tokens=4) for _ in range(count)]
    assert {finish_stream(sock).text() for sock in sockets} == {expected_text("Hello", 4)}


def test_a_worker_that_stalls_loses_its_stream_and_later_requests(stage, proxy):
    _, stalling, healthy = stage.cast(context=1, generation=2)
    stalling.inject(stall_after=1)
    for _ in range(6):
        assert stream(proxy, "Hello").text() == expected_text("Hello", 12)
    assert stalling.since("received") == 1
    assert healthy.since("received") == 6


@pytest.mark.parametrize("engine", ["trtllm", "sglang", "vllm"])
@pytest.mark.parametrize("blow", ["kill", "freeze"])
def test_all_forty_streams_finish_when_a_decode_worker_dies(cluster, engine, blow):
    pace = ("--decode-seconds-per-token", 0.03)
    cluster.add_worker("context", engine=engine)
    victim, survivor = (cluster.add_worker("generation", engine=engine, flags=pace) for _ in "ab")
    proxy = cluster.add_proxy("--silence-timeout", 2)
    prompts = [[{"role": "user", "content": str(i)}] if i % 2 else str(i) for i in range(40)]
    options = {"max_tokens": 80, "stream": True, "stream_options": {"include_usage": True}}
    sockets = [open_request(proxy, prompt, **options) for prompt in prompts]
    for sock in sockets:
        await_first_token(sock)

    getattr(victim.process, blow)()

    for prompt, streamed in zip(prompts, map(finish_stream, sockets), strict=True):
        assert (streamed.text(), streamed.done) == (expected_text(prompt, 80), True)
        assert streamed.usage()[:2] == (len(prompt_ids(prompt)), 80)
    assert survivor.stats()["received"] == 40
    assert survivor.stats()["misused"] == 0
