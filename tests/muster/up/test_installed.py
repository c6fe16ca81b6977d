"""Installed as a user would, with only its declared dependencies, far from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from devengine.simulated import expected_text
from tests.muster.up.local import Up

pytestmark = pytest.mark.timeout(600)  # Dependencies may have to be downloaded.

ROOT = Path(__file__).parents[3]
UV = (sys.executable, "-m", "uv", "--quiet")


def run(*command, cwd=None):
    subprocess.run(command, cwd=cwd, check=True)


def wheel(folder: Path) -> str:
    run(*UV, "build", "--wheel", "--out-dir", folder, ROOT)
    return str(next(folder.glob("*.whl")))


def git_url(folder: Path) -> str:
    """A repository of the working tree, so that what is tested need not be committed yet."""
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    run("git", "init", "--quiet", folder)
    git = ("git", f"--git-dir={folder / '.git'}", f"--work-tree={ROOT}")
    run(*git, "add", ".", cwd=ROOT)
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    run(*git, *author, "commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message=Test")
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_muster_up_serves(source, tmp_path):
    environment = tmp_path / "venv"
    run(*UV, "venv", "--python", sys.executable, environment)
    pins = ("--constraint", ROOT / "requirements.txt")
    run(*UV, "pip", "install", "--python", environment, *pins, source(tmp_path / "source"))

    program = [environment / "bin/muster"]
    with Up(tmp_path, "--simulated", "--proxies", 1, program=program, cwd=tmp_path) as up:
        messages = [{"role": "user", "content": "Hi"}]
        body = {"model": "simulated", "messages": messages, "max_tokens": 8}
        answer = up.post("/v1/chat/completions", body).json()
        assert answer["choices"][0]["message"]["content"] == expected_text(messages, 8)
