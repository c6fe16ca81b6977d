"""Replays a workload over HTTP, on its own schedule whatever the router does."""

import asyncio
import json
import tempfile
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from random import Random
from urllib.parse import urlsplit

from benchmarks.routing.contestants import Contestant
from benchmarks.routing.outcomes import Outcome
from benchmarks.routing.workloads import BLOCK_TOKENS, Request, Workload
from devengine.simulated import WORDS, prompt_ids
from tests.harness import Cluster

# After the last arrival, as a share of the workload's length. A router further behind than this
# has collapsed: its unanswered requests count as failed, with the time that they had waited.
GRACE = 0.25


def replay(workload: Workload, contestant: Contestant, replicas: int) -> Outcome:
    with ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = stack.enter_context(Cluster(logs))
        urls, prefill = contestant.start(cluster, stack, workload, replicas)
        results = asyncio.run(_send_all(workload, urls, contestant.needs_ids))
        stats = [worker.stats() for worker in prefill]
    cached, computed = (sum(s[key] for s in stats) for key in ("tokens_cached", "tokens_computed"))
    failed = sum(not answered for _, answered in results)
    return Outcome.of([ttft for ttft, _ in results], cached / max(1, cached + computed), failed)


async def _send_all(workload: Workload, urls: list[str], ids: bool) -> list[tuple[float, bool]]:
    bodies = [_body(request, number, ids) for number, request in enumerate(workload.requests)]
    start = time.monotonic()
    deadline = asyncio.get_running_loop().time() + workload.requests[-1].at * (1 + GRACE)
    sending = []
    replicas = workload.balanced(len(urls))
    for request, body, replica in zip(workload.requests, bodies, replicas, strict=True):
        await asyncio.sleep(start + request.at - time.monotonic())
        sending.append(asyncio.create_task(_send(urls[replica], body, deadline)))
    return await asyncio.gather(*sending)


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
        async with asyncio.timeout_at(deadline):
            await reader.readuntil(b'"choices"')
            ttft = time.monotonic() - sent
            await reader.read()
        return ttft, True
    except (OSError, asyncio.IncompleteReadError):  # A timeout is an OSError.
        return time.monotonic() - sent, False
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
