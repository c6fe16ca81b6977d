"""The last release, which the working tree must not fall behind."""

import subprocess
from pathlib import Path

NAME = "muster-0.1.0"
COMMIT = "0ae26c8"
MOST_DEARER = 1.05

_ROOT = Path(__file__).parents[1]


def unpacked() -> Path:
    """Its source, from this repository's history. It runs on the same dependencies."""
    folder = _ROOT / ".peers" / NAME
    if not (folder / "muster").is_dir():
        archive = subprocess.check_output(["git", "archive", COMMIT], cwd=_ROOT)
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder
