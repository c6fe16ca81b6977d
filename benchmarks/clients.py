"""What health probes and feeds cost on Muster's own HTTP connection, and what they would on httpx.

A child process plays 1,000 servers on loopback. Each client keeps one connection to each of them,
and its CPU time is counted once all are connected. httpx has its cheapest settings: a bare
transport for each server, a request that is built once, no timeouts, and raw iteration.
"""

import asyncio
import itertools
import multiprocessing
import socket
import statistics
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial

import httpcore
import httpx
import uvloop

from controlplane.feeds import follow, wire
from controlplane.health.probes import Prober
from controlplane.health.rules import ProbeResult
from controlplane.net.serving import bind, http_url, raise_descriptor_limit, tls_context

SERVERS = 1000
PROBE_PERIOD = 3.0  # The monitor's default.
DELTA_PERIOD = 0.5  # For each feed, so the cluster makes 2,000 deltas a second.
WINDOW_SECONDS = 6.0
TURNS = 3
HANG_UP_SECONDS = 0.1
GIVE_UP_SECONDS = 60.0

_BODY = wire.encode_body(bytes(64))  # Eight block keys.


class Tally:
    """Counts one server's probes or deltas. It is also the feed's reader."""

    def __init__(self) -> None:
        self.count = 0

    def reset(self, snapshot: bytes) -> None:
        pass

    def apply(self, delta: bytes) -> None:
        self.count += 1

    def lost(self) -> None:
        print("A feed was lost, so this turn includes the cost of reconnecting.")


Client = Callable[[str, Tally], Coroutine[None, None, None]]


async def probe(url: str, tally: Tally) -> None:
    with Prober(url) as prober:
        while await prober.ask(GIVE_UP_SECONDS) is ProbeResult.WELL:
            tally.count += 1
            await prober.rest(PROBE_PERIOD)


async def probe_with_httpx(url: str, tally: Tally, *, watch: bool = False) -> None:
    """With `watch`, it waits by reading the idle socket, which is how it can see a hang-up."""
    request = httpx.Request("GET", f"{url}/health")
    async with httpx.AsyncHTTPTransport(verify=tls_context()) as transport:
        while (response := await transport.handle_async_request(request)).is_success:
            async for _ in response.aiter_raw():
                pass
            tally.count += 1
            if watch:
                with suppress(httpcore.ReadTimeout):
                    await response.extensions["network_stream"].read(1, PROBE_PERIOD)
            else:
                await asyncio.sleep(PROBE_PERIOD)


async def read_feed(url: str, tally: Tally) -> None:
    await follow(f"{url}/feed", bytes, tally, secret=None)


async def read_feed_with_httpx(url: str, tally: Tally) -> None:
    decoder = wire.FeedDecoder(bytes)
    async with httpx.AsyncHTTPTransport(verify=tls_context()) as transport:
        response = await transport.handle_async_request(httpx.Request("GET", f"{url}/feed"))
        async for data in response.aiter_raw():
            for body in decoder.decode(data):
                tally.apply(body)


PROBERS: dict[str, Client] = {
    "Probe, Muster": probe,
    "Probe, httpx": probe_with_httpx,
    "Probe, httpx reading the idle socket": partial(probe_with_httpx, watch=True),
}
FOLLOWERS: dict[str, Client] = {"Delta, Muster": read_feed, "Delta, httpx": read_feed_with_httpx}


async def cpu_for_each(client: Client, urls: list[str]) -> float:
    """The CPU seconds that `client` takes for one probe or delta."""
    tallies = [Tally() for _ in urls]

    async def start_in_turn(index: int) -> None:
        await asyncio.sleep(PROBE_PERIOD * index / len(urls))  # A monitor spreads its probes too.
        await client(urls[index], tallies[index])

    tasks = [asyncio.create_task(start_in_turn(index)) for index in range(len(urls))]
    try:
        async with asyncio.timeout(GIVE_UP_SECONDS):  # Connecting is not to be counted.
            while any(tally.count < 2 for tally in tallies):  # noqa: ASYNC110
                await asyncio.sleep(DELTA_PERIOD)
        before, began = sum(tally.count for tally in tallies), time.process_time()
        await asyncio.sleep(WINDOW_SECONDS)
        seconds = time.process_time() - began
        if any(task.done() for task in tasks):
            raise RuntimeError("a client stopped early")
        return seconds / (sum(tally.count for tally in tallies) - before)
    finally:
        while [task for task in tasks if task.cancel()]:  # A timeout can swallow a cancellation.
            await asyncio.wait(tasks, timeout=1)


async def sees_hang_up(client: Client, url: str) -> bool:
    """Whether `client` probes again early when the server closes the idle connection."""
    tally = Tally()
    with suppress(TimeoutError):
        await asyncio.wait_for(client(url, tally), PROBE_PERIOD / 2)
    return tally.count > 1


async def _answer(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, hang_up: bool
) -> None:
    with suppress(OSError, asyncio.IncompleteReadError):
        while b"/health" in await reader.readuntil(b"\r\n\r\n"):
            writer.write(b"HTTP/1.1 200 OK\r\nserver: uvicorn\r\ncontent-length: 0\r\n\r\n")
            if hang_up:
                asyncio.get_running_loop().call_later(HANG_UP_SECONDS, writer.close)
        writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
        deltas = (wire.Delta(sequence, _BODY) for sequence in itertools.count(1))
        frames: list[wire.Frame] = [wire.Snapshot(wire.VERSION, 0, _BODY)]
        for frame in map(wire.encode_frame, itertools.chain(frames, deltas)):
            if reader.at_eof() or writer.is_closing():
                break
            writer.write(b"%x\r\n%b\r\n" % (len(frame), frame))
            await asyncio.sleep(DELTA_PERIOD)
    writer.close()


def _serve(listeners: list[socket.socket]) -> None:
    """The last of the servers hangs up after each reply."""

    async def serve() -> None:
        for listener in listeners:
            answer = partial(_answer, hang_up=listener is listeners[-1])
            server = await asyncio.start_server(answer, sock=listener)
        await server.serve_forever()

    uvloop.run(serve())


def main() -> None:
    raise_descriptor_limit()
    listeners = [bind("127.0.0.1", 0) for _ in range(SERVERS + 1)]
    *urls, hangs_up = (http_url(*listener.getsockname()) for listener in listeners)
    servers = multiprocessing.get_context("fork").Process(target=_serve, args=(listeners,))
    servers.start()
    try:
        clients = PROBERS | FOLLOWERS
        costs: dict[str, list[float]] = {name: [] for name in clients}
        for _, name in itertools.product(range(TURNS), clients):
            costs[name].append(1e6 * uvloop.run(cpu_for_each(clients[name], urls)))
        for name, turns in costs.items():
            spread = f"{min(turns):.0f} to {max(turns):.0f}"
            print(f"{name}: {statistics.median(turns):.0f} µs of CPU ({spread})")
        for name, client in PROBERS.items():
            seen = uvloop.run(sees_hang_up(client, hangs_up))
            print(f"{name}: {'sees' if seen else 'misses'} a hang-up between probes")
    finally:
        servers.kill()


if __name__ == "__main__":
    main()
