"""The manual's worked example runs as it is written."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import yaml

from tests.harness import wait_until

ROOT = Path(__file__).parents[3]


def test_the_example_of_the_manual(cluster, tmp_path):
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/teams.md").read_text(), re.S)[:2])
    cluster.add_worker("aggregated")
    proxy = cluster.add_proxy("--access-log", log := tmp_path / "access.log")
    (tmp_path / "policy.yaml").write_text(blocks["yaml"])
    script = f'muster() {{ "{sys.executable}" -m muster "$@"; }}\n{blocks["sh"]}'
    ran = subprocess.run(
        ["sh", "-ec", script.replace("http://127.0.0.1:8000", proxy.url)],
        cwd=tmp_path,
        env=os.environ | {"MUSTER_ETCD": cluster.etcd.url, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.count("+ tenants.search: {weight: 3, allow_priority: true}") == 2
    assert re.search(r"^research +simulated +1 +\d+ +0 +8 ", ran.stdout, re.M)
    assert re.search(r"research +revoked", ran.stdout)
    assert yaml.safe_load((tmp_path / "stored.yaml").read_text()) == yaml.safe_load(blocks["yaml"])
    line = json.loads(wait_until(log.read_text))
    assert (line["tenant"], line["tier"], line["output_tokens"]) == ("research", "flex", 8)
