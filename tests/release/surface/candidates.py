"""Whatever a release may offer, gathered generously from its manual and its source."""

import ast
import re
from itertools import product
from pathlib import Path

from tests.release.surface.files import modules
from tests.release.surface.network import SERVICES
from tests.release.surface.survey import Surface

# What the manual names in prose, and the classes of those bodies' fields.
IN_PROSE = {
    "devengine": ["SIMULATED_TOKENIZER"],
    "controlplane.feeds.cache": ["CacheChanges", "RankChanges"],
    "controlplane.feeds.load": ["LoadReport", "WorkerLoad", "RankLoad", "Pace", "Routed", "Claim"],
}

# Paths that the source puts together from pieces.
COMPOSED_PATHS = (
    "/v1/models/{model}",
    "/feeds/cache/{worker}",
    "/pd/rooms/{room}",
    "/pd/rooms/{room}/decode",
    *(f"/store/v1/{verb}" for verb in ("watch", "read", "commit", "grant", "renew", "revoke")),
)
UNPROMISED_PATHS = "/dashboard/"  # The manual says that these change with the page.

# A value for each flag that another router spells differently, by its last word. The rest take 7.
VALUES = {"policy": "random", "backend": "vllm", "endpoint": "http://collector", "path": "FILE"}


def candidates(source: Path) -> Surface:
    manual = "\n".join(page.read_text() for page in sorted((source / "docs").glob("*.md")))
    code = "\n".join(path.read_text() for path in modules(source))
    return {
        "routes": _routes(manual + code),
        "headers": [f"worker gets {name}" for name in _headers(manual)],
        "config keys": _config_keys(_section(manual, "TensorRT-LLM's files")),
        "other routers' flags": [*_spellings(_section(manual, "Other routers' flags"))],
        "python": [*_exported(source), *_imported(source, manual)],
    }


def _section(manual: str, heading: str) -> str:
    return re.split(r"\n##? ", manual.partition(f"\n## {heading}\n")[2])[0]


def _routes(text: str) -> list[str]:
    written = re.findall(r"""[`"](?:[A-Z]+ )?(/[a-z0-9_/]*)[`"]""", text)
    paths = {path for path in written if not path.startswith(UNPROMISED_PATHS)}
    requests = [*product(("GET", "POST", "PUT", "DELETE"), paths.union(COMPOSED_PATHS))]
    requests.append(("HEAD", "/health"))
    return [f"{service}: {method} {path}" for service in SERVICES for method, path in requests]


def _headers(manual: str) -> set[str]:
    return set(re.findall(r"`(x-[a-z-]+|trace[a-z]+)`", manual))


def _config_keys(text: str) -> list[str]:
    keys = set(re.findall(r"`([a-z][a-z_.]+)`", text))
    sections = {
        "-c": ("", "context_servers.", "generation_servers."),
        "-c with disagg_cluster": ("disagg_cluster.",),
        "-m": ("",),
    }
    return [
        f"{kind}: {section}{key}"
        for kind in sections
        for section, key in product(sections[kind], keys)
    ]


def _spellings(table: str):
    for theirs, ours in re.findall(r"^\| (`-.+) \| (.+) \|$", table, re.MULTILINE):
        for flag in re.findall(r"`(.+?)`", theirs):
            if not ours.startswith("`"):
                yield f"{flag} is accepted"
            else:
                value = "" if re.search("[ =]", ours) else f" {VALUES.get(flag.split('-')[-1], 7)}"
                yield f"{flag}{value} means {ours.strip('`')}{value}"


def _exported(source: Path):
    for path in modules(source):
        module = ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__")
        for statement in ast.parse(path.read_text()).body:
            match statement:
                case ast.Assign(targets=[ast.Name(id="__all__")], value=names):
                    yield from (f"{module}:{name}" for name in ast.literal_eval(names))


def _imported(source: Path, manual: str):
    for module, names in re.findall(r"^from ([\w.]+) import (.+)$", manual, re.MULTILINE):
        if (source / module.partition(".")[0]).is_dir():
            yield from (f"{module}:{name}" for name in names.split(", "))
    yield from (f"{module}:{name}" for module in IN_PROSE for name in IN_PROSE[module])
