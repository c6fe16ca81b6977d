"""What TensorRT-LLM says about itself, which is little."""

from typing import Any

import msgspec

from controlplane.capabilities import Engine
from controlplane.detection import launch
from controlplane.detection.client import InfoClient
from controlplane.detection.info import EngineInfo, Hints

ENGINE = Engine.TRTLLM
OWNER = "tensorrt_llm"


class ServerInfo(msgspec.Struct):
    """Old workers have no such route, and only the newest give their block size."""

    disaggregated_params: dict[str, Any] | None
    tokens_per_block: int | None = None


async def server_info(server: InfoClient) -> ServerInfo | None:
    return await server.json("/server_info", ServerInfo)


async def recognize(server: InfoClient) -> bool:
    return await server.offers("/server_info", ServerInfo)


async def describe(server: InfoClient, info: EngineInfo, hints: Hints) -> EngineInfo:
    # Pairing stays empty, so that workers with agents pair with those that register themselves.
    reported = await server_info(server)
    role = None if reported and reported.disaggregated_params else info.role
    template = launch.chat_template(hints.command.option("chat-template", str))
    version = await server.version()
    return msgspec.structs.replace(info, role=role, version=version, chat_template=template)
