"""Workers leave a whole cluster, with real proxies and requests in flight."""

import asyncio
import signal

from devengine.simulated import expected_text
from tests.harness import Route, eventually, muster, wait_until
from tests.proxy.leaving import total
from tests.proxy.streams import await_first_token, finish_stream, open_request
from tests.worker_agent.observing import records_at, waiting_for

PROMPT = [{"role": "user", "content": "Once upon a time"}]


async def streamed_text(proxy):
    async with proxy.openai(asynchronous=True) as client:
        stream = await client.chat.completions.create(
            model="simulated", messages=PROMPT, max_tokens=8, stream=True
        )
        return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])


async def test_both_ends_of_a_pending_transfer_finish_before_their_agents_leave(cluster):
    prefill, decode = cluster.add_pair(agent=True)
    proxies = cluster.add_proxy(), cluster.add_proxy()
    decode.inject(hold_until_open=99)
    answers = asyncio.gather(*map(streamed_text, proxies))
    await eventually(lambda: prefill.stats()["pinned"] == decode.stats()["open"] == 2)

    for worker in (prefill, decode):
        worker.agent.process.signal(signal.SIGTERM)
    for worker in (prefill, decode):
        await eventually(lambda w=worker: [why[:9] for why in waiting_for(w)] == ["1 request"] * 2)
    assert proxies[0].complete().status_code == 503

    decode.inject()
    assert await answers == [expected_text(PROMPT, 8)] * 2
    for worker in (prefill, decode):
        assert worker.agent.process.wait() == 0
        assert not records_at(cluster.etcd, worker.url)
    assert decode.stats()["received"] == 2


def test_a_deadline_moves_the_long_streams_and_leaves_the_short_ones(cluster, spawn):
    """First by the command, and then by SIGTERM. The long streams would take half a minute."""
    flags = ("--decode-seconds-per-token", 0.1)
    slow = cluster.add_workers("aggregated", 2, flags=flags, agent=("--drain-within", 2))
    fast = cluster.add_worker("aggregated", agent=True)
    proxy = cluster.add_proxy("--router", "round_robin")
    set_parked = {True: "/drain?wait=30", False: "/undrain?wait=30"}

    def by_command(worker):
        return spawn(muster("drain", worker.id, "--within", 2, "--etcd", cluster.etcd.url))

    def by_signal(worker):
        worker.agent.process.signal(signal.SIGTERM)
        return worker.agent.process

    for leaving, give_notice in zip(slow, (by_command, by_signal), strict=True):
        for worker in (*slow, fast):
            worker.agent.post(set_parked[worker is not leaving])
        wait_until(lambda: proxy.state()["revision"] >= cluster.etcd.revision())
        moves, lengths = total(proxy, "moves"), [300] * 8 + [10] * 2
        clients = [open_request(proxy, PROMPT, max_tokens=n, stream=True) for n in lengths]
        for client in clients:
            await_first_token(client)
        fast.agent.post(set_parked[False])
        assert give_notice(leaving).wait() == 0
        texts = [finish_stream(client).text() for client in clients]
        assert texts == [expected_text(PROMPT, length) for length in lengths]
        assert total(proxy, "moves") - moves == 8
    assert total(proxy, "worker_faults") == 0
    assert "Waiting no longer" not in slow[1].agent.process.log


def test_a_parked_worker_gets_no_work_until_it_is_undrained(cluster, spawn):
    parked, other = cluster.add_workers("aggregated", 2, agent=True)
    proxy = cluster.add_proxy("--router", "round_robin")

    def workers_used():
        return {Route.of(proxy.complete()).aggregated for _ in range(4)}

    assert spawn(muster("drain", parked.id, "--etcd", cluster.etcd.url)).wait() == 0
    assert workers_used() == {other.id}
    assert spawn(muster("undrain", parked.id, "--etcd", cluster.etcd.url)).wait() == 0
    proxy.process.wait_until(lambda: workers_used() == {parked.id, other.id})


def test_agents_that_are_stopped_together_warn_that_they_take_a_roles_last_worker(cluster):
    agents = [worker.agent.process for worker in cluster.add_workers("generation", 2, agent=True)]
    for agent in agents:
        agent.signal(signal.SIGTERM)
    assert [agent.wait() for agent in agents] == [0, 0]
    assert any("is the last serving generation worker" in agent.log for agent in agents)
