import itertools

import pytest

from tests.controlplane.feeds.readers import following_cache, keys_of
from tests.harness import eventually, free_port
from tests.worker_agent.observing import evict, metric, registered


def prefill(worker, first_token, blocks=4):
    """Compute a prompt, and return the keys of its whole blocks."""
    prompt = list(range(first_token, first_token + 32 * blocks + 5))
    body = {"model": "simulated", "prompt": prompt, "max_tokens": 1}
    worker.post("/v1/completions", body).raise_for_status()
    return keys_of(prompt, 32)


@pytest.mark.parametrize("engine", ["trtllm", "sglang", "vllm"])
async def test_the_feed_follows_the_cache_through_eviction_loss_and_restart(module_cluster, engine):
    flags = ["--cache-blocks", 10]
    if engine == "vllm":
        flags += ["--kv-events-endpoint", f"tcp://127.0.0.1:{free_port()}"]  # It dials out.
    worker = module_cluster.add_worker("aggregated", engine=engine, flags=flags, register=False)
    early = prefill(worker, 1000)
    module_cluster.add_agents(worker)
    async with following_cache(worker.agent.url + "/feeds/cache") as copy:
        await eventually(lambda: (copy.block_tokens, copy.ranks[0]) == (32, early))
        assert metric(worker.agent, "feed_readers") == 1
        assert metric(worker.agent, "cached_blocks") == 4

        for start in (2000, 3000, 4000):
            latest = prefill(worker, start)
        await eventually(lambda: latest <= copy.ranks[0] and not early & copy.ranks[0])

        worker.inject(restart_kv_events=True)
        first = prefill(worker, 5000, blocks=2)
        await eventually(lambda: copy.ranks[0] == first)
        assert metric(worker.agent, "kv_event_restarts_total") == 1

        worker.inject(drop_kv_events=1)
        lost, after = prefill(worker, 6000, blocks=2), prefill(worker, 7000, blocks=2)
        can_replay = engine != "trtllm"
        await eventually(lambda: copy.ranks[0] == (first | lost | after if can_replay else after))
        assert metric(worker.agent, "kv_event_gaps_total") == (0 if can_replay else 1)

        worker.process.kill()
        await eventually(lambda: (copy.block_tokens, copy.ranks[0]) == (0, set()))


@pytest.mark.parametrize("prompts_since", [1, 2])
async def test_a_restart_that_the_live_stream_missed_shows_in_replay(module_cluster, prompts_since):
    worker = module_cluster.add_worker("aggregated", engine="vllm", register=False)
    before = prefill(worker, 1000) | prefill(worker, 2000)
    module_cluster.add_agents(worker)
    async with following_cache(worker.agent.url + "/feeds/cache") as copy:
        await eventually(lambda: copy.ranks[0] == before)
        worker.inject(restart_kv_events=True, drop_kv_events=prompts_since)
        after = set().union(*(prefill(worker, 3000 + 1000 * n) for n in range(prompts_since)))
        await eventually(lambda: copy.ranks[0] == after)


async def test_each_rank_is_read_from_its_own_port(module_cluster):
    flags = ["--dp-size", 2, "--block-size", 1]
    worker = module_cluster.add_worker("aggregated", engine="sglang", flags=flags, agent=True)
    prompts = [list(range(1000, 1040)), list(range(2000, 2040))]
    async with following_cache(worker.agent.url + "/feeds/cache") as copy:
        for rank, prompt in enumerate(prompts):
            body = {"prompt": prompt, "max_tokens": 1, "routed_dp_rank": rank}
            worker.post("/v1/completions", body).raise_for_status()
        await eventually(lambda: [copy.ranks[0], copy.ranks[1]] == list(map(keys_of, prompts)))


async def test_flags_name_the_events_of_an_engine_that_does_not(module_cluster):
    port = free_port()
    flags = ["--kv-events-endpoint", f"tcp://*:{free_port()}", "--kv-replay-port", port]
    told = ["--engine", "openai", *flags[:2], "--kv-replay-endpoint", f"tcp://*:{port}"]
    worker = module_cluster.add_worker("aggregated", engine="vllm", flags=flags, agent=told)
    keys = prefill(worker, 1000)
    async with following_cache(worker.agent.url + "/feeds/cache") as copy:
        await eventually(lambda: copy.ranks[0] == keys)


async def test_an_old_sglang_leaves_its_feed_empty(module_cluster):
    flags = ["--release", "0.5.4"]
    worker = module_cluster.add_worker("aggregated", engine="sglang", flags=flags, agent=True)
    prefill(worker, 1000)
    worker.agent.process.wait_for_log("do not link blocks")
    async with following_cache(worker.agent.url + "/feeds/cache") as copy:
        await eventually(lambda: copy.block_tokens == 0)
    assert worker.agent.get("/health").is_success


async def test_an_older_trtllm_is_read_as_proxies_finish_requests_on_it(cluster):
    worker = cluster.add_worker("aggregated", flags=["--release", "mid"], agent=True)
    proxy, starts = cluster.add_proxy(), itertools.count(1000, 200)
    async with following_cache(worker.agent.url + "/feeds/cache") as copy:
        # The agent misses requests that end before it follows the new proxy.
        await eventually(lambda: prefill(proxy, next(starts)) and copy.ranks[0])
        latest = prefill(proxy, next(starts))
        await eventually(lambda: latest <= copy.ranks[0])


@pytest.mark.parametrize("engine", ["trtllm", "vllm"])
async def test_an_evicted_worker_returns_with_its_cache(module_cluster, engine):
    flags = ["--kv-event-buffer", 2] if engine == "vllm" else []  # Too few for replay to help.
    worker = module_cluster.add_worker("aggregated", engine=engine, flags=flags, agent=True)
    etcd, keys = module_cluster.etcd, set()
    for start in (1000, 2000, 3000):
        keys |= prefill(worker, start)
        await eventually(lambda keys=keys: metric(worker.agent, "cached_blocks") == len(keys))
    evict(etcd, worker.id, "a partition")
    registered(etcd, worker.url, other_than=worker.id)
    async with following_cache(worker.agent.url + "/feeds/cache") as copy:
        await eventually(lambda: copy.ranks[0] == keys)
        keys |= prefill(worker, 4000)
        await eventually(lambda: copy.ranks[0] == keys)

        evict(etcd, registered(etcd, worker.url)["id"], "it is about to die")
        worker.process.kill()
        await eventually(lambda: not copy.ranks[0])
