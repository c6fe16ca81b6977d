"""Workloads, scaled down to fit two cores: 16 tokens here stand for a trace's block of 512."""

import json
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from heapq import heappop, heappush
from itertools import count, takewhile
from math import ceil
from pathlib import Path
from random import Random

from benchmarks import agent_sessions

NAMES = ("conversation", "agents", "mixed", "coding-agents")
BLOCK_TOKENS = 16
TRACE_BLOCK_TOKENS = 512
EQUAL_WORKERS = (1.0,) * 8
MIXED_WORKERS = (2.0, 2.0, 1.0, 1.0, 1.0, 1.0, 0.5, 0.5)
# These hit so often that at 75% a router with a few more misses never catches up at all.
GENERATED_BUSY = 0.5
CONVERSATION_SECONDS = 700.0
AGENT_CONTEXT = 200_000  # A conversation of the trace ends when it outgrows a usual model.
AGENT_PAUSE = 60.0  # A longer gap between turns is cut to this, since some last for hours.


@dataclass(frozen=True)
class Request:
    at: float
    blocks: tuple[int, ...]  # An id for each whole block. Equal ids mean equal prefixes.
    tokens: int


class LruCache:
    """An engine's prefix cache: chains shrink from their ends."""

    def __init__(self, capacity: int, block_tokens: int = BLOCK_TOKENS):
        self._capacity = capacity
        self._block_tokens = block_tokens
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def cached_tokens(self, request: Request) -> int:
        reusable = request.blocks[: (request.tokens - 1) // self._block_tokens]
        misses = (depth for depth, block in enumerate(reusable) if block not in self._blocks)
        return next(misses, len(reusable)) * self._block_tokens

    def store(self, request: Request) -> tuple[list[int], list[int]]:
        """The blocks that this adds, and those that it evicts."""
        blocks = request.blocks[: self._capacity]
        added = [block for block in blocks if block not in self._blocks]
        for block in reversed(blocks):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        excess = range(len(self._blocks) - self._capacity)
        return added, [self._blocks.popitem(last=False)[0] for _ in excess]


@dataclass(frozen=True)
class Workload:
    name: str
    requests: list[Request]
    cache_blocks: int  # Of each worker.
    relative_speeds: tuple[float, ...] = EQUAL_WORKERS
    busy: float = 0.75  # The share of time that workers would compute, given one pooled cache.

    @cached_property
    def pooled_uncached(self) -> list[int]:
        """What each request would prefill if all the workers' memory were one cache."""
        cache = LruCache(self.cache_blocks * len(self.relative_speeds))
        uncached = []
        for request in self.requests:
            uncached.append(request.tokens - cache.cached_tokens(request))
            cache.store(request)
        return uncached

    @property
    def tokens(self) -> int:
        return sum(request.tokens for request in self.requests)

    @property
    def pooled_hit_rate(self) -> float:
        return 1 - sum(self.pooled_uncached) / self.tokens

    @property
    def pooled_ttft(self) -> float:
        """The mean with that one cache, no queueing, and a worker of average speed."""
        speed = sum(self.speeds) / len(self.speeds)
        return sum(self.pooled_uncached) / len(self.requests) / speed

    @property
    def ideal_ttft(self) -> float:
        """The mean with that cache and one queue: shortest first, to the fastest free worker."""
        arrivals = deque(
            zip((each.at for each in self.requests), self.pooled_uncached, strict=True)
        )
        speeds = sorted(self.speeds, reverse=True)
        free_at, queue, now, total = [0.0] * len(speeds), [], 0.0, 0.0
        while arrivals or queue:
            now = max(now, min(free_at), 0.0 if queue else arrivals[0][0])
            while arrivals and arrivals[0][0] <= now:
                at, tokens = arrivals.popleft()
                heappush(queue, (tokens, at))
            tokens, at = heappop(queue)
            worker = next(number for number, free in enumerate(free_at) if free <= now)
            free_at[worker] = now + tokens / speeds[worker]
            total += free_at[worker] - at
        return total / len(self.requests)

    @cached_property
    def speeds(self) -> list[float]:
        """Each worker's, in tokens a second."""
        total = sum(self.pooled_uncached) / self.requests[-1].at / self.busy
        return [total * speed / sum(self.relative_speeds) for speed in self.relative_speeds]

    def balanced(self, replicas: int, seed: int = 0) -> list[int]:
        """The replica that each request is sent to. It is at random, as from an L4 balancer."""
        return Random(seed).choices(range(replicas), k=len(self.requests))

    def sped_up(self, factor: float) -> "Workload":
        requests = [replace(request, at=request.at / factor) for request in self.requests]
        return replace(self, requests=requests)


def conversation(
    trace: Path, start: float = 0.0, seconds: float = CONVERSATION_SECONDS
) -> Workload:
    """A stretch of a trace in Mooncake's format."""
    requests = []
    for line in trace.read_text().splitlines():
        entry = json.loads(line)
        at = entry["timestamp"] / 1000 - start
        if 0 <= at < seconds:
            requests.append(_scaled_down(at, entry["hash_ids"], entry["input_length"]))
    if not requests:
        raise ValueError(f"{trace} has no request between {start:g} s and {start + seconds:g} s")
    return Workload("conversation", requests, cache_blocks=1500)


def coding_agents(
    trace: Path, seed: int = 0, seconds: float = 600.0, per_second: float = 0.25
) -> Workload:
    """Real conversations, which begin at random times and then keep their own pace."""
    sessions, requests = _Sessions(Random(seed), seconds), []
    conversations = list(agent_sessions.conversations(trace))
    if not conversations:
        raise ValueError(f"{trace} has no conversation")
    for copy, at in enumerate(sessions.arrivals(per_second), 1):
        turns, before = sessions.random.choice(conversations), 0.0
        for turn in takewhile(lambda turn: turn.tokens <= AGENT_CONTEXT, turns):
            at, before = at + min(turn.at - before, AGENT_PAUSE), turn.at
            if at >= seconds:
                break
            requests.append(_scaled_down(at, turn.blocks(copy), turn.tokens))
    requests.sort(key=lambda request: request.at)
    return Workload("coding-agents", requests, cache_blocks=4000, busy=0.4)


def _scaled_down(at: float, blocks: Sequence[int], trace_tokens: int) -> Request:
    tokens = ceil(trace_tokens * BLOCK_TOKENS / TRACE_BLOCK_TOKENS)
    blocks = tuple(blocks[: tokens // BLOCK_TOKENS])
    # A trace may give no id for a last block that rounding has filled.
    return Request(at, blocks, min(tokens, (len(blocks) + 1) * BLOCK_TOKENS - 1))


def agents(seed: int = 0, seconds: float = 300.0) -> Workload:
    """Long sessions on four system prompts, the first as busy as the rest: tool results pile up."""
    sessions = _Sessions(Random(seed), seconds)
    prompts = [sessions.new_blocks(length) for length in (16, 24, 12, 20)]
    for at in sessions.arrivals(per_second=0.6):
        [prompt] = sessions.random.choices(prompts, weights=(6, 3, 2, 1))
        sessions.add(at, prompt, opening=3.0, growth=2.5, turns=10, pause=4.0)
    return Workload("agents", sessions.in_order(), cache_blocks=600, busy=GENERATED_BUSY)


def mixed(seed: int = 0, seconds: float = 500.0) -> Workload:
    """Short chats about documents of any length, on workers whose speeds differ fourfold."""
    sessions = _Sessions(Random(seed), seconds)
    prompt = sessions.new_blocks(1)
    for at in sessions.arrivals(per_second=1.3):
        sessions.add(at, prompt, opening=12.0, growth=2.0, turns=3, pause=20.0)
    return Workload("mixed", sessions.in_order(), 1000, MIXED_WORKERS, GENERATED_BUSY)


class _Sessions:
    def __init__(self, random: Random, seconds: float):
        self.random = random
        self._seconds = seconds
        self._ids = count()
        self._requests: list[Request] = []

    def arrivals(self, per_second: float):
        at = 0.0
        while (at := at + self.random.expovariate(per_second)) < self._seconds:
            yield at

    def new_blocks(self, length: int) -> tuple[int, ...]:
        return tuple(next(self._ids) for _ in range(length))

    def add(self, at: float, blocks, *, opening: float, growth: float, turns: int, pause: float):
        """`opening` and `growth` are median blocks added; `turns` and `pause` are means."""
        added = opening
        while at < self._seconds:
            blocks += self.new_blocks(ceil(added * min(self.random.lognormvariate(0, 0.9), 12)))
            tail = self.random.randrange(1, BLOCK_TOKENS)
            self._requests.append(Request(at, blocks, len(blocks) * BLOCK_TOKENS + tail))
            if self.random.random() < 1 / turns:
                return
            at += pause * self.random.gammavariate(3, 1 / 3)
            added = growth

    def in_order(self) -> list[Request]:
        return sorted(self._requests, key=lambda request: request.at)


def standard(trace: Path | None, sessions: Path | None = None, seed: int = 0) -> list[Workload]:
    """Each seed gives other traffic of the same kinds, and another stretch of `trace`."""
    first = [conversation(trace, seed * CONVERSATION_SECONDS)] if trace else []
    last = [coding_agents(sessions, seed)] if sessions else []
    return [*first, agents(seed), mixed(seed), *last]
