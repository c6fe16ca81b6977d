"""The tests of `tests/contract`, unchanged, against real vLLM and real SGLang."""

import json
from importlib import import_module
from pathlib import Path

import pytest

from tests.contract import engines as suite
from tests.real import reciter
from tests.real.engines import START_TIMEOUT, start_sglang, start_vllm
from tests.real.tiny_model import KV_BYTES_PER_TOKEN, RANK, write_adapter, write_model

pytestmark = pytest.mark.timeout(2 * START_TIMEOUT)

MOST_AT_ONCE = 2  # Each takes 2 GB or more. With the pairs last, none is started twice.
LAST = {"test_handoff": 1, "test_turns": 2}


def _take_over_the_suite():
    """Pytest collects the tests and fixtures that it finds among this module's names."""
    files = sorted(Path(suite.__file__).parent.glob("test_*.py"))
    names = sorted((file.stem for file in files), key=lambda name: LAST.get(name, 0))
    for module in (suite, *(import_module(f"tests.contract.{name}") for name in names)):
        for name, value in vars(module).items():
            if name.startswith("test_") or isinstance(value, type(suite.engine)):
                assert globals().setdefault(name, value) is value, f"two are called {name}"


_take_over_the_suite()


def launch(name: str, role: str, folder: Path, *, parsers: bool):
    if parsers:
        # SGLang's other backend fails on the tags of a forced call.
        flags = ("--grammar-backend", "xgrammar") if name == "sglang" else ()
        return reciter.start(name, role, folder, *flags)
    adapter = f"{suite.ADAPTER}={folder / suite.ADAPTER}"
    arguments = (
        *(role, folder / "model", folder, "--chat-template", suite.TEMPLATE),
        *("--default-chat-template-kwargs", json.dumps(suite.TEMPLATE_DEFAULTS)),
        *("--enable-lora", "--max-lora-rank", RANK),
    )
    if name == "sglang":
        return start_sglang(
            *(*arguments, "--lora-paths", adapter, "--lora-backend", "torch_native"),
            *("--context-length", suite.CONTEXT, "--max-total-tokens", suite.SGLANG_POOL),
            *("--page-size", suite.BLOCK, "--admin-api-key", suite.ADMIN_KEY),
        )
    return start_vllm(
        *(*arguments, "--lora-modules", adapter, "--served-model-name", suite.MODEL, suite.ALIAS),
        *("--max-model-len", suite.CONTEXT, "--block-size", suite.BLOCK),
        *("--kv-cache-memory-bytes", suite.VLLM_CACHE * KV_BYTES_PER_TOKEN),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        env={
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            "VLLM_SERVER_DEV_MODE": "1",  # For `/reset_prefix_cache`.
            "TORCHDYNAMO_DISABLE": "1",  # Or the first request for logprobs compiles for a minute.
        },
    )


@pytest.fixture(scope="module")
def start_engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("contract")
    write_model(folder / "model")
    for seed, adapter in enumerate((suite.ADAPTER, suite.SPARE_ADAPTER), start=1):
        write_adapter(folder / adapter, seed)
    running = {}  # The one that was last wanted comes last.

    def start(name, role, *, parsers=False):
        worker = running.pop((name, role, parsers), None)
        if len(running) == MOST_AT_ONCE:
            running.pop(next(iter(running))).process.close()
        started = worker or launch(name, role, folder, parsers=parsers)
        running[name, role, parsers] = started
        if not worker:
            started.wait_healthy(START_TIMEOUT)
        return suite.Engine(name, started.url, folder)

    yield start
    for worker in running.values():
        worker.process.close()
