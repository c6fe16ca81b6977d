"""Starting a local cluster, saying how to use it, and watching it until Ctrl-C."""

import asyncio
import json
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
import httpx

from controlplane.capabilities import Engine
from controlplane.net.serving import control_client, http_url
from controlplane.tasks import alongside
from muster.flags import default_store
from muster.up import autoscaling
from muster.up.children import Child, Children
from muster.up.plan import HOST, Plan, ProcessSpec, ServedModel

START_TIMEOUT = 300.0  # Several workers may be reading a model from a slow disk at once.
POLL_INTERVAL = 0.1


@dataclass(frozen=True)
class ClusterSpec:
    workers: dict[str, int]
    proxies: int
    port: int
    dashboard_port: int  # 0 for any free one.
    engine: Engine
    model: ServedModel
    proxy_flags: tuple[str, ...]
    autoscale: bool = False


async def run(cluster_spec: ClusterSpec) -> None:
    """Until a signal asks to stop. A second signal cuts the orderly stop short."""
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with (
        suppress(asyncio.CancelledError),
        tempfile.TemporaryDirectory(prefix=default_store.FOLDER_PREFIX) as name,
    ):
        folder = Path(name)
        plan = Plan(folder)
        with default_store.announcing(plan.store_flags, folder):
            async with Children(folder) as children:
                proxies = await _start(cluster_spec, plan, folder, children)
                scaling = (
                    [_autoscale(cluster_spec, plan, children)] if cluster_spec.autoscale else []
                )
                async with alongside(*scaling):
                    await _report_exits(children, proxies)


async def _autoscale(cluster_spec: ClusterSpec, plan: Plan, children: Children) -> None:
    processes = partial(plan.worker, engine=cluster_spec.engine, model=cluster_spec.model)
    driver = autoscaling.LocalDriver(children, processes, cluster_spec.workers)
    model = cluster_spec.model.name
    await autoscaling.autoscale(driver, plan.store_flags, model, cluster_spec.workers)


async def _start(
    cluster_spec: ClusterSpec, plan: Plan, folder: Path, children: Children
) -> list[Child]:
    if plan.store.name != "etcd":
        click.echo("etcd is not installed, so the registry is kept by `muster store`.")
    monitor = plan.monitor(cluster_spec.dashboard_port)
    workers = [
        spec
        for role, count in cluster_spec.workers.items()
        for number in range(1, count + 1)
        for spec in plan.worker(f"{role}-{number}", role, cluster_spec.engine, cluster_spec.model)
    ]
    proxies = [
        plan.proxy(f"proxy-{number}", cluster_spec.port, cluster_spec.proxy_flags)
        for number in range(1, cluster_spec.proxies + 1)
    ]

    click.echo(f"Starting a {cluster_spec.engine} cluster that serves {cluster_spec.model.name}")
    await _start_together([plan.store], children)
    await _start_together([monitor, *workers], children)
    started = await _start_together(proxies, children)
    click.echo(_welcome(cluster_spec, plan, monitor, folder))
    return started


async def _start_together(specs: Iterable[ProcessSpec], children: Children) -> list[Child]:
    started = {spec: await children.start(spec.name, spec.command) for spec in specs}
    async with control_client(None) as client:
        for spec, child in started.items():
            try:
                await asyncio.wait_for(_healthy(spec, children, client), START_TIMEOUT)
            except TimeoutError:
                problem = f"{spec.name} was not ready after {START_TIMEOUT:.0f} s"
                raise click.ClickException(problem) from None
            click.echo(f"  ready  {spec.name:<20} {spec.url}  pid {child.process.pid}")
    return list(started.values())


async def _healthy(spec: ProcessSpec, children: Children, client: httpx.AsyncClient) -> None:
    while True:
        if dead := next((child for child in children.all if not child.running), None):
            raise click.ClickException(dead.exit_report())
        with suppress(httpx.TransportError):
            if (await client.get(f"{spec.url}/health")).is_success:
                return
        await asyncio.sleep(POLL_INTERVAL)


def _welcome(cluster_spec: ClusterSpec, plan: Plan, monitor: ProcessSpec, logs: Path) -> str:
    url = http_url(HOST, cluster_spec.port)
    question = {"role": "user", "content": "What is the capital of France?"}
    body = {"model": cluster_spec.model.name, "messages": [question], "max_tokens": 32}
    if cluster_spec.model.has_parsers:
        country = {"type": "object", "properties": {"country": {"type": "string"}}}
        tool = {"type": "function", "function": {"name": "look_up", "parameters": country}}
        body |= {"tools": [tool], "max_tokens": 200}
    load = autoscaling.how_to_load(url, cluster_spec.model.name) if cluster_spec.autoscale else ""
    return f"""
Muster is serving at {url}/v1. Try it:

  curl {url}/v1/chat/completions -H 'Content-Type: application/json' \\
    -d {shlex.quote(json.dumps(body))}
{load}
Dashboard  {monitor.url}/
Status     {_program()} status {shlex.join(plan.store_flags)}
Logs       {logs}

Commands need that {plan.store_flags.name} only while another cluster runs on this machine.
Press Ctrl-C to stop."""


def _program() -> str:
    """After `make up`, ours is in a virtual environment that the user has not activated."""
    beside_python = shutil.which("muster", path=Path(sys.executable).parent)
    return shlex.quote(beside_python) if beside_python and not shutil.which("muster") else "muster"


async def _report_exits(children: Children, proxies: list[Child]) -> None:
    """The others carry on when one dies: killing a worker is a fair thing to try."""
    while True:
        click.echo((await children.exits.get()).exit_report(), err=True)
        if not any(proxy.running for proxy in proxies):
            raise click.ClickException("no proxy is left")
