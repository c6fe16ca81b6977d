"""`python -m benchmarks.registry`: what a monitor costs, and how fast it acts, at its defaults."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import psutil

from controlplane.net.serving import raise_descriptor_limit
from tests.harness import Cluster, Worker, wait_until

SETTLE = 15.0  # For first connections, and for readers of KV events to slow down.
WINDOW = 15.0


@click.command()
@click.option("--workers", "counts", type=click.IntRange(min=2), multiple=True, default=(100, 1000))
@click.option("--stock/--no-stock", default=False, help="Stock keys, so that events are read too.")
def main(counts: tuple[int, ...], stock: bool) -> None:
    """Measure one monitor on a real etcd. --workers may be repeated."""
    raise_descriptor_limit()
    for count in counts:
        with tempfile.TemporaryDirectory() as logs, Cluster(Path(logs)) as cluster:
            figures = measure(cluster, count, stock)
        click.echo(f"{count} workers: " + ", ".join(f"{k} {v:.2f}" for k, v in figures.items()))


def measure(cluster: Cluster, count: int, stock: bool) -> dict[str, float]:
    etcd = cluster.etcd
    workers = cluster.add_workers("context", count - 2, register=False)
    frozen, killed = (cluster.add_worker("generation", register=False) for _ in range(2))
    for worker in (*workers, frozen, killed):
        if stock:
            del worker.record["schema"]
        etcd.put(worker.key, worker.record)
    monitor = psutil.Process(cluster.add_monitor().process.pid)
    time.sleep(SETTLE)

    figures = {"idle % of a core": monitor.cpu_percent(WINDOW)}
    figures["MiB"] = monitor.memory_info().rss / 2**20

    def evicted(worker: Worker) -> Callable[[], object]:
        return lambda: etcd.get(f"muster/evicted/{worker.id}")

    figures["s to evict killed"] = seconds(killed.process.kill, evicted(killed))
    figures["s to evict frozen"] = seconds(frozen.process.freeze, evicted(frozen))
    figures["s to mend a wipe"] = seconds(
        etcd.wipe, lambda: len(etcd.items("trtllm/")) == count - 2
    )
    return figures


def seconds(fault: Callable[[], None], remedied: Callable[[], object]) -> float:
    began = time.monotonic()
    fault()
    wait_until(remedied)
    return time.monotonic() - began


if __name__ == "__main__":
    main()
