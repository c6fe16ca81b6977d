"""Runs a third party's client where it can reach one proxy and nothing else.

The client gets a network namespace that has only loopback, an empty home folder, and none of our
environment. Before it starts, a launcher in that namespace listens on port 8000 and passes the
listening socket out to us. We relay what arrives there to the proxy, and so can watch each answer
on its way and strike at a chosen moment.
"""

import json
import select
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.harness import Proxy
from tests.proxy.streams import dial

LOOPBACK_ONLY = Path(__file__).parents[2] / "scripts/loopback-only"
TIMEOUT = 120.0  # For a whole task, which takes a few seconds.

_LAUNCHER = """
import os, socket, sys
with socket.socket(fileno=int(sys.argv[1])) as outside:
    with socket.create_server(("127.0.0.1", 8000)) as listener:
        socket.send_fds(outside, [b"listening"], [listener.fileno()])
os.execv(sys.argv[2], sys.argv[2:])
"""


def require_namespaces():
    trial = subprocess.run([LOOPBACK_ONLY, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"Clients run only in a network namespace: {trial.stderr.strip()}")


def run_isolated(
    command: Sequence, home: Path, proxy: Proxy, watch: Callable[[bytes], None]
) -> list[dict]:
    """Run a client in `home/work`, and return the lines of JSON that it printed.

    Whenever the proxy has sent more, `watch` gets all that it has sent on that connection.
    """
    (folder := home / "work").mkdir(parents=True)
    ours, theirs = socket.socketpair()
    launcher = (sys.executable, "-I", "-c", _LAUNCHER, theirs.fileno())
    with ours, ThreadPoolExecutor(1) as thread:
        relaying = thread.submit(_relay, ours, proxy, watch)
        with theirs:  # Closing it ends the relay.
            done = subprocess.run(
                [str(word) for word in (LOOPBACK_ONLY, *launcher, *command)],
                cwd=folder,
                env={"HOME": str(home), "PATH": "/usr/bin:/bin", "MUSTER_API_KEY": "unused"},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=TIMEOUT,
            )
        relaying.result()
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def _relay(launcher: socket.socket, proxy: Proxy, watch: Callable[[bytes], None]):
    _, descriptors, _, _ = socket.recv_fds(launcher, 64, 1)
    if not descriptors:
        return  # The launcher failed, and its output says why.
    peers: dict[socket.socket, socket.socket] = {}
    answers: dict[socket.socket, bytes] = {}
    with ExitStack() as sockets:
        listener = sockets.enter_context(socket.socket(fileno=descriptors[0]))
        while (ready := select.select([launcher, listener, *peers], [], [])[0][0]) is not launcher:
            if ready is listener:
                client, upstream = map(sockets.enter_context, (listener.accept()[0], dial(proxy)))
                peers |= {client: upstream, upstream: client}
                answers[upstream] = b""
            elif not (piece := _pass_on(ready, peers[ready])):
                with suppress(OSError):
                    peers.pop(ready).shutdown(socket.SHUT_WR)
            elif ready in answers:
                answers[ready] += piece
                watch(answers[ready])


def _pass_on(source: socket.socket, sink: socket.socket) -> bytes:
    """Returns what it passed on, which is nothing once either side has left."""
    try:
        sink.sendall(piece := source.recv(1 << 16))
    except ConnectionError:
        return b""
    return piece
