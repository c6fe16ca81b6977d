import asyncio
import os
import signal
import sys

import psutil
import pytest

from controlplane.tasks import alongside
from tests.harness import eventually, free_port, is_listening, muster, wait_until
from tests.harness.handles import Service
from tests.worker_agent.observing import eviction_reason, metric, records_at, registered
from worker_agent import supervisor

# Like real engines it has a child process, and this one ignores SIGTERM.
ENGINE = """
import http.server, os, subprocess, sys
assert not any(name.startswith("MUSTER_") for name in os.environ)
subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"])
address = "127.0.0.1", int(sys.argv[1])
http.server.HTTPServer(address, http.server.SimpleHTTPRequestHandler).serve_forever()
"""


class Supervised:
    def __init__(self, etcd, spawn, folder, *flags):
        self.port, port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        command = muster("agent", "--etcd", etcd.url, "--url", self.url, *flags, "--")
        command += [sys.executable, "-c", ENGINE, self.port]
        self.process = spawn(command, env={"MUSTER_PORT": str(port)}, cwd=folder)
        self.agent = Service(f"http://127.0.0.1:{port}", self.process)
        self.id = registered(etcd, self.url)["id"]
        self.family = self.process.descendants()
        self.engine = next(child for child in self.family if ENGINE in child.cmdline())

    def wait_for_family_to_end(self):
        wait_until(lambda: not any(map(alive, self.family)))


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_crashed_engine_is_restarted_as_a_new_worker_and_sigterm_stops_it(etcd, spawn, tmp_path):
    first = Supervised(etcd, spawn, tmp_path)
    assert os.getpgid(first.engine.pid) != os.getpgid(first.process.pid)
    first.engine.kill()
    assert eviction_reason(etcd, first.id) == "its process was ended by signal 9"
    first.wait_for_family_to_end()
    second = registered(etcd, first.url, other_than=first.id)["id"]
    assert metric(first.agent, "engine_restarts_total") == 1

    family = first.process.descendants()
    assert first.process.terminate() == 0
    assert not records_at(etcd, first.url)
    assert etcd.get(f"muster/left/trtllm/{second}")
    wait_until(lambda: not any(map(alive, family)))


def test_an_agent_killed_outright_leaves_no_process_behind(etcd, spawn, tmp_path):
    supervised = Supervised(etcd, spawn, tmp_path)
    supervised.process.signal(signal.SIGKILL)
    supervised.wait_for_family_to_end()


def test_without_etcd_the_engine_runs_on_and_sigterm_still_ends(etcd, spawn, tmp_path):
    supervised = Supervised(etcd, spawn, tmp_path, "--drain-timeout", 0.5)
    etcd.stop()
    wait_until(lambda: metric(supervised.agent, "store_stale_seconds") > 0.5)
    assert supervised.agent.get("/health").is_success
    etcd.wipe()
    assert registered(etcd, supervised.url)["id"] == supervised.id
    assert alive(supervised.engine)

    etcd.freeze()
    assert supervised.process.terminate() == 0
    assert "Waiting no longer for the store" in supervised.process.log
    assert not is_listening(supervised.port)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--", "no-such-engine"], "cannot run 'no-such-engine'"),
        (["--host", "::"], "need a secret"),
    ],
)
def test_an_agent_that_cannot_start_says_why(etcd, spawn, arguments, complaint):
    agent = spawn(muster("agent", "--etcd", etcd.url, "--url", "127.0.0.1:9", *arguments))
    assert agent.wait() == 1
    assert complaint in agent.log
    assert "Traceback" not in agent.log


async def test_an_engine_that_stays_unwell_is_restarted_but_a_slow_start_is_not(monkeypatch):
    monkeypatch.setattr(supervisor, "STUCK_TIMEOUT", 0.02)
    monkeypatch.setattr(supervisor, "RESTART_PAUSES", (0.01, 0.01))

    class Link:
        pause = 0.2

        async def up(self):
            await asyncio.sleep(self.pause)

    link = Link()
    engine = supervisor.Supervisor(["sleep", "600"], link)
    async with alongside(engine.run()):
        await engine.up()
        assert engine.restarts == 0
        link.pause = 600
        async with alongside(engine.up()):
            await eventually(lambda: engine.restarts == 1)
