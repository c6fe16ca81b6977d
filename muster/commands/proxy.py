"""`muster proxy`"""

import logging
import os
from itertools import chain
from pathlib import Path
from typing import Any

import click

from controlplane.net.serving import raise_descriptor_limit
from controlplane.store import EtcdSettings
from muster.config.command import ConfigFileCommand
from muster.config.sources import ConfigSources
from muster.config.trtllm import GENERATION_FIRST
from muster.flags.discovery import discovery_flags
from muster.flags.groups import ETCD_ACCESS, MAIN
from muster.flags.proxy import client_flags, retry_flags, upstream_flags
from muster.flags.routing import routing_flags
from muster.flags.shared import (
    FILE,
    SECONDS,
    flag,
    listen_flags,
    log_flags,
    optional_store_flags,
    secret_flag,
)
from proxy.api.lightllm import Variant
from proxy.app.processes import START_ERRORS, run_many, run_one
from proxy.app.settings import SHUTDOWN_DELAY, SHUTDOWN_TIMEOUT, ProxySettings
from proxy.http.cors import parse_origins
from proxy.telemetry.access_log import open_log
from proxy.telemetry.otlp import usable_endpoint

log = logging.getLogger(__name__)

GROUPS = {
    MAIN: "--etcd --host --port --cluster-secret --api-key --ttft-target --itl-target",
    "Finding workers without agents or etcd": """
        --store --prefill --decode --worker-urls --engine --server-start-timeout
        --monitor --probe-interval --probe-timeout""",
    "Listening and stopping": """
        --advertise-host --admin-host --admin-port --processes --reuse-port
        --shutdown-delay --shutdown-timeout""",
    "Security": """
        --tls-cert --tls-key --cors-origins --worker-api-key --allow-request-chat-template""",
    **ETCD_ACCESS,
    "Models and routing": """
        --tokenizer --strict-model-names --router --context-router --generation-router
        --max-local-prefill-length --shared-load --tokens-per-block --track-routed-blocks""",
    "Tuning a policy other than predictive": """
        --use-tokens --max-batch-size --load-weight --load-cap
        --cache-threshold --balance-abs-threshold --balance-rel-threshold""",
    "Limits": "--max-requests --max-queue --max-body-bytes --max-buffered-bytes",
    "Timeouts and pings": """
        --connect-timeout --first-token-timeout --silence-timeout --total-timeout
        --client-timeout --ping-interval --early-pings""",
    "Retries and resumed streams": """
        --max-retries --wait-for-worker --wait-for-restart --resume-streams --hold-tool-calls""",
    "Logs and traces": "--log-level --log-format --access-log --otlp-endpoint",
    "In place of TensorRT-LLM's or LightLLM's own server": """
        --config --metadata-server-config-file --cluster-name --serve-cluster-storage
        --allow-remote-workers --record-auth-key --internal-request-auth-key --schedule-style
        --perf-metrics-max-requests --report-addr --lightllm-api""",
}


@click.command("proxy", cls=ConfigFileCommand, groups=GROUPS)
@optional_store_flags
@discovery_flags
@listen_flags(8000)
@flag(
    "--report-addr",
    "--report_addr",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the public HOST:PORT to this file, once the proxy listens.",
)
@flag("--reuse-port", is_flag=True, help="Share the port with other proxies on this host.")
@flag("--processes", type=click.IntRange(1, 256), default=1, help="Replicas to run on the port.")
@flag("--admin-host", show_default="--host", help="Where the feed and admin routes listen.")
@flag(
    "--admin-port",
    type=click.IntRange(0, 65535),
    default=0,
    help="0 takes any free one. Further processes take the ports after it.",
)
@secret_flag
@flag(
    "--api-key",
    "api_keys",
    metavar="KEY",
    multiple=True,
    help="A key of the tenant default. With any, every request needs a key.",
)
@flag(
    "--cors-origins",
    metavar="ORIGINS",
    type=parse_origins,
    multiple=True,
    callback=lambda _context, _flag, lists: tuple(chain.from_iterable(lists)),
    help="Let pages of these origins, apart by commas, call the API from a browser. * allows all.",
)
@flag("--tls-cert", type=FILE, help="Serve HTTPS with this certificate chain.")
@flag("--tls-key", type=FILE, help="Its private key, if that is in a file of its own.")
@flag(
    "--allow-request-chat-template/--no-allow-request-chat-template",
    default=True,
    help="Pass on a chat that brings its own chat_template, for the worker to judge.",
)
@flag(
    "--lightllm-api",
    type=click.Choice([variant.value for variant in Variant]),
    default=Variant.NATIVE.value,
    callback=lambda _context, _flag, name: Variant(name),
    help="The shapes of LightLLM's /generate: its own, TGI's, or TGI's with replies in a list.",
)
@routing_flags
@flag(
    "-s",
    "--schedule-style",
    "--schedule_style",
    type=click.Choice(["context_first", "generation_first"], case_sensitive=False),
    default="context_first",
    help="TensorRT-LLM's order of the two legs. generation_first is refused.",
)
@upstream_flags
@retry_flags
@client_flags
@flag(
    "--shutdown-delay",
    type=click.FloatRange(min=0),
    default=SHUTDOWN_DELAY,
    help="Seconds after SIGTERM in which /health fails but requests are still taken.",
)
@flag(
    "--shutdown-timeout",
    type=SECONDS,
    default=SHUTDOWN_TIMEOUT,
    help="How long open requests may then take to finish.",
)
@flag(
    "--access-log",
    type=click.Path(dir_okay=False, readable=False, allow_dash=True, path_type=Path),
    help="Append a line of JSON for each request to this file. - is the standard output.",
)
@flag(
    "--otlp-endpoint",
    type=usable_endpoint,
    metavar="URL",
    help="Send traces to this OpenTelemetry collector.",
)
@flag(
    "--perf-metrics-max-requests",
    type=click.IntRange(0, 10_000_000),
    default=0,
    help="Keep the timings of this many TensorRT-LLM requests for /perf_metrics.",
)
@log_flags
def command(*, processes: int, schedule_style: str, **options: Any) -> None:
    """Serve OpenAI's and Anthropic's APIs from whichever workers are registered, or listed.

    It also takes the command lines of `trtllm-serve disaggregated` and of sglang-router.
    """
    if schedule_style == "generation_first":
        raise click.UsageError(f"--schedule-style: {GENERATION_FIRST}.")
    sources: ConfigSources = click.get_current_context().obj
    options["routing"] = sources.routing(options["routing"])
    options["admin_host"] = options["admin_host"] or options["host"]
    settings = ProxySettings(**options)
    _check(settings)
    for note in sources.notes:
        log.warning("%s", note)
    raise_descriptor_limit()
    try:
        if processes == 1:
            run_one(settings)
        else:
            run_many(settings, processes)
    except START_ERRORS as error:
        raise click.ClickException(str(error)) from None


def _check(settings: ProxySettings) -> None:
    if settings.tls_key and not settings.tls_cert:
        raise click.UsageError("--tls-key needs --tls-cert.")
    if not all(settings.api_keys):
        raise click.UsageError("--api-key must not be empty.")
    if (path := settings.access_log) and not path.is_fifo():  # That would wait for its reader.
        try:
            os.close(open_log(path))
        except OSError as error:
            raise click.UsageError(f"--access-log: {path}: {error.strerror}.") from None
    if settings.serve_cluster_storage and isinstance(settings.store, EtcdSettings):
        raise click.UsageError("--serve-cluster-storage cannot be combined with etcd.")
