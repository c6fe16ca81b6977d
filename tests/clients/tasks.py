"""Real agents, each with a task that takes a tool call, and with its own retries off."""

import json
import re
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.clients.isolation import run_isolated
from tests.harness import Proxy, Worker, wait_until
from tests.harness.scrapes import Scrape

ROOT = Path(__file__).parents[2]
INSTALLED = ROOT / ".engines/clients"  # By `scripts/get-clients`.


@dataclass(frozen=True)
class Outcome:
    """A task as its client saw it, less the line breaks that engines' parsers leave around text."""

    reasoning: list[str]  # Of each turn.
    texts: list[str]
    calls: list[tuple[str, dict]]  # Those that the client carried out.

    @classmethod
    def of(cls, reasoning, texts, calls) -> "Outcome":
        return cls([*map(str.strip, reasoning)], [*map(str.strip, texts)], [*map(tuple, calls)])


def anthropic_loop(model: str, home: Path, proxy: Proxy, watch) -> Outcome:
    command = [sys.executable, "-I", Path(__file__).with_name("anthropic_loop.py"), model]
    return Outcome.of(**run_isolated(command, home, proxy, watch)[0])


def agents_sdk(model: str, home: Path, proxy: Proxy, watch) -> Outcome:
    program = Path(__file__).with_name("agents_sdk_loop.py")
    command = [INSTALLED / "bin/python", "-I", program, model]
    return Outcome.of(**run_isolated(command, home, proxy, watch)[0])


def codex(model: str, home: Path, proxy: Proxy, watch) -> Outcome:
    """With the manual's configuration, and so with its whole prompt and all its usual tools."""
    (config,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.DOTALL)
    (home / ".codex").mkdir(parents=True)
    (home / ".codex/config.toml").write_text(config)
    settings = (
        "model_providers.muster.request_max_retries=0",
        "model_providers.muster.stream_max_retries=0",
        "analytics.enabled=false",
        "check_for_update_on_startup=false",
    )
    (program,) = INSTALLED.glob("lib/*/site-packages/codex_cli_bin/bin/codex")
    command = [program, "exec", "--json", "--skip-git-repo-check", "--sandbox", "workspace-write"]
    command += [*(f"--config={each}" for each in settings), "--model", model, "Write hello.txt."]
    events = run_isolated(command, home, proxy, watch)
    assert events[-1]["type"] == "turn.completed", events
    # What it prints leaves reasoning out, but the history that it saves has every item.
    (history,) = home.glob(".codex/sessions/**/*.jsonl")
    entries = map(json.loads, history.read_text().splitlines())
    items = [entry["payload"] for entry in entries if entry["type"] == "response_item"]
    return Outcome.of(
        [item["content"][0]["text"] for item in items if item["type"] == "reasoning"],
        [item["content"][0]["text"] for item in items if item.get("role") == "assistant"],
        [(item["name"], json.loads(item["arguments"])) for item in items if "arguments" in item],
    )


def run_through_a_kill(
    task: Callable[..., Outcome], model: str, home: Path, proxy: Proxy, decoders: list[Worker]
) -> Outcome:
    """Run a task in peace, and then again in `home` with a kill, which must not change its outcome.

    The worker that generates the first turn dies once its reasoning is over and its text has begun.
    """
    unbroken = task(model, home / "in-peace", proxy, lambda _: None)
    killed = []

    def kill_in_the_text(answer: bytes):
        if not killed and re.search(rb'"(text_delta|response\.output_text\.delta)"', answer):
            serving = re.search(rb"(?:generation|aggregated)=([^;@]+)", answer)[1].decode()
            killed.extend(worker for worker in decoders if worker.id == serving)
            killed[0].process.freeze()  # At once, since finding its children takes many tokens.
            killed[0].process.kill()

    before = _counts(proxy)
    outcome = task(model, home, proxy, kill_in_the_text)
    assert outcome == unbroken
    (victim,) = killed
    # One request for each of the two turns, so the client did not ask for the first one again.
    assert _counts(proxy) - before == Counter(answered=2, resumed=1)
    assert f"{victim.id} closed the connection" in proxy.process.log
    return outcome


def _counts(proxy: Proxy) -> Counter:
    """Leaves out the 400 with which Anthropic's tool runner learns that no threads are stored."""
    wait_until(lambda: proxy.state()["requests"] == 0)
    scrape, counts = Scrape(proxy.admin), Counter()
    for sample in scrape.series("muster_proxy_requests_total"):
        if (status := sample.labels["status"]) != "400":
            counts["answered" if status == "200" else status] += sample.value
    counts["resumed"] = sum(sample.value for sample in scrape.series("muster_proxy_resumes_total"))
    return counts
