"""What a replica pays for the requests that its peers route, which is what limits a cluster.

One real proxy follows the feeds of a `Traffic`, at rest and at several rates. Its CPU is a fixed
part, for the reports and deltas that come at their highest rates, and a part for each request. A
line through the lowest and the highest rate gives the two. `python -m benchmarks.scale.onlooker`
runs this alone, and can run an earlier commit at the same time, on feeds of its own.
"""

import asyncio
import gc
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import click
import uvloop
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from benchmarks import release
from benchmarks.scale import report
from benchmarks.scale.figures import Figure
from benchmarks.scale.fleet import BLOCK_TOKENS
from benchmarks.scale.meters import cpu_seconds, resident_bytes
from benchmarks.scale.traffic import INSTANT, STREAMED, Shape, Size, Traffic
from controlplane.feeds.cache import CACHE_FEED_PATH
from controlplane.feeds.load import LOAD_FEED_PATH
from controlplane.kv_events.delta_timer import MAX_PERIOD
from controlplane.net.serving import bind, http_url, raise_descriptor_limit, serve
from controlplane.store.keys import REPLICAS
from controlplane.tasks import alongside
from devengine import SIMULATED_TOKENIZER
from tests.harness import Cluster, Proxy, eventually, free_port
from tests.harness.process import clean_up_on_sigterm

SHAPES = {shape.name: shape for shape in (INSTANT, STREAMED)}
RATES = (2000, 10_000)  # From the first on, every feed of the default size is as busy as it gets.
WINDOW = 3 * MAX_PERIOD
MOST_MICROSECONDS = 54  # A fifth of what a request cost when each of its keys was indexed twice.
LEAST_LIMIT = 10_000
SHARE_FOR_PEERS = 2 / 3  # Of its core. The rest is for a replica's own requests.


@dataclass(frozen=True)
class _Sample:
    rate: float  # Requests a second, as they were made, which on a busy machine is fewer.
    cores: float


@dataclass
class _Onlooker:
    traffic: Traffic
    proxy: Proxy
    size: Size

    async def sample(self) -> _Sample:
        pid, began = self.proxy.process.pid, time.monotonic()
        cpu, requests = cpu_seconds(pid), self.traffic.requests
        await asyncio.sleep(WINDOW)
        seconds = time.monotonic() - began
        made, used = self.traffic.requests - requests, cpu_seconds(pid) - cpu
        return _Sample(made / seconds, used / seconds)

    async def faults(self) -> int:
        """A replica that had lost a feed, or fallen behind, would seem cheap."""
        routing = (await asyncio.to_thread(self.proxy.state))["routing"]
        faults = self.size.replicas - 1 - len(routing["peers"])
        for worker in routing["workers"].values():
            (rank,) = worker["ranks"]
            is_behind = rank["active_requests"] or rank["cached_blocks"] != self.size.blocks
            faults += bool(worker["feed_resets"] or is_behind)
        return faults

    async def figures(self, shapes: Sequence[Shape], rates: Sequence[int]) -> list[Figure]:
        rest = await self.sample()
        figures = [Figure("A replica at rest", 100 * rest.cores, "% of a core", 10)]
        for shape in shapes:
            samples = []
            self.traffic.shape = shape
            for rate in sorted(rates):
                self.traffic.rate = rate
                await asyncio.sleep(shape.prefill_seconds + shape.answer_seconds + MAX_PERIOD)
                samples.append(await self.sample())
            self.traffic.rate = 0
            await eventually(lambda: self.traffic.is_idle)
            await asyncio.sleep(MAX_PERIOD)
            figures += _figures(shape, sorted(rates), samples, rest)
            title = f"Peers' {shape.name} requests: feeds lost or behind, which voids the above"
            figures.append(Figure(title, await self.faults(), at_most=0))
        memory = resident_bytes(self.proxy.process.pid) / 1e6
        return [*figures, Figure("That replica's memory afterwards", memory, "MB")]


def _figures(
    shape: Shape, rates: Sequence[int], samples: Sequence[_Sample], rest: _Sample
) -> Iterator[Figure]:
    peers = f"Peers' {shape.name} requests"
    for rate, sample in zip(rates, samples, strict=True):
        title, each = f"{peers} at {rate:,} a second", (sample.cores - rest.cores) / sample.rate
        yield Figure(f"{title}: made", sample.rate, "a second", at_least=0.95 * rate)
        yield Figure(f"{title}: a replica's CPU", 100 * sample.cores, "% of a core")
        yield Figure(f"{title}: the same above rest, for each", 1e6 * each, "µs")
    low, high = samples[0], samples[-1]
    each = (high.cores - low.cores) / (high.rate - low.rate)
    fixed = low.cores - each * low.rate
    limit = (SHARE_FOR_PEERS - fixed) / each
    yield Figure(f"{peers}: fixed part", 100 * fixed, "% of a core")
    yield Figure(f"{peers}: part for each", 1e6 * each, "µs", MOST_MICROSECONDS)
    yield Figure(f"{peers}: the cluster's limit", limit, "a second", at_least=LEAST_LIMIT)


@asynccontextmanager
async def _onlooker(size: Size, source: Path | None) -> AsyncIterator[_Onlooker]:
    paced = source is None or (source / "controlplane/kv_events/delta_timer.py").exists()
    traffic = Traffic(size, paced=paced)
    # A replica's URL has no path, so each needs a port. The first also serves the cache feeds.
    sockets = [bind("127.0.0.1", 0) for _ in traffic.peers]
    urls = [http_url(*socket.getsockname()) for socket in sockets]
    feeds = {_feed_url(urls[0], each.name): each.feed for each in traffic.workers}
    feeds |= {url + LOAD_FEED_PATH: p.feed for url, p in zip(urls, traffic.peers, strict=True)}

    async def feed(request: Request) -> Response:
        return feeds[str(request.url)].response()

    app = Starlette(routes=[Route("/{path:path}", feed)])
    with tempfile.TemporaryDirectory() as logs, Cluster(Path(logs)) as cluster:
        cluster.source = source
        _register(cluster, traffic, size, urls)
        async with alongside(*(serve(app, each, secret=None) for each in sockets), traffic.run()):
            proxy = await asyncio.to_thread(cluster.add_proxy, cold=True)
            await eventually(lambda: all(each.has_readers for each in feeds.values()))
            await asyncio.to_thread(proxy.state)
            yield _Onlooker(traffic, proxy, size)


def _feed_url(url: str, worker: str) -> str:
    return f"{url}{CACHE_FEED_PATH}/{worker}"


def _register(cluster: Cluster, traffic: Traffic, size: Size, urls: Sequence[str]) -> None:
    for role, workers in (("CONTEXT", traffic.prefill), ("GENERATION", traffic.decode)):
        for worker in workers:
            record = {
                "url": http_url("127.0.0.1", free_port()),  # No request is sent there.
                "server_role": role,
                "model": "simulated",
                "tokenizer": str(SIMULATED_TOKENIZER),
                "cache_tokens": size.blocks * BLOCK_TOKENS,
                "feed_url": _feed_url(urls[0], worker.name),
            }
            cluster.etcd.put(f"trtllm/{worker.name}", {"schema": 1} | record)
    for number, url in enumerate(urls):
        cluster.etcd.put(f"{REPLICAS}peer-{number}", {"schema": 1, "url": url, "admin_url": url})


async def _measure(
    size: Size, shapes: Sequence[Shape], rates: Sequence[int], sources: Sequence[Path | None]
) -> list[list[Figure]]:
    async with AsyncExitStack() as stack:
        onlookers = [await stack.enter_async_context(_onlooker(size, each)) for each in sources]
        await asyncio.sleep(MAX_PERIOD)  # For the last snapshots.
        return await asyncio.gather(*(each.figures(shapes, rates) for each in onlookers))


def peers_traffic() -> Iterator[Figure]:
    yield from uvloop.run(_measure(Size(), list(SHAPES.values()), RATES, [None]))[0]


@click.command(context_settings={"show_default": True})
@click.option("--workers", type=click.IntRange(2, 5000), default=Size.workers)
@click.option("--replicas", type=click.IntRange(2, 500), default=Size.replicas)
@click.option("--blocks", type=click.IntRange(1000), default=Size.blocks, help="In each cache.")
@click.option("--shape", "shapes", multiple=True, type=click.Choice(SHAPES), default=list(SHAPES))
@click.option("--rate", "rates", multiple=True, type=click.IntRange(1), default=RATES)
@click.option("--beside", metavar="COMMIT", help="Choose rates that this commit can follow.")
def main(
    workers: int,
    replicas: int,
    blocks: int,
    shapes: tuple[str, ...],
    rates: tuple[int, ...],
    beside: str | None,
) -> None:
    """Measure a replica's CPU for its peers' requests. --shape and --rate may be repeated."""
    if len(set(rates)) < 2:
        raise click.UsageError("It takes two different rates to tell the fixed part from the rest.")
    clean_up_on_sigterm()
    raise_descriptor_limit()
    gc.disable()
    sources = {"Working tree": None} | ({beside: release.unpacked(beside)} if beside else {})
    size, chosen = Size(workers, replicas, blocks), [SHAPES[name] for name in shapes]
    figures = uvloop.run(_measure(size, chosen, rates, list(sources.values())))
    click.echo(report.table(dict(zip(sources, figures, strict=True))))


if __name__ == "__main__":
    main()
