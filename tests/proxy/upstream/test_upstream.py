"""The upstream pool, against a server that says exactly what a test tells it to."""

import asyncio
import random
from contextlib import asynccontextmanager, suppress

import pytest

from controlplane.workers import Role, Worker
from proxy.upstream.faults import Cause, WorkerFault
from proxy.upstream.pool import ConnectionPool
from tests.harness import eventually

CLOSE = None  # In a script: hang up.
OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"


@asynccontextmanager
async def scripted():
    """A link, and the queue of scripts with which its worker answers one request each."""
    scripts = asyncio.Queue()

    async def serve(reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while await reader.readuntil(b"\r\n\r\n{}"):
                for piece in scripts.get_nowait():
                    if piece is CLOSE:
                        writer.close()
                    else:
                        writer.write(piece)
                    await asyncio.sleep(0)
                    await asyncio.sleep(0)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        link = ConnectionPool(
            Worker(id="w", url=url, role=Role.AGGREGATED), api_key=None, connect_timeout=5
        )
        try:
            yield link, scripts
        finally:
            link.evict()


async def fetch(link, scripts, script):
    scripts.put_nowait(script)
    exchange = (await link.connect()).send(b"/", b"{}")
    streamed = []
    exchange.stream_to(streamed.append)
    await exchange.wait()
    return b"".join(streamed) + exchange.result()


def pieces(whole, dice):
    points = sorted(dice.randrange(len(whole) + 1) for _ in range(dice.randrange(6)))
    cuts = zip([0, *points], [*points, len(whole)], strict=True)
    return [whole[start:end] for start, end in cuts if start < end]


def response(body, framing, dice):
    head = dice.choice([b"", b"HTTP/1.1 100 Continue\r\n\r\n"]) + b"HTTP/1.1 200 OK\r\n"
    head += dice.choice([b"", b"Content-Type: text/event-stream\r\n"])
    if framing == "sized":
        return head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    if framing == "chunked":
        chunks = b"".join(b"%x\r\n%b\r\n" % (len(p), p) for p in pieces(body, dice))
        return head + b"Transfer-Encoding: chunked\r\n\r\n%b0\r\n\r\n" % chunks
    return head + b"\r\n" + body


@pytest.mark.parametrize("seed", range(4))
async def test_a_response_is_whole_or_a_fault_and_never_leaks_into_the_next(seed):
    dice = random.Random(seed)
    async with scripted() as (link, scripts):
        for _ in range(100):
            body = dice.randbytes(dice.randrange(300))
            framing = dice.choice(["sized", "chunked", "until close"])
            wire = response(body, framing, dice)
            if framing == "until close":
                assert await fetch(link, scripts, [*pieces(wire, dice), CLOSE]) == body
            elif dice.random() < 0.7:
                assert await fetch(link, scripts, pieces(wire, dice)) == body
            else:
                with pytest.raises(WorkerFault):
                    await fetch(link, scripts, [wire[: dice.randrange(len(wire))], CLOSE])
        assert link.open_connections <= 1


@pytest.mark.parametrize(
    ("before", "script", "cause"),
    [
        ([], [CLOSE], Cause.CUT),
        ([[OK]], [CLOSE], Cause.STALE),
        ([[OK]], [b"HTTP/1.1 2", CLOSE], Cause.CUT),
        ([], [b"SSH-2.0-OpenSSH\r\n"], Cause.CUT),
        ([], [b"HTTP/1.1 200 OK\r\nx: " + b"y" * (2 << 20)], Cause.CUT),
        ([], [b"HTTP/1.1 429 Slow down\r\ncontent-length: 0\r\n\r\n"], Cause.BUSY),
        ([], [b"HTTP/1.1 401 Unauthorized\r\ncontent-length: 0\r\n\r\n"], Cause.ERROR),
    ],
    ids=["closed", "closed when reused", "half a head", "not HTTP", "endless head", "busy", "key"],
)
async def test_a_fault_says_what_happened(before, script, cause):
    async with scripted() as (link, scripts):
        for earlier in before:
            await fetch(link, scripts, earlier)
        with pytest.raises(WorkerFault) as raised:
            await fetch(link, scripts, script)
        assert raised.value.cause is cause


@pytest.mark.parametrize(
    "script", [[OK + OK], [OK, OK], [OK.replace(b"OK", b"OK\r\nconnection: close")]]
)
async def test_a_connection_that_cannot_be_trusted_is_not_kept(script):
    async with scripted() as (link, scripts):
        assert await fetch(link, scripts, script) == b"ok"
        await eventually(lambda: link.open_connections == 0)
