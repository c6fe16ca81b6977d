"""Child processes that log to a file and never outlive the test run."""

import atexit
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil

from tests.harness.fork_server import COMMANDS, ForkServer, setting_of
from tests.harness.waiting import TIMEOUT, wait_until

_serial = itertools.count(1)
unclosed: list["Process"] = []  # Their logs are shown when a test fails.
_forks: "_Forks | None" = None


def muster(*arguments) -> list[str]:
    """The command line of `muster ARGUMENTS` in this environment."""
    return [sys.executable, "-m", "muster", *map(str, arguments)]


class Process:
    """A command, started at once in a process group of its own.

    After `start_by_forking`, Muster's servers skip their imports, unless they are `cold`.
    """

    def __init__(
        self, command, logs: Path, *, name="process", env=None, online=False, cwd=None, cold=False
    ):
        self.command = [str(word) for word in command]
        self.name = name
        self.log_path = logs / f"{name}-{next(_serial)}.log"
        self._cwd = cwd
        self._cold = cold or cwd is not None
        self._env = _environment(online) | (env or {})
        self.start()

    def start(self):
        """Run the command, again if it has ended. The log is kept."""
        with self.log_path.open("ab") as log:
            if _forks and not self._cold and _forks.can_run(self.command, self._env):
                self._child = _forks.start(self.command, self._env, log)
            else:
                self._child = subprocess.Popen(
                    self.command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=self._env,
                    cwd=self._cwd,
                    start_new_session=True,
                )
        if self not in unclosed:
            unclosed.append(self)

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def running(self) -> bool:
        return self._child.poll() is None

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def memory(self, field="VmRSS") -> int:
        """In bytes. `VmHWM` is the peak since `reset_peak_memory`."""
        # A fork's libraries would count as growth, page by page, as it came to use them.
        assert isinstance(self._child, subprocess.Popen), "to measure memory, start it `cold`"
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) * 1024

    def reset_peak_memory(self):
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")

    def descendants(self) -> list[psutil.Process]:
        try:
            return psutil.Process(self.pid).children(recursive=True) if self.running else []
        except psutil.NoSuchProcess:
            return []

    def wait_until(self, condition, what="", *, timeout=TIMEOUT):
        """Wait for something that this process should bring about, unless it ends first."""

        def holds():
            if not self.running and not _holds_now(condition):
                status = self._child.returncode
                raise RuntimeError(f"{self.name} exited with {status}:\n{self.log[-4000:]}")
            return condition()

        return wait_until(holds, what or f"{self.name} to be ready", timeout=timeout)

    def wait_for_log(self, text: str, *, timeout=TIMEOUT):
        self.wait_until(lambda: text in self.log, f"{self.name} to log {text!r}", timeout=timeout)

    def wait(self, timeout=TIMEOUT) -> int:
        return self._child.wait(timeout)

    def signal(self, number):
        self._child.send_signal(number)

    def terminate(self, timeout=TIMEOUT) -> int:
        """SIGTERM, and the exit status."""
        self.signal(signal.SIGTERM)
        return self.wait(timeout)

    def freeze(self):
        self.signal(signal.SIGSTOP)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def kill(self):
        """SIGKILL for the process and all that it started, as when its machine dies."""
        descendants = self.descendants()
        self._child.kill()
        for descendant in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()
        self._child.wait()

    def close(self):
        self.kill()
        if self in unclosed:
            unclosed.remove(self)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class _Forks:
    """Fork servers, each started when it is first needed."""

    def __init__(self):
        self._servers: dict[tuple[str, int], ForkServer] = {}
        # Two servers take turns, so that replicas differ in their hashes' seeds as real ones do.
        self._turns = {name: itertools.cycle(range(2)) for name in COMMANDS}
        self._replacing = threading.Lock()

    def can_run(self, command: list[str], env: dict[str, str]) -> bool:
        """A server would not be used again if it had variables that only one process is given."""
        is_usual = setting_of(env) == setting_of(_environment(online=False))
        return is_usual and any(command[:4] == muster(name) for name in COMMANDS)

    def start(self, command: list[str], env: dict[str, str], log):
        name = command[3]
        with self._replacing:
            key = name, next(self._turns[name])
            if key in self._servers and self._servers[key].setting != setting_of(env):
                self._servers.pop(key).close()
            if key not in self._servers:
                self._servers[key] = ForkServer(name, env)
            return self._servers[key].start(command[3:], env, log)


def start_by_forking():
    """For the tests. The benchmarks measure processes that were started as users start them."""
    global _forks
    if sys.platform == "linux":  # On macOS, system libraries do not survive a fork.
        _forks = _Forks()


def _holds_now(condition) -> bool:
    try:
        return wait_until(condition, timeout=0)
    except AssertionError:
        return False


def _environment(online: bool) -> dict[str, str]:
    """Ours, less any settings of the developer's own cluster. Cached bytecode halves a start."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("MUSTER_", "ETCD_", "PYTHONDONTWRITEBYTECODE"))
    }
    return inherited | {"PYTHONUNBUFFERED": "1"} | ({} if online else {"HF_HUB_OFFLINE": "1"})


def clean_up_on_sigterm():
    """Treat SIGTERM as Ctrl-C. By default it would end us at once, and orphan the children."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@atexit.register
def _close_all():
    for process in list(unclosed):
        process.close()
