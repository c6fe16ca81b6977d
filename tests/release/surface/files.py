"""The part of the surface that is read from files: compose stacks, and variables without a flag."""

import re
import tomllib
from pathlib import Path

import yaml

# Other programs' variables, which Muster reads too. Its own belong to flags.
FOREIGN_VARIABLE = re.compile(r'"((?:OTEL|TRTLLM|OPENBLAS)_[A-Z_]+)"')
SUBSTITUTION = re.compile(r"(?<!\$)\$\{([A-Z_]+)")


def survey(source: Path) -> dict[str, set[str]]:
    compose = source / "deploy/compose"
    stacks = {
        str(path.relative_to(compose)): stack
        for path in compose.rglob("*.yaml")
        if "services" in (stack := yaml.safe_load(path.read_text()))
    }
    readers = [*(compose / name for name in stacks), compose / "bin/muster"]
    return {
        "compose services": {
            f"{name}: {part}" for name, stack in stacks.items() for part in _parts(stack)
        },
        "compose variables": _matches(SUBSTITUTION, readers),
        "other variables": _matches(FOREIGN_VARIABLE, modules(source)),
    }


def modules(source: Path) -> list[Path]:
    """Every Python file that is installed."""
    project = tomllib.loads((source / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    return [path for package in packages for path in sorted((source / package).rglob("*.py"))]


def _parts(stack: dict):
    """Volumes count, since one that is renamed comes up empty."""
    for name, service in stack["services"].items():
        yield f"service {name}"
        yield from (f"service {name} in profile {each}" for each in service.get("profiles", ()))
    yield from (f"volume {name}" for name in stack.get("volumes", ()))


def _matches(pattern: re.Pattern, paths: list[Path]) -> set[str]:
    return {match for path in paths for match in pattern.findall(path.read_text())}
