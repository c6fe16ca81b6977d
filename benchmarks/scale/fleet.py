"""Many workers that do no work, each with what its agent would add: a record and a cache feed.

Each has its own port, connection to etcd, lease and watch on its key. The listener that serves
the feeds is shared, and an agent's watch on the proxies, which is silent here, is left out.
"""

import asyncio
import gc
import os
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import click
import uvloop
from starlette.applications import Starlette
from starlette.requests import Request as FeedRequest
from starlette.responses import Response
from starlette.routing import Route

from benchmarks.overhead import workers
from benchmarks.overhead.routers import BOOTSTRAP_PORT
from controlplane.capabilities import Engine
from controlplane.feeds import Feed
from controlplane.feeds.cache import KEY_BYTES, CacheChanges, RankChanges, pack_keys
from controlplane.kv_events.delta_timer import DeltaTimer
from controlplane.kv_events.mirror import URGENT_SHARE
from controlplane.net.serving import bind, http_url, serve
from controlplane.registry.registration import Registration
from controlplane.store import EtcdSettings, connect
from controlplane.tasks import alongside
from controlplane.tokens.blocks import block_keys, pack_tokens
from controlplane.workers import Role, Worker
from devengine import SIMULATED_TOKENIZER
from devengine.simulated import prompt_ids
from tests.harness import eventually

BLOCK_TOKENS = 32
BLOCKS = 5000  # In each worker's cache: five million in a cluster of 1,000.
BLOCKS_PER_PREFILL = 64
AT_ONCE = 200  # Registrations. With more, this one process would miss its own calls' deadlines.


class Cache:
    """Full of packed keys. What is stored evicts the oldest, and the feed says so in due time."""

    def __init__(self, keys: bytes, readers: int = 0, paced: bool = True) -> None:
        """Deltas are `paced` as for this many `readers`, or else for those that the feed has."""
        self.feed = Feed(lambda: _changes(b"", bytes(self._keys)))
        self._keys = bytearray(keys)
        self._new = bytearray()
        self._readers = readers
        self._paced = paced
        self._timer = DeltaTimer(self._publish)

    def prefill(self, prompt: str) -> None:
        tokens = pack_tokens(prompt_ids(prompt[: BLOCKS_PER_PREFILL * BLOCK_TOKENS]))
        keys = pack_keys(block_keys(tokens, BLOCK_TOKENS))
        if keys[:KEY_BYTES] not in self._keys and keys[:KEY_BYTES] not in self._new:
            self.store(keys)

    def store(self, keys: bytes) -> None:
        if not self._new:
            self._timer.soon(self._readers or self.feed.readers)
        self._new += keys
        if not self._paced or len(self._new) > URGENT_SHARE * len(self._keys):
            self._timer.urgently()

    def _publish(self) -> None:
        new = bytes(self._new[-len(self._keys) :])
        old = bytes(self._keys[: len(new)])
        del self._keys[: len(new)], self._new[:]
        self._keys += new
        self.feed.publish(_changes(old, new))


def _changes(removed: bytes, stored: bytes) -> CacheChanges:
    return CacheChanges(BLOCK_TOKENS, [RankChanges(0, removed=removed, stored=stored)])


class _Engine(workers.Worker):
    def __init__(self, role: Role, token_interval: float, on_prefill: Callable[[str], None]):
        super().__init__("prefill" if role is Role.PREFILL else "decode")
        self.token_interval = token_interval
        self._on_prefill = on_prefill

    def _complete(self, request: workers.Request) -> None:
        super()._complete(request)
        if self._role == "prefill":
            self._on_prefill(request.prompt)


class Fleet:
    def __init__(
        self, etcd: str, model: str = workers.MODEL, token_interval: float = workers.TOKEN_INTERVAL
    ) -> None:
        self._etcd = EtcdSettings.parse(etcd)
        self._model = model
        self._token_interval = token_interval
        self._feeds: dict[str, Feed[CacheChanges]] = {}
        self._socket = bind("127.0.0.1", 0)

    async def serve_feeds(self) -> None:
        async def feed(request: FeedRequest) -> Response:
            return self._feeds[request.path_params["id"]].response()

        await serve(Starlette(routes=[Route("/{id}", feed)]), self._socket, secret=None)

    @asynccontextmanager
    async def member(
        self, role: Role, cached: bytes = b"", on_prefill: Callable[[str], None] = lambda _: None
    ) -> AsyncIterator[Registration]:
        """A worker that listens, and that no proxy knows until its registration runs.

        `cached` are packed block keys. `on_prefill` gets each prompt.
        """
        cache = Cache(os.urandom(BLOCKS * KEY_BYTES - len(cached)) + cached)

        def prefilled(prompt: str) -> None:
            cache.prefill(prompt)
            on_prefill(prompt)

        server = await asyncio.get_running_loop().create_server(
            lambda: _Engine(role, self._token_interval, prefilled), "127.0.0.1", 0, backlog=2048
        )
        record = self._record(role, http_url(*server.sockets[0].getsockname()))
        self._feeds[record.id] = cache.feed
        try:
            async with connect(self._etcd) as store:
                yield Registration(store, record)
        finally:
            server.close()

    def _record(self, role: Role, url: str) -> Worker:
        worker_id = f"{role}-{secrets.token_hex(6)}"
        return Worker(
            id=worker_id,
            url=url,
            role=role,
            model=self._model,
            engine=Engine.SGLANG,
            bootstrap_port=BOOTSTRAP_PORT,
            tokenizer=str(SIMULATED_TOKENIZER),
            cache_tokens=BLOCKS * BLOCK_TOKENS,
            feed_url=f"{http_url(*self._socket.getsockname())}/{worker_id}",
        )


@click.command()
@click.option("--etcd", required=True)
@click.option("--workers", "count", type=int, required=True, help="Their roles alternate.")
@click.option("--model", default=workers.MODEL)
@click.option("--token-interval", default=workers.TOKEN_INTERVAL)
def main(etcd: str, count: int, model: str, token_interval: float) -> None:
    """Register workers, and serve until killed."""

    async def live(fleet: Fleet, role: Role, turn: asyncio.Semaphore) -> None:
        async with fleet.member(role) as registration:
            await turn.acquire()
            async with alongside(_release_when_registered(turn, registration)):
                eviction = await registration.run()
        raise click.ClickException(f"a healthy worker was evicted: {eviction.reason}")

    async def run() -> None:
        fleet, roles = Fleet(etcd, model, token_interval), (Role.PREFILL, Role.DECODE)
        turn = asyncio.Semaphore(AT_ONCE)
        async with alongside(*(live(fleet, roles[number % 2], turn) for number in range(count))):
            await fleet.serve_feeds()

    gc.disable()  # A pause here would stall every worker together, as no real cluster does.
    uvloop.run(run())


async def _release_when_registered(turn: asyncio.Semaphore, registration: Registration) -> None:
    await eventually(lambda: registration.registered)
    turn.release()


if __name__ == "__main__":
    main()
