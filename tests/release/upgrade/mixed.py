"""A cluster whose processes run different releases."""

import json
import os
import re
import subprocess
from pathlib import Path

from tests.harness import Cluster, Process, Proxy, Service, Worker, muster, wait_until
from tests.harness.scrapes import Scrape
from tests.release.pinned import ROOT
from tests.release.surface.files import modules

SECRET = "the-cluster-secret"
ENGINE_FLAGS = ("--decode-seconds-per-token", 0.01)
SHUTDOWN_DELAY = 2  # Four of the load's health checks, so that it leaves a proxy in time.

# With PYTHONVERBOSE, Python logs the file of each module that it imports.
IMPORTED = re.compile(r"^# (?:code object from|\S+ matches) (/\S+\.py)$", re.MULTILINE)


class Mixed(Cluster):
    """Each process is given its source. The engines always run this tree's."""

    def __init__(self, logs: Path):
        super().__init__(logs, secret=SECRET)
        self.monitors: list[Service] = []
        self._sources: dict[Process, Path] = {}

    def start(self, engine: str, *, agents: Path, proxies: Path):
        """Two workers of each role, two proxies, and a monitor of the proxies' release."""
        options = {"engine": engine, "flags": ENGINE_FLAGS, "register": False}
        self.add_workers("context", 2, **options)
        for _ in range(2):  # Each in its own process, so that one can die.
            self.add_worker("generation", **options)
        self.source = agents
        self.add_agents(*self.workers)
        self.source = proxies
        self.monitors.append(self.add_monitor("--probe-interval", 0.5))
        for _ in range(2):
            self.add_proxy("--shutdown-delay", SHUTDOWN_DELAY).wait_healthy()

    def swap_proxy(self, proxy: Proxy, source: Path):
        """Stop it, and run the same command line from another source."""
        assert proxy.process.terminate() == 0
        self.source = source
        command = proxy.process.command
        arguments = command[command.index("proxy") :]
        successor = self._spawn("proxy", *arguments, env={"MUSTER_CLUSTER_SECRET": SECRET})
        proxy.process = proxy.admin.process = successor
        proxy.wait_healthy()

    def swap_agent(self, worker: Worker, source: Path):
        assert worker.agent.process.terminate() == 0
        self.source = source
        self.add_agents(worker)

    def swap_monitor(self, source: Path):
        """The new one stands by until the old one hands over."""
        self.source = source
        self.monitors.append(successor := self.add_monitor("--probe-interval", 0.5))
        assert self.monitors.pop(0).process.terminate() == 0
        wait_until(lambda: successor.get("/health").json()["leading"])

    def run(self, source: Path, *arguments) -> str:
        command = muster(*arguments, "--etcd", self.etcd.url)
        env = os.environ | {"MUSTER_CLUSTER_SECRET": SECRET}
        return subprocess.check_output(command, cwd=source, env=env, text=True, timeout=60)

    def status(self, source: Path) -> dict:
        return json.loads(self.run(source, "status", "--json"))

    def wait_until_joined(self, *, cache_feeds: bool):
        """Until each proxy follows its peer's load, and the monitor follows both."""

        def joined():
            for proxy in self.proxies:
                routing = proxy.state()["routing"]
                assert len(routing["peers"]) == len(self.proxies) - 1
                assert routing["workers"].keys() == {worker.id for worker in self.workers}
                feeds = {w["feed"] for w in routing["workers"].values() if w["role"] == "context"}
                assert "down" not in feeds
                assert "live" in feeds or not cache_feeds
            return Scrape(self.monitors[0]).total("muster_monitor_load_feeds") == len(self.proxies)

        wait_until(joined, "every feed to be followed")

    def assert_each_ran_its_own_source(self):
        """This tree is installed too, so a module could have come from the wrong one unnoticed."""
        trees = {source: set(map(str, modules(source))) for source in self._sources.values()}
        for process, source in self._sources.items():
            imported = set(IMPORTED.findall(process.log))
            used = [tree for tree, files in trees.items() if imported & files]
            assert used == [source], process.log_path

    def _spawn(self, name: str, *arguments, env=None, **options) -> Process:
        verbose = (env or {}) | {"PYTHONVERBOSE": "1"}
        process = super()._spawn(name, *arguments, env=verbose, **options)
        self._sources[process] = self.source or ROOT
        return process
