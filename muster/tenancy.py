"""What the commands for the policy and the keys share."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TypeVar

import click

from controlplane.store import Store, StoreError, StoreSettings, connect, keys
from controlplane.tenancy import records
from controlplane.tenancy.changes import Refused
from controlplane.tenancy.policy import Policy
from controlplane.workers import Replica
from muster.logs import escape

T = TypeVar("T")


def with_store(settings: StoreSettings, act: Callable[[Store], Awaitable[T]]) -> T:
    async def connected() -> T:
        async with connect(settings) as store:
            return await act(store)

    try:
        return asyncio.run(connected())
    except (StoreError, Refused) as error:
        raise click.ClickException(escape(str(error))) from None


async def stored_policy(store: Store) -> Policy:
    """Raises `Unreadable`."""
    entry = await store.get(keys.POLICY)
    return records.decode(entry.value, records.PolicyRecord).policy if entry else Policy()


async def listed_tenants(store: Store) -> set[str]:
    with suppress(records.Unreadable):
        return set((await stored_policy(store)).tenants)
    return set()


def warn(message: str) -> None:
    click.echo(f"Warning: {escape(message)}", err=True)


def warn_of_old_proxies(replicas: Iterable[Replica]) -> None:
    for replica in replicas:
        if not replica.tenants:
            warn(
                f"the proxy {replica.id} at {replica.url} knows no tenants, like release 0.1.0. "
                "It ignores the policy and the keys until it is upgraded."
            )
