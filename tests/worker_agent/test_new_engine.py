"""An engine whose only trace outside the proxy is its row in the table of capabilities."""

import shutil
from pathlib import Path

import controlplane
from tests.harness import muster
from tests.worker_agent.observing import registered

ROW = '    TOY = "toy", Capabilities(handoff=Handoff.PREFILL_FIRST)\n'


def test_one_row_lets_an_agent_register_it_and_a_monitor_watch_it(cluster, spawn, tmp_path):
    copy = tmp_path / "source" / "controlplane"
    shutil.copytree(Path(controlplane.__file__).parent, copy)
    table = copy / "capabilities.py"
    table.write_text(table.read_text().replace("    OPENAI = ", ROW + "    OPENAI = "))

    def start(command, *flags):
        """`python -m` finds the copy first, since it is in the current folder."""
        return spawn(muster(command, "--etcd", cluster.etcd.url, *flags), cwd=copy.parent)

    worker = cluster.add_worker("aggregated", engine="openai", register=False)
    monitor = start("monitor")
    agent = start("agent", "--url", worker.url, "--engine", "toy", "--role", "prefill")
    record = registered(cluster.etcd, worker.url)
    assert (record["engine"], record["server_role"]) == ("toy", "CONTEXT")
    monitor.wait_for_log(f"(context at {worker.url}): joined")

    agent.freeze()  # Or it would withdraw the worker before the monitor could evict it.
    worker.process.kill()
    monitor.wait_for_log("evicted, because it refuses connections")
