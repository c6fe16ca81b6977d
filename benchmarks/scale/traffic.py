"""The feeds of a busy cluster, without its requests.

Two cores cannot route 10,000 requests a second, but they can tell one real replica about that many.
`Traffic` makes up the requests and publishes what the other replicas and the agents would: the same
frames, on a connection for each feed, at the times that the product's own timers choose. Caches are
full from the start, so every block that is stored evicts another.

Each request has a prefill worker and a decode worker, and both store its whole prompt. Nothing of
it is cached already, and no model has targets.
"""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from random import Random
from typing import NoReturn

from benchmarks.scale.fleet import BLOCK_TOKENS, BLOCKS, BLOCKS_PER_PREFILL, Cache
from controlplane.feeds import Feed
from controlplane.feeds.cache import KEY_BYTES, pack_keys
from controlplane.feeds.load import LoadReport, Pace, RankLoad, Routed, WorkerLoad
from proxy.placement.report_timer import ReportTimer, progress_period
from proxy.routing.prefix_index import session_key
from proxy.upstream.pools import SWEEP_SECONDS

TICK = 0.002
PROMPT_TOKENS = BLOCKS_PER_PREFILL * BLOCK_TOKENS


@dataclass(frozen=True)
class Shape:
    """What each request is like."""

    name: str
    prefill_seconds: float = 0.0
    answer_seconds: float = 0.0
    answer_blocks: int = 0  # The decode worker announces each as it fills.
    names_session: bool = False


INSTANT = Shape("instant")  # As with the fleet's workers, which do no work.
STREAMED = Shape("streamed", 0.15, 5.0, answer_blocks=8, names_session=True)


@dataclass(frozen=True)
class Size:
    workers: int = 1000
    replicas: int = 100
    blocks: int = BLOCKS  # In each worker's cache.


class _Worker(Cache):
    def __init__(self, name: str, keys: bytes, readers: int, paced: bool) -> None:
        super().__init__(keys, readers, paced)
        self.name = name
        self.pace = Pace(0, PROMPT_TOKENS, 0.05, 0.05, 0.01, 2e-5)
        self.progress_reported_at = -inf
        self.progress_reported_by: _Peer | None = None


class _Peer:
    def __init__(self, workers: list[_Worker], peers: int, quiet_for: float) -> None:
        self.feed = Feed(lambda: LoadReport(1, self._loads))
        self.routed: list[Routed] = []
        self.streams: Counter[_Worker] = Counter()
        self.answered: set[_Worker] = set()  # Since the last sweep.
        self._loads = {worker.name: WorkerLoad(ranks=[RankLoad()]) for worker in workers}
        self._changed: dict[str, WorkerLoad] = {}
        self._progressed: list[_Worker] = []
        self._peers = peers
        self._quiet_for = quiet_for
        self._timer = ReportTimer(self._report)

    def book(self, worker: _Worker, count: int) -> RankLoad:
        load = self._changed[worker.name] = self._loads[worker.name]
        load.requests += count
        rank = load.ranks[0]
        rank.active += count
        rank.tokens += count * PROMPT_TOKENS
        self._timer.soon(self._peers)
        return rank

    def sweep(self, now: float) -> None:
        """What `Placer.note_progress` does for each worker that has sent output."""
        for worker in self.answered.union(self.streams):
            is_known = now - worker.progress_reported_at < self._quiet_for
            if not is_known or worker.progress_reported_by is self:
                load = self._changed[worker.name] = self._loads[worker.name]
                load.progress += 1
                self._progressed.append(worker)
                self._timer.eventually()
        self.answered.clear()

    def _report(self) -> None:
        self.feed.publish(LoadReport(1, self._changed, routed=self.routed))
        now = time.monotonic()
        for worker in self._progressed:
            worker.progress_reported_at, worker.progress_reported_by = now, self
        self._changed, self.routed, self._progressed = {}, [], []


_Request = tuple[_Peer, _Worker, _Worker, bytes]  # With its prefill and decode worker, and keys.


class Traffic:
    """Set `shape` and `rate` while `run` runs. Change the shape only while it `is_idle`."""

    def __init__(self, size: Size, *, paced: bool) -> None:
        """Unless `paced`, deltas and progress are sent as promptly as in release 0.1.0."""
        self.shape = INSTANT
        self.rate = 0.0
        self.requests = 0  # So far.
        self._random = random = Random(0)
        readers, peers = size.replicas, size.replicas - 1
        self.workers = [
            _Worker(f"{number:012x}", random.randbytes(size.blocks * KEY_BYTES), readers, paced)
            for number in range(size.workers)
        ]
        self.prefill, self.decode = self.workers[::2], self.workers[1::2]
        quiet_for = progress_period(peers) if paced else 0.0
        self.peers = [_Peer(self.workers, peers, quiet_for) for _ in range(peers)]
        # Each has the requests that wait for the same step, with the times at which it is due.
        self._prefilling: deque[tuple[float, _Request]] = deque()
        self._decoding: deque[tuple[float, _Request, int]] = deque()

    @property
    def is_idle(self) -> bool:
        return not (self.rate or self._prefilling or self._decoding)

    async def run(self) -> NoReturn:
        before = swept = time.monotonic()
        owed, turn = 0.0, 0
        while True:
            await asyncio.sleep(TICK)
            now = time.monotonic()
            owed += self.rate * min(now - before, SWEEP_SECONDS)  # A stall is not made up for.
            before = now
            while owed >= 1:
                owed -= 1
                self._arrive(now)
            _run_due(self._prefilling, now, self._end_prefill)
            _run_due(self._decoding, now, self._decode)
            while swept < now:
                swept += SWEEP_SECONDS / len(self.peers)
                turn += 1
                self.peers[turn % len(self.peers)].sweep(now)

    def _arrive(self, now: float) -> None:
        choice = self._random.choice
        peer, prefill, decode = choice(self.peers), choice(self.prefill), choice(self.decode)
        keys = self._random.randbytes(BLOCKS_PER_PREFILL * KEY_BYTES)
        session = pack_keys([session_key(keys)]) if self.shape.names_session else b""
        rank = peer.book(prefill, 1)
        rank.prefilling += 1
        rank.backlog += PROMPT_TOKENS
        peer.book(decode, 1)
        peer.routed += [Routed(each.name, 0, keys, True, session) for each in (prefill, decode)]
        self._prefilling.append((now + self.shape.prefill_seconds, (peer, prefill, decode, keys)))
        self.requests += 1

    def _end_prefill(self, now: float, request: _Request) -> None:
        peer, prefill, decode, keys = request
        rank = peer.book(prefill, -1)
        rank.prefilling -= 1
        rank.backlog -= PROMPT_TOKENS
        rank.prefills += 1
        rank.pace = prefill.pace
        prefill.pace.samples += 1
        peer.answered.add(prefill)
        peer.streams[decode] += 1
        prefill.store(keys)
        decode.store(keys)
        self._next_block(now, request, self.shape.answer_blocks)

    def _decode(self, now: float, request: _Request, blocks_left: int) -> None:
        request[2].store(self._random.randbytes(KEY_BYTES))
        self._next_block(now, request, blocks_left - 1)

    def _next_block(self, now: float, request: _Request, blocks_left: int) -> None:
        if blocks_left:
            due = now + self.shape.answer_seconds / self.shape.answer_blocks
            self._decoding.append((due, request, blocks_left))
            return
        peer, _, decode, _ = request
        peer.book(decode, -1)
        peer.answered.add(decode)
        peer.streams[decode] -= 1
        if not peer.streams[decode]:
            del peer.streams[decode]


def _run_due(waiting: deque, now: float, step: Callable[..., None]) -> None:
    while waiting and waiting[0][0] <= now:
        step(now, *waiting.popleft()[1:])
