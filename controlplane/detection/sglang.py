"""What SGLang says about itself."""

import msgspec

from controlplane.capabilities import Engine
from controlplane.detection.client import InfoClient
from controlplane.detection.info import DetectionError, EngineInfo, EventSource, sources_by_rank
from controlplane.net.urls import authority
from controlplane.workers import Role

ENGINE = Engine.SGLANG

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


class _ModelInfo(msgspec.Struct):
    disaggregation_mode: str


async def recognize(server: InfoClient) -> bool:
    card = await server.model_card()
    return card.owned_by == "sglang" or await _server_info(server) is not None


async def describe(server: InfoClient, info: EngineInfo) -> EngineInfo:
    reported = await _server_info(server)
    if reported is None:
        raise DetectionError(f"{server.url} gives no SGLang server info: check --url and --engine")
    # After /pd_role_switch, the model info has the current role.
    mode = (await server.json("/model_info", _ModelInfo) or reported).disaggregation_mode
    role = _ROLES.get(mode or "null")
    ranks = (reported.dp_size or 1) * (reported.attn_dp_size or 1)
    return msgspec.structs.replace(
        info,
        role=role,
        model=reported.served_model_name or info.model or reported.model_path or "",
        version=reported.version or "",
        pairing=_pairing(reported),
        bootstrap_port=reported.disaggregation_bootstrap_port if role is Role.PREFILL else None,
        dp_ranks=ranks,
        tokenizer=reported.tokenizer_path or reported.model_path,
        max_model_len=info.max_model_len or reported.context_length,
        cache_tokens=reported.max_total_num_tokens,
        event_sources=_event_sources(reported, ranks),
    )


async def _server_info(server: InfoClient) -> _ServerInfo | None:
    reported = await server.json("/server_info", _ServerInfo)
    return reported or await server.json("/get_server_info", _ServerInfo)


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
