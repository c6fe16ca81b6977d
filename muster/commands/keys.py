"""`muster keys`."""

import json
import re
import time
from datetime import UTC, datetime

import click

from controlplane.registry.roster import read_roster
from controlplane.store import BuiltinSettings, Store, StoreSettings
from controlplane.tenancy import changes
from controlplane.tenancy.ledger import read_ledger
from controlplane.tenancy.policy import DEFAULT_TENANT, TENANT_NAME, TENANT_NAME_RULE
from controlplane.tenancy.records import ID_CHARACTERS, digest_of
from muster.flags.shared import flag, log_flags, secret_flag, store_flags
from muster.logs import escape
from muster.tenancy import listed_tenants, warn, warn_of_old_proxies, with_store

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_DURATION = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])")
_LATEST = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


def _expiry(text: str) -> float:
    if duration := _DURATION.fullmatch(text.strip()):
        when = time.time() + float(duration[1]) * _SECONDS[duration[2]]
    else:
        try:
            moment = datetime.fromisoformat(text.strip())
        except ValueError:
            raise ValueError(
                "give a time such as 12h or 90d, or a date such as 2030-01-31"
            ) from None
        when = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if not time.time() < when < _LATEST:
        raise ValueError("it must lie in the future, and before the year 9999")
    return when


@click.group()
def command() -> None:
    """Create, list and revoke tenants' API keys."""


@command.command()
@click.argument("tenant")
@flag(
    "--expires",
    type=_expiry,
    metavar="WHEN",
    help="A time from now, such as 30m, 12h or 90d, or an ISO date or time, by default in UTC.",
)
@store_flags
@secret_flag
@log_flags
def create(
    tenant: str, expires: float | None, store: StoreSettings, cluster_secret: str | None
) -> None:
    """Make a key for TENANT, and print it once. From then on, every request needs a key."""
    if not re.match(TENANT_NAME, tenant):
        raise click.BadParameter(TENANT_NAME_RULE, param_hint="TENANT")

    async def make(store: Store) -> str:
        warn_of_old_proxies((await read_roster(store)).replicas.values())
        if (listed := await listed_tenants(store)) and tenant not in listed | {DEFAULT_TENANT}:
            warn(f"the policy does not list {tenant}, which so has a weight of 1 and no limits.")
        return await changes.create_key(store, tenant, expires)

    key = with_store(store, make)
    if isinstance(store, BuiltinSettings):
        warn("this store is in memory. If all processes restart, the cluster is open again.")
    key_id = digest_of(key.encode())[:ID_CHARACTERS]
    until = f", until {_date(expires)}" if expires else ""
    click.echo(f"Made the key {key_id} for {tenant}{until}. It is shown only this once:", err=True)
    click.echo(key)


@command.command("list")
@click.argument("tenant", required=False)
@flag("--json", "as_json", is_flag=True, help="Print JSON.")
@store_flags
@secret_flag
@log_flags
def list_keys(
    tenant: str | None, as_json: bool, store: StoreSettings, cluster_secret: str | None
) -> None:
    """List the keys of TENANT, or of all tenants, by their ids."""
    ledger = with_store(store, read_ledger)
    known = [(digest, key) for digest, key in ledger.keys.items() if key]
    rows = [
        {
            "id": digest[:ID_CHARACTERS],
            "tenant": key.tenant,
            "state": ledger.state_of(digest),
            "created": _date(key.created),
            "expires": _date(key.expires) if key.expires else None,
        }
        for digest, key in sorted(known, key=lambda each: (each[1].tenant, each[1].created))
        if tenant in (None, key.tenant)
    ]
    if as_json:
        click.echo(json.dumps({"keys": rows}, indent=2))
    elif not rows:
        click.echo("There are no keys." if tenant is None else f"{escape(tenant)} has no keys.")
    else:
        table = [[name.upper() for name in rows[0]]]
        table += [[escape(cell or "never") for cell in row.values()] for row in rows]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table))


@command.command()
@click.argument("key")
@store_flags
@secret_flag
@log_flags
def revoke(key: str, store: StoreSettings, cluster_secret: str | None) -> None:
    """Revoke KEY for good. Give its id, or the key itself."""
    key = key.strip()
    is_whole = key.startswith(changes.KEY_PREFIX)
    start = digest_of(key.encode(errors="replace")) if is_whole else key.lower()

    async def end(store: Store) -> str:
        ledger = await read_ledger(store)
        found = [d for d in ledger.keys if len(start) >= ID_CHARACTERS and d.startswith(start)]
        if len(found) != 1:  # What was given may be a secret, so it is not repeated.
            problem = "several keys have that id" if found else "there is no such key"
            raise click.ClickException(f"{problem}; `muster keys list` shows the ids")
        await changes.revoke_key(store, digest := found[0])
        owner = f" of {record.tenant}" if (record := ledger.keys[digest]) else ""
        return f"Revoked the key {digest[:ID_CHARACTERS]}{owner}."

    click.echo(escape(with_store(store, end)))


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
