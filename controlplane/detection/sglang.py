"""What SGLang says about itself."""

import logging
from typing import Any

import msgspec

from controlplane.capabilities import Engine
from controlplane.detection import sglang_templates as templates
from controlplane.detection.client import InfoClient
from controlplane.detection.info import (
    DEFAULT_REVISION,
    DetectionError,
    EngineInfo,
    EventSource,
    Hints,
    NoAnswer,
    explicit_dtype,
    known,
    sources_by_rank,
)
from controlplane.net.urls import authority
from controlplane.workers import Role

log = logging.getLogger(__name__)

ENGINE = Engine.SGLANG
OWNER = "sglang"

_ROLES = {"prefill": Role.PREFILL, "decode": Role.DECODE, "null": Role.AGGREGATED}


class _Publisher(msgspec.Struct):
    endpoint_host: str
    endpoint_port_base: int
    replay_endpoint_port_base: int | None = None


class _EventsConfig(msgspec.Struct):
    publisher: str = "null"
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None


class _ServerInfo(msgspec.Struct):
    disaggregation_mode: str | None
    disaggregation_bootstrap_port: int | None = None
    disaggregation_transfer_backend: str | None = None
    version: str | None = None
    served_model_name: str | None = None
    model_path: str | None = None
    tokenizer_path: str | None = None
    context_length: int | None = None
    dp_size: int | None = None
    attn_dp_size: int | None = None
    page_size: int | None = None
    max_total_num_tokens: int | None = None
    kv_events: _Publisher | None = None
    kv_events_config: str | None = None  # JSON inside JSON.
    nnodes: int | None = None
    # For these two, null is the default, and so it is as telling as any other value.
    revision: str | msgspec.UnsetType | None = msgspec.UNSET
    quantization: str | msgspec.UnsetType | None = msgspec.UNSET
    dtype: str | None = None
    kv_cache_dtype: str | None = None
    chat_template: str | None = None  # A file, or the name of a built-in one.
    default_chat_template_kwargs: dict[str, Any] | None = None
    reasoning_parser: str | None = None
    speculative_algorithm: str | None = None


class _ModelInfo(msgspec.Struct):
    disaggregation_mode: str | None = None
    model_path: str | None = None
    weight_version: str | None = None


async def recognize(server: InfoClient) -> bool:
    if await server.offers("/server_info", _ServerInfo):
        return True
    return await server.offers("/get_server_info", _ServerInfo)


async def describe(server: InfoClient, info: EngineInfo, hints: Hints) -> EngineInfo:
    reported = await _server_info(server)
    if reported is None:
        raise DetectionError(f"{server.url} gives no SGLang server info: check --url and --engine")
    ranks = (reported.dp_size or 1) * (reported.attn_dp_size or 1)
    info = msgspec.structs.replace(
        info,
        role=_ROLES.get(reported.disaggregation_mode or "null"),
        model=reported.served_model_name or info.model or reported.model_path or "",
        version=reported.version or "",
        pairing=_pairing(reported),
        # Its handshake compares only `--kv-cache-dtype`. Any other difference gives wrong answers.
        kv_traits=known(
            weights=_weights(reported.model_path),
            revision=_setting(reported.revision, DEFAULT_REVISION),
            quantization=_setting(reported.quantization, "none"),
            dtype=explicit_dtype(reported.dtype) or reported.dtype,
            cache_dtype=reported.kv_cache_dtype,
        ),
        dp_ranks=ranks,
        tokenizer=reported.tokenizer_path or reported.model_path,
        max_model_len=info.max_model_len or reported.context_length,
        cache_tokens=reported.max_total_num_tokens,
        event_sources=_reachable(_event_sources(reported, ranks), reported.nnodes or 1),
        chat_template=templates.text_of(reported.chat_template or ""),
        template_stops=templates.stops_of(reported.chat_template or ""),
        template_defaults=reported.default_chat_template_kwargs or {},
        reasoning_logprobs=_has_reasoning_logprobs(reported),
    )
    info = await with_current_state(server, info)
    port = reported.disaggregation_bootstrap_port if info.role is Role.PREFILL else None
    return msgspec.structs.replace(info, bootstrap_port=port)


async def with_current_state(server: InfoClient, info: EngineInfo) -> EngineInfo:
    """Server info stays as it was at the start. Model info follows role switches and weights."""
    now = await server.json("/model_info", _ModelInfo)
    now = now or await server.json("/get_model_info", _ModelInfo)
    if now is None:
        return info
    if now == _ModelInfo():
        raise NoAnswer(f"{server.url} gives empty model info")
    traits = known(weights=_weights(now.model_path), weight_version=now.weight_version)
    role = _ROLES.get(now.disaggregation_mode) if now.disaggregation_mode else info.role
    return msgspec.structs.replace(info, role=role, kv_traits=info.kv_traits | traits)


async def _server_info(server: InfoClient) -> _ServerInfo | None:
    reported = await server.json("/server_info", _ServerInfo)
    return reported or await server.json("/get_server_info", _ServerInfo)


def _setting(value: str | msgspec.UnsetType | None, default: str) -> str | None:
    return None if value is msgspec.UNSET else value or default


def _weights(path: str | None) -> str | None:
    return path and path.rstrip("/")


def _has_reasoning_logprobs(reported: _ServerInfo) -> bool:
    """Releases before 1.0 drop the logprobs of tags, and UNO refuses a request for any."""
    is_old = (reported.version or "").startswith("0.")
    refuses = (reported.speculative_algorithm or "").upper() == "UNO"
    return bool(reported.reasoning_parser) and not (is_old or refuses)


def _pairing(reported: _ServerInfo) -> str:
    """Both ends need one transfer backend and page size. Patch releases may mix in a rollout."""
    series = ".".join((reported.version or "").split(".")[:2])
    return f"{series}/{reported.disaggregation_transfer_backend or ''}/{reported.page_size or ''}"


def _event_sources(reported: _ServerInfo, ranks: int) -> tuple[EventSource, ...]:
    if publisher := reported.kv_events:
        endpoint = "tcp://" + authority(publisher.endpoint_host, publisher.endpoint_port_base)
        replay_port = publisher.replay_endpoint_port_base
        # The replay socket always binds, so it is on the engine's own host.
        return sources_by_rank(endpoint, f"tcp://*:{replay_port}" if replay_port else None, ranks)
    try:
        config = msgspec.json.decode(reported.kv_events_config or "{}", type=_EventsConfig)
    except msgspec.DecodeError:
        return ()
    if config.publisher != "zmq":
        return ()
    return sources_by_rank(config.endpoint, config.replay_endpoint, ranks)


def _reachable(sources: tuple[EventSource, ...], nodes: int) -> tuple[EventSource, ...]:
    """Each rank listens on its own node, and only the first node's address is known."""
    if nodes > 1 and len(sources) > 1:
        log.warning("SGLang's ranks are on %d nodes, so its KV events are not read", nodes)
        return ()
    return sources
