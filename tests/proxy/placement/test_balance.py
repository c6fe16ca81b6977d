"""Real etcd and proxies, with four workers and a fifth that joins when a test registers it."""

import asyncio
import json
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from random import Random

import pytest

from tests.harness import eventually
from tests.proxy.placement.clients import (
    Conversation,
    all_at_once,
    assert_nothing_booked,
    client,
    complete,
    informed,
    routing,
    status,
    words,
)


@pytest.fixture(scope="module")
def engines(module_cluster):
    return module_cluster.add_workers("aggregated", 5, flags=["--no-kv-events"], register=False)


@pytest.fixture(scope="module")
def proxy(module_cluster, engines):
    return module_cluster.add_proxy()


@pytest.fixture
def workers(module_cluster, engines, proxy, request):
    """Under new ids, so that no test inherits what the proxy has learned in another."""
    for number, engine in enumerate(engines):
        engine.id = f"{request.node.name[5:25]}-{number}"
    module_cluster.register(*engines[:4])
    informed(proxy)
    yield engines[:4]
    for engine in engines:
        engine.inject()
    assert_nothing_booked(module_cluster)
    for engine in engines:
        module_cluster.etcd.delete(engine.key)
    proxy.wait_without(*engines)


@pytest.fixture
def newcomer(engines):
    return engines[4]


@pytest.fixture
async def http():
    async with client() as http:
        yield http


def shares(routes) -> Counter:
    return Counter(route.aggregated for route in routes)


def open_requests(workers) -> list[int]:
    return [worker.stats()["open"] for worker in workers]


def total(proxy, workers, count: str) -> int:
    return sum(status(proxy, worker)[count] for worker in workers)


@asynccontextmanager
async def held(http, proxies, workers, size):
    for worker in workers:
        worker.inject(hold_until_open=10**6)
    async with asyncio.TaskGroup() as group:
        group.create_task(all_at_once(http, proxies, [words(200) for _ in range(size)]))
        await eventually(lambda: sum(open_requests(workers)) == size)
        yield
        for worker in workers:
            worker.inject()


async def held_burst(http, proxies, workers, size) -> list[int]:
    """How many requests each worker gets while none of them answers."""
    async with held(http, proxies, workers, size):
        return open_requests(workers)


async def abandon(proxy, after: float):
    body = json.dumps({"prompt": words(50), "max_tokens": 500, "stream": True}).encode()
    _, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    head = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\n"
    writer.write(head + b"content-length: %d\r\n\r\n%b" % (len(body), body))
    await asyncio.sleep(after)
    writer.close()


async def abandon_many(proxy):
    random = Random(0)
    for _ in range(20):
        await asyncio.gather(*(abandon(proxy, random.uniform(0, 0.06)) for _ in range(50)))


async def test_forty_prompts_at_once_get_about_ten_each(proxy, workers, http):
    counts = await held_burst(http, [proxy], workers, 40)
    assert all(7 <= count <= 13 for count in counts), counts


async def test_aborted_requests_leave_even_shares(module_cluster, proxy, workers, newcomer, http):
    """No prefill ends here. One that did would teach a speed, and the shares would follow that."""
    for worker in workers:
        worker.inject(hold_until_open=10**6)
    await abandon_many(proxy)
    assert_nothing_booked(module_cluster)
    module_cluster.register(newcomer)
    counts = await held_burst(http, [proxy], [*workers, newcomer], 50)
    assert all(7 <= count <= 13 for count in counts), counts


async def test_streams_aborted_at_any_stage_leave_no_load(module_cluster, proxy, workers):
    for worker in workers:
        worker.inject(header_delay=0.02, stall_after=2)
    await abandon_many(proxy)
    assert_nothing_booked(module_cluster)
    assert total(proxy, workers, "active_tokens") == total(proxy, workers, "waiting_tokens") == 0


async def test_the_count_stays_twenty(module_cluster, proxy, workers, http):
    for worker in workers:
        worker.inject(stall_after=1)
    async with AsyncExitStack() as streams:
        for _ in range(20):
            body = {"prompt": words(50), "max_tokens": 5, "stream": True}
            url = f"{proxy.url}/v1/completions"
            await streams.enter_async_context(http.stream("POST", url, json=body))
        assert total(proxy, workers, "requests") == 20
        for worker in workers:
            module_cluster.etcd.delete(worker.key)
            worker.record["labels"] = {"registered": "again"}
        module_cluster.register(*workers)
        revision = module_cluster.etcd.revision()
        await eventually(lambda: proxy.state()["revision"] >= revision)
        assert total(proxy, workers, "requests") == 20


async def test_a_hot_system_prompt_spreads(module_cluster, proxy, workers, newcomer, http):
    system = words(8000)
    chats = [Conversation(opening=40, system=system) for _ in range(200)]

    async def talk(some):
        for chat in some:
            await chat.rounds(http, [proxy], 2)

    await asyncio.gather(*(talk(chats[lane:100:4]) for lane in range(4)))
    module_cluster.register(newcomer)
    await asyncio.gather(*(talk(chats[100 + lane :: 4]) for lane in range(4)))
    counts = shares(route for chat in chats for route in chat.routes)
    assert max(counts.values()) < 1.5 * 400 / 5
    assert counts[newcomer.id] >= 10


async def test_four_proxies_share_one_view(module_cluster, proxy, workers, newcomer, http):
    others = [module_cluster.add_proxy() for _ in range(3)]
    proxies = [informed(each, peers=3) for each in (proxy, *others)]
    # The others are decoding. Were they stuck in a prefill, the newcomer would deserve it all.
    for worker in (*workers, newcomer):
        worker.inject(header_delay=0.2, stall_after=1)
    old = asyncio.gather(*(complete(http, others[0], words(200)) for _ in range(4)))
    await eventually(lambda: total(proxy, workers, "active_requests") == 4)
    await eventually(lambda: total(proxy, workers, "backlog_tokens") == 0)
    module_cluster.register(newcomer)
    prompts = [words(200) for _ in range(80)]
    burst = asyncio.create_task(all_at_once(http, proxies, prompts))
    await eventually(lambda: sum(open_requests([*workers, newcomer])) == 84)
    assert 0 < newcomer.stats()["open"] < 2 * 80 / 5

    for other in others:
        other.process.kill()
    await eventually(lambda: routing(proxy)["peers"] == [])
    assert total(proxy, [*workers, newcomer], "active_requests") == 20
    for worker in (*workers, newcomer):
        worker.inject()
    for pending in (old, burst):
        await asyncio.gather(pending, return_exceptions=True)


async def test_a_full_queue_answers_429_with_retry_after(module_cluster, workers, http):
    small = module_cluster.add_proxy("--max-queue", 2)
    async with held(http, [small], workers, 6):
        refused = small.complete(stream=True)
    assert (refused.status_code, refused.headers["retry-after"].isdigit()) == (429, True)
    assert small.complete(stream=True).is_success
    small.process.kill()
