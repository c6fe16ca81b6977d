"""Pins the release that `benchmarks/release.py` names: `python -m tests.release.pin`.

Everything is taken from that commit's own processes and files, and none of it from this tree.
"""

import tempfile
from pathlib import Path

import yaml

from benchmarks import release
from tests.harness.process import clean_up_on_sigterm
from tests.release.pinned import DATA
from tests.release.stored.capture import capture
from tests.release.surface.candidates import candidates
from tests.release.surface.survey import survey

HEADING = f"""\
# What {release.NAME} (commit {release.COMMIT}) offered, and so what every later release offers.
# Written by `python -m tests.release.pin`. Never remove or change an entry.
"""


def main():
    clean_up_on_sigterm()
    source, folder = release.unpacked(), DATA / release.NAME
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as logs:
        surface = survey(source, candidates(source), Path(logs))
        (folder / "surface.yaml").write_text(HEADING + yaml.safe_dump(surface, width=1000))
        capture(source, Path(logs)).save(folder)
    for kind, entries in surface.items():
        print(f"{len(entries):5} {kind}")


if __name__ == "__main__":
    main()
