"""`muster doctor`."""

import json
import logging

import click
import msgspec
import uvloop

from controlplane.store import StoreSettings
from muster.doctor.private_proxy import Access
from muster.doctor.report import Report, render
from muster.doctor.rounds import diagnose
from muster.doctor.survey import NoCluster, survey
from muster.flags.shared import SECONDS, flag, log_flags, secret_flag, store_flags, worker_key_flag

TIMEOUT = 30.0  # A dozen tokens take far less, but they may wait in a busy engine's queue.
FAULTY = 1  # The exit status. Click's 2 is for wrong usage.


@click.command()
@store_flags
@secret_flag
@worker_key_flag
@flag(
    "--internal-request-auth-key",
    "handoff_key",
    metavar="KEY",
    help="The proxies' key for TensorRT-LLM's hand-offs, if they have one.",
)
@flag("--cluster-name", help="Also check the workers of this TensorRT-LLM disagg_cluster.")
@flag("--timeout", type=SECONDS, default=TIMEOUT, help="Seconds that a worker has for a request.")
@flag("--json", "as_json", is_flag=True, help="One JSON object on one line.")
@log_flags
def command(
    store: StoreSettings,
    cluster_secret: str | None,
    worker_api_key: str | None,
    handoff_key: str | None,
    cluster_name: str | None,
    timeout: float,
    as_json: bool,
) -> None:
    """Check what works on each worker, with a few small requests. Exits with 1 on a fault."""

    async def check() -> Report:
        try:
            found = await survey(store, cluster_secret, cluster_name)
        except NoCluster as error:
            return Report(ok=False, error=str(error))
        if logging.root.level > logging.DEBUG:  # The report says what the private proxies log.
            logging.disable(logging.WARNING)
        return await diagnose(found, Access(cluster_secret, worker_api_key, handoff_key, timeout))

    report = uvloop.run(check())
    click.echo(json.dumps(msgspec.to_builtins(report)) if as_json else render(report))
    if not report.ok:
        raise SystemExit(FAULTY)
