"""`muster status`."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NoReturn

import click
import httpx
import msgspec

from controlplane.net.serving import control_client, shutdown_requested
from controlplane.overview import Overview, gather
from controlplane.registry.roster import read_roster
from controlplane.store import Store, StoreError, StoreSettings, connect, keys
from controlplane.store.write_check import write_error
from controlplane.tasks import race
from muster.flags.shared import flag, log_flags, secret_flag, store_flags
from muster.status import render

WATCH_SECONDS = 1.0
NOT_READY = 1  # The exit status. Click's 2 is for wrong usage.


@click.command()
@store_flags
@secret_flag
@flag("--cluster-name", help="Also show the workers of this TensorRT-LLM disagg_cluster.")
@flag("--watch", is_flag=True, help="Show it again every second, until interrupted.")
@flag("--json", "as_json", is_flag=True, help="One JSON object on one line, each time.")
@log_flags
def command(
    store: StoreSettings,
    cluster_secret: str | None,
    cluster_name: str | None,
    watch: bool,
    as_json: bool,
) -> None:
    """Show workers, proxies, load and caches. Exits with 1 unless the cluster is ready."""

    async def show() -> bool:
        async with connect(store) as opened, control_client(cluster_secret) as client:
            look = partial(_look, opened, client, cluster_name)
            if watch:
                return await race(_watch(look, as_json), shutdown_requested().wait())
            overview = await look()
            click.echo(_text(overview, as_json))
            return overview.ready

    if not asyncio.run(show()):
        raise SystemExit(NOT_READY)


async def _look(store: Store, client: httpx.AsyncClient, cluster_name: str | None) -> Overview:
    try:
        roster = await read_roster(store, cluster_name)
    except StoreError as error:
        reason = f"The store cannot be read, though running proxies may still serve: {error}"
        return Overview(ready=False, unready_reasons=[reason])
    return await gather(client, roster, await write_error(store, keys.WRITTEN))


async def _watch(look: Callable[[], Awaitable[Overview]], as_json: bool) -> NoReturn:
    while True:
        text = _text(await look(), as_json)
        if not as_json:
            click.clear()  # Does nothing to a pipe.
        click.echo(text)
        await asyncio.sleep(WATCH_SECONDS)


def _text(overview: Overview, as_json: bool) -> str:
    return json.dumps(msgspec.to_builtins(overview)) if as_json else render(overview)
