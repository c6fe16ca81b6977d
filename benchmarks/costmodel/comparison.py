"""Plays the same scenarios on the model and on another engine, and fits the model's costs."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

from benchmarks.peers import install_dynamo
from devengine import DEFAULT_MODEL
from devengine.core.batching import Batch, Job, StepCosts
from devengine.download import download
from tests.harness import Process
from tests.real import engines, tiny_model

BLOCK_TOKENS = 32  # The smallest that vLLM has on the CPU.
REPEATS = 3  # Of the timed scenarios. A step's least time counts.
TIMEOUT = 1800
ISOLATED = Path(__file__).parents[2] / "scripts/loopback-only"


class Scenario(NamedTuple):
    chunk: int
    requests: list[tuple[int, int, int]]  # The step that it arrives before, its prompt, its answer.


class Step(NamedTuple):
    tokens: int
    context: int
    gained: list[int]


def model(scenario: Scenario, kv_tokens: int) -> tuple[list[Step], int]:
    """The model's steps, and its number of preemptions."""
    unit = 2**32  # With these costs, one number of seconds spells both counts.
    batch = Batch(StepCosts(0, unit, 1, 0, scenario.chunk), kv_tokens)
    jobs = {Job(prompt): index for index, (_, prompt, _) in enumerate(scenario.requests)}
    steps = []
    while batch.running or batch.waiting or len(steps) <= scenario.requests[-1][0]:
        for job, index in jobs.items():
            if scenario.requests[index][0] == len(steps):
                batch.add(job)
        counts, gained = divmod(int(batch.begin_step() or 0), unit), batch.end_step()
        steps.append(Step(*counts, sorted(jobs[job] for job in gained)))
        for job in gained:
            if job.generated == scenario.requests[jobs[job]][2]:
                batch.remove(job)
    return steps, batch.preemptions


def against_vllm() -> Iterator[str]:
    yield from _vllm_schedules()
    yield from _vllm_times()


def _vllm_schedules() -> Iterator[str]:
    """With the model of two layers, since only the order of events matters."""
    random, pool = Random(0), 2048

    def traffic(number, every, prompt, output):
        lengths = [(random.randint(8, prompt), random.randint(2, output)) for _ in range(number)]
        return [(every * index, *each) for index, each in enumerate(lengths)]

    roomy = [Scenario(chunk, traffic(40, 3, 250, 20)) for chunk in (64, 128, 512)]
    crowded = [Scenario(128, traffic(30, 2, 300, 400)) for _ in range(3)]
    with tempfile.TemporaryDirectory() as folder:
        weights = tiny_model.write_model(Path(folder) / "model")
        played = _on_vllm(weights, pool, roomy + crowded)
    same = total = 0
    for scenario, theirs in zip(roomy, played, strict=False):
        ours, _ = model(scenario, pool)
        total += max(len(ours), len(theirs))
        pairs = zip(ours, theirs, strict=False)
        same += sum((a.tokens, a.gained) == (b["tokens"], b["gained"]) for a, b in pairs)
    yield f"With room in the pool, {same} of {total} steps have the same tokens and requests."
    steps = [step for scenario in played[len(roomy) :] for step in scenario]
    victims = [(step["preempted"], step["running"]) for step in steps if step["preempted"]]
    count = sum(len(gone) for gone, _ in victims)
    newest = sum(len(gone) for gone, running in victims if gone == sorted(running)[-len(gone) :])
    ours = [model(scenario, pool) for scenario in crowded]
    yield (
        f"With a full pool, vLLM preempts {count} times, {newest} of them the newest request, and"
        f" takes {len(steps)} steps. The model preempts {sum(n for _, n in ours)} times, and takes"
        f" {sum(len(each) for each, _ in ours)} steps."
    )


def _vllm_times() -> Iterator[str]:
    pool, chunks = 8192, (64, 256, 512)
    # Answers of unlike lengths make a batch shrink, so that one scenario has every size.
    scenarios = [
        Scenario(512, [(0, 32, 2 + index) for index in range(32)]),
        Scenario(512, [(0, 800, 16 + 3 * index) for index in range(8)]),
        *(Scenario(chunk, [*[(0, 16, 12 + 2000 // chunk)] * 4, (5, 2000, 4)]) for chunk in chunks),
    ]
    played = _on_vllm(download(DEFAULT_MODEL), pool, scenarios * REPEATS)
    repeats = [
        np.array([[step["seconds"] for step in run] for run in played[index :: len(scenarios)]])
        for index in range(len(scenarios))
    ]
    times = [each.min(axis=0) for each in repeats]
    steps = [step for scenario in scenarios for step in model(scenario, pool)[0]]
    if [step.tokens for step in steps] != [s["tokens"] for r in played[: len(times)] for s in r]:
        raise RuntimeError("vLLM's steps are not the model's, so their times cannot be compared")
    features, seconds = np.array([(1, s.tokens, s.context) for s in steps]), np.concatenate(times)
    decodes = np.array([step.tokens <= 32 and step.tokens == len(step.gained) for step in steps])
    noise = np.concatenate([np.median(each, axis=0) / each.min(axis=0) - 1 for each in repeats])
    yield f"A step's median repeat is typically {np.median(noise):.0%} above its least."
    yield "All steps: " + _fit(features, seconds)
    yield "Steps that only decode: " + _fit(features[decodes], seconds[decodes])
    for chunk, taken in zip(chunks, times[-len(chunks) :], strict=True):
        full = taken[5 : 5 + 2000 // (chunk - 4)]
        yield (
            f"Chunks of {chunk} stretch four streams' gaps from {1000 * np.median(taken[1:5]):.0f}"
            f" ms to {1000 * full[0]:.0f} ms at the start of a prompt of 2,000 tokens, and"
            f" {1000 * full[-1]:.0f} ms near its end."
        )


def against_mocker() -> Iterator[str]:
    """It tells of requests, not of steps. Their times are linear in the costs all the same."""
    random, pool = Random(0), 262_144

    def crowd(chunk, size, prompt, output):
        lengths = random.sample(range(output // 2, output + size), size)
        return Scenario(chunk, [(0, random.randint(prompt // 2, prompt), n) for n in lengths])

    shapes = [(size, prompt) for size in (1, 4, 16, 48) for prompt in (256, 1024, 4096)]
    for chunks in ((512,), (2048,), (8192,), (512, 2048, 8192)):
        scenarios = [crowd(chunk, *shape, 200) for chunk in chunks for shape in shapes]
        features, seconds = [], []
        for scenario, records in zip(scenarios, _on_mocker(pool, scenarios), strict=True):
            steps, _ = model(scenario, pool)
            spent = np.cumsum([(1, step.tokens, step.context) for step in steps], axis=0)
            for index, record in enumerate(records):
                own = spent[[index in step.gained for step in steps]]
                features += [own[0], (own[-1] - own[0]) / (len(own) - 1)]
                seconds += [record["ttft"], record["itl"]]
        fit = _fit(np.array(features), np.array(seconds))
        yield f"TTFTs and ITLs with chunks of {' and '.join(map(str, chunks))}: {fit}"
    crowded = [crowd(2048, 40, 1000, 1500) for _ in range(3)]
    played = _on_mocker(32_768, crowded)
    theirs = sum(record["preemptions"] for records in played for record in records)
    ours = sum(model(scenario, 32_768)[1] for scenario in crowded)
    oldest = min(i for records in played for i, each in enumerate(records) if each["preemptions"])
    yield (
        f"With a full pool, it preempts {theirs} times, and never the oldest {oldest} of 40"
        f" requests. The model preempts {ours} times."
    )


def _fit(features: np.ndarray, seconds: np.ndarray) -> str:
    """By least squares of the relative error, or the few long steps would decide everything."""
    costs, *_ = np.linalg.lstsq(features / seconds[:, None], np.ones(len(seconds)))
    misses = features @ costs - seconds
    errors, r2 = abs(misses) / seconds, 1 - np.mean(misses**2) / np.var(seconds)
    a, b, c = costs
    return (
        f"a = {a:.2g} s, b = {b:.2g} s, c = {c:.2g} s over {len(seconds)} times; R² = {r2:.3f};"
        f" the error is {np.median(errors):.0%} at the median, {np.quantile(errors, 0.9):.0%} at"
        f" p90 and {errors.max():.0%} at worst."
    )


def _on_vllm(weights: Path, kv_tokens: int, scenarios: list[Scenario]) -> list:
    env = engines.ALONE | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    command = [engines.BIN / "python", Path(__file__).with_name("on_vllm.py")]
    return _play(command, env, model=str(weights), kv_tokens=kv_tokens, scenarios=scenarios)


def _on_mocker(kv_tokens: int, scenarios: list[Scenario]) -> list:
    folder = install_dynamo()
    # Some of Dynamo's sockets bind every address.
    command = [ISOLATED, folder / "bin/python", Path(__file__).with_name("on_mocker.py")]
    return _play(command, {}, kv_tokens=kv_tokens, scenarios=scenarios)


def _play(command: list, env: dict[str, str], **job) -> list:
    with tempfile.TemporaryDirectory() as name:
        asked, answered = Path(name) / "job.json", Path(name) / "result.json"
        asked.write_text(json.dumps(job | {"block_tokens": BLOCK_TOKENS}))
        with Process([*command, asked, answered], Path(name), env=env) as process:
            if process.wait(TIMEOUT):
                raise RuntimeError(f"{command[-1].name} failed:\n{process.log[-4000:]}")
        return json.loads(answered.read_text())
