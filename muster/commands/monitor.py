"""`muster monitor`."""

import logging
import socket

import click
import uvloop
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from controlplane.dashboard import OPEN_PATHS, Dashboard
from controlplane.health.rules import Timing
from controlplane.monitor import Monitor, MonitorSettings
from controlplane.net import serving
from controlplane.net.exposition import metrics_route
from controlplane.net.serving import raise_descriptor_limit
from controlplane.store import StoreSettings, connect
from controlplane.tasks import race
from muster.flags.groups import ETCD_ACCESS, LOGS, MAIN, GroupedCommand
from muster.flags.shared import (
    flag,
    listen_flags,
    log_flags,
    probe_flags,
    secret_flag,
    store_flags,
    worker_key_flag,
)

log = logging.getLogger(__name__)

GROUPS = {
    MAIN: "--etcd --host --port --cluster-secret",
    "Reaching the cluster": "--store --advertise-host --cluster-name --worker-api-key",
    "Noticing failures": "--probe-interval --probe-timeout --lease-ttl",
    **ETCD_ACCESS,
    **LOGS,
}


@click.command(cls=GroupedCommand, groups=GROUPS)
@store_flags
@listen_flags()
@flag("--cluster-name", help="Also watch the workers of this TensorRT-LLM disagg_cluster.")
@worker_key_flag
@probe_flags
@flag(
    "--lease-ttl",
    type=click.IntRange(1, 3600),
    default=MonitorSettings.lease_ttl,
    help="Seconds after which a leader that has died is replaced.",
)
@secret_flag
@log_flags
def command(
    store: StoreSettings,
    host: str,
    port: int,
    advertise_host: str | None,
    cluster_name: str | None,
    worker_api_key: str | None,
    probe_interval: float,
    probe_timeout: float,
    lease_ttl: int,
    cluster_secret: str | None,
) -> None:
    """Evict dead workers. Run several: one leads, and the others stand by."""
    try:
        serving.require_secret(host, cluster_secret)
        sock = serving.bind(host, port)
    except serving.ListenError as error:
        raise click.ClickException(str(error)) from None
    url = serving.http_url(serving.advertised_host(host, advertise_host), sock.getsockname()[1])
    settings = MonitorSettings(
        secret=cluster_secret,
        worker_api_key=worker_api_key,
        cluster_name=cluster_name,
        timing=Timing(probe_interval, probe_timeout),
        lease_ttl=lease_ttl,
    )
    log.info("The monitor and its dashboard are at %s", url)
    raise_descriptor_limit()
    uvloop.run(_run(store, sock, url, settings))


async def _run(
    store_settings: StoreSettings, sock: socket.socket, url: str, settings: MonitorSettings
) -> None:
    stop = serving.shutdown_requested()
    async with connect(store_settings) as store:
        monitor = Monitor(store, url, settings)
        dashboard = Dashboard(monitor, store)
        app = _app(monitor, dashboard)
        listener = serving.serve(app, sock, secret=settings.secret, open_paths=OPEN_PATHS)
        await race(monitor.run(), dashboard.run(), listener, stop.wait())


def _app(monitor: Monitor, dashboard: Dashboard) -> Starlette:
    async def health(_: Request) -> Response:
        # 200 even without the store: a restart would lose the keys to write back after a wipe.
        membership = monitor.membership
        store_error = membership.watch_error or membership.write_error
        return JSONResponse(
            {
                "leading": monitor.election.leading,
                "stale_seconds": membership.stale_seconds,
                "store_error": store_error.public if store_error else None,
                "trouble": monitor.reachability.trouble,
            }
        )

    own = [Route("/health", health), metrics_route(monitor.metrics)]
    return Starlette(routes=[*own, *monitor.routes, *dashboard.routes])
