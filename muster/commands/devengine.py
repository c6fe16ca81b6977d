"""`muster devengine`."""

import re
from typing import Any

import click
import uvloop

from controlplane.capabilities import Engine, Handoff
from devengine import DEFAULT_MODEL, host
from devengine.core.model import ModelUnavailable
from devengine.settings import Settings
from muster.flags.shared import flag, log_flags

ROLES = {
    "context": "context",
    "prefill": "context",
    "generation": "generation",
    "decode": "generation",
    "aggregated": "aggregated",
}
HIGHEST_PORT = 65535
ANY_PORT = click.IntRange(0, HIGHEST_PORT)
POSITIVE = click.IntRange(min=1)
NOT_NEGATIVE = click.FloatRange(min=0)


@click.command()
@flag(
    "--engine",
    type=click.Choice(list(host.CONTRACTS)),
    default="trtllm",
    help="Whose API to speak.",
)
@flag(
    "--release",
    show_default="the newest",
    help="trtllm: early, mid or late. sglang: 0.5.4 or 1.0.1. lightllm: nixl or 1.2.",
)
@flag("--role", type=click.Choice(list(ROLES), case_sensitive=False), default="aggregated")
@flag("--host", default="127.0.0.1", help="Address to listen on.")
@flag("--port", type=click.IntRange(1, HIGHEST_PORT), default=8001, help="The first worker's port.")
@flag("--workers", type=POSITIVE, default=1, help="Workers in this process, on consecutive ports.")
@flag("--model", default=DEFAULT_MODEL, help="A small Llama: a folder, or a name on the hub.")
@flag("--simulated", is_flag=True, help="Use the simulated model, which needs no download.")
@flag("--served-model-name", help='[default: the model\'s name, or "simulated"]')
@flag("--api-key", help="Require this bearer token.")
@flag("--max-model-len", type=POSITIVE, help="Context length. [default: the model's]")
@flag("--block-size", type=POSITIVE, default=32, help="Tokens in a KV block.")
@flag(
    "--cache-blocks",
    type=click.IntRange(min=0),
    help="Blocks in each rank's prefix cache. [default: 4096 simulated, else 128]",
)
@flag("--dp-size", type=POSITIVE, default=1, help="Data-parallel ranks in each worker.")
@flag("--prefill-tokens-per-second", type=NOT_NEGATIVE, default=0, help="0 takes no time.")
@flag("--decode-seconds-per-token", type=NOT_NEGATIVE, default=0)
@flag(
    "--bootstrap-port", type=ANY_PORT, default=0, help="Port for KV transfers; 0 is any free one."
)
@flag(
    "--transfer-timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=300,  # SGLang's, whose decode worker also waits out the prefill queue.
    help="Seconds for which one side of a hand-off waits for the other.",
)
@flag("--kv-events/--no-kv-events", default=True, help="Report changes to the prefix cache.")
@flag(
    "--kv-events-endpoint",
    default="tcp://*:0",
    help="sglang, vllm: tcp://*:PORT binds on --host (0 is any free port); another host connects.",
)
@flag("--kv-events-topic", default="kv", help="vllm: the first frame of each message.")
@flag("--kv-replay-port", type=ANY_PORT, default=0, help="sglang, vllm: 0 is any free port.")
@flag(
    "--kv-event-buffer",
    type=POSITIVE,
    default=10_000,
    help="Events kept for a reader or for replay.",
)
@flag("--internal-request-auth-key", help="trtllm: require hand-offs signed with this key.")
@flag("--clock-skew", type=float, default=0, help="trtllm: seconds added to the steady clock.")
@flag(
    "--pd-master-port",
    type=click.IntRange(1, HIGHEST_PORT),
    default=1212,
    help="lightllm: the loopback port that a prefill or decode worker dials.",
)
@log_flags
def command(
    *, simulated: bool, model: str, role: str, served_model_name: str | None, **flags: Any
) -> None:
    """Run a CPU worker that speaks a real engine's API."""
    flags |= {
        "role": ROLES[role],
        "model": None if simulated else model,
        "served_model_name": served_model_name or ("simulated" if simulated else model),
    }
    settings = Settings(**flags)
    _check(settings)
    try:
        uvloop.run(host.serve(settings, host.load_model(settings.model)))
    except (ModelUnavailable, OSError) as error:
        raise click.ClickException(str(error)) from error


def _check(settings: Settings) -> None:
    releases = host.contract_for(settings.engine).releases
    if settings.release and settings.release not in releases:
        known = ", ".join(releases) or "none to choose from"
        raise click.BadParameter(f"{settings.engine} has {known}", param_hint="--release")
    if Engine(settings.engine).can.handoff is Handoff.NONE and settings.role != "aggregated":
        raise click.BadParameter("a plain OpenAI server is always aggregated", param_hint="--role")
    if max(settings.port, settings.bootstrap_port) + settings.workers - 1 > HIGHEST_PORT:
        raise click.BadParameter(f"ports end at {HIGHEST_PORT}", param_hint="--workers")
    if not re.fullmatch(r"tcp://.+:\d{1,5}", settings.kv_events_endpoint):
        raise click.BadParameter("expected tcp://HOST:PORT", param_hint="--kv-events-endpoint")
