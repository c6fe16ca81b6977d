"""Replays a workload over HTTP, on its own schedule whatever the router does."""

import asyncio
import json
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from itertools import groupby, islice
from multiprocessing import Manager
from operator import sub
from pathlib import Path
from random import Random
from threading import Barrier, BrokenBarrierError
from urllib.parse import urlsplit

import click
import psutil

from benchmarks.peers import require_loopback_only
from benchmarks.routing.contestants import Contestant, Started
from benchmarks.routing.outcomes import Outcome
from benchmarks.routing.workloads import BLOCK_TOKENS, Request, Workload
from devengine.simulated import WORDS, prompt_ids
from tests.harness import Cluster

# After the last arrival, as a share of the workload's length. A router further behind than this
# has collapsed. A request that it has failed or not answered counts as having waited until then.
GRACE = 0.25
# Between the starts of clusters that run at once, so that a burst does not reach all of them, and
# this machine's cores, in the same instant.
STAGGER = 0.37
START_TIMEOUT = 300  # For all of a row's clusters, which start at once on few cores.

Case = tuple[Workload, Contestant, int]  # The last is the number of replicas.


def replay_rows(cases: list[Case], parallel: int) -> Iterator[tuple[Case, Outcome]]:
    """A row is a workload and a number of replicas. Its contestants run at the same time, or in
    groups of `parallel` one after the other. None begins while another's processes are starting.
    """
    if any(contestant.tuning for _, contestant, _ in cases):
        require_loopback_only()
    for _, row in groupby(cases, key=lambda case: (case[0].name, case[2])):
        while group := list(islice(row, parallel)):
            with Manager() as manager, ProcessPoolExecutor(len(group)) as pool:
                ready = manager.Barrier(len(group), timeout=START_TIMEOUT)
                runs = [pool.submit(_replay, *case, ready) for case in group]
                # Those that were only waiting for one that failed have nothing to tell.
                for run in runs:
                    if not isinstance(run.exception(), BrokenBarrierError):
                        run.result()
                yield from zip(group, (run.result() for run in runs), strict=True)


def _replay(workload: Workload, contestant: Contestant, replicas: int, ready: Barrier) -> Outcome:
    with ExitStack() as stack:
        stack.callback(ready.abort)
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = stack.enter_context(Cluster(logs))
        started = contestant.start(cluster, stack, workload, replicas)
        bodies = [_body(each, n, contestant.needs_ids) for n, each in enumerate(workload.requests)]
        before = _prefill_tokens(started)
        time.sleep(STAGGER * (1 + ready.wait()))
        psutil.cpu_percent()
        results, late = asyncio.run(_send_all(workload, started.urls, bodies))
        note = f"the machine was {psutil.cpu_percent():.0f}% busy"
        note += f", and requests were sent up to {1000 * late:.0f} ms late"
        cached, computed = map(sub, _prefill_tokens(started), before)
        shim_seconds = 0.0
        if dynamo := started.dynamo:
            shim_seconds = dynamo.shim_seconds()
            note += f"; it predicted {dynamo.predicted_hits():,} cached tokens and got {cached:,}"
            note += f"; its shim's {1000 * shim_seconds:.2f} ms a request are taken off"
    click.echo(f"{workload.name}, {replicas}, {contestant}: {note}", err=True)
    ttfts = [ttft - shim_seconds for ttft, _ in results]
    failed = sum(not answered for _, answered in results)
    return Outcome.of(ttfts, cached / max(1, cached + computed), failed)


def _prefill_tokens(started: Started) -> list[int]:
    """Those that were found in a cache, and those that were computed."""
    stats = [worker.stats() for worker in started.prefill]
    return [sum(each[key] for each in stats) for key in ("tokens_cached", "tokens_computed")]


async def _send_all(
    workload: Workload, urls: list[str], bodies: list[bytes]
) -> tuple[list[tuple[float, bool]], float]:
    """Each request's result, and the most that the client fell behind its schedule."""
    start = time.monotonic()
    deadline = start + workload.requests[-1].at * (1 + GRACE)
    sending, late = [], 0.0
    replicas = workload.balanced(len(urls))
    for request, body, replica in zip(workload.requests, bodies, replicas, strict=True):
        await asyncio.sleep(start + request.at - time.monotonic())
        late = max(late, time.monotonic() - start - request.at)
        sending.append(asyncio.create_task(_send(urls[replica], body, deadline)))
    return await asyncio.gather(*sending), late


async def _send(url: str, body: bytes, deadline: float) -> tuple[float, bool]:
    """Seconds to the first token, and whether there was one. A bare socket costs the least CPU."""
    address, sent = urlsplit(url), time.monotonic()
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    try:
        writer.write(
            b"POST /v1/completions HTTP/1.1\r\nhost: %b\r\ncontent-type: application/json\r\n"
            b"connection: close\r\ncontent-length: %d\r\n\r\n%b"
            % (address.netloc.encode(), len(body), body)
        )
        async with asyncio.timeout(deadline - time.monotonic()):
            await reader.readuntil(b'"choices"')
            ttft = time.monotonic() - sent
            await reader.read()
        return ttft, True
    except (OSError, asyncio.IncompleteReadError):  # A timeout is an OSError.
        return deadline - sent, False
    finally:
        writer.close()


def _body(request: Request, number: int, ids: bool) -> bytes:
    tail = _words(-1 - number, request.tokens % BLOCK_TOKENS)
    text = "".join(_words(block, BLOCK_TOKENS) for block in request.blocks) + tail
    prompt = list(prompt_ids(text)) if ids else text
    fields = {"model": "simulated", "prompt": prompt, "max_tokens": 2, "stream": True}
    return json.dumps(fields).encode()


@cache
def _words(seed: int, count: int) -> str:
    """Each is one token to the simulated model."""
    return "".join(f" {word}" for word in Random(str(seed)).choices(WORDS, k=count))
