"""Sends an operator's prompt through a proxy, as any client would, and notes who served it."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any

import httpx
import msgspec

from controlplane.net.serving import control_client

MAX_TOKENS = 64  # Enough to see that the answer makes sense.
PROMPT_TIMEOUT = 120.0  # Room for a model that runs on a CPU.


class PromptError(Exception):
    """The message says what went wrong, for an operator."""


class PromptRequest(msgspec.Struct, frozen=True, kw_only=True):
    prompt: str
    model: str = ""
    chat: bool = True
    api_key: Annotated[str, msgspec.Meta(pattern=r"\A[ -~]*\Z")] = ""  # It goes into a header.


class PromptResult(msgspec.Struct, kw_only=True):
    proxy: str
    route: dict[str, str]  # The `x-muster-route` header.
    text: str = ""
    ttft_seconds: float | None = None
    seconds: float = 0.0


async def send_prompt(request: PromptRequest, proxy_url: str) -> PromptResult:
    body: dict[str, object] = {"model": request.model, "max_tokens": MAX_TOKENS, "stream": True}
    if request.chat:
        path = "/v1/chat/completions"
        body["messages"] = [{"role": "user", "content": request.prompt}]
    else:
        path, body["prompt"] = "/v1/completions", request.prompt
    started = time.monotonic()
    try:
        async with (
            asyncio.timeout(PROMPT_TIMEOUT),
            control_client(request.api_key.strip()) as client,
            client.stream("POST", proxy_url + path, json=body, timeout=None) as reply,
        ):
            return await _read(reply, started)
    except TimeoutError:
        raise PromptError(f"There was no whole answer within {PROMPT_TIMEOUT:g} s.") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise PromptError(f"The monitor cannot reach the proxy at {proxy_url}: {error!r}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise PromptError(f"The answer from {proxy_url} does not have OpenAI's shape.") from None


async def _read(reply: httpx.Response, started: float) -> PromptResult:
    if not reply.is_success:
        raise PromptError(msgspec.json.decode(await reply.aread())["error"]["message"])
    route = dict(part.split("=", 1) for part in reply.headers["x-muster-route"].split("; "))
    result = PromptResult(proxy=reply.headers["x-muster-replica"], route=route)
    async for line in _lines(reply):
        if line.startswith(b"data: {") and (text := _text(msgspec.json.decode(line[6:]))):
            result.ttft_seconds = result.ttft_seconds or time.monotonic() - started
            result.text += text
    result.seconds = time.monotonic() - started
    return result


async def _lines(reply: httpx.Response) -> AsyncIterator[bytes]:
    """httpx's own would also split at the Unicode separators that a model may write."""
    rest = b""
    async for data in reply.aiter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            yield line


def _text(event: dict[str, Any]) -> str:
    if "error" in event:
        raise PromptError(event["error"]["message"])
    for choice in event["choices"]:
        delta = choice.get("delta", {})
        return choice.get("text") or delta.get("content") or delta.get("reasoning_content") or ""
    return ""
