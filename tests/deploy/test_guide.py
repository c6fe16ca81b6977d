"""docs/guide.md works as it is written.

Each block that begins with "# On HOST" is saved or run in that host's copy of deploy/compose. The
hosts are two loopback addresses. Compose itself reads the guide's files, but their services run as
plain processes: vLLM is the devengine, and one proxy listens in the place of HAProxy.
"""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from devengine import SIMULATED_TOKENIZER
from tests.harness import free_port, http, muster, wait_until

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"```\w+\n# On ([\w-]+)(?:, as (\S+))?\n(.*?)```", re.DOTALL)
# Here `docker compose up --detach` only writes down what it would start.
PRELUDE = f"""
muster() {{ "{sys.executable}" -m muster "$@"; }}
docker() {{
  words="$*"
  command docker ${{words%up --detach}} config --format json >"$(mktemp stack.XXXXXX)"
}}
"""


def has_compose():
    asking = ["docker", "compose", "version"]
    return shutil.which("docker") and subprocess.run(asking, capture_output=True).returncode == 0


def run(script, folder):
    env = {name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR") if name in os.environ}
    env |= {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    # These two listen on 127.0.0.1, which the hosts share here.
    env |= {name: str(free_port()) for name in ("KV_EVENTS_PORT", "KV_REPLAY_PORT")}
    ran = subprocess.run(
        ["sh", "-ec", PRELUDE + script], cwd=folder, env=env, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def processes(services, folder):
    """The name, command and variables of the process that stands for each service."""
    etcd = shutil.which("etcd") or ROOT / ".tools/bin/etcd"
    for name, service in services.items():
        command, env = service["command"], service["environment"]
        if name == "etcd":
            yield name, [etcd], env | {"ETCD_DATA_DIR": str(folder / "etcd")}
        elif name == "engine":
            stand_in = [sys.executable, ROOT / "tests/compose/stand_in.py", "vllm", *command]
            yield name, stand_in, env | {"CUDA_VISIBLE_DEVICES": "0", "PYTHONPATH": str(ROOT)}
        elif name == "agent":
            yield name, muster(*command), env | {"MUSTER_TOKENIZER": str(SIMULATED_TOKENIZER)}
        elif name == "proxy-1":
            port = services["balancer"]["environment"]["API_BIND"].rpartition(":")[2]
            yield name, muster(*command), env | {"MUSTER_PORT": port}
        elif name == "monitor":
            yield name, muster(*command), env


@pytest.mark.timeout(240)  # A dozen cold starts, on a busy machine.
@pytest.mark.skipif(sys.platform != "linux", reason="it needs several loopback addresses")
def test_the_guide_leads_to_an_answer_a_sound_cluster_targets_and_a_key(spawn, tmp_path):
    if not has_compose():
        pytest.skip("Docker Compose is not installed")
    subnet = f"127.{random.randrange(1, 255)}.{random.randrange(255)}."
    guide = (ROOT / "docs/guide.md").read_text().replace("10.0.0.", subnet)
    blocks = BLOCK.findall(guide)
    assert len(blocks) == guide.count("```") // 2 - 1  # All but the one that installs Muster.

    session = ""  # What is typed into one shell on gpu-1, once the cluster is ready.
    for host, file, text in blocks:
        if not (folder := tmp_path / host).exists():
            shutil.copytree(ROOT / "deploy/compose", folder)
        if file:
            (folder / file).write_text(text)
        elif text.startswith("docker"):
            run(text, folder)
        else:
            assert host == "gpu-1"
            session += text
    for stack in sorted(tmp_path.glob("*/stack.*")):
        for name, command, env in processes(json.loads(stack.read_text())["services"], tmp_path):
            spawn(command, name=name, env=env)
    api = f"http://{subnet}1:8000"
    wait_until(lambda: http().get(f"{api}/health").is_success, timeout=90)

    output = run(session, tmp_path / "gpu-1")

    assert re.search(r"x-muster-route: context=\S+; generation=", output)
    assert re.search(r"ok +hand-off", output)
    assert re.search(r"ok +resume", output)
    assert "data: [DONE]" in output
    assert re.search(r"within 2 s +\S+ within 0.05 s", output)
    assert re.search(r"^search +Qwen/Qwen3-8B +1 ", output, re.MULTILINE)
    assert http().get(f"{api}/v1/models").status_code == 401
    assert http().get(f"http://{subnet}1:8300").is_success
