"""What routing costs in CPU and memory, offline: large clusters, long queues, long chats."""

import time
import tracemalloc
from collections import deque
from collections.abc import Callable, Iterator
from random import Random
from statistics import median

import msgspec

from benchmarks.routing.report import header, row
from controlplane.feeds.cache import CacheChanges, RankChanges, pack_keys
from controlplane.feeds.load import Pace
from controlplane.registry.view import Update
from controlplane.tokens.blocks import block_keys
from controlplane.workers import Role, Worker
from devengine import SIMULATED_TOKENIZER
from devengine.simulated import WORDS
from proxy.prompts import load_tokenizer
from proxy.prompts.tokenizer import read_prompt
from proxy.routing.bookings import Placement
from proxy.routing.requests import Prompt, RoutingRequest
from proxy.routing.router import Router
from proxy.routing.settings import PolicyName, PolicySettings, RoutingSettings

BLOCK_TOKENS = 32
BLOCK_BYTES = 4 * BLOCK_TOKENS
BLOCKS_PER_WORKER = 5000
SYSTEM_BLOCKS = 32  # Shared by every chat.
CHAT_BLOCKS = 343  # With the system prompt, 12,000 tokens.
TURN_BLOCKS = 8
SAMPLES = 1000
SECONDS_PER_TOKEN = 1e-4


class _Cluster:
    """Half prefill and half decode workers, whose caches are full of long chats."""

    def __init__(self, workers: int, policy=PolicyName.PREDICTIVE):
        self.time = 1.0
        self.random = Random(0)
        everyone = PolicySettings(policy)
        self.router = Router(RoutingSettings(everyone, everyone), self, self.random)
        self._system = self.random.randbytes(SYSTEM_BLOCKS * BLOCK_BYTES)
        self._pairs = workers // 2
        self.join(range(self._pairs))

    def now(self) -> float:
        return self.time

    def wake_at(self, when: float):
        pass

    def load_changed(self):
        pass

    def join(self, pairs: range):
        """One update for each worker, as when they register one by one."""
        for pair in pairs:
            for role in (Role.PREFILL, Role.DECODE):
                worker = Worker(id=f"{role}-{pair}", url="", role=role)
                self.router.apply(Update(revision=1, workers=(worker,)))

    def snapshots(self) -> Iterator[tuple[str, CacheChanges]]:
        """Each chat is on one prefill worker and one decode worker."""
        for name in self.router.workers:
            pair = int(name.partition("-")[2])
            chats = (self._chat(pair, n) for n in range(BLOCKS_PER_WORKER // CHAT_BLOCKS + 1))
            keys = dict.fromkeys(key for chat in chats for key in block_keys(chat, BLOCK_TOKENS))
            stored = pack_keys(list(keys)[:BLOCKS_PER_WORKER])
            yield name, CacheChanges(BLOCK_TOKENS, [RankChanges(0, stored=stored)])

    def _chat(self, pair: int, number: int) -> bytes:
        return self._system + Random(f"{pair}/{number}").randbytes(CHAT_BLOCKS * BLOCK_BYTES)

    def next_turn(self) -> RoutingRequest:
        """A cached chat and a little more. Its keys are ready, as a known chat's are."""
        pair = self.random.randrange(self._pairs)
        chat = self._chat(pair, self.random.randrange(BLOCKS_PER_WORKER // CHAT_BLOCKS))
        packed = chat + self.random.randbytes(TURN_BLOCKS * BLOCK_BYTES)
        prompt = Prompt(len(packed) // 4, packed)
        prompt.keys(BLOCK_TOKENS)
        return RoutingRequest({}, prompt=prompt)

    def serve(self, request: RoutingRequest) -> Placement:
        placement = self.router.place("", request)
        placement.release()
        return placement


def _microseconds(action: Callable[[], object]) -> float:
    start = time.thread_time_ns()
    action()
    return (time.thread_time_ns() - start) / 1000


def _median_of(action, inputs) -> int:
    return round(median(_microseconds(lambda each=each: action(each)) for each in inputs))


def _cluster_figures(workers: int) -> list[int]:
    cluster = _Cluster(workers)
    snapshots = list(cluster.snapshots())
    tracemalloc.start()
    for name, snapshot in snapshots:
        cluster.router.apply_cache_changes(name, snapshot, snapshot=True)
    memory = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    decision = _median_of(cluster.serve, (cluster.next_turn() for _ in range(SAMPLES)))
    hits = [cluster.serve(cluster.next_turn()).prefill.predicted_hit for _ in range(100)]
    found = sum(hit == (SYSTEM_BLOCKS + CHAT_BLOCKS) * BLOCK_TOKENS for hit in hits)
    joining = _microseconds(lambda: cluster.join(range(workers, workers + 100)))

    plain = _Cluster(workers, PolicyName.ROUND_ROBIN)
    round_robin = _median_of(plain.serve, (RoutingRequest({}) for _ in range(SAMPLES)))
    per_block = round(memory / workers / BLOCKS_PER_WORKER)
    steps = [_scheduling_step(workers, queued) for queued in (50, 5000)]
    return [decision, found, round_robin, per_block, *steps, round(joining / 1000)]


def _scheduling_step(workers: int, queued: int) -> int:
    """A prefill ends, and the next request is dispatched in its place."""
    cluster, running = _Cluster(workers), deque()
    for rank in cluster.router.ranks.values():
        rank.prefill.adopt(Pace(1000, 1000, 0.1, 0.1, 0.001, SECONDS_PER_TOKEN, queues=True))

    def arrive():
        tokens = cluster.random.randrange(500, 1500)
        request = RoutingRequest({}, prompt=Prompt(tokens, cluster.random.randbytes(4 * tokens)))
        placed = cluster.router.place("", request)
        if isinstance(placed, Placement) or placed.outcome:
            running.append(getattr(placed, "outcome", placed))
        else:
            placed.ready_at = 0.0
            placed.on_outcome = lambda: running.append(placed.outcome)

    def finishing() -> Iterator[Placement]:
        for _ in range(SAMPLES):
            while cluster.router.queued < queued:
                arrive()
            yield running.popleft()

    return _median_of(Placement.release, finishing())


def _prompt_figures() -> Iterator[tuple[str, int]]:
    tokenizer, random = load_tokenizer(str(SIMULATED_TOKENIZER)), Random(0)

    def message(words: int) -> dict:
        return {"role": "user", "content": " ".join(random.choices(WORDS, k=words))}

    def body(messages: list[dict]) -> dict:
        return {"messages": msgspec.Raw(msgspec.json.encode(messages))}

    def read(fields: dict):
        read_prompt(fields, tokenizer).keys(BLOCK_TOKENS)

    history = [message(300) for _ in range(39)]
    new_chats = (body([message(330)]) for _ in range(SAMPLES))
    long_chats = (body([message(300), *history]) for _ in range(SAMPLES // 10))
    next_turns = (body([*history, message(300)]) for _ in range(SAMPLES))
    yield "A new chat of 2 KB", _median_of(read, new_chats)
    yield "A new chat of 12,000 tokens in 40 messages", _median_of(read, long_chats)
    yield "The next turn of that chat", _median_of(read, next_turns)


def measure() -> Iterator[str]:
    titles = [
        "`predictive`: place and release both legs of a 12,000-token chat, us",
        "Of 100 such chats, those sent to the worker that holds them",
        "`round_robin`: place and release both legs, us",
        "Bytes for each cached block",
        "Scheduling step with 50 queued, us",
        "Scheduling step with 5,000 queued, us",
        "200 workers join, ms",
    ]
    yield header("", "100 workers, 0.5 million blocks", "1,000 workers, 5 million blocks")
    for cells in zip(titles, _cluster_figures(100), _cluster_figures(1000), strict=True):
        yield row(*cells)
    yield "\n" + header("Parse, render, tokenize and hash", "us")
    for cells in _prompt_figures():
        yield row(*cells)
