"""`muster agent`."""

import re
from typing import Any

import click
import msgspec
import uvloop

from controlplane.capabilities import Engine
from controlplane.detection import DetectionError, launch, trial_for
from controlplane.net.serving import ListenError
from controlplane.net.urls import base_url
from controlplane.registry.drain import DRAIN_TIMEOUT
from controlplane.registry.records import MAX_DP_RANKS
from controlplane.store import StoreSettings
from controlplane.workers import ANY_ROLE, Role
from muster.flags.bridge import bridge_flags, take_bridge_settings
from muster.flags.groups import ETCD_ACCESS, LOGS, MAIN, GroupedCommand
from muster.flags.shared import (
    drain_flag,
    flag,
    flags,
    listen_flags,
    log_flags,
    secret_flag,
    store_flags,
    worker_key_flag,
)
from worker_agent.service import run_agent
from worker_agent.settings import AgentSettings
from worker_agent.supervisor import CannotStart

MAX_LABEL_LENGTH = 256  # Every replica holds every record.
_POSITIVE = click.IntRange(1, 2**53)


def role(name: str) -> Role | str:
    if name.strip().lower() == ANY_ROLE:
        return ANY_ROLE
    try:
        return Role.parse(name)
    except ValueError:
        known = "context (prefill), generation (decode), aggregated or any"
        raise ValueError(f"{name!r} is not {known}") from None


def label(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals and text.isprintable() and len(text) <= MAX_LABEL_LENGTH):
        raise ValueError(f"{text!r:.60} is not NAME=VALUE in at most {MAX_LABEL_LENGTH} characters")
    return name, value


def endpoint(text: str) -> str:
    if not re.fullmatch(r"tcp://\S+:[1-9]\d{0,4}|ipc://\S+", text):
        raise ValueError(f"{text!r} is not tcp://HOST:PORT or ipc://PATH")
    return text


def template(given: str) -> str:
    if text := launch.chat_template(given):
        return text
    raise ValueError(f"{given!r:.80} is neither a Jinja template nor a readable file with one")


def json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{text!r:.60} is not a JSON object: {error}") from None


_OVERRIDES = {
    "model": flag("--model", help="The name that clients ask for."),
    "tokenizer": flag("--tokenizer", metavar="NAME_OR_PATH", help="As proxies can load it."),
    "max_model_len": flag("--max-model-len", type=_POSITIVE, help="The context length."),
    "cache_tokens": flag("--cache-tokens", type=_POSITIVE, help="Each rank's KV capacity."),
    "dp_ranks": flag("--dp-ranks", type=click.IntRange(1, MAX_DP_RANKS), help="How many ranks."),
    "bootstrap_port": flag(
        "--bootstrap-port",
        type=click.IntRange(1, 65535),
        help="A prefill worker's, with SGLang or with vLLM's Mooncake connector.",
    ),
    "pairing": flag(
        "--pairing", help="Workers pair where this is equal, whatever their version and weights."
    ),
    "chat_template": flag(
        "--chat-template",
        type=template,
        metavar="FILE_OR_TEXT",
        help="The Jinja template that the engine was started with.",
    ),
    "template_defaults": flag(
        "--default-chat-template-kwargs",
        "template_defaults",
        type=json_object,
        metavar="JSON",
        help="The template's default arguments that the engine was started with.",
    ),
}

GROUPS = {
    MAIN: "--url --role --etcd --host --cluster-secret",
    "Reaching the engine and the cluster": """
        --advertise-url --worker-api-key --store --port --advertise-host --drain-timeout
        --drain-within""",
    "Describing the engine": """
        --engine --model --tokenizer --max-model-len --cache-tokens --dp-ranks --kv-connector
        --bootstrap-port --pairing --chat-template --default-chat-template-kwargs --label""",
    "KV events": "--kv-events --kv-events-endpoint --kv-replay-endpoint",
    "The bridge to LightLLM": "--bridge-port --bridge-http-port --bridge-protocol --bridge-timeout",
    **ETCD_ACCESS,
    **LOGS,
}


@click.command(
    cls=GroupedCommand, groups=GROUPS, context_settings={"allow_interspersed_args": False}
)
@store_flags
@listen_flags()
@secret_flag
@flag("--url", type=base_url, metavar="URL", required=True, help="The engine, as seen from here.")
@flag(
    "--advertise-url",
    type=base_url,
    metavar="URL",
    show_default="--url",
    help="The engine, as proxies reach it.",
)
@worker_key_flag
@flag("--engine", type=click.Choice(Engine, case_sensitive=False), show_default="detected")
@flag(
    "--role",
    type=role,
    show_default="detected",
    help="prefill (context), decode (generation), aggregated, or any of them as each request "
    "needs.",
)
@flag(
    "--kv-connector",
    metavar="NAME",
    show_default="detected",
    help="vLLM's connector for hand-offs, such as MooncakeConnector.",
)
@flags(*_OVERRIDES.values())
@flag("--label", "labels", type=label, metavar="NAME=VALUE", multiple=True, help="Repeatable.")
@flag("--kv-events/--no-kv-events", default=True, help="Read KV events into the cache feed.")
@flag(
    "--kv-events-endpoint",
    type=endpoint,
    show_default="detected",
    help="SGLang's or vLLM's `endpoint`, as in its own --kv-events-config.",
)
@flag("--kv-replay-endpoint", type=endpoint, help="The `replay_endpoint` that goes with it.")
@drain_flag(
    "--drain-timeout", default=DRAIN_TIMEOUT, help="How long SIGTERM waits for requests to finish."
)
@drain_flag(
    "--drain-within",
    show_default="--drain-timeout",
    help="After SIGTERM, requests that would not finish in this time move to other workers.",
)
@bridge_flags
@log_flags
@click.argument("command", nargs=-1, metavar="[-- ENGINE COMMAND]")
def command(store: StoreSettings, labels: list[tuple[str, str]], **options: Any) -> None:
    """Keep one engine registered and its cache known. After `--`, also run the engine.

    What the engine says about itself is detected, and flags override it.
    """
    if options["kv_replay_endpoint"] and not options["kv_events_endpoint"]:
        raise click.UsageError("--kv-replay-endpoint needs --kv-events-endpoint.")
    if (options["drain_within"] or 0) > options["drain_timeout"]:
        raise click.UsageError(
            "--drain-within is beyond --drain-timeout, at which the agent exits."
        )
    overrides = {name: value for name in _OVERRIDES if (value := options.pop(name)) is not None}
    bridge = take_bridge_settings(options)
    if options["role"] == ANY_ROLE:
        options |= {"role": None, "any_role": True}
    settings = AgentSettings(**options, bridge=bridge, overrides=overrides, labels=dict(labels))
    try:
        if settings.any_role and settings.engine:
            trial_for(settings.engine)  # So that it is refused before it has loaded for minutes.
        uvloop.run(run_agent(settings, store))
    except (CannotStart, DetectionError, ListenError) as error:
        raise click.ClickException(str(error)) from None
