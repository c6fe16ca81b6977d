"""What it costs to know a cluster: at rest, from a cold start, and under others' traffic."""

import time
from collections.abc import Iterator

import uvloop

from benchmarks.overhead.client import Client
from benchmarks.overhead.requests import Writer
from benchmarks.scale.figures import Figure
from benchmarks.scale.meters import cpu_seconds, resident_bytes
from benchmarks.scale.stage import Stage, wait_for_caches
from tests.harness import Service

SETTLE = 4.0  # For the monitor's first connections.
WINDOW = 9.0  # Three rounds of probes.
RATES = (50, 500)  # Requests a second. At the first each has its own load reports; then they share.
TRAFFIC_SECONDS = 3
PROMPT_CHARACTERS = 2048  # About a token each, by the simulated tokenizer.


def late_start(stage: Stage, workers: int) -> Iterator[Figure]:
    began = time.perf_counter()
    wait_for_caches(stage.add_proxy(), workers)
    seconds = time.perf_counter() - began
    yield Figure("A new replica, from exec until it knows every cached block", seconds, "s", 2)


def at_rest(stage: Stage, monitor: Service) -> Iterator[Figure]:
    pids = {
        "proxy": stage.proxies[0].process.pid,
        "monitor": monitor.process.pid,
        "etcd": stage.etcd.members[0].pid,
    }
    time.sleep(SETTLE)
    before = {name: cpu_seconds(pid) for name, pid in pids.items()}
    time.sleep(WINDOW)
    for name, pid in pids.items():
        share = 100 * (cpu_seconds(pid) - before[name]) / WINDOW
        yield Figure(f"Idle {name}, CPU", share, "% of a core", None if name == "etcd" else 10)
        yield Figure(f"Idle {name}, memory", resident_bytes(pid) / 1e6, "MB")


def looking_on(stage: Stage) -> Iterator[Figure]:
    """Every replica hears of every request, from the replica that routed it and from the cache.

    This is the whole CPU of a replica beside a real peer, at rates where the fixed part is most of
    it. `onlooker` tells the two parts apart.
    """
    busy, onlooker = stage.proxies[0], stage.proxies[1].process.pid

    async def cost(rate: int) -> float:
        writer = Writer(f"looking on {rate}")
        requests = [writer.completion(PROMPT_CHARACTERS) for _ in range(rate * TRAFFIC_SECONDS)]
        before = cpu_seconds(onlooker)
        with Client(busy.url) as client:
            await client.open_loop(requests, rate)
            return (cpu_seconds(onlooker) - before) / len(requests)

    for rate in RATES:
        title = f"A replica's CPU for each request that a peer routes, at {rate} a second"
        yield Figure(title, 1e6 * uvloop.run(cost(rate)), "µs")
