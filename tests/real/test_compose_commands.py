"""The engines' own parsers, on the command lines of the compose files for GPU workers."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.real.engines import BIN, SGLANG

HERE = Path(__file__).parent
COMPOSE = HERE.parents[1] / "deploy/compose"
PYTHONS = {"vllm": BIN / "python", "sglang": SGLANG[0]}
ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
_VARIABLE = re.compile(r"\$\{(?P<name>\w+)(?::-(?P<default>[^}]*)|:\?[^}]*)?\}")


def engine_service(engine, role):
    """As compose would fill it in."""
    settings = {"MODEL": "some/model", "NODE_ADDRESS": "127.0.0.7", "ROLE": role}
    settings["KV_ROLE"] = ROLES[role]
    text = (COMPOSE / f"worker-{engine}.yaml").read_text()
    text = _VARIABLE.sub(lambda found: found["default"] or settings[found["name"]], text)
    return yaml.safe_load(text)["services"]["engine"]


def parse(engine, command_lines):
    """For each command line, the options that the engine makes of it, or None if it refuses."""
    if not PYTHONS[engine].exists():
        pytest.skip(f"{engine} is not installed: run scripts/get-{engine}")
    done = subprocess.run(
        [PYTHONS[engine], HERE / "parse_arguments.py", engine, json.dumps(command_lines)],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def assert_known_variables(engine, service):
    [package] = PYTHONS[engine].parents[1].glob(f"lib/*/site-packages/{engine}")
    for name in service["environment"]:
        assert any(f'"{name}"'.encode() in path.read_bytes() for path in package.rglob("*.py")), (
            name
        )


def test_vllm_takes_its_files_flags():
    services = [engine_service("vllm", role) for role in ROLES]
    commands = [service["entrypoint"][1:] + service["command"] for service in services]
    misspelt = [argument.replace("replay_", "resend_") for argument in commands[0]]
    *parsed, refused = parse("vllm", [*commands, misspelt])

    assert refused is None
    for options, kv_role in zip(parsed, ROLES.values(), strict=True):
        assert (options["host"], options["port"]) == ("127.0.0.7", 8001)
        assert options["enable_prompt_tokens_details"]
        assert options["kv_transfer_config"]["kv_role"] == kv_role
        assert options["kv_events_config"]["publisher"] == "zmq"
    assert_known_variables("vllm", services[0])


def test_sglang_takes_its_files_flags():
    services = [engine_service("sglang", role) for role in ROLES]
    assert services[0]["command"][:3] == ["python3", "-m", "sglang.launch_server"]
    commands = [service["command"][3:] for service in services]
    misspelt = [argument.replace("replay_", "resend_") for argument in commands[0]]
    *parsed, refused = parse("sglang", [*commands, misspelt])

    assert refused is None
    for options, role in zip(parsed, ROLES, strict=True):
        assert (options["host"], options["port"]) == ("127.0.0.7", 8001)
        assert options["enable_cache_report"]
        assert options["disaggregation_mode"] == role
        assert options["kv_events_config"]["publisher"] == "zmq"
    assert_known_variables("sglang", services[0])
