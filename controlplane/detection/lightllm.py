"""What LightLLM says about itself over HTTP: a whole server, or the master of its own workers."""

import msgspec

from controlplane.capabilities import Engine
from controlplane.detection.client import InfoClient
from controlplane.detection.info import DetectionError, EngineInfo, Hints

ENGINE = Engine.LIGHTLLM
OWNER = "lightllm"


class _ModelName(msgspec.Struct):
    model_name: str | None


class _StartArguments(msgspec.Struct):
    run_mode: str = "normal"
    model_dir: str | None = None
    max_req_total_len: int | None = None
    max_total_token_num: int | None = None


async def recognize(server: InfoClient) -> bool:
    return await server.offers("/get_model_name", _ModelName)


async def describe(server: InfoClient, info: EngineInfo, hints: Hints) -> EngineInfo:
    await server.body("/readiness")  # A master is healthy long before it has workers.
    named = await server.json("/get_model_name", _ModelName)
    arguments = await server.json("/get_server_info", _StartArguments) or _StartArguments()
    if arguments.run_mode.endswith(("prefill", "decode")):
        raise DetectionError(
            f"{server.url} is a LightLLM {arguments.run_mode} worker, which takes no requests "
            "over HTTP: register its pd_master, or give the agent --bridge-port to be its master"
        )
    return msgspec.structs.replace(
        info,
        model=info.model or (named and named.model_name) or "",
        tokenizer=arguments.model_dir,
        max_model_len=info.max_model_len or arguments.max_req_total_len,
        cache_tokens=arguments.max_total_token_num,
    )
