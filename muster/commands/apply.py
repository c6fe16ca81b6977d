"""`muster apply`."""

from pathlib import Path

import click

from controlplane.registry.roster import Roster, read_roster
from controlplane.registry.view import names_of
from controlplane.store import Store, StoreSettings
from controlplane.tenancy.changes import apply_policy
from controlplane.tenancy.ledger import Ledger, read_ledger
from controlplane.tenancy.policy import Policy
from muster.config.policy_file import PolicyFile, differences
from muster.flags.shared import FILE, flag, log_flags, secret_flag, store_flags
from muster.logs import escape
from muster.tenancy import warn, warn_of_old_proxies, with_store

MAX_NAMED = 10  # In one warning.


@click.command()
@click.argument("file", type=FILE)
@flag("--dry-run", is_flag=True, help="Show what would change, and store nothing.")
@store_flags
@secret_flag
@log_flags
def command(file: Path, dry_run: bool, store: StoreSettings, cluster_secret: str | None) -> None:
    """Check the policy in FILE, show what changes, and make it the cluster's.

    The file replaces the whole policy. Keys are not part of it.
    """
    source = PolicyFile(file)

    async def apply(store: Store) -> Policy | None:
        roster = await read_roster(store)
        _check_names(source, roster)
        warn_of_old_proxies(roster.replicas.values())
        old = await apply_policy(store, source.policy, dry_run=dry_run)
        if old and (removed := old.tenants.keys() - source.policy.tenants.keys()):
            _warn_of_keys_left(await read_ledger(store), removed)
        return old

    if (old := with_store(store, apply)) is None:
        warn("this replaces a stored policy that cannot be read.")
    lines = list(differences(old or Policy(), source.policy))
    for line in lines:
        click.echo(escape(line))
    if not lines and old is not None:
        click.echo("Nothing changes.")
    else:
        click.echo("This was a dry run, so nothing is stored." if dry_run else "Applied.")


def _check_names(source: PolicyFile, roster: Roster) -> None:
    """A name that nobody serves is only a warning, since its workers may be about to start."""
    policy, aliases, served = source.policy, source.policy.aliases, set()
    for worker in roster.workers.values():
        names = {worker.model, *worker.aliases}
        for name in (names | {*worker.adapters}) & aliases.keys():
            if aliases[name] not in names or name not in names:
                raise source.alias_error(name, f"is a name that the worker {worker.id} serves")
        served |= {*worker.adapters, *map(str, names_of(worker))}
    named = {name for tenant in policy.tenants.values() for name in tenant.models or ()}
    if served and (unknown := sorted({*named, *policy.models} - served - aliases.keys())):
        warn(f"no worker serves {_some_of(unknown)} at present.")


def _warn_of_keys_left(ledger: Ledger, removed: set[str]) -> None:
    """Taking a tenant out of the file frees it, where the operator may mean to shut it out."""
    active = (key for digest, key in ledger.keys.items() if ledger.state_of(digest) == "active")
    if names := sorted(removed & {key.tenant for key in active if key}):
        warn(
            f"the keys of {_some_of(names)} go on working outside the policy, on every model and "
            "with no limits. `muster keys revoke` ends them."
        )


def _some_of(names: list[str]) -> str:
    more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + more
