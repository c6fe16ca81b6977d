"""The rules of the source's layout that import-linter cannot check."""

import ast
from pathlib import Path

import pytest

from controlplane.capabilities import Engine

ROOT = Path(__file__).parents[1]
PRODUCT = ("controlplane", "muster", "proxy", "worker_agent")


def comparisons_with_an_engine(source: str):
    """The line and the engine of each comparison, `case` or set that has a particular one."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare | ast.MatchValue | ast.Set):
            for part in ast.walk(node):
                match part:
                    case ast.Attribute(value=ast.Name(id="Engine"), attr=name) if name.isupper():
                        yield part.lineno, Engine[name]
                    case ast.Constant(value=str(name)) if name in list(Engine):
                        if "native_api" not in ast.unparse(node):  # An API has its engine's name.
                            yield part.lineno, Engine(name)


@pytest.mark.parametrize("package", ["controlplane", "proxy"])
def test_a_package_has_at_most_five_loose_files(package):
    assert len(list((ROOT / package).glob("*.py"))) <= 5


def test_only_an_engines_own_modules_test_for_that_engine():
    for test in ("x is Engine.VLLM", "x == 'vllm'"):
        assert list(comparisons_with_an_engine(test)) == [(1, Engine.VLLM)]
    strays = [
        f"{path.relative_to(ROOT)}:{line}"
        for package in PRODUCT
        for path in (ROOT / package).rglob("*.py")
        for line, engine in comparisons_with_an_engine(path.read_text())
        if engine not in path.relative_to(ROOT).with_suffix("").parts
    ]
    assert strays == []


def test_each_folder_of_tests_for_a_package_mirrors_one_of_its_folders():
    folders = {
        path.parent.relative_to(ROOT / "tests")
        for package in PRODUCT
        for path in (ROOT / "tests" / package).rglob("test_*.py")
    }
    assert folders
    assert [folder for folder in folders if not (ROOT / folder).is_dir()] == []
