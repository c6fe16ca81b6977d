"""`muster policy`."""

import click

from controlplane.store import StoreSettings
from controlplane.tenancy.records import Unreadable
from muster.config.policy_file import as_yaml
from muster.flags.shared import log_flags, secret_flag, store_flags
from muster.logs import escape
from muster.tenancy import stored_policy, with_store


@click.command()
@store_flags
@secret_flag
@log_flags
def command(store: StoreSettings, cluster_secret: str | None) -> None:
    """Print the cluster's policy, as a file that `muster apply` takes."""
    try:
        click.echo(as_yaml(with_store(store, stored_policy)), nl=False)
    except Unreadable as error:
        raise click.ClickException(escape(f"the stored policy cannot be read: {error}")) from None
