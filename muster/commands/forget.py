"""`muster forget`."""

import asyncio

import click

from controlplane.registry import names
from controlplane.registry.roster import read_roster
from controlplane.registry.view import ServedName, names_of
from controlplane.store import StoreError, StoreSettings, connect
from muster.flags.shared import log_flags, store_flags
from muster.logs import escape


@click.command()
@click.argument("name")
@store_flags
@log_flags
def command(name: str, store: StoreSettings) -> None:
    """Make the cluster forget NAME, which it answers with 503 while no worker serves it.

    NAME is a model, an alias, an adapter, or MODEL:ADAPTER. A model takes its adapters with it.
    """
    try:
        forgotten = asyncio.run(_forget(store, name))
    except StoreError as error:
        raise click.ClickException(escape(str(error))) from None
    for each in forgotten:
        click.echo(f"Forgot {escape(str(each))}")


async def _forget(settings: StoreSettings, name: str) -> list[ServedName]:
    def is_meant(served: ServedName) -> bool:
        return bool(name) and name in (*served, str(served))

    async with connect(settings) as store:
        roster = await read_roster(store)
        for worker in roster.workers.values():
            if any(map(is_meant, names_of(worker))):
                raise click.ClickException(escape(f"worker {worker.id} still serves {name!r}"))
        meant = sorted(filter(is_meant, names.stored_in(roster.store_copy.entries)))
        if not meant:
            raise click.ClickException(escape(f"the cluster does not remember {name!r}"))
        await names.forget(store, meant)
        return meant
