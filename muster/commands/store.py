"""`muster store`."""

import logging
import socket

import click
import uvloop

from controlplane.net import serving
from controlplane.net.serving import raise_descriptor_limit
from controlplane.store import stock_routes
from controlplane.store.memory import MemoryStore
from controlplane.store.remote import OPEN_PATHS, store_app
from controlplane.tasks import race
from muster.flags.shared import bind_flags, log_flags, remote_workers_flag, secret_flag

log = logging.getLogger(__name__)

DEFAULT_PORT = 2479


@click.command()
@bind_flags(DEFAULT_PORT)
@remote_workers_flag
@secret_flag
@log_flags
def command(host: str, port: int, allow_remote_workers: bool, cluster_secret: str | None) -> None:
    """Keep the registry in memory, in place of etcd.

    Other commands reach it with --store URL, and stock TensorRT-LLM workers with that URL as their
    cluster_uri. If it restarts, proxies serve on and every member registers again.
    """
    try:
        stock_routes.require_consent(host, allow_remote_workers)
        serving.require_secret(host, cluster_secret)
        sock = serving.bind(host, port)
    except serving.ListenError as error:
        raise click.ClickException(str(error)) from None
    log.info("The store is at %s", serving.http_url(host, sock.getsockname()[1]))
    raise_descriptor_limit()
    uvloop.run(_serve(sock, cluster_secret))


async def _serve(sock: socket.socket, secret: str | None) -> None:
    async with MemoryStore() as store:
        listener = serving.serve(store_app(store), sock, secret=secret, open_paths=OPEN_PATHS)
        await race(listener, serving.shutdown_requested().wait())
