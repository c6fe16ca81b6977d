"""The flags of `muster agent` that set up the LightLLM bridge."""

from typing import Any

import click

from controlplane.workers import ANY_ROLE, Role
from muster.flags.shared import SECONDS, flag, flags
from worker_agent.lightllm.handshake import PROTOCOLS
from worker_agent.settings import MASTER_PORT, STEP_TIMEOUT, BridgeSettings

bridge_flags = flags(
    flag(
        "--bridge-port",
        type=click.IntRange(1, 65535),
        show_default=f"{MASTER_PORT} for a lightllm prefill or decode worker",
        help="Be the master of a LightLLM prefill or decode worker, on this loopback port.",
    ),
    flag(
        "--bridge-http-port",
        type=click.IntRange(0, 65535),
        default=0,
        help="Where proxies reach the bridge. 0 takes any free port.",
    ),
    flag(
        "--bridge-protocol",
        type=click.Choice(list(PROTOCOLS)),
        show_default="detected",
        help="The version of LightLLM's paged flow.",
    ),
    flag(
        "--bridge-timeout",
        type=SECONDS,
        default=STEP_TIMEOUT,
        help="How long the bridge waits for each step of a request, and for each token.",
    ),
)


def take_bridge_settings(options: dict[str, Any]) -> BridgeSettings | None:
    """Takes the bridge's flags out of the agent's. None if this agent needs no bridge."""
    port = options.pop("bridge_port")
    rest = {name: options.pop(f"bridge_{name}") for name in ("http_port", "protocol", "timeout")}
    engine, role = options["engine"], options["role"]
    if port and ((engine and not engine.can.need_bridge) or role in (Role.AGGREGATED, ANY_ROLE)):
        raise click.UsageError("--bridge-port is for LightLLM's prefill and decode workers.")
    if port or (engine and engine.can.need_bridge and role in (Role.PREFILL, Role.DECODE)):
        return BridgeSettings(master_port=port or MASTER_PORT, **rest)
    return None
