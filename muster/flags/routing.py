"""The flags that choose and tune routing."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import wraps
from typing import Any

import click

from muster.flags.shared import SECONDS, flag, flags
from proxy.routing.settings import PolicyName, PolicySettings, RoutingSettings, Targets

_POLICY = click.Choice([name.value for name in PolicyName])
_POSITIVE = click.IntRange(min=1)
_DEFAULTS = RoutingSettings()
_RULE = PolicySettings()
_RULE_ARGUMENTS = [field.name for field in fields(PolicySettings) if field.name != "name"]

_flags = flags(
    flag(
        "--ttft-target",
        type=SECONDS,
        help="The longest that a request should wait for its first token. One that would wait "
        "longer gets a 429.",
    ),
    flag(
        "--itl-target",
        type=SECONDS,
        help="The longest that an answer's tokens should be apart, on average. No worker is given "
        "more than it can decode that fast.",
    ),
    flag("--router", type=_POLICY, default=_RULE.name.value, help="The policy for every role."),
    flag("--context-router", type=_POLICY, help="The policy for prefill workers, if another."),
    flag("--generation-router", type=_POLICY, help="The policy for decode workers, if another."),
    flag(
        "--tokenizer",
        metavar="NAME_OR_PATH",
        show_default="what each worker's record names, or its model",
        help="A folder or a hub name, for matching prompts to caches and for resuming streams.",
    ),
    flag(
        "--strict-model-names",
        is_flag=True,
        help="Answer 404 to a name that was never served, even in a cluster with one model.",
    ),
    flag(
        "--max-queue",
        type=click.IntRange(min=0),
        default=_DEFAULTS.max_queue,
        help="predictive: requests that may await prefill in one replica. More get a 429.",
    ),
    flag(
        "--max-local-prefill-length",
        type=click.IntRange(min=0),
        default=_DEFAULTS.max_local_prefill_length,
        help="Skip the prefill worker when decode lacks at most this many tokens. 0: never.",
    ),
    flag(
        "--shared-load/--no-shared-load",
        default=_DEFAULTS.shared_load,
        help="Count what other replicas have booked, routed and queued.",
    ),
    flag(
        "--tokens-per-block",
        type=_POSITIVE,
        default=_RULE.tokens_per_block,
        help="The block size of workers that send no KV events.",
    ),
    flag(
        "--use-tokens",
        is_flag=True,
        help="load_balancing, power_of_two: measure load in tokens and not in requests.",
    ),
    flag(
        "--max-batch-size",
        type=_POSITIVE,
        default=_RULE.max_batch_size,
        help="kv_cache_aware: the active requests that outweigh a full match.",
    ),
    flag(
        "--load-weight",
        type=click.FloatRange(min=0),
        help="kv_cache_aware: score by matched blocks, less this for each active request.",
    ),
    flag(
        "--load-cap",
        type=click.FloatRange(min=0, min_open=True),
        help="kv_cache_aware: pass over workers whose batch is this full, from 0 to 1.",
    ),
    flag(
        "--track-routed-blocks/--no-track-routed-blocks",
        default=_RULE.track_routed_blocks,
        help="Count on a routed prompt being cached before, or without, a KV event that says so.",
    ),
    flag(
        "--cache-threshold",
        type=click.FloatRange(0, 1),
        default=_RULE.cache_threshold,
        help="cache_aware: the share of a prompt that counts as a match.",
    ),
    flag(
        "--balance-abs-threshold",
        type=click.IntRange(min=0),
        default=_RULE.balance_abs_threshold,
        help="cache_aware: ignore caches once loads differ by more requests than this...",
    ),
    flag(
        "--balance-rel-threshold",
        type=click.FloatRange(min=1),
        default=_RULE.balance_rel_threshold,
        help="...and by more than this factor.",
    ),
)


def routing_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Hands the command `routing: RoutingSettings`."""

    @_flags
    @wraps(command)
    def with_routing(*arguments: Any, **options: Any) -> Any:
        rule = {name: options.pop(name) for name in _RULE_ARGUMENTS}
        everyone = PolicySettings(PolicyName(options.pop("router")), **rule)

        def policy(name: str | None) -> PolicySettings:
            return replace(everyone, name=PolicyName(name)) if name else everyone

        routing = RoutingSettings(
            context=policy(options.pop("context_router")),
            generation=policy(options.pop("generation_router")),
            aggregated=everyone,
            tokenizer=options.pop("tokenizer"),
            max_queue=options.pop("max_queue"),
            max_local_prefill_length=options.pop("max_local_prefill_length"),
            shared_load=options.pop("shared_load"),
            strict_model_names=options.pop("strict_model_names"),
            targets=Targets(options.pop("ttft_target"), options.pop("itl_target")),
        )
        return command(*arguments, routing=routing, **options)

    return with_routing
