"""The flags of `muster proxy` that say where its workers are, other than in a store."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import click

from controlplane.capabilities import Engine
from controlplane.health.rules import Timing
from controlplane.net.urls import base_url
from controlplane.workers import Role
from muster.config.sources import ConfigSources
from muster.flags.shared import FILE, SECONDS, flag, flags, probe_flags, remote_workers_flag
from proxy.app.static import StaticList, StaticWorker

START_TIMEOUT = 180.0  # TensorRT-LLM's.

_PORT = click.IntRange(1, 65535)


def _listed(role: Role) -> Callable[[str], StaticWorker]:
    def worker(text: str) -> StaticWorker:
        url, _, port = text.partition(",")
        if not port or port.lower() == "none":
            return StaticWorker(base_url(url), role)
        if role is not Role.PREFILL or not port.isdecimal():
            raise ValueError("expected one URL; only --prefill takes a bootstrap port after it")
        return StaticWorker(base_url(url), role, _PORT(port))

    return worker


_flags = flags(
    flag("-c", "--config", "--config_file", type=FILE, help="TensorRT-LLM's disaggregation file."),
    flag(
        "-m",
        "--metadata-server-config-file",
        "--metadata_server_config_file",
        type=FILE,
        help="TensorRT-LLM's metadata-server file.",
    ),
    flag(
        "--prefill",
        type=_listed(Role.PREFILL),
        metavar="URL [PORT]",
        multiple=True,
        help="A prefill worker, and its bootstrap port if that is not the one that it reports.",
    ),
    flag(
        "--decode",
        type=_listed(Role.DECODE),
        metavar="URL",
        multiple=True,
        help="A decode worker.",
    ),
    flag(
        "--worker-urls",
        type=_listed(Role.AGGREGATED),
        metavar="URL...",
        multiple=True,
        help="Workers that serve whole requests.",
    ),
    flag(
        "--engine",
        type=click.Choice([engine.value for engine in Engine], case_sensitive=False),
        show_default="detected; trtllm with -c",
        help="The engine of the listed workers.",
    ),
    flag(
        "-t",
        "--server-start-timeout",
        "--server_start_timeout",
        type=SECONDS,
        default=START_TIMEOUT,
        show_default="180 with -c, otherwise 1800",
        help="Exit if too few listed workers to serve a request are up after this long.",
    ),
    flag("--cluster-name", help="Also use the workers of this TensorRT-LLM disagg_cluster."),
    flag(
        "--serve-cluster-storage/--no-serve-cluster-storage",
        show_default="on if cluster_uri has this proxy's port",
        help="Let TensorRT-LLM workers register on the public port.",
    ),
    remote_workers_flag,
    flag(
        "--record-auth-key",
        metavar="KEY",
        help="Use only TensorRT-LLM workers whose records are signed with this key.",
    ),
    flag(
        "--monitor/--no-monitor",
        show_default="on with -c, -m or listed workers",
        help="Run a monitor inside this proxy.",
    ),
    probe_flags,
)


def discovery_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Hands the command the `ProxySettings` fields that are about finding workers."""

    @_flags
    @wraps(command)
    def with_discovery(**options: Any) -> Any:
        sources: ConfigSources = click.get_current_context().obj
        del options["config"], options["metadata_server_config_file"]  # Already read.
        typed = [*options.pop("prefill"), *options.pop("decode"), *options.pop("worker_urls")]
        engine = options.pop("engine")
        static = StaticList(
            workers=_distinct(typed or sources.workers),
            engine=Engine(engine) if engine else None,
            start_timeout=options.pop("server_start_timeout"),
            one_pool=not typed,
        )
        timing = Timing(options.pop("probe_interval"), options.pop("probe_timeout"))
        monitor = timing if options.pop("monitor") else None
        return command(static=static if static.workers else None, monitor=monitor, **options)

    return with_discovery


def _distinct(workers: Sequence[StaticWorker]) -> tuple[StaticWorker, ...]:
    by_url: dict[str, StaticWorker] = {}
    for worker in workers:
        if by_url.setdefault(worker.url, worker) != worker:
            raise click.UsageError(f"{worker.url} is listed twice, in different ways.")
    return tuple(by_url.values())
