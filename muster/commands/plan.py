"""`muster plan`."""

import asyncio
import json
import textwrap

import click
import msgspec

from controlplane.net.serving import control_client
from controlplane.planning.plan import NoPlan, Plan, fetch_plan
from controlplane.registry.roster import read_roster
from controlplane.store import StoreError, StoreSettings, connect
from muster.flags.shared import flag, log_flags, secret_flag, store_flags
from muster.logs import escape

WIDTH = 100


@click.command()
@store_flags
@secret_flag
@flag("--json", "as_json", is_flag=True, help="One JSON object on one line.")
@log_flags
def command(store: StoreSettings, cluster_secret: str | None, as_json: bool) -> None:
    """Say how many workers each model and role needs to meet its targets, and why."""

    async def fetch() -> Plan:
        async with connect(store) as opened, control_client(cluster_secret) as client:
            return await fetch_plan(client, await read_roster(opened))

    try:
        plan = asyncio.run(fetch())
    except (NoPlan, StoreError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(json.dumps(msgspec.to_builtins(plan)) if as_json else _text(plan))


def _text(plan: Plan) -> str:
    indent = " " * 4
    paragraphs = [
        escape(f"{model or '(no name)'}, {role}: {each.current} now, {each.desired} desired")
        + "\n"
        + textwrap.fill(escape(each.reason), WIDTH, initial_indent=indent, subsequent_indent=indent)
        for model, roles in plan.models.items()
        for role, each in roles.items()
    ]
    return "\n".join(paragraphs) or "No worker has joined, so there is no model to plan for."
