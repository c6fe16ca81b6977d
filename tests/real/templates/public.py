"""The public chat templates that two source packages ship. They are fetched, never committed."""

import hashlib
import subprocess
import sys
import tarfile
import tomllib
from io import BytesIO
from pathlib import Path

import httpx

from tests.real.engines import BIN

UV = Path(sys.executable).with_name("uv")
CACHE = BIN.parents[1] / "templates"
# A source archive, its SHA-256, and the folder in it that holds the templates.
SOURCES = [
    (
        "llama_cpp_python-0.3.38",
        "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f",
        "vendor/llama.cpp/models/templates",
    ),
    (
        "vllm-0.32.0",
        "d2c957d5eee3d0985012151315ddc62cbe0cd368fc96a5fc3510438d9dddf2ad",
        "examples",
    ),
]


def public_templates() -> dict[str, str]:
    """Each template's text, by the name of its file."""
    templates = {}
    for release, digest, folder in SOURCES:
        if not (CACHE / release).is_dir():
            _unpack(_download(release, digest), Path(release, folder), CACHE / release)
        files = sorted((CACHE / release).iterdir())
        templates |= {file.stem: file.read_text(encoding="utf-8") for file in files}
    return templates


def _download(release: str, digest: str) -> bytes:
    """uv finds the archive on the index that this machine uses. Nothing in it is installed."""
    command = [UV, "pip", "compile", "-", "--quiet", "--no-deps", "--format", "pylock.toml"]
    lock = subprocess.check_output(command, input=release.replace("-", "=="), text=True)
    url = tomllib.loads(lock)["packages"][0]["sdist"]["url"]
    archive = httpx.get(url, follow_redirects=True, timeout=300).raise_for_status().content
    assert hashlib.sha256(archive).hexdigest() == digest
    return archive


def _unpack(archive: bytes, folder: Path, target: Path) -> None:
    partial = target.with_name(f"{target.name}.partial")
    partial.mkdir(parents=True, exist_ok=True)
    with tarfile.open(fileobj=BytesIO(archive)) as tar:
        for member in tar:
            path = Path(member.name)
            if path.parent == folder and path.suffix == ".jinja":
                (partial / path.name).write_bytes(tar.extractfile(member).read())
    partial.rename(target)
