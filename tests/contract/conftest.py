"""The contract suite against the devengine."""

import json
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.contract.engines")

from tests.contract import engines as suite  # noqa: E402
from tests.contract.engines import engine, parsing, route, sglang, vllm  # noqa: E402, F401
from tests.harness import Process, Service, free_ports, muster  # noqa: E402

ADAPTERS = Path("/adapters")  # The devengine never opens one.
PARSERS = ("--reasoning-parser", "qwen3", "--tool-call-parser", "hermes")
TEMPLATE = (
    *("--chat-template", suite.TEMPLATE),
    *("--default-chat-template-kwargs", json.dumps(suite.TEMPLATE_DEFAULTS)),
)
FLAGS = {
    "vllm": (
        *("--served-model-alias", suite.ALIAS, "--kv-events-topic", ""),
        *("--cache-blocks", suite.VLLM_CACHE // suite.BLOCK),
    ),
    "sglang": ("--max-total-tokens", suite.SGLANG_POOL, "--admin-api-key", suite.ADMIN_KEY),
}


@pytest.fixture(scope="session")
def start_engine(tmp_path_factory):
    logs = tmp_path_factory.mktemp("contract")

    @cache
    def start(name, role, *, parsers=False):
        port, bootstrap, events = free_ports(3)
        command = muster(
            *("devengine", "--simulated", "--engine", name, "--role", role, "--port", port),
            *("--served-model-name", suite.MODEL, "--bootstrap-port", bootstrap),
            *("--lora", f"{suite.ADAPTER}={ADAPTERS / suite.ADAPTER}"),
            *("--max-model-len", suite.CONTEXT, "--block-size", suite.BLOCK),
            *("--generation-config", suite.GENERATION_CONFIG, *(PARSERS if parsers else TEMPLATE)),
            *("--kv-events-endpoint", f"tcp://127.0.0.1:{events}", *FLAGS[name]),
        )
        process = stack.enter_context(Process(command, logs, name=f"{name}-{role}"))
        service = Service(f"http://127.0.0.1:{port}", process)
        service.wait_healthy()
        return suite.Engine(name, service.url, ADAPTERS)

    with ExitStack() as stack:
        yield start
