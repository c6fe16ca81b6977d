"""What an engine says about itself: which one it is, and what it serves.

An engine's module has `recognize`, which tells whether a server runs that engine, and `describe`,
which fills in an `EngineInfo` from its routes. An engine without a module is described by its
`/v1/models` alone, and the agent's flags give the rest.
"""

from types import ModuleType

import httpx

from controlplane.capabilities import Engine
from controlplane.detection import lightllm, sglang, trtllm, vllm
from controlplane.detection.client import InfoClient
from controlplane.detection.info import DetectionError, EngineInfo, EventSource, NoAnswer
from controlplane.workers import Role

Facts = EngineInfo  # Its name in release 0.1.0.

__all__ = ["DetectionError", "EngineInfo", "EventSource", "Facts", "NoAnswer", "detect"]

# Tried in this order. An engine needs no module here: it is then named with `--engine`.
_DETECTORS: dict[Engine, ModuleType] = {
    module.ENGINE: module for module in (vllm, sglang, trtllm, lightllm)
}
_DEFAULT_ENGINE = Engine.OPENAI  # For a server that none of them recognizes.


async def detect(client: httpx.AsyncClient, url: str, engine: Engine | None = None) -> EngineInfo:
    """Ask the server at `url` about itself. Raises `NoAnswer` if asking again may help."""
    server = InfoClient(client, url)
    card = await server.model_card()
    engine = engine or await _identify(server)
    info = EngineInfo(engine, Role.AGGREGATED, model=card.id, max_model_len=card.max_model_len)
    if engine in _DETECTORS:
        info = await _DETECTORS[engine].describe(server, info)
    return info


async def _identify(server: InfoClient) -> Engine:
    for engine, module in _DETECTORS.items():
        if await module.recognize(server):
            return engine
    return _DEFAULT_ENGINE
