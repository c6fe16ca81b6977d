"""`python -m benchmarks.overhead.dynamo`: the CPU of Dynamo's frontend, beside Muster's.

That frontend cannot call plain HTTP workers, so it gets Dynamo's own simulated ones, whose CPU is
not counted. Only chats that are routed by cache are measured, since there both render the template,
tokenize, match blocks and make two legs. Even so the work differs: Dynamo sends its workers token
ids and detokenizes their answers, while Muster sends and relays text. Dynamo does that for every
prompt and token under every policy, so the other cases would set its tokenizer against no work.
"""

import gc
import json
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
import uvloop

from benchmarks.overhead import report, routers
from benchmarks.overhead.cases import CASES, Case, Run, measure
from benchmarks.overhead.client import Client, WrongAnswer
from benchmarks.overhead.requests import Writer
from benchmarks.overhead.workers import MODEL
from benchmarks.peers import ONE_THREAD, install_dynamo, require_loopback_only
from devengine import DEFAULT_MODEL
from devengine.download import download
from tests.harness import Process, Service, free_port
from tests.harness.process import clean_up_on_sigterm

COMPARABLE = ("chat", "turn", "agent")
TOKENIZERS = ("fastokens", "basetenkenizer", "default")
CONTEXT = 2**18  # The frontend refuses what the model's config has no room for.
SPEED_UP = 1e9  # Of its simulated workers. They were slower at 0, which is said to be infinite.
START_TIMEOUT = 60  # Its workers start one after another.
_CHEAPEST = ONE_THREAD | {
    "DYN_RUNTIME_NUM_WORKER_THREADS": "1",
    "DYN_TOKENIZER_CACHE": "1",  # A later turn tokenizes only what is new.
    "DYN_TOKENIZER_CACHE_BYTES": str(2**30),
    "DYN_LOG": "error",
}


class _AnyAnswer(Client):
    """Dynamo's simulated workers answer with random tokens."""

    def __exit__(self, *error: object) -> None:
        exchanges, self.exchanges = self.exchanges, []
        super().__exit__(*error)
        for each in exchanges:
            if each.status != 200 or b'"finish_reason"' not in b"".join(each.body):
                raise WrongAnswer(f"{each.status} {b''.join(each.body)!r}")


@contextmanager
def start_dynamo(case: Case, tokenizer: str, logs: Path) -> Iterator[routers.Router]:
    python, port = install_dynamo() / "bin/python", free_port()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        env = _CHEAPEST | {"DYN_DISCOVERY_BACKEND": "file", "DYN_FILE_KV": str(folder / "kv")}

        def spawn(module: str, *flags: object) -> Process:
            command = [python, "-m", f"dynamo.{module}", *flags]
            return stack.enter_context(Process(command, logs, name=module, env=env))

        model = _model(folder / "model", case.record.get("chat_template"))
        mockers = [
            spawn(
                *("mocker", "--model-path", model, "--model-name", MODEL),
                *("--disaggregation-mode", role, "--num-workers", routers.WORKERS_PER_ROLE),
                *("--speedup-ratio", SPEED_UP, "--max-num-batched-tokens", CONTEXT),
                *("--block-size", 64, "--no-enable-prefix-caching", "--kv-transfer-bandwidth", 0),
            )
            for role in ("prefill", "decode")
        ]
        # Like Muster in this benchmark, it has no KV events to read, and remembers what it routed.
        frontend = spawn(
            *("frontend", "--http-host", "127.0.0.1", "--http-port", port),
            *("--router-mode", "kv", "--no-router-kv-events", "--router-event-threads", 1),
            *("--tokenizer", tokenizer, "--no-tokenizer-fallback"),
        )
        service = Service(f"http://127.0.0.1:{port}", frontend)

        def is_serving() -> bool:
            instances = service.get("/health").json().get("instances", [])
            workers = sum(each["endpoint"] == "generate" for each in instances)
            assert workers == 2 * routers.WORKERS_PER_ROLE, [each.log[-2000:] for each in mockers]
            chat = {"model": MODEL, "messages": [{"role": "user", "content": "A"}], "max_tokens": 2}
            answer = service.post("/v1/chat/completions", chat)
            assert answer.is_success, answer.text + frontend.log[-2000:]
            return True

        frontend.wait_until(is_serving, timeout=START_TIMEOUT)
        yield routers.Router(service)


def _model(folder: Path, template: object) -> Path:
    """The tokenizer and the template that Muster's workers name."""
    shutil.copytree(download(DEFAULT_MODEL), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    # Dynamo's fast tokenizers lack the step that splits digits, of which this prose has few.
    steps = json.loads((folder / "tokenizer.json").read_text())["pre_tokenizer"]["pretokenizers"]
    [bytewise] = [step for step in steps if step["type"] != "Digits"]
    changes = {
        "tokenizer.json": {"pre_tokenizer": bytewise},
        "config.json": {"max_position_embeddings": CONTEXT},
        "tokenizer_config.json": {"chat_template": template} if template else {},
    }
    for name, fields in changes.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | fields))
    return folder


def _cpu_of_dynamo(case: Case, router: routers.Router, pools: routers.Pools, seed: str) -> float:
    async def load() -> float:
        with _AnyAnswer(router.service.url) as client:
            return (await case.measure(Run(router, pools, client, Writer(seed))))["cpu"]

    gc.collect()
    return uvloop.run(load())


@click.command(context_settings={"show_default": True})
@click.option("--only", multiple=True, type=click.Choice(COMPARABLE), default=COMPARABLE)
@click.option("--tokenizer", type=click.Choice(TOKENIZERS), default=TOKENIZERS[0], help="Dynamo's.")
@click.option("--repeats", type=click.IntRange(min=1), default=3)
def main(only: tuple[str, ...], tokenizer: str, repeats: int) -> None:
    """Measure the CPU of Dynamo's frontend and of Muster, which take turns."""
    clean_up_on_sigterm()
    require_loopback_only()
    lines = [["Microseconds of CPU", "muster", "dynamo", "Muster / Dynamo"], ["---"] * 4]
    with tempfile.TemporaryDirectory() as folder:
        pools = routers.Pools(logs := Path(folder))
        for name in only:
            case, runs = CASES[name], []
            with (
                routers.start("muster", pools, logs, cache_aware=True, record=case.record) as ours,
                start_dynamo(case, tokenizer, logs) as theirs,
            ):
                for seed in (f"{name} {repeat}" for repeat in range(repeats)):
                    [figures] = measure([(case.measure, ours)], pools, seed)
                    runs.append((figures["cpu"], _cpu_of_dynamo(case, theirs, pools, seed)))
                    click.echo(f"{seed}: {runs[-1][0]:.0f} and {runs[-1][1]:.0f}", err=True)
            muster, dynamo = map(statistics.median, zip(*runs, strict=True))
            lines.append([case.title, f"{muster:.0f}", f"{dynamo:.0f}", f"{muster / dynamo:.2f}"])
        pools.process.close()
    click.echo(report.markdown(lines))


if __name__ == "__main__":
    main()
