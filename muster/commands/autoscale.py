"""`muster autoscale`."""

import asyncio
from collections.abc import Callable, Collection
from pathlib import Path

import click

from controlplane.net.serving import shutdown_requested
from controlplane.registry.drain import DRAIN_TIMEOUT
from controlplane.registry.records import Malformed
from controlplane.store import EtcdSettings, StoreSettings
from controlplane.tasks import race
from muster.autoscale.drivers.commands import START_VALUES, STOP_VALUES, Command, CommandDriver
from muster.autoscale.drivers.compose import ComposeDriver
from muster.autoscale.drivers.driver import Driver, DriverError, NoDriver
from muster.autoscale.drivers.programs import COMMAND_TIMEOUT
from muster.autoscale.phases import START_TIMEOUT
from muster.autoscale.pools import DEFAULT_MAX, DEFAULT_MIN, Pool, Scope, parse_bound, parse_role
from muster.autoscale.scaler import Settings
from muster.autoscale.service import SeveralModels, run_autoscaler
from muster.flags.groups import ETCD_ACCESS, LOGS, MAIN, GroupedCommand
from muster.flags.shared import FILE, SECONDS, drain_flag, flag, log_flags, secret_flag, store_flags

BOUND = {"type": parse_bound, "metavar": "[[MODEL:]ROLE=]N", "multiple": True}
GROUPS = {
    MAIN: "--min --max --dry-run --compose --start-command --stop-command --etcd --cluster-secret",
    "What to scale": "--model --role --store --cluster-name",
    "Docker Compose": "--compose-file --compose-project --compose-service",
    "Time limits": "--start-timeout --drain-timeout --command-timeout",
    **ETCD_ACCESS,
    **LOGS,
}


def command_with(values: Collection[str]) -> Callable[[str], Command]:
    return lambda text: Command.parse(text, values)


def role_and_service(text: str) -> tuple[str, str]:
    role, _, service = text.partition("=")
    if not service:
        raise ValueError(f"{text!r} is not ROLE=SERVICE")
    return parse_role(role), service


@click.command(cls=GroupedCommand, groups=GROUPS)
@flag(
    "--min",
    "least",
    **BOUND,
    show_default=str(DEFAULT_MIN),
    help="The fewest workers of each role, or of the one named. Repeatable.",
)
@flag(
    "--max",
    "most",
    **BOUND,
    show_default=str(DEFAULT_MAX),
    help="The most workers of each role, or of the one named. Repeatable.",
)
@flag(
    "--model",
    "models",
    multiple=True,
    show_default="the cluster's only one",
    help="A model to scale. Repeatable.",
)
@flag(
    "--role",
    "roles",
    type=parse_role,
    metavar="ROLE",
    multiple=True,
    show_default="those that the model has, or that --min names",
    help="A role to scale. Repeatable.",
)
@flag("--dry-run", is_flag=True, help="Log what would be done, and change nothing.")
@flag("--compose", is_flag=True, help="Scale the project that `docker compose` finds from here.")
@flag("--compose-file", type=FILE, multiple=True, help="Scale this file's project. Repeatable.")
@flag("--compose-project", metavar="NAME", help="The project's name, if it is not the file's.")
@flag(
    "--compose-service",
    type=role_and_service,
    metavar="ROLE=SERVICE",
    multiple=True,
    show_default="the role's name",
    help="The service whose containers are a role's workers. Repeatable.",
)
@flag(
    "--start-command",
    type=command_with(START_VALUES),
    metavar="COMMAND",
    help="Starts one worker. It may use {instance}, {model} and {role}.",
)
@flag(
    "--stop-command",
    type=command_with(STOP_VALUES),
    metavar="COMMAND",
    help="Stops one worker. It may also use {id}, {host} and {address}.",
)
@flag(
    "--command-timeout",
    type=SECONDS,
    default=COMMAND_TIMEOUT,
    help="Seconds for which a command, or a call of Docker, may run.",
)
@flag(
    "--start-timeout",
    type=SECONDS,
    default=START_TIMEOUT,
    help="The most seconds to wait for a new worker. It is less once start-ups have been seen.",
)
@drain_flag(
    "--drain-timeout",
    default=DRAIN_TIMEOUT,
    help="Seconds within which a worker is drained. Longer streams are moved to other workers.",
)
@store_flags
@secret_flag
@flag("--cluster-name", help="Also count the workers of this `disagg_cluster`.")
@log_flags
def command(
    least: list[tuple[Pool, int]],
    most: list[tuple[Pool, int]],
    models: tuple[str, ...],
    roles: tuple[str, ...],
    dry_run: bool,
    compose: bool,
    compose_file: tuple[Path, ...],
    compose_project: str | None,
    compose_service: list[tuple[str, str]],
    start_command: Command | None,
    stop_command: Command | None,
    command_timeout: float,
    start_timeout: float,
    drain_timeout: float,
    store: StoreSettings,
    cluster_secret: str | None,
    cluster_name: str | None,
) -> None:
    """Start and stop workers as `muster plan` advises, with docker compose or your own commands.

    Several may run: one acts on each model and role, and the others stand by.
    """
    try:
        scope = Scope(models, roles, dict(least), dict(most))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    driver: Driver = NoDriver()
    if compose or compose_file or compose_project or compose_service:
        if start_command or stop_command:
            raise click.UsageError("Give the flags for Compose or your own commands, not both.")
        if len(set(models)) > 1:
            raise click.UsageError("A service has one model: run an autoscaler for each --model.")
        options = [f"--file={file}" for file in compose_file]
        options += [f"--project-name={compose_project}"] if compose_project else []
        driver = ComposeDriver(options, dict(compose_service), command_timeout)
    elif start_command and stop_command:
        driver = CommandDriver(start_command, stop_command, command_timeout)
    elif start_command or stop_command or not dry_run:
        raise click.UsageError("Give --compose, or both --start-command and --stop-command.")
    settings = Settings(scope, dry_run, start_timeout, drain_timeout)
    try:
        asyncio.run(_run(settings, driver, store, cluster_secret, cluster_name))
    except* (DriverError, SeveralModels) as errors:
        raise click.ClickException(str(_first(errors))) from None
    except* Malformed as errors:
        raise click.ClickException(f"cannot read a pool's state: {_first(errors)}") from None


async def _run(
    settings: Settings,
    driver: Driver,
    store: StoreSettings,
    secret: str | None,
    cluster_name: str | None,
) -> None:
    stopping = shutdown_requested()
    if isinstance(driver, ComposeDriver):
        await driver.open()
        if not _names_a_store() and (urls := await driver.etcd_urls()):
            click.echo(f"Using the project's own etcd: {', '.join(urls)}", err=True)
            store = EtcdSettings.parse(",".join(urls))
    await race(run_autoscaler(settings, driver, store, secret, cluster_name), stopping.wait())


def _names_a_store() -> bool:
    given = click.get_current_context().params
    return bool(given["etcd"] or given["store"])


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
