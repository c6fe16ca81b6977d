"""Asks workers to tokenize. An engine is the authority on its own tokens.

Its HTTP server does this without the GPU, so a worker of any role can be asked, and nothing is
booked for it.
"""

import asyncio
import random
from collections.abc import Iterable
from time import monotonic

import msgspec

from controlplane.workers import State, Worker
from proxy.budget import MIB, Account
from proxy.engines import ADAPTERS
from proxy.engines.transcript import TokenId
from proxy.protocol.errors import ApiError, detach
from proxy.protocol.fields import FALSE, Fields, raw, serialize
from proxy.upstream.exchange import Progress
from proxy.upstream.faults import Cause, WorkerFault
from proxy.upstream.pool import ConnectionPool
from proxy.upstream.pools import WorkerPools

TOKENIZE, DETOKENIZE = b"/tokenize", b"/detokenize"

MAX_WORKERS_ASKED = 2
# A request waits for this, so a worker that is slower is given up for another.
TIMEOUT = 2.0
TIMEOUT_PER_MIB = 2.0
# A worker that has failed is left alone for this long, so that a hung one delays few requests.
REST_SECONDS = 5.0
DECODED_BYTES_PER_BYTE = 12  # Of a list of ids, as Python's integers.


class _Tokens(msgspec.Struct):
    tokens: list[TokenId]


class _Text(msgspec.Struct):
    prompt: str | None = None  # As vLLM calls it.
    text: str | None = None  # As SGLang does.


class EngineTokenizer:
    def __init__(self, pools: WorkerPools) -> None:
        self._pools = pools

    async def encode(
        self, workers: Iterable[Worker], fields: Fields, account: Account
    ) -> list[int] | None:
        """The tokens that these workers would see for a completion or a chat, if one tells."""
        for pool in self._choose(workers):
            try:
                body = ADAPTERS[pool.worker.engine].tokenize_fields(fields)
                if reply := await _post(pool, TOKENIZE, body, account):
                    account.afford(len(reply) * DECODED_BYTES_PER_BYTE)
                    return msgspec.json.decode(reply, type=_Tokens).tokens
            except (ApiError, ValueError) as error:  # Old releases take no chats, for one.
                detach(error)
        return None

    async def decode(
        self, workers: Iterable[Worker], ids: list[int], account: Account
    ) -> str | None:
        """The text of these tokens, special ones included, if a worker tells."""
        body = {"tokens": raw(ids), "skip_special_tokens": FALSE}
        try:
            if reply := await self.forward(workers, DETOKENIZE, body, account):
                found = msgspec.json.decode(reply, type=_Text)
                return found.prompt or found.text or ""
        except (ApiError, ValueError) as error:  # An id may be beyond its vocabulary.
            detach(error)
        return None

    async def forward(
        self, workers: Iterable[Worker], path: bytes, fields: Fields, account: Account
    ) -> bytes | None:
        """A worker's reply to a client's own request, if one answers. Raises if it refuses."""
        for pool in self._choose(workers):
            if reply := await _post(pool, path, fields, account):
                return reply
        return None

    def _choose(self, workers: Iterable[Worker]) -> list[ConnectionPool]:
        now = monotonic()
        pools = [
            pool
            for worker in workers
            if worker.engine.can.tokenize and worker.state is State.SERVING
            if (pool := self._pools.of(worker)) and pool.tokenizes_from <= now
        ]
        return random.sample(pools, min(len(pools), MAX_WORKERS_ASKED))


async def _post(pool: ConnectionPool, path: bytes, fields: Fields, account: Account) -> bytes:
    """Empty if the worker fails."""
    size = sum(map(len, fields.values()))
    try:
        async with asyncio.timeout(TIMEOUT + TIMEOUT_PER_MIB * size / MIB):
            exchange = (await pool.connect()).send(path, serialize(fields), account=account)
            exchange.progress = Progress()  # An engine that has hung still answers this.
            try:
                await exchange.wait()
                if exchange.status != 404:
                    return exchange.result()
            finally:
                exchange.close()
                exchange.discard()
    except (WorkerFault, TimeoutError) as fault:
        detach(fault)
        if isinstance(fault, WorkerFault) and fault.cause in (Cause.ERROR, Cause.STALE):
            return b""  # It may be this one request that the worker cannot read.
    pool.tokenizes_from = monotonic() + REST_SECONDS
    return b""
