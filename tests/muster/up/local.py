"""A `muster up` under test."""

import re

import psutil

from tests.harness import Process, Service, free_port, muster, wait_until

START_TIMEOUT = 150  # A dozen processes on a busy machine, some of them loading a model.


class Up(Service):
    """Starts `muster up FLAGS`, and returns when it says that it is serving."""

    def __init__(self, logs, *flags, program=None, **options):
        port = free_port()
        command = [*(program or muster()), "up", "--port", port, "--dashboard-port", 0, *flags]
        super().__init__(f"http://127.0.0.1:{port}", Process(command, logs, name="up", **options))
        self.process.wait_for_log("Press Ctrl-C", timeout=START_TIMEOUT)

    def member(self, name: str) -> psutil.Process:
        return psutil.Process(int(re.search(rf"ready +{name} .* pid (\d+)", self.process.log)[1]))

    def member_url(self, name: str) -> str:
        return re.search(rf"ready +{name} +(\S+)", self.process.log)[1]

    def stop(self, number) -> int:
        """Send a signal, wait until no process of the cluster is left, and return the status."""
        members = self.process.descendants()
        assert members
        self.process.signal(number)
        status = self.process.wait()
        wait_until(lambda: not any(map(_alive, members)), "every member to end")
        return status

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.running:
            self.process.terminate()  # Not a kill, so that it removes its folder.
        self.process.close()


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
