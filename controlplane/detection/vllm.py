"""What vLLM says about itself, partly through its metrics."""

import re

import msgspec

from controlplane.capabilities import Engine
from controlplane.detection.client import InfoClient
from controlplane.detection.info import EngineInfo, EventSource

ENGINE = Engine.VLLM

_CACHE_CONFIG = re.compile(r"^vllm:cache_config_info\{(.*)\}", re.MULTILINE)  # One for each rank.
_NUMERIC_LABEL = re.compile(r'(\w+)="(\d+)"')
_CONNECTOR_METRIC = "vllm:nixl_"


class _Publisher(msgspec.Struct):
    endpoint: str
    replay_endpoint: str | None = None
    enable_kv_cache_events: bool = True


async def recognize(server: InfoClient) -> bool:
    return (await server.model_card()).owned_by == "vllm"


async def describe(server: InfoClient, info: EngineInfo) -> EngineInfo:
    version = await server.version()
    metrics = (await server.body("/metrics")).decode(errors="replace")
    caches = _CACHE_CONFIG.findall(metrics)
    publishers = await server.json("/kv_event_sources", dict[int, _Publisher]) or {}
    return msgspec.structs.replace(
        info,
        role=None if _CONNECTOR_METRIC in metrics else info.role,
        version=version,
        pairing=version,  # The connector's handshake compares versions.
        dp_ranks=max(1, len(caches), len(publishers)),
        tokenizer=(await server.model_card()).root,
        cache_tokens=_cache_tokens(caches[0]) if caches else None,
        event_sources=tuple(
            EventSource(rank, publisher.endpoint, publisher.replay_endpoint)
            for rank, publisher in publishers.items()
            if publisher.enable_kv_cache_events
        ),
    )


def _cache_tokens(labels: str) -> int | None:
    config = {name: int(value) for name, value in _NUMERIC_LABEL.findall(labels)}
    by_blocks = config.get("num_gpu_blocks", 0) * config.get("block_size", 0)
    return config.get("kv_cache_size_tokens") or by_blocks or None
