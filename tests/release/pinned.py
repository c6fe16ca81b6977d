"""Where each release's surface and stored data are kept. `python -m tests.release.pin` adds one."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = Path(__file__).parent / "data"


def releases() -> list[Path]:
    """One folder for each release."""
    return sorted(folder for folder in DATA.iterdir() if folder.is_dir())
