"""What TensorRT-LLM says about itself, which is little."""

import random
import re
from typing import Annotated, Any

import msgspec

from controlplane.capabilities import Engine
from controlplane.detection import launch
from controlplane.detection.client import InfoClient
from controlplane.detection.info import EngineInfo, Hints, NoAnswer, NoHandOff

ENGINE = Engine.TRTLLM
OWNER = "tensorrt_llm"

_PARAMS = "disaggregated_params"
_REQUEST_ID = "disagg_request_id"
_UNSIGNED = re.compile("authentication|signature")


class ServerInfo(msgspec.Struct):
    """Old workers have no such route, and only the newest give their block size."""

    disaggregated_params: dict[str, Any] | None
    tokens_per_block: int | None = None


class _Choice(msgspec.Struct):
    disaggregated_params: dict[str, Any] | None = None


class _Reply(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    prompt_token_ids: list[int] | None = None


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


async def try_hand_off(server: InfoClient, info: EngineInfo) -> None:
    """From the worker to itself, as its own proxy may have it do. That frees the blocks again."""
    fields = {"model": info.model, "max_tokens": 2, "ignore_eos": True}
    reply = await _prefill(server, fields)
    params = reply.choices[0].disaggregated_params or {}
    if params.get("ctx_request_id") is None:
        raise NoHandOff("it answers a prefill leg without a hand-off: is its transceiver set up?")
    fields[_PARAMS] = params | {"request_type": "generation_only"}
    if reply.prompt_token_ids:
        fields["prompt"] = reply.prompt_token_ids
    try:
        await server.leg("decode", fields, _Reply)
    except NoAnswer as failure:  # Each further trial could leave another block pinned.
        raise NoHandOff(f"its decode leg failed: {failure}") from None
    except NoHandOff as refusal:
        # Only proxies have the key that signs a hand-off. One transceiver serves both legs.
        if not _UNSIGNED.search(str(refusal)):
            raise


async def _prefill(server: InfoClient, fields: dict[str, Any]) -> _Reply:
    """Old workers refuse a request id, and new ones need it."""
    params = {"request_type": "context_only"}
    with_id = params | {_REQUEST_ID: random.randrange(2**62, 2**63 - 1)}
    try:
        return await server.leg("prefill", fields | {_PARAMS: with_id}, _Reply)
    except NoHandOff as refusal:
        if _REQUEST_ID not in str(refusal):
            raise
    return await server.leg("prefill", fields | {_PARAMS: params}, _Reply)
