"""`python -m benchmarks.overhead.apis`: what Messages and Responses cost, beside the chat route.

Each API gets a proxy of its own and the same conversations. All are loaded at once, since the
machine's speed drifts by more than the gaps that matter here.
"""

import json
import statistics
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import click

from benchmarks import release
from benchmarks.overhead import report, routers
from benchmarks.overhead.cases import CONCURRENCY, Figures, Run, measure
from benchmarks.overhead.conversations import APIS, Conversation
from tests.harness.process import clean_up_on_sigterm

MOST_FOR_TRANSLATION = 1.5
EARLIER = "earlier chat"

# Each case takes about a second of each proxy's CPU, which the kernel counts in hundredths.
AGENTS = 64
FIRST_ROUNDS = 10
STREAMS = 60  # Four proxies must keep up with so many each, on two cores.
STREAM_TOKENS = 450


@dataclass(frozen=True)
class Case:
    title: str
    measure: Callable[..., Awaitable[Figures]]  # Of a run, and its `api`.
    cache_aware: bool = False
    record: Mapping[str, object] = field(default_factory=dict)


async def questions(run: Run, *, api: str, count: int) -> Figures:
    chats = (Conversation(run.writer.text(2000)) for _ in range(count))
    return await run.cpu_per_request([chat.request(api, 16) for chat in chats])


async def agents_turns(run: Run, *, api: str, turns: int, stream: bool = False) -> Figures:
    agents = _agents(run, AGENTS)
    first, requests = [agent.request(api, 16) for agent in agents], []
    for _ in range(turns):
        agents = [agent.after(1, run.writer) for agent in agents]
        requests += [agent.request(api, 16, stream=stream) for agent in agents]
    await run.client.closed_loop(first, CONCURRENCY)  # Only now, so that all start together.
    return await run.cpu_each(len(requests), run.client.closed_loop(requests, CONCURRENCY))


async def tokens(run: Run, *, api: str, tools: bool = False, thinks: bool = False) -> Figures:
    chats = [Conversation(run.writer.text(200)) for _ in range(STREAMS)]
    if tools:
        chats = _agents(run, STREAMS, thinks=thinks)
    requests = [chat.request(api, STREAM_TOKENS, stream=True) for chat in chats]
    await run.client.closed_loop([chat.request(api, 9, stream=True) for chat in chats], STREAMS)
    return await run.cpu_per_token(requests, STREAM_TOKENS)


def _agents(run: Run, count: int, *, thinks: bool = False) -> list[Conversation]:
    """They share a system prompt and tools, and each has a task and a history of its own."""
    writer = run.writer
    agent = Conversation.of_agent(writer, thinks=thinks)
    tasks = (replace(agent, question=writer.text(200)) for _ in range(count))
    return [task.after(FIRST_ROUNDS, writer) for task in tasks]


CASES = {
    "request": Case("2 KB request, round robin", partial(questions, count=6000)),
    "request-cached": Case("2 KB request, cache-aware", partial(questions, count=3000), True),
    "agent": Case("Agent's request, round robin", partial(agents_turns, turns=30)),
    "agent-cached": Case("Agent's request, cache-aware", partial(agents_turns, turns=20), True),
    "agent-streamed": Case(
        "Agent's request, streamed, round robin", partial(agents_turns, turns=20, stream=True)
    ),
    "token": Case("Token of text", tokens),
    "tool-token": Case("Token of text and a call", partial(tokens, tools=True)),
    "reasoning-token": Case(
        "Token of reasoning, text and a call",
        partial(tokens, tools=True, thinks=True),
        record={"reasoning_logprobs": True},  # As SGLang's, when it has a reasoning parser.
    ),
}


@click.command()
@click.option("--only", multiple=True, type=click.Choice(list(CASES)), help="Cases. [default: all]")
@click.option("--api", "apis", multiple=True, type=click.Choice(list(APIS)), help="[default: all]")
@click.option(
    "--beside",
    metavar="COMMIT",
    callback=release.source_option,
    help="Compare chat with this one's.",
)
@click.option("--repeats", type=click.IntRange(min=1), default=3, show_default=True)
@click.option("--out", type=Path, help="A folder for apis.json.")
def main(
    only: tuple[str, ...],
    apis: tuple[str, ...],
    beside: Path | None,
    repeats: int,
    out: Path | None,
) -> None:
    """Measure the CPU of each API. --only and --api may be repeated, and chat always runs."""
    clean_up_on_sigterm()
    entrants = {api: (api, None) for api in ("chat", *(apis or APIS))}
    entrants |= {EARLIER: ("chat", beside)} if beside else {}
    results = {case: {name: [] for name in entrants} for case in only or CASES}
    with tempfile.TemporaryDirectory() as folder:
        pools = routers.Pools(Path(folder))
        for repeat in range(repeats):
            for name, samples in results.items():
                order = dict(sorted(entrants.items(), reverse=bool(repeat % 2)))
                cpu = contest(CASES[name], order, pools, Path(folder), f"{name} {repeat}")
                for entrant, each in cpu.items():
                    samples[entrant].append(each)
                figures = ", ".join(f"{entrant} {each:.1f}" for entrant, each in cpu.items())
                click.echo(f"{repeat + 1}/{repeats} {name}: {figures}", err=True)
        pools.process.close()
    click.echo(table(results))
    if out:
        out.mkdir(parents=True, exist_ok=True)
        (out / "apis.json").write_text(json.dumps(results, indent=1) + "\n")


def contest(
    case: Case,
    entrants: Mapping[str, tuple[str, Path | None]],
    pools: routers.Pools,
    logs: Path,
    seed: str,
) -> dict[str, float]:
    """Each entrant's microseconds of CPU. An entrant is an API, and the source that serves it."""
    start = partial(routers.start_muster, cache_aware=case.cache_aware, record=case.record)
    with ExitStack() as stack:
        loads = [
            (partial(case.measure, api=api), stack.enter_context(start(pools, logs, source)))
            for api, source in entrants.values()
        ]
        figures = measure(loads, pools, seed)
    return {name: each["cpu"] for name, each in zip(entrants, figures, strict=True)}


def table(results: dict[str, dict[str, list[float]]]) -> str:
    others = [name for name in next(iter(results.values())) if name != "chat"]
    ratios = [f"chat / {name}" if name == EARLIER else f"{name} / chat" for name in others]
    lines = [["CPU", "chat, µs", *ratios], ["---"] * (len(others) + 2)]
    for case, samples in results.items():
        chat = samples["chat"]
        verdicts = (
            report.paired_verdict(chat, samples[name], release.MOST_DEARER)
            if name == EARLIER
            else report.paired_verdict(samples[name], chat, MOST_FOR_TRANSLATION)
            for name in others
        )
        lines.append([CASES[case].title, f"{statistics.median(chat):.1f}", *verdicts])
    return report.markdown(lines)


if __name__ == "__main__":
    main()
