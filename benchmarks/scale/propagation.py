"""How soon every replica acts on a worker that joins, leaves or dies."""

import asyncio
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain

import uvloop

from benchmarks.overhead.client import Client
from benchmarks.overhead.requests import Request, Writer
from benchmarks.scale.figures import Figure
from benchmarks.scale.fleet import BLOCK_TOKENS, Fleet
from benchmarks.scale.stage import Stage, wait_for_caches
from controlplane.feeds.cache import pack_keys
from controlplane.feeds.load import ClusterLoad, LoadReport
from controlplane.tasks import alongside
from controlplane.tokens.blocks import block_keys, pack_tokens
from controlplane.workers import Replica, Role
from devengine.simulated import prompt_ids
from tests.harness import Proxy

JOINS = 200  # So that the 99th percentile is not merely the slowest.
REST = 0.02  # Between one change and the next.
ASK_PERIOD = 0.005
ASKS = 40  # For each replica: as many as fit in the newcomer's cache, and twice the target's time.
PROMPT_CHARACTERS = 1200
PATIENCE = 30.0


class Departures:
    """Which replicas have dropped which workers, by their own load feeds."""

    def __init__(self, proxies: Sequence[Proxy]) -> None:
        self._replicas = [
            Replica(id=proxy.url, url=proxy.url, admin_url=proxy.admin.url) for proxy in proxies
        ]
        self._dropped: set[tuple[str, str]] = set()
        self._load = ClusterLoad(None, self._note)

    async def __aenter__(self) -> "Departures":
        self._load.follow(self._replicas)
        await self._until(lambda: len(self._load.reports) == len(self._replicas))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._load.__aexit__(None, None, None)

    async def seconds_to_drop(self, worker_id: str, since: float) -> float:
        everywhere = {(replica.id, worker_id) for replica in self._replicas}
        await self._until(lambda: everywhere <= self._dropped)
        return time.perf_counter() - since

    def _note(self, replica_id: str, report: LoadReport | None) -> None:
        self._dropped.update((replica_id, gone) for gone in (report.gone if report else ()))

    async def _until(self, condition: Callable[[], bool]) -> None:
        async with asyncio.timeout(PATIENCE):
            while not condition():
                self._load.changed.clear()
                await self._load.changed.wait()


class Newcomer:
    """A context worker that alone holds some prompts, so that it gets them once it is known.

    A prompt that is asked too early is cached elsewhere from then on, so each is asked only once.
    """

    def __init__(self, writer: Writer, replicas: int) -> None:
        self._requests = [
            [writer.completion(PROMPT_CHARACTERS) for _ in range(ASKS)] for _ in range(replicas)
        ]
        self._arrivals: dict[str, float] = {}

    @property
    def cached(self) -> bytes:
        tokens = (pack_tokens(prompt_ids(_prompt(each))) for each in chain(*self._requests))
        return b"".join(pack_keys(block_keys(packed, BLOCK_TOKENS)) for packed in tokens)

    def note_prefill(self, prompt: str) -> None:
        self._arrivals[prompt] = time.perf_counter()

    async def seconds_to_reach(self, clients: Sequence[Client], since: float) -> float:
        return max(await asyncio.gather(*map(self._reach, clients, self._requests))) - since

    async def _reach(self, client: Client, requests: list[Request]) -> float:
        for request in requests:
            await asyncio.sleep(ASK_PERIOD)
            await client.closed_loop([request], 1)
            if arrived := self._arrivals.get(_prompt(request)):
                return arrived
        return time.perf_counter() + PATIENCE  # Never, as far as any target is concerned.


def _prompt(request: Request) -> str:
    return json.loads(request.wire.partition(b"\r\n\r\n")[2])["prompt"]


def joins_and_leaves(stage: Stage) -> Iterator[Figure]:
    joins, leaves = zip(*uvloop.run(_come_and_go(stage)), strict=True)
    for title, seconds in (
        ("A join, until every replica has sent the worker a request", joins),
        ("A leave, until every replica has dropped the worker", leaves),
    ):
        percentiles = statistics.quantiles(seconds, n=100, method="inclusive")
        yield Figure(f"{title}, p50", 1e3 * percentiles[49], "ms")
        yield Figure(f"{title}, p99", 1e3 * percentiles[98], "ms", at_most=100)


async def _come_and_go(stage: Stage) -> list[tuple[float, float]]:
    fleet, writer = Fleet(stage.etcd.url), Writer("joins")
    async with alongside(fleet.serve_feeds()), Departures(stage.proxies) as departures:
        with ExitStack() as stack:
            clients = [stack.enter_context(Client(proxy.url)) for proxy in stage.proxies]
            return [await _visit(fleet, writer, clients, departures) for _ in range(JOINS)]


async def _visit(
    fleet: Fleet, writer: Writer, clients: list[Client], departures: Departures
) -> tuple[float, float]:
    newcomer = Newcomer(writer, len(clients))
    async with fleet.member(Role.PREFILL, newcomer.cached, newcomer.note_prefill) as registration:
        began = time.perf_counter()
        async with alongside(registration.run()):
            join = await newcomer.seconds_to_reach(clients, began)
            await asyncio.sleep(REST)
            began = time.perf_counter()
            await registration.deregister()
            return join, await departures.seconds_to_drop(registration.worker.id, began)


def deaths(stage: Stage, workers: int) -> Iterator[Figure]:
    """Engine and agent fail together, so only the monitor can tell."""
    victims = {}
    for fate in ("killed", "frozen"):
        known = stage.proxies[0].worker_ids()
        process = stage.add_fleet(1)
        wait_for_caches(stage.proxies[0], workers + len(victims) + 1)
        (worker_id,) = stage.proxies[0].worker_ids() - known
        victims[fate] = process, worker_id

    async def strike() -> list[float]:
        async with Departures(stage.proxies) as departures:
            began = time.perf_counter()
            victims["killed"][0].kill()
            victims["frozen"][0].freeze()
            drops = (departures.seconds_to_drop(each, began) for _, each in victims.values())
            return await asyncio.gather(*drops)

    for fate, seconds in zip(victims, uvloop.run(strike()), strict=True):
        yield Figure(f"A {fate} worker, until every replica has dropped it", seconds, "s", 15)
