"""What one copy of Muster offers, seen from outside. It pins a release, and checks this tree.

Some kinds of entry can be listed, such as flags and metrics. Others, such as routes and config
keys, can only be tried. For those the survey is given candidates, and keeps the ones that work.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.release.surface import files, network

# Entries by kind. Those of `python` map a name to its signature, and the rest are lists.
Surface = dict[str, list[str] | dict[str, str]]


def survey(source: Path, candidates: Surface, logs: Path) -> Surface:
    with ThreadPoolExecutor() as pool:
        commands = pool.submit(_run_inside, source, "commands.py", candidates)
        names = pool.submit(_run_inside, source, "names.py", [*candidates["python"]])
        found = files.survey(source) | network.survey(source, candidates, logs)
    listed = {kind: sorted(entries) for kind, entries in found.items()}
    return listed | commands.result() | {"python": names.result()}


def _run_inside(source: Path, script: str, question):
    """Run a script of this folder in an interpreter that imports Muster from `source`."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MUSTER_", "TRTLLM_"))}
    answer = subprocess.check_output(
        [sys.executable, "-P", Path(__file__).with_name(script)],
        input=json.dumps(question).encode(),
        env=inherited | {"PYTHONPATH": str(source)},
        timeout=120,
    )
    return json.loads(answer)
