"""What vLLM says about itself, partly through its metrics.

Only in development mode does it show its configuration, and only with
`--enable-tokenizer-info-endpoint` its chat template. The agent's command line fills those gaps.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from controlplane.capabilities import Engine
from controlplane.detection import launch
from controlplane.detection import vllm_connectors as connectors
from controlplane.detection.client import MODELS, InfoClient
from controlplane.detection.info import (
    DEFAULT_REVISION,
    EngineInfo,
    EventSource,
    Hints,
    NoAnswer,
    NoHandOff,
    explicit_dtype,
    known,
)
from controlplane.detection.vllm_connectors import TransferConfig
from controlplane.workers import Role

ENGINE = Engine.VLLM
OWNER = "vllm"

_EXPOSITION = re.compile(r"^(# (HELP|TYPE) |[\w:]+(\{.*\})? [-+\d])", re.MULTILINE)
_CACHE_CONFIG = re.compile(r"^vllm:cache_config_info\{(.*)\}", re.MULTILINE)  # One for each rank.
_LABEL = re.compile(r'(\w+)="([^"]*)"')


class _Publisher(msgspec.Struct):
    endpoint: str
    replay_endpoint: str | None = None
    enable_kv_cache_events: bool = True


class _ModelConfig(msgspec.Struct):
    dtype: str | None = None
    revision: str | None = None


class _Config(msgspec.Struct):
    kv_transfer_config: TransferConfig | None = None
    model_config: _ModelConfig = msgspec.field(default_factory=_ModelConfig)


class _ServerInfo(msgspec.Struct):
    vllm_config: _Config | str  # Older releases have only a text, which names no connector.
    vllm_env: dict[str, Any] = {}


class _TokenizerInfo(msgspec.Struct):
    tokenizer_class: str
    chat_template: Any = None  # Not a text if the model has several.


class _Transfer(msgspec.Struct):
    """What a decode worker cannot do without."""

    remote_block_ids: list[Any]
    remote_engine_id: str
    remote_host: str
    remote_port: int


class _PrefillReply(msgspec.Struct):
    kv_transfer_params: _Transfer


async def recognize(server: InfoClient) -> bool:
    """By its metrics, but only while it lists no model: other servers imitate those."""
    with suppress(NoAnswer):
        if (card := await server.model_card()).id:
            return card.owned_by == OWNER
    return b"\nvllm:" in b"\n" + (await server.body("/metrics") or b"")


async def describe(server: InfoClient, info: EngineInfo, hints: Hints) -> EngineInfo:
    if not info.model and "model" not in hints.overrides:
        raise NoAnswer(f"{server.url}{MODELS} is missing, although every vLLM has it")
    version, metrics = await server.version(), await _metrics(server)
    caches = [dict(_LABEL.findall(labels)) for labels in _CACHE_CONFIG.findall(metrics)]
    cache = caches[0] if caches else {}
    publishers = await server.json("/kv_event_sources", dict[int, _Publisher]) or {}
    # Both count ranks over all nodes. The header that picks one counts from this server's first.
    ranks = {_number(each, "engine") for each in caches} | publishers.keys() or {0}
    first_rank, weights = min(ranks), (await server.model_card()).root
    info = msgspec.structs.replace(
        info,
        version=version,
        # NIXL's handshake compares the version, the model's name or path, and the cache's format.
        pairing=version,
        kv_traits=known(weights=weights, cache_dtype=cache.get("cache_dtype")),
        dp_ranks=max(len(caches), len(ranks)),
        first_rank=first_rank,
        tokenizer=weights,
        cache_tokens=_cache_tokens(cache),
        event_sources=tuple(
            EventSource(rank - first_rank, publisher.endpoint, publisher.replay_endpoint)
            for rank, publisher in publishers.items()
            if publisher.enable_kv_cache_events
        ),
        chat_template=await _chat_template(server, hints),
        template_defaults=hints.command.option("default-chat-template-kwargs", dict[str, Any])
        or {},
    )
    if hints.role is Role.AGGREGATED:  # It hands nothing off, whatever its connector.
        return info
    try:
        return await _with_configuration(server, info, hints, metrics)
    except NoHandOff as failure:
        if not hints.any_role:
            raise
        return msgspec.structs.replace(info, any_role_failure=str(failure))


async def try_hand_off(server: InfoClient, info: EngineInfo) -> None:
    """Only the prefill leg, whose one block stays pinned until its lease ends.

    The decode leg would need a partner: NIXL's connector refuses to pull from its own engine.
    """
    if info.engine_ids:  # Mooncake's prefill leg shows nothing, and its bootstrap server has.
        return
    fields = {"model": info.model, "kv_transfer_params": {"do_remote_decode": True}}
    await server.leg("prefill", fields | {"ignore_eos": True}, _PrefillReply)


async def _with_configuration(
    server: InfoClient, info: EngineInfo, hints: Hints, metrics: str
) -> EngineInfo:
    """The user's word outranks the server's, and that outranks the command line."""
    transfer = hints.command.option("kv-transfer-config", TransferConfig)
    environment: Mapping[str, Any] = hints.command.environment
    model = _ModelConfig(hints.command.option("dtype", str), hints.command.option("revision", str))
    shows_defaults = hints.command.is_whole
    # It also lists the installed packages, and so always fails where there is no pip.
    reported = await server.json_if_possible("/server_info?config_format=json", _ServerInfo)
    if reported and isinstance(config := reported.vllm_config, _Config):
        transfer, model = config.kv_transfer_config or TransferConfig(), config.model_config
        environment, shows_defaults = reported.vllm_env, True
    if hints.connector:
        transfer = (transfer or TransferConfig()).called(hints.connector)
    revision = model.revision or (DEFAULT_REVISION if shows_defaults else None)
    traits = known(dtype=explicit_dtype(model.dtype), revision=revision)
    info = msgspec.structs.replace(info, kv_traits=info.kv_traits | traits)
    if transfer is None:
        return connectors.judge_by_metrics(server, info, hints, metrics)
    return await connectors.describe(server, info, hints, transfer, environment)


async def _metrics(server: InfoClient) -> str:
    body = await server.body("/metrics")
    metrics = (body or b"").decode(errors="replace")
    if body is not None and not _EXPOSITION.search(metrics):
        raise NoAnswer(f"{server.url}/metrics gives no metrics")
    return metrics


async def _chat_template(server: InfoClient, hints: Hints) -> str | None:
    if "chat_template" in hints.overrides:
        return None
    reported = await server.json_if_possible("/tokenizer_info", _TokenizerInfo)
    if reported and isinstance(reported.chat_template, str):
        return reported.chat_template
    return launch.chat_template(hints.command.option("chat-template", str))


def _cache_tokens(cache: dict[str, str]) -> int | None:
    by_blocks = _number(cache, "num_gpu_blocks") * _number(cache, "block_size")
    return _number(cache, "kv_cache_size_tokens") or by_blocks or None


def _number(labels: dict[str, str], name: str) -> int:
    return int(value) if (value := labels.get(name, "")).isdecimal() else 0
