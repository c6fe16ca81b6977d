"""What is measured. Each case loads a router that has just started, and returns its figures."""

import asyncio
import gc
import statistics
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

import uvloop

from benchmarks.overhead.client import Client, Exchange
from benchmarks.overhead.conversations import TEMPLATE, Conversation
from benchmarks.overhead.requests import Request, Writer
from benchmarks.overhead.routers import Pools, Router
from benchmarks.overhead.workers import TOKEN_INTERVAL
from tests.harness import wait_until

CONCURRENCY = 32  # Enough to keep a router busy while the client and the workers take their turns.
STREAMS = 250
STREAM_TOKENS = 200
CHATS = 64
CHAT_MESSAGES = 41
CHAT_TURNS = 20
CHAT_CHARACTERS = 62_800  # 12,000 tokens of this prose, by SmolLM2's tokenizer.
TURN_CHARACTERS = 200  # Of the answer and of the next question: about 40 tokens each.
AGENTS = 8
AGENT_TOOLS = 30
AGENT_ROUNDS = 250  # Of a call and its result. With the tools, that makes 100,000 tokens.
AGENT_TURNS = 25
LATENCY_SECONDS = 2.5

Figures = dict[str, float]  # In microseconds.


@dataclass(frozen=True)
class Run:
    router: Router
    pools: Pools
    client: Client
    writer: Writer

    async def cpu_each(self, count: int, load: Awaitable[object]) -> Figures:
        before = self.router.cpu_seconds()
        await load
        spent = zip(("cpu", "kernel"), before, self.router.cpu_seconds(), strict=True)
        return {name: (end - start) / count * 1e6 for name, start, end in spent}

    async def warm_up(self, requests: Sequence[Request]) -> Sequence[Request]:
        """Spend a tenth of the requests on opening connections, and return the others."""
        await self.client.closed_loop(requests[: len(requests) // 10], CONCURRENCY)
        return requests[len(requests) // 10 :]

    async def cpu_per_request(self, requests: Sequence[Request]) -> Figures:
        requests = await self.warm_up(requests)
        return await self.cpu_each(len(requests), self.client.closed_loop(requests, CONCURRENCY))

    async def cpu_per_turn(self, turns: Sequence[Sequence[Request]]) -> Figures:
        """Each item has one turn of every conversation."""

        async def converse() -> None:
            for turn in turns:
                await self.client.closed_loop(turn, CONCURRENCY)

        return await self.cpu_each(sum(map(len, turns)), converse())

    async def cpu_per_token(self, streams: Sequence[Request], tokens_each: int) -> Figures:
        # Starts are spread over ten token intervals, so that tokens do not arrive in lockstep.
        load = self.client.open_loop(streams, rate=len(streams) / (10 * TOKEN_INTERVAL))
        return await self.cpu_each(len(streams) * tokens_each, load)


Load = Callable[[Run], Awaitable[Figures]]


def measure(loads: Sequence[tuple[Load, Router]], pools: Pools, seed: str) -> list[Figures]:
    """Put each router under its load, all at the same time."""

    async def run_all() -> list[Figures]:
        before = pools.legs()
        with ExitStack() as stack:
            clients = [stack.enter_context(Client(router.service.url)) for _, router in loads]
            runs = (
                load(Run(router, pools, client, Writer(seed)))
                for (load, router), client in zip(loads, clients, strict=True)
            )
            figures = await asyncio.gather(*runs)
        prefills = before["prefill"] + sum(len(client.exchanges) for client in clients)
        wait_until(lambda: pools.legs()["prefill"] == prefills, "one prefill for each request")
        return figures

    gc.collect()
    gc.disable()  # A pause of the client's would be charged to the router.
    return uvloop.run(run_all())


@dataclass(frozen=True)
class Case:
    title: str
    target: float  # The most that Muster may cost, as a multiple of the best peer.
    measure: Load
    cache_aware: bool = False
    record: Mapping[str, object] = field(default_factory=dict)  # What else Muster's workers say.
    for_peers: Load | None = None  # If they lack the route that `measure` calls.

    def load_of(self, router: str) -> Load:
        return self.measure if router == "muster" else self.for_peers or self.measure


async def completions(run: Run, *, size: int, count: int) -> Figures:
    return await run.cpu_per_request([run.writer.completion(size) for _ in range(count)])


async def new_chats(run: Run) -> Figures:
    writer = run.writer
    return await run.cpu_per_request([writer.chat([writer.text(2000)]) for _ in range(3000)])


async def next_turns(run: Run) -> Figures:
    text = run.writer.text
    size = CHAT_CHARACTERS // CHAT_MESSAGES
    chats = [[text(size) for _ in range(CHAT_MESSAGES)] for _ in range(CHATS)]
    await run.client.closed_loop([run.writer.chat(chat) for chat in chats], CONCURRENCY)
    turns = []
    for _ in range(CHAT_TURNS):
        chats = [[*chat, text(TURN_CHARACTERS), text(TURN_CHARACTERS)] for chat in chats]
        turns.append([run.writer.chat(chat) for chat in chats])
    return await run.cpu_per_turn(turns)


async def long_agents(run: Run, *, api: str) -> Figures:
    """Each has had one task, and every turn adds a call and its result."""
    writer = run.writer
    agent = Conversation.of_agent(writer, tools=AGENT_TOOLS)
    tasks = (replace(agent, question=writer.text(200)) for _ in range(AGENTS))
    agents, turns = [task.after(AGENT_ROUNDS, writer) for task in tasks], []
    for _ in range(1 + AGENT_TURNS):
        turns.append([each.request(api, 16) for each in agents])
        agents = [each.after(1, writer) for each in agents]
    await run.client.closed_loop(turns[0], CONCURRENCY)
    return await run.cpu_per_turn(turns[1:])


async def relayed_tokens(run: Run) -> Figures:
    def streams(tokens: int) -> list[Request]:
        return [run.writer.completion(200, stream=True, max_tokens=tokens) for _ in range(STREAMS)]

    await run.client.closed_loop(streams(5), STREAMS)
    return await run.cpu_per_token(streams(STREAM_TOKENS), STREAM_TOKENS)


async def added_ttft(run: Run) -> Figures:
    """At half of what this router can serve, less what a worker alone takes at the same rate."""

    def requests(count: float, **fields: int) -> list[Request]:
        write = partial(run.writer.completion, 2000, stream=True, max_tokens=1, **fields)
        return [write() for _ in range(int(count))]

    saturating = await run.warm_up(requests(4000))
    started = time.perf_counter()
    await run.client.closed_loop(saturating, CONCURRENCY)
    rate = len(saturating) / (time.perf_counter() - started) / 2

    routed = await run.client.open_loop(requests(rate * LATENCY_SECONDS), rate)
    with Client(run.pools.decode[0]) as client:
        direct = await client.open_loop(requests(rate, bootstrap_room=1), rate)
    return {
        f"p{rank}": _percentile(routed, rank) - _percentile(direct, rank) for rank in (50, 99)
    } | {"rate": rate}


def _percentile(exchanges: list[Exchange], rank: int) -> float:
    delays = [(exchange.first_byte - exchange.sent) * 1e6 for exchange in exchanges]
    return statistics.quantiles(delays, n=100)[rank - 1]


def _agent_case(title: str, api: str) -> Case:
    ours, theirs = partial(long_agents, api=api), partial(long_agents, api="chat")
    return Case(title, 1.0, ours, True, {"chat_template": TEMPLATE}, theirs)


CASES = {
    "2kb": Case("2 KB request", 0.7, partial(completions, size=2000, count=6000)),
    "80kb": Case("80 KB request", 0.7, partial(completions, size=80_000, count=2500)),
    "token": Case("Relayed token", 1.0, relayed_tokens),
    # Round robin only judges answers by the targets. The default policy also reviews its streams.
    "token-routed": Case("Relayed token, cache-aware", 1.0, relayed_tokens, cache_aware=True),
    "chat": Case("2 KB chat, cache-aware", 1.5, new_chats, cache_aware=True),
    "turn": Case("Next turn of 12,000 tokens", 1.0, next_turns, cache_aware=True),
    "agent": _agent_case("Next turn of 100,000 tokens with 30 tools", "chat"),
    "agent-messages": _agent_case("The same on Messages, against the peers' chat", "messages"),
    "ttft": Case("Added TTFT", 1.0, added_ttft),
}
