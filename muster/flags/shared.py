"""Flags that several commands share, each with its `MUSTER_` environment variable."""

import math
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import click

from controlplane.health.rules import Timing
from controlplane.store import BuiltinSettings, EtcdSettings, StoreSettings
from muster import logs
from muster.flags.default_store import default_store

Command = TypeVar("Command", bound=Callable[..., Any])
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

SECONDS = click.FloatRange(min=0, min_open=True)
MAX_DRAIN_SECONDS = 86_400  # More than a day is a mistake in units.
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def flag(*names: str, **attributes: Any) -> Callable[[Command], Command]:
    """A `click.option` that also reads `MUSTER_SOME_NAME` for `--some-name`."""
    long_name = next(name for name in names if name.startswith("--")).split("/")[0]
    variable = "MUSTER_" + long_name.removeprefix("--").replace("-", "_").upper()
    defaults: dict[str, Any] = {"envvar": variable, "show_envvar": True, "show_default": True}
    return click.option(*names, **defaults | attributes)


def flags(*options: Decorator) -> Decorator:
    """Several flags as one decorator, listed by `--help` in the order given."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _a_number(_context: click.Context, _flag: click.Parameter, given: float | None) -> float | None:
    if given is not None and math.isnan(given):  # It passes every range.
        raise click.BadParameter("it must be a number of seconds")
    return given


def drain_flag(name: str, **attributes: Any) -> Decorator:
    """A drain's timeout or deadline, which may be 0."""
    seconds = click.FloatRange(0, MAX_DRAIN_SECONDS)
    return flag(name, type=seconds, metavar="SECONDS", callback=_a_number, **attributes)


def _header_safe(_context: click.Context, _flag: click.Parameter, secret: str | None) -> str | None:
    """A secret read from a file ends in a newline, which HTTP clients refuse by quoting it."""
    secret = (secret or "").strip()
    if not secret.isprintable():
        raise click.BadParameter("it must not hold control characters")
    return secret or None


def credential_flag(name: str, description: str) -> Decorator:
    """A flag whose value is sent as a bearer token."""
    return flag(name, metavar="SECRET", callback=_header_safe, help=description)


worker_key_flag = credential_flag("--worker-api-key", "For workers that need an API key.")

secret_flag = credential_flag(
    "--cluster-secret",
    "Guards feeds and admin routes. Needed whenever they listen beyond loopback.",
)


remote_workers_flag = flag(
    "--allow-remote-workers",
    is_flag=True,
    help="Let stock workers register over HTTP from beyond loopback, although they cannot log in.",
)


probe_flags = flags(
    flag(
        "--probe-interval",
        type=SECONDS,
        default=Timing.interval,
        help="Seconds from one health check of a worker to the next.",
    ),
    flag(
        "--probe-timeout",
        type=SECONDS,
        default=Timing.timeout,
        help="Seconds that a worker has to answer a health check.",
    ),
)


def bind_flags(default_port: int) -> Decorator:
    """Hands the command `host` and `port`."""
    return flags(
        flag("--host", default="127.0.0.1", help="The address to listen on."),
        flag(
            "--port",
            type=click.IntRange(0, 65535),
            default=default_port,
            help="The port to listen on; 0 takes any free one.",
        ),
    )


def listen_flags(default_port: int = 0) -> Decorator:
    """Hands the command `host`, `port` and `advertise_host`."""
    return flags(
        bind_flags(default_port),
        flag(
            "--advertise-host",
            show_default="--host, or the outbound address if that is a wildcard",
            help="The name or address by which the rest of the cluster reaches this process.",
        ),
    )


def log_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Sets up logging before the command runs."""

    @flag(
        "-l",
        "--log-level",
        "--log_level",  # As TensorRT-LLM spells it.
        type=click.Choice(logs.LEVELS, case_sensitive=False),
        default="info",
        help="The least severe messages to log.",
    )
    @flag(
        "--log-format",
        type=click.Choice(list(logs.FORMATTERS), case_sensitive=False),
        default="text",
        help="Readable lines, or one JSON object a line.",
    )
    @wraps(command)
    def with_logs(*args: Any, log_level: str, log_format: str, **kwargs: Any) -> Any:
        logs.configure(log_level, log_format)
        return command(*args, **kwargs)

    return with_logs


_CREDENTIALS = ("ca_cert", "cert", "key", "user", "password")
# With any of these the user has a particular store in mind, which is not that of a `muster up`.
STORE_PARAMETERS = ("etcd", "store", *(f"etcd_{name}" for name in _CREDENTIALS))

_store_options = flags(
    flag(
        "--etcd",
        metavar="URL[,URL]",
        show_default=f"{EtcdSettings.LOCAL}, or else a running `muster up`",
        help="etcd's members.",
    ),
    flag("--store", metavar="URL", help="A `muster store`, in place of etcd."),
    flag("--etcd-ca-cert", type=FILE, help="Use TLS, and trust this authority."),
    flag("--etcd-cert", type=FILE, help="A client certificate, for mutual TLS."),
    flag("--etcd-key", type=FILE, help="The client certificate's key."),
    flag("--etcd-user", help="Log in to etcd as this user."),
    flag("--etcd-password", help="That user's password. Prefer the variable to the flag."),
)


def store_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Hands the command `store: StoreSettings`, which is `default_store` if no flag names one."""
    return _with_store(command, required=True)


def optional_store_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Hands the command `store: StoreSettings | None`, which is None if no flag names one."""
    return _with_store(command, required=False)


def _with_store(command: Callable[..., Any], *, required: bool) -> Callable[..., Any]:
    @_store_options
    @wraps(command)
    def with_store(*args: Any, etcd: str | None, store: str | None, **kwargs: Any) -> Any:
        credentials = {name: kwargs.pop(f"etcd_{name}") for name in _CREDENTIALS}
        if required and all(each is None for each in (etcd, store, *credentials.values())):
            name, url = default_store()
            etcd, store = (url, None) if name == "--etcd" else (None, url)
        if etcd and store:
            raise click.UsageError("Give --etcd or --store, not both.")
        settings: StoreSettings | None = None
        try:
            if store:
                settings = BuiltinSettings.parse(store, kwargs.get("cluster_secret"))
            elif etcd or required:
                settings = EtcdSettings.parse(etcd or EtcdSettings.LOCAL, **credentials)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        return command(*args, store=settings, **kwargs)

    return with_store
