"""`muster up`."""

import asyncio
import signal
from contextlib import ExitStack
from dataclasses import replace

import click
from click.core import ParameterSource

from controlplane.capabilities import Engine, Handoff
from controlplane.workers import ANY_ROLE, Role
from devengine import DEFAULT_MODEL
from devengine.download import DownloadFailed, download
from muster.flags.shared import flag
from muster.up import autoscaling, cluster, ports
from muster.up.plan import SIMULATED, SIMULATED_WITH_PARSERS, ServedModel

COUNT = click.IntRange(1, 64)  # Each is a process or two on this one machine.


@click.command()
@flag("--context", type=COUNT, default=1, help="Prefill workers.")
@flag("--generation", type=COUNT, default=1, help="Decode workers.")
@flag(
    "--any",
    "any_role",
    type=COUNT,
    help="Workers of any role. There are then no others, unless their flags are given too.",
)
@flag("--proxies", type=COUNT, default=2, help="Proxy replicas, which share the port.")
@flag("--port", type=click.IntRange(1, 65535), default=8000, help="The API's port, on loopback.")
@flag(
    "--dashboard-port",
    type=click.IntRange(0, 65535),
    show_default=f"{ports.DASHBOARD_PORT}, or any free one if that is taken",
    help="The dashboard's port, on loopback; 0 takes any free one.",
)
@flag("--model", default=DEFAULT_MODEL, help="A small Llama: a folder, or a name on the hub.")
@flag("--simulated", is_flag=True, help="Use the simulated model, which needs no download.")
@flag("--tool-calls", is_flag=True, help="Use a simulated model that reasons and calls tools.")
@flag("--batching", is_flag=True, help="Use a simulated model that is as slow as one on a GPU.")
@flag(
    "--autoscale",
    is_flag=True,
    help="Add and remove workers by demand, with a slow simulated model and latency targets.",
)
@flag(
    "--engine",
    type=click.Choice([engine.value for engine in Engine]),
    default=Engine.TRTLLM.value,
    help="Whose protocol the workers speak. With openai they are all aggregated.",
)
@click.argument("proxy_flags", nargs=-1, metavar="[-- PROXY FLAGS]")
def command(
    context: int,
    generation: int,
    any_role: int | None,
    proxies: int,
    port: int,
    dashboard_port: int | None,
    model: str,
    simulated: bool,
    tool_calls: bool,
    batching: bool,
    autoscale: bool,
    engine: str,
    proxy_flags: tuple[str, ...],
) -> None:
    """Run a whole cluster on this machine's CPU.

    Starts etcd, a monitor, proxies, and workers with their agents. Flags after -- go to the
    proxies, as in `muster up -- --router round_robin`.
    """
    claims = click.get_current_context().with_resource(ExitStack())
    ports.claim_api_port(port, claims)
    dashboard_port = ports.claim_dashboard_port(dashboard_port, claims)
    workers: dict[str, int] = {Role.PREFILL: context, Role.DECODE: generation}
    source_of = click.get_current_context().get_parameter_source
    given = {r: n for r, n in workers.items() if source_of(r) is not ParameterSource.DEFAULT}
    can_take_any_role = Engine(engine).can.handoff is Handoff.PREFILL_FIRST
    if any_role or (autoscale and can_take_any_role and not given):
        if not can_take_any_role:
            raise click.BadParameter(f"{engine} workers have fixed roles", param_hint="--any")
        workers = given | {ANY_ROLE: any_role or 1}
    elif Engine(engine).can.handoff is Handoff.NONE:
        workers = {Role.AGGREGATED: context + generation}
    if tool_calls and Engine(engine).can.need_bridge:
        raise click.BadParameter(f"the devengine's {engine} has none", param_hint="--tool-calls")
    simulated = simulated or batching or autoscale
    served = SIMULATED_WITH_PARSERS if tool_calls else SIMULATED if simulated else _fetch(model)
    served = replace(served, batches=batching)
    if autoscale:
        served = replace(served, batches=True, step_costs=autoscaling.STEP_COSTS)
        proxy_flags = (*autoscaling.TARGETS, *proxy_flags)  # The later of two flags counts.
    cluster_spec = cluster.ClusterSpec(
        workers, proxies, port, dashboard_port, Engine(engine), served, proxy_flags, autoscale
    )
    asyncio.run(cluster.run(cluster_spec))


def _fetch(name: str) -> ServedModel:
    click.echo(f"Getting {name}")
    # Nothing needs cleaning up yet, and KeyboardInterrupt would wait for the download's threads.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        return ServedModel(name, download(name))
    except DownloadFailed as error:
        click.echo(f"{error}\nUsing the simulated model instead: its answers are nonsense words.")
        return SIMULATED
