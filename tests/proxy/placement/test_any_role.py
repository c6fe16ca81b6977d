"""Workers of any role behind a real proxy, on the contracts of both engines that allow them."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from devengine.simulated import expected_text
from tests.harness import Route, wait_until
from tests.harness.scrapes import Scrape
from tests.proxy.streams import (
    HELLO,
    Stream,
    ask,
    await_first_token,
    finish_stream,
    open_request,
    text_of,
)

pytestmark = pytest.mark.parametrize("engine", ["vllm", "trtllm"])

TARGETS = ("--ttft-target", 20, "--itl-target", 1)


@pytest.fixture(scope="module")
def with_targets(shared_stage):
    proxy = shared_stage.cluster.add_proxy(*TARGETS, "--shutdown-delay", 0)
    yield proxy
    proxy.process.terminate()


@pytest.fixture(scope="module")
def without_targets(shared_stage):
    proxy = shared_stage.cluster.add_proxy("--shutdown-delay", 0)
    yield proxy
    proxy.process.terminate()


@pytest.fixture(params=["with_targets", "without_targets"])
def proxy(request, stage):
    return request.getfixturevalue(request.param)


def answered(proxy, prompt, max_tokens=12, stream=False) -> Route:
    """Where a right answer came from."""
    response = ask(proxy, prompt, max_tokens=max_tokens, stream=stream)
    text = Stream.of(response).text() if stream else text_of(response)
    assert text == expected_text(prompt, max_tokens)
    route = Route.of(response)
    assert route.aggregated or route.context != route.generation  # vLLM cannot pull from itself.
    return route


def routes_of_a_burst(proxy) -> list[Route]:
    prompts = [HELLO, *(f"{number} " + "sail " * 40 * number for number in range(11))]
    with ThreadPoolExecutor(6) as pool:
        return list(pool.map(lambda i: answered(proxy, prompts[i], stream=i % 2 == 0), range(12)))


def test_with_targets_they_take_all_three_kinds_of_leg(stage, with_targets, engine):
    costs = ("--decode-seconds-per-token", 0.01, "--prefill-tokens-per-second", 4000)
    workers = stage.cast(engine, flags=costs, any=2)
    proxy, numbers = with_targets, itertools.count()

    def fresh_prompt():
        return f"{next(numbers)} " + "sail " * 200

    def some_are_handed_off(stream):
        with ThreadPoolExecutor(8) as pool:
            asked = [pool.submit(answered, proxy, fresh_prompt(), stream=stream) for _ in range(8)]
        return [future for future in asked if future.result().context]

    # While one worker decodes, the other is the better place for prefills.
    with open_request(proxy, fresh_prompt(), stream=True, max_tokens=5000) as decoding:
        await_first_token(decoding)
        wait_until(lambda: some_are_handed_off(stream=True))
        wait_until(lambda: some_are_handed_off(stream=False))
        assert Scrape(proxy.admin).total("muster_proxy_worker_decoding_requests") >= 1
    known = fresh_prompt()  # Once prompts are mostly cached, a hand-off is not worth it.
    wait_until(lambda: answered(proxy, known, max_tokens=2).aggregated)

    legs = Scrape(proxy.admin).series("muster_proxy_worker_legs_total", role="any")
    assert {sample.labels["leg"] for sample in legs if sample.value} == {
        "prefill",
        "decode",
        "whole",
    }
    assert all(worker.since("received") for worker in workers)


@pytest.mark.parametrize("lost", ["context", "generation"])
def test_they_mix_with_fixed_roles_and_fill_in_for_one_that_is_lost(stage, proxy, engine, lost):
    prefill, decode, *flexible = stage.cast(engine, context=1, generation=1, any=2)
    routes = routes_of_a_burst(proxy)

    gone = prefill if lost == "context" else decode
    stage.cluster.etcd.put(f"muster/left/{gone.key}", {"schema": 1})
    stage.cluster.etcd.delete(gone.key)
    proxy.wait_without(gone)
    assert proxy.get("/health").is_success
    later = routes_of_a_burst(proxy)

    ids = {worker.id for worker in flexible}
    assert all({route.aggregated, getattr(route, lost)} & ids for route in later)
    for route in routes + later:
        assert prefill.id not in (route.generation, route.aggregated)
        assert decode.id not in (route.context, route.aggregated)


def test_one_whose_decode_side_fails_serves_whole_requests(stage, proxy, engine):
    prefill, flexible = stage.cast(engine, context=1, any=1)
    flexible.inject(transfer_fails_from=prefill.port)
    for _ in range(50):  # With targets, many requests may be served whole before one is not.
        assert {route.aggregated for route in routes_of_a_burst(proxy)} == {flexible.id}
        if prefill.since("received"):
            return
    pytest.fail("No hand-off was tried")


def test_a_stream_goes_on_when_its_worker_is_killed(stage, with_targets, engine):
    proxy = with_targets
    doomed = stage.cluster.add_worker("any", engine=engine)
    try:
        doomed.inject(stall_after=3)
        opened = open_request(proxy, "Hello", stream=True)
        await_first_token(opened)
        stage.cast(engine, any=2)
    finally:
        doomed.process.kill()
        stage.cluster.etcd.delete(doomed.key)
    streamed = finish_stream(opened)
    assert (streamed.text(), streamed.done) == (expected_text("Hello", 12), True)
    proxy.wait_without(doomed)
