"""The last release, which the working tree must not fall behind."""

import subprocess
from pathlib import Path

import click

NAME = "muster-0.1.0"
COMMIT = "0ae26c8"
MOST_DEARER = 1.05

_ROOT = Path(__file__).parents[1]


def unpacked(commit: str = COMMIT) -> Path:
    """Its source, or another commit's, from our history. It runs on the same dependencies."""
    name = ["git", "rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}"]
    commit = subprocess.check_output(name, cwd=_ROOT, text=True).strip()
    folder = _ROOT / ".peers" / f"muster-{commit}"
    if not (folder / "muster").is_dir():
        archive = subprocess.check_output(["git", "archive", commit], cwd=_ROOT)
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


def source_option(
    _context: click.Context, _flag: click.Parameter, commit: str | None
) -> Path | None:
    """The callback of a flag that names a commit."""
    try:
        return unpacked(commit) if commit else None
    except subprocess.CalledProcessError:
        raise click.BadParameter(f"this repository has no commit {commit!r}") from None
