"""Aliases, adapters and context lengths, from the client to the engine and back."""

import pytest

from devengine.simulated import expected_text
from tests.harness import Route
from tests.proxy.scripted import Scripted, Status, answer
from tests.proxy.streams import (
    HELLO,
    ask,
    await_first_token,
    finish_stream,
    open_request,
    stream,
    text_of,
)

LORA = {"flags": ("--lora", "sql", "--lora", "chat"), "record": {"adapters": ["sql", "chat"]}}
SPELLINGS = [{"model": "sql"}, {"model": "simulated:sql"}, {"lora_path": "sql"}]
LONG = list(range(10, 110)) * 10
TOO_LONG = [Status(400), '{"error": {"message": "Input length exceeds the maximum"}}']


def cards(proxy):
    listed = proxy.get("/v1/models").json()["data"]
    return [(card["id"], card["parent"], card["max_model_len"]) for card in listed]


def sized(stage, engine, length, **counts):
    options = {"flags": ("--max-model-len", length), "record": {"max_model_len": length}}
    return stage.cast(engine, **options, **counts)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_every_spelling_reaches_the_adapter_on_both_legs(stage, proxy, engine):
    stage.cast(engine)
    prefill, decode = stage.cast(engine, **LORA)
    assert [card[:2] for card in cards(proxy)] == [
        *(("simulated", None), ("chat", "simulated"), ("sql", "simulated"))
    ]
    assert proxy.get("/v1/models/sql").json()["parent"] == "simulated"
    for spelling in SPELLINGS * 2:
        response = ask(proxy, HELLO, **spelling)
        assert text_of(response) == expected_text(HELLO, 12, adapter="sql")
        route = Route.of(response)
        assert (route.context, route.generation) == (
            prefill.id,
            decode.id,
        )
    batch = ask(proxy, ["Hello"] * 3, lora_path=["chat", None, "sql"])
    expected = [expected_text("Hello", 12, adapter=name) for name in ("chat", None, "sql")]
    assert [text_of(batch, index) for index in range(3)] == expected
    assert ask(proxy, HELLO, model="simulated:nosuch").status_code == 404
    assert ask(proxy, HELLO, lora_path="nosuch").status_code in (400, 404)
    assert ask(proxy, HELLO, lora_path=["sql", "chat"]).json()["error"]["param"] == "lora_path"


def test_sglangs_own_route_takes_adapters_and_routes_that_would_ignore_one_refuse(stage, proxy):
    stage.cast("sglang", aggregated=1, **LORA)
    body = {"text": ["Hello"] * 2, "sampling_params": {"max_new_tokens": 12, "temperature": 0}}
    base, tuned = (expected_text("Hello", 12, adapter=name) for name in (None, "sql"))
    for fields, expected in [
        ({"model": "sql"}, [tuned, tuned]),
        ({"lora_path": [None, "sql"]}, [base, tuned]),
    ]:
        assert [each["text"] for each in proxy.post("/generate", body | fields).json()] == expected
    refused = proxy.post("/v1/responses", {"model": "sql", "input": "Hello", "truncation": "auto"})
    assert (refused.status_code, "ignore the adapter" in refused.text) == (400, True)


def test_a_resumed_stream_keeps_its_adapter_even_on_another_engine(stage, proxy):
    stage.cast("vllm", aggregated=1)
    workers = [stage.cast(engine, aggregated=1, **LORA)[0] for engine in ("vllm", "sglang")]
    for broken in workers:
        broken.inject(cut_after=4, times=1)
        for _ in range(2):
            text = stream(proxy, "Hello", model="sql", temperature=0).text()
            assert text == expected_text("Hello", 12, adapter="sql")
        assert proxy.process.log.count(f"worker {broken.id} ") == 1  # It did break.


def test_an_alias_goes_unchanged_to_the_workers_that_have_it(stage, proxy):
    stage.cast("vllm", aggregated=1)
    named = {"flags": ("--served-model-alias", "prod"), "record": {"aliases": ["prod"]}}
    [worker] = stage.cast("vllm", aggregated=1, **named)
    assert {Route.of(ask(proxy, "Hi", model="prod")).aggregated for _ in range(3)} == {worker.id}
    assert worker.last_request()["body"]["model"] == "prod"


def test_a_long_prompt_goes_where_it_fits_or_gets_the_engines_refusal(stage, proxy):
    short = sized(stage, "vllm", 256)
    sized(stage, "vllm", 2048)
    assert cards(proxy) == [("simulated", None, 2048)]
    for _ in range(4):
        assert text_of(ask(proxy, LONG)) == expected_text(LONG, 12)
        assert ask(proxy, "Hello", max_tokens=300).is_success
    assert [worker.since("received") for worker in short] == [0, 0]
    refused = ask(proxy, LONG * 3)
    assert (refused.status_code, "2048" in refused.text) == (400, True)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_refusal_for_length_is_retried_on_a_longer_worker(stage, proxy, scripted, streamed):
    """Our count says that the prompt fits, as an estimate may."""
    short = scripted(lambda _: TOO_LONG, max_model_len=256, engine="openai")
    sized(stage, "vllm", 2048, aggregated=1)
    for _ in range(3):
        text = stream(proxy, "Hello").text() if streamed else text_of(ask(proxy, "Hello"))
        assert text == expected_text("Hello", 12)
    assert short.received
    assert proxy.state()["routing"]["workers"][short.id]["breaker"] == "closed"


def test_another_refusal_is_not_retried(proxy, scripted):
    scripted(lambda _: [Status(400), '{"error": "top_k is negative"}'], max_model_len=256)
    scripted(lambda _: [answer("fine")], max_model_len=2048)
    assert {ask(proxy, "Hello").status_code for _ in range(2)} == {200, 400}


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_workers_that_only_work_in_certain_pairs_fail_no_request(stage, proxy, engine):
    """Round robin pairs the first with the first and the second with the second, which fail."""
    workers = {worker.id: worker for worker in stage.cast(engine, context=2, generation=2)}
    for route in [Route.of(ask(proxy, HELLO)) for _ in range(2)]:
        workers[route.generation].inject(transfer_fails_from=workers[route.context].port)
    assert {ask(proxy, HELLO).status_code for _ in range(6)} == {200}


def test_a_broken_stream_waits_for_a_worker_as_long_as_its_own(cluster):
    def refuse(_):
        if len(short.received) == 2:
            cluster.register(long)
        return TOO_LONG

    proxy = cluster.add_proxy("--silence-timeout", 0.5)
    long = cluster.add_worker("aggregated", engine="vllm", record={"max_model_len": 2048})
    long.inject(stall_after=4, times=1)
    with Scripted(refuse) as short:
        short.join(cluster, max_model_len=256, engine="openai")
        sock = open_request(proxy, LONG, stream=True)
        await_first_token(sock)
        cluster.etcd.delete(long.key)
        assert finish_stream(sock).text() == expected_text(LONG, 12)


def test_lightllms_routes_keep_the_adapter(stage, proxy):
    [worker] = stage.cast("vllm", aggregated=1, **LORA)
    body = {"inputs": "Hello", "parameters": {"max_new_tokens": 4}, "lora_path": "sql"}
    assert proxy.post("/generate", body).is_success
    assert worker.last_request()["body"]["model"] == "sql"


def test_lightllms_routes_keep_a_limit_that_the_longer_worker_has_room_for(stage, proxy):
    for length in (256, 2048):
        sized(stage, "vllm", length, aggregated=1)
    body = {"inputs": "Hello", "parameters": {"max_new_tokens": 300, "ignore_eos": True}}
    for _ in range(2):
        assert proxy.post("/generate", body).json()["count_output_tokens"] == 300


def test_a_listed_worker_that_does_not_tell_its_model_serves_no_other(stage, proxy, scripted):
    nameless = scripted(lambda _: [answer("Its own")], model="", engine="trtllm", source="static")
    assert text_of(ask(proxy, "Hello", model="any")) == "Its own"
    nameless.received.clear()
    stage.cast("vllm", aggregated=1)
    assert all(ask(proxy, "Hello").is_success for _ in range(4))
    assert not nameless.received
