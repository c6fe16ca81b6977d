"""The routers that Muster is measured against, each from PyPI in an environment of its own.

`python -m benchmarks.peers` installs them all, for benchmarks that then run without a network.
"""

import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import httpx
import psutil

from tests.harness import Process, free_port

ENVIRONMENTS = Path(__file__).parents[1] / ".peers"
# Each defaults to a runtime thread for every core, and spends less CPU on a request with one.
ONE_THREAD = {"TOKIO_WORKER_THREADS": "1"}

DYNAMO = "1.6.1"
# Its full list of requirements has a package that is not published.
_DYNAMO_NEEDS = (
    *("aiohttp", "certifi", "msgspec", "numpy", "packaging", "prometheus-client"),
    *("pydantic<=2.13.5", "pyyaml", "pyzmq", "tqdm", "typing-extensions", "uvloop", "zstandard"),
)


def _install(folder: Path, *steps: Sequence[str]):
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, folder], check=True)
    for arguments in steps:
        subprocess.run([*uv, "pip", "install", "--python", folder, *arguments], check=True)


def install_dynamo() -> Path:
    """NVIDIA Dynamo's environment, installed first if need be."""
    folder = ENVIRONMENTS / f"dynamo-{DYNAMO}"
    if not any(folder.glob("lib/*/site-packages/dynamo/frontend")):
        own = "--no-deps", f"ai-dynamo=={DYNAMO}", f"ai-dynamo-runtime=={DYNAMO}"
        _install(folder, _DYNAMO_NEEDS, own)
    return folder


def require_loopback_only():
    if {name for name, stats in psutil.net_if_stats().items() if stats.isup} != {"lo"}:
        raise click.ClickException(
            "Some of Dynamo's sockets listen on every address. Install the peers with `python -m"
            " benchmarks.peers`, then run this command under scripts/loopback-only."
        )


@dataclass(frozen=True)
class Peer:
    name: str
    version: str
    arguments: tuple[str, ...]  # Its subcommand, and the flags that spare it needless work.
    disaggregated: str = "--pd-disaggregation"  # The flag that selects P/D mode.

    def install(self) -> Path:
        """The router's executable, installed first if need be."""
        folder = ENVIRONMENTS / f"{self.name}-{self.version}"
        executable = folder / "bin" / self.name
        if not executable.exists():
            _install(folder, [f"{self.name}=={self.version}"])
        return executable

    def start(
        self,
        logs: Path,
        *,
        prefill: Sequence[tuple[str, int]],
        decode: Sequence[str],
        policy: str,
        aggregated: Sequence[str] = (),
        flags: Sequence[str] = (),
        one_thread: bool = True,
    ) -> tuple[Process, str]:
        """The running router and its URL. `prefill` holds each worker's URL and bootstrap port."""
        port = free_port()
        command = [
            *(self.install(), *self.arguments),
            *(("--worker-urls", *aggregated) if aggregated else (self.disaggregated,)),
            *("--host", "127.0.0.1", "--port", port),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
            *("--policy", policy, "--worker-startup-check-interval", 1),
            *(word for worker in prefill for word in ("--prefill", *worker)),
            *(word for worker in decode for word in ("--decode", worker)),
            *flags,
        ]
        process = Process(command, logs, name=self.name, env=ONE_THREAD if one_thread else {})
        url = f"http://127.0.0.1:{port}"
        process.wait_until(lambda: httpx.get(f"{url}/readiness", trust_env=False).is_success)
        return process, url


PEERS = {
    peer.name: peer
    for peer in (
        Peer("sglang-router", "0.3.2", ("launch", "--log-level=error")),
        Peer("smg", "1.13.0", ("launch", "--log-level=error", "--disable-tokenizer-autoload")),
        # This one has no dual dispatch: it speaks vLLM's context-first hand-off to the workers.
        Peer("vllm-router", "0.1.17", ("--log-level=error",), "--vllm-pd-disaggregation"),
    )
}

if __name__ == "__main__":
    for peer in PEERS.values():
        peer.install()
    install_dynamo()
