"""Sends an operator's prompt through a proxy, as any client would, and notes who served it."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any

import httpx
import msgspec

from controlplane.net.serving import control_client

TRIAL_TOKENS = 64  # Enough to see that the answer makes sense.
TRIAL_SECONDS = 120.0  # Room for a model that runs on a CPU.


class TrialError(Exception):
    """The message says what went wrong, for an operator."""


class Trial(msgspec.Struct, frozen=True, kw_only=True):
    prompt: str
    model: str = ""
    chat: bool = True
    api_key: Annotated[str, msgspec.Meta(pattern=r"\A[ -~]*\Z")] = ""  # It goes into a header.


class Outcome(msgspec.Struct, kw_only=True):
    proxy: str
    route: dict[str, str]  # The `x-muster-route` header.
    text: str = ""
    ttft_seconds: float | None = None
    seconds: float = 0.0


async def run_trial(trial: Trial, proxy_url: str) -> Outcome:
    body: dict[str, object] = {"model": trial.model, "max_tokens": TRIAL_TOKENS, "stream": True}
    if trial.chat:
        path, body["messages"] = "/v1/chat/completions", [{"role": "user", "content": trial.prompt}]
    else:
        path, body["prompt"] = "/v1/completions", trial.prompt
    started = time.monotonic()
    try:
        async with (
            asyncio.timeout(TRIAL_SECONDS),
            control_client(trial.api_key.strip()) as client,
            client.stream("POST", proxy_url + path, json=body, timeout=None) as reply,
        ):
            return await _read(reply, started)
    except TimeoutError:
        raise TrialError(f"There was no whole answer within {TRIAL_SECONDS:g} s.") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise TrialError(f"The monitor cannot reach the proxy at {proxy_url}: {error!r}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise TrialError(f"The answer from {proxy_url} does not have OpenAI's shape.") from None


async def _read(reply: httpx.Response, started: float) -> Outcome:
    if not reply.is_success:
        raise TrialError(msgspec.json.decode(await reply.aread())["error"]["message"])
    route = dict(part.split("=", 1) for part in reply.headers["x-muster-route"].split("; "))
    outcome = Outcome(proxy=reply.headers["x-muster-replica"], route=route)
    async for line in _lines(reply):
        if line.startswith(b"data: {") and (text := _text(msgspec.json.decode(line[6:]))):
            outcome.ttft_seconds = outcome.ttft_seconds or time.monotonic() - started
            outcome.text += text
    outcome.seconds = time.monotonic() - started
    return outcome


async def _lines(reply: httpx.Response) -> AsyncIterator[bytes]:
    """httpx's own would also split at the Unicode separators that a model may write."""
    rest = b""
    async for data in reply.aiter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            yield line


def _text(event: dict[str, Any]) -> str:
    if "error" in event:
        raise TrialError(event["error"]["message"])
    for choice in event["choices"]:
        delta = choice.get("delta", {})
        return choice.get("text") or delta.get("content") or delta.get("reasoning_content") or ""
    return ""
