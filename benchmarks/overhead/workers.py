"""Prefill and decode workers that do no work, cheap enough to share two cores with a router.

They take SGLang's dual dispatch and vLLM's ticket alike, and refuse a request that carries
neither. An answer is a function of the prompt, so a router that mixes up or damages requests
is caught. A chat with tools gets an agent's turn: reasoning if it asks for that, text, and a call.
"""

import asyncio
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import httptools
import msgspec
import uvloop

MODEL = "zero-work"
TOKEN_INTERVAL = 0.02  # 50 tokens a second, as a large model decodes.
THINK = "Think."  # A chat that opens so is answered with reasoning.
TOOL = "tool_0"

_JSON = b"HTTP/1.1 %s\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s"
_STREAM = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
_TICKET = {"do_remote_prefill": True, "remote_engine_id": "0", "remote_block_ids": [1]}

legs: Counter[str] = Counter()  # Requests served, by role.


class Message(msgspec.Struct):
    content: str | list[Any]


class Request(msgspec.Struct):
    prompt: str = ""
    messages: list[Message] = []
    max_tokens: int = 1
    max_completion_tokens: int | None = None  # Some routers rename a chat's `max_tokens`.
    stream: bool = False
    stream_options: dict[str, bool] = {}
    logprobs: bool = False
    tools: msgspec.Raw = msgspec.Raw()
    bootstrap_room: int | None = None
    kv_transfer_params: dict[str, Any] | None = None


def answer(texts: list[str], tokens: int) -> list[str]:
    """The tokens that follow a prompt, or a chat with these messages."""
    checksum = zlib.crc32("".join(texts).encode())
    return [f" {(checksum + position) % 100_000}" for position in range(tokens)]


def turn(texts: list[str], tokens: int) -> list[tuple[str, str]]:
    """The tokens of an agent's turn, each with its part of the message. The parts are equal."""
    parts = ["reasoning_content"] * texts[0].startswith(THINK) + ["content", "arguments"]
    pieces = [(parts[n * len(parts) // tokens], t) for n, t in enumerate(answer(texts, tokens))]
    if (opening := next((n for n, p in enumerate(pieces) if p[0] == "arguments"), 0)) > 0:
        pieces[opening], pieces[-1] = ("arguments", '{"cmd":"'), ("arguments", '"}')
    return pieces


class Worker(asyncio.Protocol):
    token_interval = TOKEN_INTERVAL

    def __init__(self, role: str) -> None:
        self._role = role
        self._parser = httptools.HttpRequestParser(self)
        self._path = b""
        self._body: list[bytes] = []

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError:
            raise
        except httptools.HttpParserError:  # Routers try HTTP/2 first, to detect gRPC workers.
            self._transport.close()

    def on_url(self, url: bytes) -> None:
        self._path += url

    def on_body(self, body: bytes) -> None:
        self._body.append(body)

    def on_message_complete(self) -> None:
        path, body = self._path.partition(b"?")[0], b"".join(self._body)
        self._path, self._body = b"", []
        if path.endswith(b"/completions"):
            self._complete(msgspec.json.decode(body, type=Request))
        elif (page := self._page(path)) is not None:
            self._reply(page)
        else:
            self._reply({"error": "no such route"}, b"404 Not Found")

    def _page(self, path: bytes) -> object:
        names = {"served_model_name": MODEL, "model_path": MODEL, "is_generation": True}
        if path.startswith(b"/health"):
            return {}
        if path.endswith((b"server_info", b"model_info")):
            return names | {"disaggregation_mode": self._role, "dp_size": 1}
        models = {"object": "list", "data": [{"id": MODEL, "owned_by": "sglang"}]}
        return {b"/v1/models": models, b"/legs": legs}.get(path)

    def _complete(self, request: Request) -> None:
        if request.bootstrap_room is None and request.kv_transfer_params is None:
            return self._reply({"error": {"message": "no hand-off"}}, b"400 Bad Request")
        legs[self._role] += 1
        texts = [str(message.content) for message in request.messages] or [request.prompt]
        wanted = request.max_completion_tokens or request.max_tokens
        count = 1 if self._role == "prefill" else wanted
        pieces = (
            turn(texts, count) if request.tools else [("content", t) for t in answer(texts, count)]
        )
        # Counting the prompt would be work. A guess would set Muster to doubt its own tokenizer.
        usage = {"prompt_tokens": 0, "completion_tokens": count, "total_tokens": count}
        if request.stream:
            events = _events(request, pieces, usage)
            return self._stream(events, count, _STREAM, asyncio.get_running_loop().time())
        reply = _whole(request, pieces) | {"usage": usage}
        if self._role == "prefill" and request.kv_transfer_params is not None:
            reply["kv_transfer_params"] = _TICKET
        return self._reply(reply)

    def _stream(self, events: Iterator[bytes], left: int, head: bytes, due: float) -> None:
        if self._transport.is_closing():
            return
        data = head + _chunk(next(events))
        if left > 1:
            due += self.token_interval
            asyncio.get_running_loop().call_at(due, self._stream, events, left - 1, b"", due)
        else:
            data += _chunk(b"data: [DONE]\n\n") + _chunk(b"")
        self._transport.write(data)

    def _reply(self, value: object, status: bytes = b"200 OK") -> None:
        body = msgspec.json.encode(value)
        self._transport.write(_JSON % (status, len(body), body))


def _whole(request: Request, pieces: list[tuple[str, str]]) -> dict[str, Any]:
    if not request.messages:
        return _answer("text_completion", {"text": "".join(t for _, t in pieces)}, "length")
    message: dict[str, Any] = {"role": "assistant"}
    for part, token in pieces:
        message[part] = message.get(part, "") + token
    if arguments := message.pop("arguments", None):
        message["tool_calls"] = [_call(arguments)]
    return _answer("chat.completion", {"message": message}, _finish_reason(pieces))


def _events(request: Request, pieces: list[tuple[str, str]], usage: object) -> Iterator[bytes]:
    """What is written for each token. The last brings the usage with it, if that is wanted."""
    kind = "chat.completion.chunk" if request.messages else "text_completion"
    for number, (part, token) in enumerate(pieces, 1):
        choice: dict[str, Any] = {"text": token}
        if request.messages:
            delta: dict[str, Any] = {"role": "assistant"} if number == 1 else {}
            if part != "arguments":
                delta[part] = token
            elif pieces[number - 2][0] != part:
                delta["tool_calls"] = [{"index": 0} | _call(token)]
            else:
                delta["tool_calls"] = [{"index": 0, "function": {"arguments": token}}]
            choice = {"delta": delta}
        if request.logprobs:
            scored = {"token": token, "bytes": [*token.encode()], "logprob": -1, "top_logprobs": []}
            choice["logprobs"] = {"content": [scored]}
        last = number == len(pieces)
        events = [_answer(kind, choice, _finish_reason(pieces) if last else None)]
        if last and request.stream_options.get("include_usage"):
            events.append(events[0] | {"choices": [], "usage": usage})
        yield b"".join(b"data: %s\n\n" % msgspec.json.encode(event) for event in events)


def _call(arguments: str) -> dict[str, Any]:
    return {"id": "call_0", "type": "function", "function": {"name": TOOL, "arguments": arguments}}


def _finish_reason(pieces: list[tuple[str, str]]) -> str:
    return "tool_calls" if pieces[-1][0] == "arguments" else "length"


def _answer(kind: str, content: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
    choice = {"index": 0, "logprobs": None, **content, "finish_reason": finish_reason}
    return {"id": "0" * 32, "object": kind, "created": 1, "model": MODEL, "choices": [choice]}


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


async def serve(workers: list[str]) -> None:
    """Serve each `ROLE:PORT` for ever."""
    loop = asyncio.get_running_loop()
    for worker in workers:
        role, port = worker.split(":")
        await loop.create_server(lambda role=role: Worker(role), "127.0.0.1", port, backlog=2048)
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1:]))
