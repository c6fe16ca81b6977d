"""Starts `muster COMMAND` by forking a process that has already imported it.

Imports take most of the CPU that a test's proxy, agent or devengine ever uses. A server imports one
command and then waits. For each request it forks a keeper, which forks the command and reports its
process id and later its exit status, since only a parent can learn that. The command then runs as
under `python -m muster`, in a session of its own. The server ends when its client does.

multiprocessing's fork server would not do: there is only one, with every command's imports and one
seed for hashes, and its children skip the interpreter's usual exit.
"""

import contextlib
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from importlib import import_module
from pathlib import Path

# The commands that are worth it, each with the slow modules that it imports only once it runs.
COMMANDS = {
    "proxy": ["controlplane.store.etcd"],
    "agent": ["controlplane.store.etcd"],
    "monitor": ["controlplane.store.etcd"],
    "devengine": [
        "devengine.simulated",
        *(f"devengine.contracts.{engine}" for engine in ("trtllm", "sglang", "vllm", "lightllm")),
    ],
}
MAX_REQUEST_BYTES = 2**17  # A command line and its environment. A default socket buffer holds it.


def setting_of(env: dict[str, str]) -> tuple:
    """All that an import may depend on. Muster reads its own variables only once a command runs."""
    others = {name: env[name] for name in env if not name.startswith(("MUSTER_", "PYTEST_"))}
    return Path.cwd(), others


class ForkServer:
    def __init__(self, command: str, env: dict[str, str]):
        self.setting = setting_of(env)
        self._requests, theirs = _pair()
        with theirs:
            self._server = subprocess.Popen(
                # As a script, since importing this package would load the tests' libraries.
                [sys.executable, "-P", __file__, command],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                env=env,
                start_new_session=True,
            )

    def start(self, arguments: list[str], env: dict[str, str], log) -> "Forked":
        reports, theirs = _pair()
        with theirs:
            request = json.dumps([arguments, env]).encode()
            socket.send_fds(self._requests, [request], [theirs.fileno(), log.fileno()])
        return Forked(arguments, reports)

    def close(self):
        """What it has started runs on."""
        self._requests.close()
        self._server.wait()


class Forked:
    """As much of `subprocess.Popen` as `Process` needs."""

    def __init__(self, arguments: list[str], reports: socket.socket):
        self.args = arguments
        self.returncode: int | None = None
        self._reports = reports
        self._reading = threading.Lock()
        self.pid = self._read()

    def poll(self) -> int | None:
        return self._status_within(0)

    def wait(self, timeout: float | None = None) -> int:
        if (status := self._status_within(timeout)) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return status

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _status_within(self, timeout: float | None) -> int | None:
        # As with Popen, a poll does not queue up behind another thread's wait.
        if not self._reading.acquire(timeout=-1 if timeout is None else timeout):
            return self.returncode
        try:
            if self.returncode is None:
                waiting = select.poll()
                waiting.register(self._reports, select.POLLIN)
                if waiting.poll(None if timeout is None else timeout * 1000):
                    self.returncode = self._read()
                    self._reports.close()
            return self.returncode
        finally:
            self._reading.release()

    def _read(self) -> int:
        if not (report := self._reports.recv(32)):
            raise RuntimeError(f"the fork server failed to run {self.args}: see its error output")
        return int(report)


def _pair():
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def _serve():
    """Returns only in a new process, with its arguments and its environment."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that keepers leave no zombies.
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, descriptors, *_ = socket.recv_fds(requests, MAX_REQUEST_BYTES, 2)
            if not request:
                os._exit(0)
            if not os.fork():
                break
            for descriptor in descriptors:
                os.close(descriptor)
    reports, log = descriptors
    nothing = os.open(os.devnull, os.O_RDONLY)
    for standard, descriptor in enumerate((nothing, log, log)):
        os.dup2(descriptor, standard)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        with contextlib.suppress(BrokenPipeError):
            os.write(reports, b"%d" % pid)
            os.write(reports, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.setsid()
    for descriptor in (reports, log, nothing):
        os.close(descriptor)
    return json.loads(request)


def _main(command: str):
    sys.path.insert(0, str(Path.cwd()))  # As `python -m` does.
    for module in ("muster.cli", f"muster.commands.{command}", *COMMANDS[command]):
        import_module(module)
    gc.freeze()  # Or each child's first collection would copy every page.
    sys.argv[1:], env = _serve()
    os.environ.clear()
    os.environ.update(env)
    runpy.run_module("muster", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main(sys.argv[1])
