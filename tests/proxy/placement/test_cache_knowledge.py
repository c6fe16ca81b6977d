"""Real etcd, agents and proxies, with two TensorRT-LLM devengines of each role."""

import asyncio

import pytest

from tests.harness import eventually
from tests.proxy.placement.clients import Conversation, client, complete, informed, status, words

BLOCK = 32
CACHE_BLOCKS = 400
LOOK_UP = {"name": "look_up", "description": "Finds a word.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": LOOK_UP}]  # In full, as the template will get them.


@pytest.fixture(scope="module")
def pools(module_cluster):
    flags = ["--cache-blocks", CACHE_BLOCKS]
    return module_cluster.add_pools(context=2, generation=2, flags=flags, agent=True)


@pytest.fixture(scope="module")
def proxies(module_cluster, pools):
    return [informed(proxy, peers=1) for proxy in [module_cluster.add_proxy() for _ in range(2)]]


@pytest.fixture
async def http():
    async with client() as http:
        yield http


def by_id(pools, worker_id):
    return next(worker for pool in pools for worker in pool if worker.id == worker_id)


async def confirmed(proxy, worker):
    """Wait until the feed has confirmed everything routed to the worker."""
    await eventually(lambda: status(proxy, worker)["routed_blocks"] == 0)


async def test_concurrent_conversations_stay_on_their_workers_through_either_replica(proxies, http):
    conversations = [Conversation(opening=600) for _ in range(4)]
    await asyncio.gather(*(each.rounds(http, proxies, 16) for each in conversations))
    for each in conversations:
        assert len({(route.context, route.generation) for route in each.routes}) == 1
    assert len({each.routes[0].context for each in conversations}) == 2


async def test_predicted_hits_are_the_engines_for_tools_parts_and_template_arguments(proxies, http):
    chat = Conversation(parts=True, tools=TOOLS, enable_thinking=True)
    await chat.rounds(http, proxies[:1], 5)
    assert [route.predicted_hit for route in chat.routes[1:]] == chat.cached[1:]
    assert chat.cached[1] >= 400
    assert len({route.context for route in chat.routes}) == 1


async def test_each_prompt_of_a_batch_and_token_ids_are_matched(pools, proxies, http):
    prompts = [[number] * (4 * BLOCK + 1) for number in (300, 301)]
    homes = [(await complete(http, proxies[0], prompt)).context for prompt in prompts]
    before = [worker.stats()["tokens_cached"] for worker in pools[0]]
    await complete(http, proxies[0], prompts[::-1])
    gained = [
        worker.stats()["tokens_cached"] - was for worker, was in zip(pools[0], before, strict=True)
    ]
    assert gained == [4 * BLOCK * homes.count(worker.id) for worker in pools[0]]


async def test_a_match_shrinks_after_a_flood(proxies, http):
    proxy, prompt = proxies[0], words(20 * BLOCK + 1)
    await complete(http, proxy, prompt)
    assert (await complete(http, proxy, prompt)).predicted_hit == 20 * BLOCK

    async def match_after_flood():
        for _ in range(16):
            await complete(http, proxy, words(CACHE_BLOCKS * BLOCK // 4))
        return (await complete(http, proxy, prompt)).predicted_hit

    # The flood's own events may lag, and asking makes the prompt recent again.
    assert any([await match_after_flood() < 20 * BLOCK for _ in range(2)])


async def test_a_replica_that_starts_late_knows_the_caches(module_cluster, pools, proxies, http):
    prompt, holder = words(8 * BLOCK + 1), pools[0][1]
    before = status(proxies[0], holder)["feed_age"]
    holder.post("/v1/completions", {"model": "simulated", "prompt": prompt}).raise_for_status()
    await eventually(lambda: status(proxies[0], holder)["feed_age"] not in (None, before))
    late = informed(module_cluster.add_proxy("--no-shared-load"))
    await eventually(lambda: status(late, holder)["cached_blocks"] >= 8)
    route = await complete(http, late, prompt)
    assert (route.context, route.predicted_hit) == (holder.id, 8 * BLOCK)
    late.process.kill()


async def test_conditional_disaggregation_takes_both_paths_with_the_same_text(
    module_cluster, pools, http
):
    proxy = informed(module_cluster.add_proxy("--max-local-prefill-length", 100))
    chat = Conversation()
    for length in (20, 20, 300, 20):
        await chat.turn(http, proxy, length)
    assert [route.context is not None for route in chat.routes] == [True, False, True, False]
    assert len({route.generation or route.aggregated for route in chat.routes}) == 1
    proxy.process.kill()


@pytest.mark.parametrize("fault", [{"drop_kv_events": 1}, {"restart_kv_events": True}])
async def test_the_index_recovers_from_broken_event_numbering(pools, proxies, http, fault):
    proxy, worker = proxies[0], pools[0][0]

    def prefill(prompt):
        body = {"model": "simulated", "prompt": prompt, "max_tokens": 1}
        worker.post("/v1/completions", body).raise_for_status()

    prefill(words(2 * BLOCK))
    await eventually(lambda: status(proxy, worker)["feed"] == "live")
    resets = status(proxy, worker)["feed_resets"]
    worker.inject(**fault)
    prefill(words(2 * BLOCK))
    prefill(words(2 * BLOCK))
    await eventually(lambda: status(proxy, worker)["feed_resets"] > resets)
    prefill(prompt := words(30 * BLOCK + 1))
    await eventually(lambda: status(proxy, worker)["cached_blocks"] >= 30)
    assert status(proxy, worker)["cached_blocks"] <= worker.stats()["cached_blocks"][0]
    route = await complete(http, proxy, prompt)
    assert (route.context, route.predicted_hit) == (worker.id, 30 * BLOCK)


async def test_matches_never_fall_and_generation_holds_at_least_what_context_does(cluster, http):
    """With a proxy for each role's view: the header gives the hit of the leg that prefills."""
    prefill, decode = cluster.add_pair(agent=True)
    through_context = informed(cluster.add_proxy("--router", "kv_cache_aware"))
    chat = Conversation()
    for _ in range(8):
        await chat.turn(http, through_context, 40)
        for worker in (prefill, decode):
            await confirmed(through_context, worker)
        held = [status(through_context, each)["cached_blocks"] for each in (prefill, decode)]
        assert 0 < held[0] <= held[1]
    matches = [route.predicted_hit for route in chat.routes]
    assert matches == sorted(set(matches)) == chat.cached

    local = informed(cluster.add_proxy("--max-local-prefill-length", 1000))
    await eventually(lambda: status(local, decode)["feed"] == "live")
    on_context = chat.routes[-1].prompt // BLOCK * BLOCK
    route = await chat.turn(http, local)
    assert route.context is None
    assert route.predicted_hit >= on_context


async def test_affinity_holds_on_history_without_events_or_a_tokenizer(cluster, http, tmp_path):
    agent = ["--tokenizer", tmp_path]
    workers = cluster.add_workers("aggregated", 2, flags=["--no-kv-events"], agent=agent)
    proxy = cluster.add_proxy()
    chats = [Conversation(opening=600) for _ in range(4)]
    await asyncio.gather(*(chat.rounds(http, [proxy], 4) for chat in chats))
    assert all(len({route.aggregated for route in chat.routes}) == 1 for chat in chats)
    assert all(chat.routes[-1].predicted_hit > 0 for chat in chats)
    assert {status(proxy, worker)["feed"] for worker in workers} <= {"silent", "none"}
    model = proxy.state()["routing"]["models"]["simulated"]
    assert "no tokenizer.json" in model["tokenizer_error"]
