"""`muster devengine`."""

import math
import re
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click
import msgspec
import uvloop
from click.core import ParameterSource

from controlplane.capabilities import Engine, Handoff
from devengine import DEFAULT_MODEL, host
from devengine.core.batching import StepCosts
from devengine.core.model import ModelUnavailable
from devengine.settings import Batching, GenerationConfig, Settings
from muster.flags.groups import LOGS, MAIN, GroupedCommand
from muster.flags.shared import flag, log_flags

ROLES = {
    "context": "context",
    "prefill": "context",
    "generation": "generation",
    "decode": "generation",
    "aggregated": "aggregated",
    "any": "aggregated",  # As in vLLM and TensorRT-LLM, such a worker takes either leg too.
}
HIGHEST_PORT = 65535
ANY_PORT = click.IntRange(0, HIGHEST_PORT)
POSITIVE = click.IntRange(min=1)
NOT_NEGATIVE = click.FloatRange(min=0)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
# A flag that another engine's contract would pass over in silence is refused there.
ENGINES_BY_FLAG = {
    "served_model_alias": ("vllm",),
    "lora": ("sglang", "vllm"),
    "generation_config": ("sglang", "vllm"),
    "max_total_tokens": ("sglang",),
    "admin_api_key": ("sglang",),
    "reasoning_parser": ("trtllm", "sglang", "vllm", "openai"),
    "tool_call_parser": ("trtllm", "sglang", "vllm", "openai"),
}
SIMULATED_ONLY = ("lora", "reasoning_parser", "tool_call_parser", "batching")
COSTS = tuple(field.name for field in fields(StepCosts))
PACES = ("prefill_tokens_per_second", "decode_seconds_per_token")


def _adapters(_context: click.Context, _flag: click.Parameter, given: list[str]) -> dict[str, str]:
    return {name: path or name for name, _, path in (each.partition("=") for each in given)}


def _json(shape: Any) -> Callable[[click.Context, click.Parameter, str | Path | None], Any]:
    """Reads a flag's value, or the file that it names."""

    def read(_context: click.Context, _flag: click.Parameter, given: str | Path | None) -> Any:
        text = given.read_bytes() if isinstance(given, Path) else given
        try:
            return None if text is None else msgspec.json.decode(text, type=shape)
        except ValueError as error:
            raise click.BadParameter(str(error)) from error

    return read


GROUPS = {
    MAIN: "--engine --role --port --model --simulated",
    "The server": "--release --host --workers --dp-size --api-key --admin-api-key --clock-skew",
    "The model": """
        --served-model-name --served-model-alias --lora --max-model-len --chat-template
        --default-chat-template-kwargs --generation-config --reasoning-parser --tool-call-parser""",
    "Speed and batching": """
        --prefill-tokens-per-second --decode-seconds-per-token --batching --step-seconds
        --token-seconds --kv-token-seconds --transfer-token-seconds --chunk-tokens
        --max-sequences""",
    "The KV cache and its events": """
        --block-size --cache-blocks --max-total-tokens --kv-events --kv-events-endpoint
        --kv-events-topic --kv-replay-port --kv-event-buffer""",
    "Hand-offs": "--bootstrap-port --transfer-timeout --internal-request-auth-key --pd-master-port",
    **LOGS,
}


@click.command(cls=GroupedCommand, groups=GROUPS)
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
@flag("--served-model-alias", multiple=True, help="vllm: one more name for the model. Repeatable.")
@flag(
    "--lora",
    multiple=True,
    metavar="NAME[=PATH]",
    callback=_adapters,
    help="sglang, vllm: a simulated LoRA adapter to start with. Repeatable.",
)
@flag("--chat-template", type=FILE, help="A Jinja file to use in place of the model's template.")
@flag(
    "--default-chat-template-kwargs",
    metavar="JSON",
    callback=_json(dict[str, Any]),
    help="Arguments for the chat template, which a request's own override.",
)
@flag(
    "--generation-config",
    type=FILE,
    callback=_json(GenerationConfig),
    help="sglang, vllm: a generation_config.json with the model's sampling defaults.",
)
@flag(
    "--reasoning-parser",
    type=click.Choice(["qwen3"]),
    help="Make the simulated model reason in chats, and report that apart from its text.",
)
@flag(
    "--tool-call-parser",
    type=click.Choice(["hermes", "qwen", "qwen3"]),
    help="Make the simulated model call a chat's tools. These are three names for one format.",
)
@flag("--api-key", help="Require this bearer token.")
@flag("--admin-api-key", help="sglang: the bearer token for adapters, aborts and flushes.")
@flag("--max-model-len", type=POSITIVE, help="Context length. [default: the model's]")
@flag("--max-total-tokens", type=POSITIVE, help="sglang: the KV pool, which also limits a request.")
@flag("--block-size", type=POSITIVE, default=32, help="Tokens in a KV block.")
@flag(
    "--cache-blocks",
    type=click.IntRange(min=0),
    help="Blocks in each rank's prefix cache, which with --batching is the whole KV pool."
    " [default: 4096 simulated, else 128]",
)
@flag("--dp-size", type=POSITIVE, default=1, help="Data-parallel ranks in each worker.")
@flag("--prefill-tokens-per-second", type=NOT_NEGATIVE, default=0, help="0 takes no time.")
@flag("--decode-seconds-per-token", type=NOT_NEGATIVE, default=0)
@flag("--batching", is_flag=True, help="Run requests in shared steps, and in a bounded KV pool.")
# The defaults are of the order of an 8B model on one large GPU.
@flag("--step-seconds", type=NOT_NEGATIVE, default=0.008, help="Batching: the cost of any step.")
@flag(
    "--token-seconds",
    type=NOT_NEGATIVE,
    default=4e-5,
    help="Batching: the cost of each token that a step computes.",
)
@flag(
    "--kv-token-seconds",
    type=NOT_NEGATIVE,
    default=4e-8,
    help="Batching: the cost of each token of context in a step.",
)
@flag(
    "--transfer-token-seconds",
    type=NOT_NEGATIVE,
    default=5e-6,
    help="Batching: the cost of sending one token's KV to a decode worker.",
)
@flag("--chunk-tokens", type=POSITIVE, default=2048, help="Batching: the most tokens in a step.")
@flag("--max-sequences", type=POSITIVE, default=256, help="Batching: the most requests in a step.")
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
    flags["batching"] = _take_batching(flags)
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


def _hint(name: str) -> str:
    return "--" + name.replace("_", "-")


def _take_batching(flags: dict[str, Any]) -> Batching | None:
    """Removes the flags that only a batching worker has."""
    own = {name: flags.pop(name) for name in (*COSTS, "max_sequences")}
    for name, value in own.items():
        source = click.get_current_context().get_parameter_source(name)
        if source is not ParameterSource.DEFAULT and not flags["batching"]:
            raise click.BadParameter("it needs --batching", param_hint=_hint(name))
        if not math.isfinite(value):
            raise click.BadParameter("expected a finite number", param_hint=_hint(name))
    if not flags["batching"]:
        return None
    for name in PACES:
        if flags[name]:
            reason = "with --batching, the costs of a step set the pace"
            raise click.BadParameter(reason, param_hint=_hint(name))
    if flags["cache_blocks"] == 0 or 0 < (flags["max_total_tokens"] or 0) < flags["block_size"]:
        raise click.BadParameter("it needs a KV pool of at least a block", param_hint="--batching")
    return Batching(StepCosts(*(own[name] for name in COSTS)), own["max_sequences"])


def _check(settings: Settings) -> None:
    releases = host.contract_for(settings.engine).releases
    if settings.release and settings.release not in releases:
        known = ", ".join(releases) or "none to choose from"
        raise click.BadParameter(f"{settings.engine} has {known}", param_hint="--release")
    if Engine(settings.engine).can.handoff is Handoff.NONE and settings.role != "aggregated":
        raise click.BadParameter("a plain OpenAI server is always aggregated", param_hint="--role")
    for name, engines in ENGINES_BY_FLAG.items():
        if getattr(settings, name) and settings.engine not in engines:
            raise click.BadParameter(f"it is for {' and '.join(engines)}", param_hint=_hint(name))
    for name in SIMULATED_ONLY:
        if getattr(settings, name) and settings.model:
            raise click.BadParameter("it needs --simulated", param_hint=_hint(name))
    if max(settings.port, settings.bootstrap_port) + settings.workers - 1 > HIGHEST_PORT:
        raise click.BadParameter(f"ports end at {HIGHEST_PORT}", param_hint="--workers")
    if not re.fullmatch(r"tcp://.+:\d{1,5}", settings.kv_events_endpoint):
        raise click.BadParameter("expected tcp://HOST:PORT", param_hint="--kv-events-endpoint")
