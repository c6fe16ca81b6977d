"""`muster undrain`."""

from collections.abc import Collection

import click

from controlplane.registry.drain import DrainClient, NoSuchWorker, find_worker
from controlplane.store import StoreSettings
from controlplane.workers import Worker
from muster.commands.drain import run_with_cluster, worker_flags


@click.command()
@worker_flags
def command(
    worker: str, store: StoreSettings, cluster_secret: str | None, cluster_name: str | None
) -> None:
    """Let a draining or parked WORKER take requests again.

    WORKER is an id, the start of one, an address, or a name that `muster up` has printed.
    """

    async def undrain(drain_client: DrainClient, workers: Collection[Worker]) -> None:
        try:
            chosen = find_worker(workers, worker)
        except NoSuchWorker:
            if not await drain_client.undrain_address(worker):
                raise
            click.echo(f"No worker is at {worker} now. The next one there will serve")
        else:
            await drain_client.undrain(chosen)
            click.echo(f"{chosen.id} is serving")

    run_with_cluster(store, cluster_secret, cluster_name, undrain)
