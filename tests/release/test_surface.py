"""This tree offers everything that each release did."""

import pytest
import yaml

from tests.release.pinned import ROOT, releases
from tests.release.surface.signatures import breaks
from tests.release.surface.survey import survey

SURFACES = {
    folder.name: yaml.safe_load((folder / "surface.yaml").read_text()) for folder in releases()
}
KINDS = [(release, kind) for release in SURFACES for kind in SURFACES[release] if kind != "python"]
NAMES = [(release, name) for release in SURFACES for name in SURFACES[release]["python"]]


@pytest.fixture(scope="module")
def offered(tmp_path_factory):
    candidates = {}
    for surface in SURFACES.values():
        for kind, entries in surface.items():
            candidates[kind] = sorted({*candidates.get(kind, ()), *entries})
    return survey(ROOT, candidates, tmp_path_factory.mktemp("survey"))


@pytest.mark.parametrize(("release", "kind"), KINDS)
def test_no_released_entry_is_gone(offered, release, kind):
    assert SURFACES[release][kind]
    gone = sorted(set(SURFACES[release][kind]) - set(offered[kind]))
    assert not gone, "\n".join(gone)


@pytest.mark.parametrize(("release", "name"), NAMES)
def test_a_released_name_is_imported_and_called_as_it_was(offered, release, name):
    released, current = SURFACES[release]["python"][name], offered["python"].get(name)
    assert current, f"{name} is gone"
    assert not breaks(released, current), f"it was {released}, and is {current}"


@pytest.mark.parametrize(
    ("released", "current", "fits"),
    [
        ("(a, b=...)", "(a, b=..., c=..., *, d=...)", True),
        ("(a, *, b)", "(a=..., b=...)", True),
        ("(a, /)", "(renamed)", True),
        ("(a)", "(renamed)", False),
        ("(a)", "(a, /)", False),
        ("(a, b)", "(b, a)", False),
        ("(a, b)", "(a, *, b)", False),
        ("(a, b=...)", "(a)", False),
        ("(a, b=...)", "(a, b)", False),
        ("(a)", "(a, *, b)", False),
        ("(a, **options)", "(a)", False),
        ("(a)", "async (a)", False),
        ("value", "()", False),
    ],
)
def test_a_signature_fits_only_if_every_released_call_does(released, current, fits):
    assert (not breaks(released, current)) == fits
