"""Reads a completion or a chat's answer, whole or streamed."""

from dataclasses import dataclass
from typing import Any

import httpx
import msgspec

from proxy.engines.transcript import Usage
from proxy.protocol.sse import DONE, EventScanner, data_of

MAX_ANSWER_BYTES = 1 << 20  # We ask for a few tokens, though a worker may repeat the prompt's ids.
MAX_MESSAGE_CHARACTERS = 400  # Enough for an engine's reason, without all of a quoted request.


class Failure(Exception):
    """A request that got no whole answer. The message is the proxy's, and may quote the worker."""

    def __init__(self, message: str, status: int = 502, code: str | None = None) -> None:
        super().__init__(message[:MAX_MESSAGE_CHARACTERS].rstrip(". ") + ".")
        self.status = status
        self.code = code

    @property
    def is_refusal(self) -> bool:
        """The worker is well, and does not take this request."""
        return self.status in (400, 404, 413, 422)


@dataclass
class Answer:
    text: str = ""
    is_parsed: bool = False  # The engine has taken reasoning or tool calls out of the text.
    prompt_tokens: int | None = None  # This and the next are the engine's figures.
    cached_tokens: int | None = None
    counted_tokens: int = 0  # This and the next are the proxy's.
    predicted_hit: int = 0


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None


class _Choice(msgspec.Struct):
    text: str | None = None
    message: _Message | None = None
    delta: _Message | None = None


class _Error(msgspec.Struct):
    message: str
    code: Any = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    usage: Usage | None = None
    error: _Error | None = None


async def read_answer(response: httpx.Response) -> Answer:
    """Raises `Failure`."""
    body = bytearray()
    try:
        async for piece in response.aiter_bytes():
            body += piece
            if len(body) > MAX_ANSWER_BYTES:
                raise Failure("The answer is far longer than was asked for.")
    except httpx.TransportError:
        raise Failure("The answer broke off.") from None
    chunks = [bytes(body)]
    if response.headers.get("content-type", "").startswith("text/event-stream"):
        chunks = [data_of(event) for event in EventScanner().feed(chunks[0])]
    answer = Answer()
    for data in chunks:
        if data and data != DONE:
            _add(answer, data, response.status_code)
    return answer


def _add(answer: Answer, data: bytes, status: int) -> None:
    try:
        chunk = msgspec.json.decode(data, type=_Chunk)
    except (ValueError, RecursionError) as error:
        raise Failure(f"The answer does not have OpenAI's shape: {error}") from None
    if chunk.error is not None:
        raise Failure(chunk.error.message, status, str(chunk.error.code))
    for choice in chunk.choices:
        message = choice.message or choice.delta or _Message(choice.text)
        answer.text += message.content or ""
        answer.is_parsed |= any((message.reasoning, message.reasoning_content, message.tool_calls))
    if usage := chunk.usage:
        answer.prompt_tokens = usage.prompt_tokens
        answer.cached_tokens = usage.cached_tokens
