"""The traffic, the hardware that serves it, and the targets that it is held to.

A workload is made for a `load`, which is the share of the workers' time that its tokens would take
if steps had no fixed cost beyond what a full KV pool forces, and every conversation's cache were
hit. So no router carries a load of 1, and phases of very different requests are equally heavy.
"""

import csv
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count, cycle, takewhile
from math import log
from pathlib import Path
from random import Random
from statistics import fmean

from benchmarks import agent_sessions
from devengine.core.batching import StepCosts
from proxy.routing.requests import NO_TENANT, Share, Tier
from proxy.routing.settings import Targets

WORKERS = 8
BLOCK_TOKENS = agent_sessions.BLOCK_TOKENS
PHASES = 4  # Of traffic that shifts.


@dataclass(frozen=True)
class Hardware:
    """One worker's costs, and targets that suit it. The figures are round ones, not a GPU's."""

    costs: StepCosts
    kv_tokens: int
    targets: Targets
    max_sequences: int = 256

    def work(self, prompt: int, output: int, cached: int = 0) -> float:
        """The least seconds of a worker's time that a request takes."""
        costs = self.costs
        per_kv_token = costs.kv_token_seconds + costs.step_seconds / self.kv_tokens
        computed = costs.token_seconds * (prompt - cached + output)
        return computed + per_kv_token * output * (prompt + output / 2)

    def sped_up(self, factor: float) -> "Hardware":
        costs, targets = self.costs, self.targets
        seconds = (costs.step_seconds, costs.token_seconds, costs.kv_token_seconds)
        seconds += (costs.transfer_token_seconds,)
        faster = StepCosts(*(each / factor for each in seconds), costs.chunk_tokens)
        ttft, itl = (each and each / factor for each in (targets.ttft, targets.itl))
        return replace(self, costs=faster, targets=Targets(ttft, itl))


HARDWARE = {
    # A small model on one GPU.
    "small": Hardware(StepCosts(0.010, 8e-5, 8e-8, 5e-6, 2048), 450_000, Targets(2.0, 0.05)),
    # A large model on several, with large chunks. Decoding is bound by the KV pool.
    "large": Hardware(StepCosts(0.022, 15e-5, 4e-8, 1e-5, 8192), 200_000, Targets(4.0, 0.05)),
    # Small chunks and batches, dear attention and tight targets.
    "tight": Hardware(StepCosts(0.006, 4e-5, 2e-7, 2e-5, 512), 200_000, Targets(1.0, 0.025), 48),
    # Room for coding agents' contexts.
    "long": Hardware(StepCosts(0.010, 8e-5, 2e-8, 2e-6, 4096), 2_000_000, Targets(5.0, 0.05)),
}


@dataclass(frozen=True)
class Request:
    at: float  # Seconds from the start, or for a later turn from the end of the one before.
    tokens: int
    output: int
    blocks: tuple[int, ...] = ()  # Equal ids mean equal prefixes. With none it shares nothing.
    then: "Request | None" = None  # The conversation's next turn, unless this one is refused.
    share: Share = NO_TENANT
    stream: bool = True


@dataclass(frozen=True)
class Workload:
    name: str
    hardware: Hardware
    seconds: float  # No turn begins later.
    requests: list[Request]  # First turns, in order.

    def sped_up(self, factor: float) -> "Workload":
        def faster(request: Request) -> Request:
            then = request.then and faster(request.then)
            return replace(request, at=request.at / factor, then=then)

        requests = list(map(faster, self.requests))
        return Workload(self.name, self.hardware.sped_up(factor), self.seconds / factor, requests)

    def of(self, share: Share) -> "Workload":
        def owned(request: Request) -> Request:
            return replace(request, share=share, then=request.then and owned(request.then))

        return replace(self, requests=list(map(owned, self.requests)))

    def beside(self, other: "Workload") -> "Workload":
        requests = sorted(self.requests + other.requests, key=lambda request: request.at)
        return replace(self, requests=requests)


Maker = Callable[..., Workload]
"""Takes a load, and optionally `hardware`, `seconds` and `seed`."""

Arrival = tuple[float, int, int]  # The gap before it, its prompt's tokens and its answer's.

# The mean tokens of prompts and of answers.
MIXES = {"long-prompts": (6000, 60), "balanced": (1200, 250), "long-answers": (300, 900)}


def generated(
    name: str,
    mixes: Iterable[tuple[int, int]],
    load: float,
    hardware: Hardware = HARDWARE["small"],
    seconds: float = 120.0,
    seed: int = 0,
) -> Workload:
    """Poisson arrivals with log-normal lengths, in an equal phase for each of the mixes."""
    random = Random(seed)

    def length(mean: int) -> int:
        return max(2, round(min(random.lognormvariate(log(mean) - 0.125, 0.5), 4 * mean)))

    def arrivals(prompt: int, output: int) -> list[Arrival]:
        return [(random.expovariate(1), length(prompt), length(output)) for _ in range(20_000)]

    phases = [arrivals(*mix) for mix in mixes]
    return Workload(name, hardware, seconds, list(_in_turn(phases, load, hardware, seconds)))


def azure(
    name: str,
    traces: Iterable[Path],
    load: float,
    hardware: Hardware = HARDWARE["small"],
    seconds: float = 120.0,
    seed: int = 0,
) -> Workload:
    """Azure's traces in turn (Microsoft, CC BY 4.0). Each phase is from another place in one.

    The lengths and their order are the trace's. Arrivals are Poisson: the code trace is silent for
    most of its hour, so no rate of its own timestamps would be a steady load.
    """
    random, phases = Random(seed), []
    for trace in traces:
        rows = _azure_rows(trace)
        start = random.randrange(len(rows))
        phases.append([(random.expovariate(1), *row) for row in rows[start:] + rows[:start]])
    return Workload(name, hardware, seconds, list(_in_turn(phases, load, hardware, seconds)))


@cache
def _azure_rows(trace: Path) -> list[tuple[int, int]]:
    with trace.open(newline="") as lines:
        rows = csv.DictReader(lines)
        return [(int(row["ContextTokens"]), max(1, int(row["GeneratedTokens"]))) for row in rows]


def _in_turn(
    phases: list[list[Arrival]], load: float, hardware: Hardware, seconds: float
) -> Iterator[Request]:
    length = seconds / len(phases)
    for number, arrivals in enumerate(phases):
        mean_work = fmean(hardware.work(prompt, output) for _, prompt, output in arrivals)
        at = number * length
        for gap, prompt, output in cycle(arrivals):
            if (at := at + gap * mean_work / (load * WORKERS)) >= (number + 1) * length:
                break
            yield Request(at, prompt, output)


# The agents' conversations are cut down, so that a run of minutes reaches a steady state.
AGENT_TURNS = 10
AGENT_CONTEXT = 100_000
AGENT_OUTPUT = 1000
AGENT_PAUSE = 5.0


def agents(
    trace: Path,
    load: float,
    hardware: Hardware = HARDWARE["long"],
    seconds: float = 400.0,
    seed: int = 0,
) -> Workload:
    """Coding agents' conversations (Callan Fox and WEKA, Apache 2.0), with Poisson arrivals."""
    random, conversations, ids = Random(seed), _conversations(trace), count(1)
    works = []
    for turns in conversations:
        known = set(turns[0].blocks(1)) & set(turns[0].blocks(2))  # What all conversations share.
        for turn in turns:
            cached = len(known.intersection(blocks := turn.blocks(1))) * BLOCK_TOKENS
            works.append(hardware.work(turn.tokens, _output(turn), cached))
            known.update(blocks)
    rate = load * WORKERS * len(conversations) / sum(works)
    requests, at = [], 0.0
    while (at := at + random.expovariate(rate)) < seconds:
        copy, then = next(ids), None
        for turn in reversed(random.choice(conversations)):
            pause = min(turn.think, AGENT_PAUSE)
            then = Request(pause, turn.tokens, _output(turn), turn.blocks(copy), then)
        requests.append(replace(then, at=at))
    return Workload("agents", hardware, seconds, requests)


@cache
def _conversations(trace: Path) -> list[list[agent_sessions.Turn]]:
    beginnings = (
        list(takewhile(lambda turn: turn.tokens <= AGENT_CONTEXT, turns[:AGENT_TURNS]))
        for turns in agent_sessions.conversations(trace)
    )
    return list(filter(None, beginnings))


def _output(turn: agent_sessions.Turn) -> int:
    return max(1, min(turn.output, AGENT_OUTPUT))


def documents(like: Workload, at: float, number: int = 500, seed: int = 0) -> Workload:
    """Long documents to summarize, which all arrive at once as batch work."""
    random, share = Random(seed), Share("batch", tier=Tier.FLEX)
    requests = [
        Request(at, random.randint(8000, 24_000), random.randint(100, 400), share=share)
        for _ in range(number)
    ]
    return replace(like, requests=requests)


def about_documents(
    load: float,
    hardware: Hardware = HARDWARE["small"],
    seconds: float = 120.0,
    seed: int = 0,
) -> Workload:
    """Questions about a few documents, which differ with the seed. All of them fit the caches."""
    random, requests, at = Random(seed), [], 0.0
    blocks, question, answer = 8, 800, 150
    document = blocks * BLOCK_TOKENS
    rate = load * WORKERS / hardware.work(document + question, answer, cached=document)
    while (at := at + random.expovariate(rate)) < seconds:
        first = (seed * 12 + random.randrange(12)) * blocks
        tokens = document + random.randint(question // 2, 3 * question // 2)
        output = random.randint(answer // 2, 3 * answer // 2)
        requests.append(Request(at, tokens, output, tuple(range(first, first + blocks))))
    return Workload("about-documents", hardware, seconds, requests)


def standard(
    code: Path | None = None, conversation: Path | None = None, sessions: Path | None = None
) -> dict[str, Maker]:
    """Those that shift have "shifting" in their names."""
    makers: dict[str, Maker] = {
        name: partial(generated, name, [mix]) for name, mix in MIXES.items()
    }
    shifts = [MIXES["long-prompts"], MIXES["long-answers"]] * (PHASES // 2)
    makers["shifting"] = partial(generated, "shifting", shifts, seconds=240.0)
    if code and conversation:
        turns = [code, conversation] * (PHASES // 2)
        makers["azure-shifting"] = partial(azure, "azure-shifting", turns, seconds=240.0)
        makers["azure-code"] = partial(azure, "azure-code", [code])
        makers["azure-conversation"] = partial(azure, "azure-conversation", [conversation])
    if sessions:
        makers["agents"] = partial(agents, sessions)
    return makers
