"""A seeded, bounded soak: steady checked traffic, while every part of the cluster fails in turn."""

import asyncio
import random
import threading
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.chaos import floods
from tests.chaos.blows import SECONDS_PER_TOKEN, Blows
from tests.chaos.load import Load, Tally
from tests.harness import Cluster, Etcd, Proxy, wait_until
from tests.harness.etcd import SMALL_QUOTA
from tests.harness.firewall import Firewall

USERS = 24
AGENTS = 12
MAX_SECONDS = 1200


@dataclass(frozen=True)
class Footprint:
    megabytes: float
    descriptors: int
    tasks: int


@dataclass(frozen=True)
class Report:
    tally: Tally
    blows: Counter
    broken_turns: int  # Right turns whose worker was killed or frozen under them.
    misused_tickets: int
    tracebacks: list[str]  # The logs that have any.
    pause_at_kill: float  # The longest gap in any stream, in seconds.
    pause_at_freeze: float
    before: Footprint  # Of a proxy that runs throughout: after a warm-up, and at the end.
    after: Footprint
    peak_megabytes: float


def soak(
    logs: Path, *, seed: int, requests: int, engine: str = "trtllm", slow_blows: bool = True
) -> Report:
    """Runs until `requests` are done and every kind of blow has been struck."""
    with Cluster(logs, etcd=Etcd(logs, members=3, flags=[SMALL_QUOTA])) as cluster:
        flags = ("--decode-seconds-per-token", SECONDS_PER_TOKEN, "--cache-blocks", 512)
        flags += ("--reasoning-parser", "qwen3", "--tool-call-parser", "hermes")
        for role in ["context"] * 2 + ["generation"] * 4:
            cluster.add_worker(role, engine=engine, flags=flags, register=False)
        cluster.add_agents(*cluster.workers)
        monitors = {(monitor := cluster.add_monitor()): Firewall(monitor) for _ in range(2)}
        budget = ("--max-buffered-bytes", floods.BUDGET)
        proxies = [cluster.add_proxy(*budget, cold=number == 0) for number in range(3)]
        load = Load([proxy.port for proxy in proxies], seed)
        peace = threading.Lock()
        on_workers = Blows(cluster, monitors, load, random.Random(f"workers {seed}"), peace)
        on_control = Blows(cluster, monitors, load, random.Random(f"control {seed}"), peace)

        asyncio.run(load.run(USERS, lambda: load.tally.total >= requests // 5, AGENTS))
        before = _at_rest(cluster, proxies[0])
        warm, deadline = load.tally.total, time.monotonic() + MAX_SECONDS

        def enough():
            return load.tally.total - warm >= requests or time.monotonic() > deadline

        to_workers = Blows.TO_WORKERS + Blows.SLOW * slow_blows
        lanes = [(on_workers, to_workers), (on_control, Blows.TO_CONTROL)]
        blows = asyncio.run(_storm(load, lanes, enough))
        after = _at_rest(cluster, proxies[0])
        return Report(
            load.tally,
            blows,
            _turns_broken_by(on_workers.kills | on_workers.freezes, load.tally),
            sum(worker.stats()["misused"] for worker in cluster.workers),
            [log.name for log in logs.glob("*.log") if "Traceback" in log.read_text()],
            _longest_gap(load.tally, on_workers.kills),
            _longest_gap(load.tally, on_workers.freezes),
            before,
            after,
            proxies[0].process.memory("VmHWM") / 1e6,
        )


async def _storm(load: Load, lanes, enough) -> Counter:
    striking = asyncio.gather(*(asyncio.to_thread(by.strike, blows, enough) for by, blows in lanes))
    await load.run(USERS, striking.done, AGENTS)
    return sum(await striking, Counter())


def _at_rest(cluster: Cluster, watched: Proxy) -> Footprint:
    """Wait until every count is back at zero, and measure."""

    def nothing_is_booked():
        for proxy in cluster.proxies:
            state = proxy.state()
            assert state["buffered_bytes"] == state["routing"]["queued"] == 0
            assert state["worker_connections"] == 0
            assert len(state["routing"]["workers"]) == len(cluster.workers)
            for worker in state["routing"]["workers"].values():
                (rank,) = worker["ranks"]
                loads = ("active_requests", "active_tokens", "backlog_tokens", "waiting_tokens")
                assert [worker["requests"], *map(rank.get, loads)] == [0] * 5
        return True

    cluster.assert_idle()
    wait_until(nothing_is_booked)
    process = psutil.Process(watched.process.pid)
    return Footprint(process.memory_info().rss / 1e6, process.num_fds(), watched.state()["tasks"])


def _turns_broken_by(blows: dict[float, str], tally: Tally) -> int:
    """Those that ended just after the blow are left out, as their worker may have finished them."""
    return sum(
        any(turn.worker_id == hit and turn.start < at < turn.end - 0.3 for at, hit in blows.items())
        for turn in tally.turns
    )


def _longest_gap(tally: Tally, moments: Iterable[float]) -> float:
    """Of those that a blow began. Tokens that were already on their way may follow it."""
    begun = (gap for gap in tally.gaps if any(abs(gap[0] - moment) < 0.3 for moment in moments))
    return max((end - start for start, end in begun), default=0.0)
