"""The two ports of a local cluster that people type: the API's and the dashboard's."""

import errno
import socket
from contextlib import ExitStack

import click

from controlplane.net import serving
from muster.up.plan import HOST

DASHBOARD_PORT = 8300  # As with docker compose.


def claim_api_port(port: int, claims: ExitStack) -> None:
    """Our proxies share their port, and would silently share it with another cluster's too."""
    try:
        _claim(port, claims)
    except serving.ListenError as error:
        raise click.ClickException(f"{error}. Choose another with --port.") from None


def claim_dashboard_port(given: int | None, claims: ExitStack) -> int:
    """The port to use, where 0 is any free one. Only a port that the user gave is insisted on."""
    port = DASHBOARD_PORT if given is None else given
    try:
        if port:
            _claim(port, claims)
    except serving.ListenError as error:
        if given:
            raise click.ClickException(f"{error}. Choose another with --dashboard-port.") from None
        click.echo(f"Port {port} is taken, so the dashboard gets another. See --dashboard-port.")
        return 0
    return port


def _claim(port: int, claims: ExitStack) -> None:
    """Check that `port` is free, and keep every other `muster up` off it.

    A child listens there only seconds or minutes from now. The UDP port of the same number serves
    as the lock until then: it is in no child's way, and it ends with this process.
    """
    with ExitStack() as claim:
        try:
            claim.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind((HOST, port))
        except OSError as error:
            why = ", perhaps by another `muster up`" if error.errno == errno.EADDRINUSE else ""
            raise serving.ListenError(
                f"cannot listen on {HOST}:{port}: {error.strerror}{why}"
            ) from None
        serving.bind(HOST, port).close()  # Under the lock, so as not to get in another's way.
        claims.push(claim.pop_all())
