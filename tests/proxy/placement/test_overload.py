"""Admission and preemption through a real proxy, on workers that are slow enough to overload."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from devengine.simulated import expected_text
from tests.harness import wait_until
from tests.harness.scrapes import Scrape
from tests.proxy.placement.clients import client, routing, words
from tests.proxy.streams import Stream, ask, request_for, text_of

SLOW_PREFILL = ("--prefill-tokens-per-second", 1000)
# Room for one answer at a time, by its record.
SMALL_POOL = {"cache_tokens": 250}


@pytest.fixture
def start_proxy(stage):
    proxies = []

    def start(*flags):
        proxies.append(stage.cluster.add_proxy(*flags, "--shutdown-delay", 0))
        return proxies[-1]

    yield start
    for proxy in proxies:
        proxy.process.terminate()
        assert "Traceback" not in proxy.process.log


def burst(proxy, prompts, **fields):
    async def send_all():
        async with client() as session:
            requests = (request_for(prompt, **fields) for prompt in prompts)
            return await asyncio.gather(
                *(session.post(proxy.url + path, json=body) for path, body in requests)
            )

    return asyncio.run(send_all())


@pytest.mark.parametrize(
    "flags", [("--ttft-target", 2), ("--first-token-timeout", 2)], ids=["target", "timeout"]
)
def test_what_cannot_begin_in_time_is_refused_and_costs_no_prefill(stage, start_proxy, flags):
    prefill, _ = stage.cast("vllm", flags=SLOW_PREFILL)
    proxy = start_proxy(*flags)
    for stream in (False, True):
        assert ask(proxy, words(200), max_tokens=4).status_code == 200
        before, prompts = prefill.since("prefills"), [words(200) for _ in range(30)]
        answers = dict(
            zip(prompts, burst(proxy, prompts, max_tokens=4, stream=stream), strict=True)
        )
        refusals = [each for each in answers.values() if each.status_code == 429]
        assert len(refusals) >= 15
        for each in refusals:
            assert each.json()["error"]["code"] == "prefill_overloaded"
            assert 1 <= int(each.headers["retry-after"]) <= 2
        served = {prompt: each for prompt, each in answers.items() if each not in refusals}
        assert prefill.since("prefills") - before == len(served) >= 2
        for prompt, each in served.items():
            assert (Stream.of(each).text() if stream else text_of(each)) == expected_text(prompt, 4)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_batch_work_gives_way_and_still_gets_its_whole_answer(stage, start_proxy, engine, stream):
    _, decode = stage.cast(engine, flags=("--decode-seconds-per-token", 0.01), record=SMALL_POOL)
    proxy, essay, chat = start_proxy("--ttft-target", 3, "--itl-target", 1), words(150), words(150)
    wait_until(lambda: routing(proxy)["models"]["simulated"]["tokenizer"])
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(ask, proxy, essay, max_tokens=200, stream=stream, service_tier="flex")
        wait_until(lambda: decode.since("tokens_generated") > 3)
        assert text_of(ask(proxy, chat, max_tokens=4)) == expected_text(chat, 4)
        answer = batch.result()
    assert (Stream.of(answer).text() if stream else text_of(answer)) == expected_text(essay, 200)
    assert Scrape(proxy.admin).total("muster_proxy_preemptions_total") == 1
    assert routing(proxy)["workers"][decode.id]["breaker"] == "closed"
