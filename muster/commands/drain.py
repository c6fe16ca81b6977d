"""`muster drain`."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import NoReturn

import click

from controlplane.registry.drain import (
    DRAIN_TIMEOUT,
    DrainClient,
    DrainError,
    find_worker,
    last_of_their_role,
)
from controlplane.registry.roster import read_roster
from controlplane.store import StoreError, StoreSettings, connect
from controlplane.tasks import alongside
from controlplane.workers import Worker
from muster.flags.shared import (
    SECONDS,
    drain_flag,
    flag,
    flags,
    log_flags,
    secret_flag,
    store_flags,
)
from muster.logs import escape

REPORT_PERIOD = 0.5  # Counts change with every request.
DEADLINE_GRACE = 2.0  # For the last moves to end, and for the news of that to get here.

worker_flags = flags(
    click.argument("worker"),
    store_flags,
    secret_flag,
    flag("--cluster-name", help="Also look among the workers of this `disagg_cluster`."),
    log_flags,
)


@click.command()
@worker_flags
@drain_flag("--within", help="Requests that would not finish in this time move to other workers.")
@flag(
    "--timeout",
    type=SECONDS,
    show_default=f"{DRAIN_TIMEOUT:g}, or {DEADLINE_GRACE:g} more than --within",
    help="Seconds to wait for it to be idle.",
)
def command(
    worker: str,
    store: StoreSettings,
    cluster_secret: str | None,
    cluster_name: str | None,
    within: float | None,
    timeout: float | None,
) -> None:
    """Stop new work for WORKER, wait for what it has, and leave it parked.

    WORKER is an id, the start of one, an address, or a name that `muster up` has printed.
    """
    patience = timeout or (DRAIN_TIMEOUT if within is None else within + DEADLINE_GRACE)

    async def drain(drain_client: DrainClient, workers: Collection[Worker]) -> None:
        chosen = find_worker(workers, worker)
        if warning := last_of_their_role(workers).get(chosen.id):
            _warn(warning)
        click.echo(f"Draining {chosen.id} at {chosen.url}")
        progress = _Progress()
        async with alongside(progress.show(), progress.give_up(chosen, patience, within)):
            await drain_client.drain(chosen, progress.report, within=within, warn=_warn)
        click.echo(f"{chosen.id} is parked")

    run_with_cluster(store, cluster_secret, cluster_name, drain)


def _warn(warning: str) -> None:
    click.echo(f"Warning: {escape(warning)}", err=True)


def run_with_cluster(
    settings: StoreSettings,
    secret: str | None,
    cluster_name: str | None,
    action: Callable[[DrainClient, Collection[Worker]], Awaitable[None]],
) -> None:
    """Run `action` on the cluster's workers, and turn its failures into messages."""

    async def act() -> None:
        async with connect(settings) as store:
            roster = await read_roster(store, cluster_name)
            await action(DrainClient(store, secret, cluster_name), roster.workers.values())

    try:
        asyncio.run(act())
    except (DrainError, StoreError) as error:
        raise click.ClickException(str(error)) from None


class _Progress:
    def __init__(self) -> None:
        self._latest = ""
        self._begun = asyncio.Event()

    def report(self, waiting_for: list[str]) -> None:
        self._latest = "; ".join(waiting_for)
        self._begun.set()

    async def show(self) -> NoReturn:
        shown = ""
        while True:
            await asyncio.sleep(REPORT_PERIOD)
            if shown != self._latest:
                shown = self._latest
                click.echo(f"Waiting for {shown}")

    async def give_up(self, worker: Worker, timeout: float, within: float | None) -> NoReturn:
        await self._begun.wait()  # However short the timeout, the drain itself is ordered.
        await asyncio.sleep(timeout)
        message = f"{worker.id} is still draining after {timeout:g} s, waiting for {self._latest}"
        if within is not None and timeout >= within:
            message += (
                f". It has missed its deadline of {within:g} s. What could not move runs on where "
                "it is, and the proxies' logs say why"
            )
        raise DrainError(message)
