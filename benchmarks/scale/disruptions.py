"""What clients and workers see when many workers join at once, and when a client leaves."""

import asyncio
import socket
import time
from collections.abc import Iterator

import uvloop

from benchmarks.overhead.client import Client, Exchange, WrongAnswer
from benchmarks.overhead.requests import Writer
from benchmarks.scale.figures import Figure
from benchmarks.scale.stage import Stage, wait_for_caches
from tests.harness import Proxy, wait_until

NEWCOMERS = 200
RATE = 100  # Streams a second, through each replica.
STREAM_TOKENS = 8


def rush(stage: Stage, workers: int) -> Iterator[Figure]:
    def join() -> None:
        stage.add_fleet(NEWCOMERS)
        for proxy in stage.proxies:
            wait_for_caches(proxy, workers + NEWCOMERS)

    async def load(proxy: Proxy, joining: asyncio.Future[None]) -> list[Exchange]:
        writer, client, over = Writer(f"rush {proxy.url}"), Client(proxy.url), False
        while not over:
            over = joining.done()  # One more second, in which the newcomers serve.
            write = writer.completion
            requests = [write(2000, stream=True, max_tokens=STREAM_TOKENS) for _ in range(RATE)]
            await client.open_loop(requests, RATE)
        return client.exchanges

    async def run() -> list[list[Exchange]]:
        joining = asyncio.create_task(asyncio.to_thread(join))
        loads = await asyncio.gather(*(load(proxy, joining) for proxy in stage.proxies))
        await joining
        return loads

    exchanges = [exchange for load in uvloop.run(run()) for exchange in load]
    title = f"While {NEWCOMERS} workers join at once"
    yield Figure(f"{title}, requests", len(exchanges))
    yield Figure(f"{title}, failed requests", sum(map(_failed, exchanges)), at_most=0)


def _failed(exchange: Exchange) -> bool:
    try:
        exchange.check()
    except WrongAnswer:
        return True
    return False


def abandonment(stage: Stage) -> Iterator[Figure]:
    """On devengines, which keep to the engines' contracts and can be made to hang."""
    for engine, shape in (("sglang", "dual dispatch"), ("trtllm", "context first")):
        seconds = _seconds_to_close(stage, engine)
        yield Figure(
            f"A client leaves, until its legs are closed, {shape}", 1e3 * seconds, "ms", 1e3
        )


def _seconds_to_close(stage: Stage, engine: str) -> float:
    """The slowest case: decode has its leg, and has yet to send a token."""
    prefill, decode = stage.add_pair(engine, model=engine)
    decode.inject(header_delay=60)
    request = Writer(engine).completion(200, model=engine, stream=True)

    def open_legs() -> int:
        return prefill.stats()["open"] + decode.stats()["open"]

    with socket.create_connection(("127.0.0.1", stage.proxies[0].port)) as client:
        client.sendall(request.wire)
        wait_until(lambda: open_legs() == (2 if engine == "sglang" else 1))
        wait_until(lambda: decode.stats()["open"])
    began = time.perf_counter()
    wait_until(lambda: not open_legs())
    return time.perf_counter() - began
