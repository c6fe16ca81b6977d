"""What a client makes of a stream."""

import json
import socket
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import httpx

HELLO = [{"role": "user", "content": "Hello"}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
PROMPTS = ["Hello", HELLO]  # A completion and a chat.
# No chat can carry this, so it goes to the worker's own `/v1/responses`.
NATIVE = {"input": "a", "stream": True, "tools": [{"type": "web_search"}]}


def request_for(prompt, **fields) -> tuple[str, dict]:
    """The path and the body: a chat if `prompt` is a list of messages."""
    is_chat = isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)
    path, name = ("/v1/chat/completions", "messages") if is_chat else ("/v1/completions", "prompt")
    return path, {"model": "simulated", name: prompt, "max_tokens": 12} | fields


def ask(server, prompt, **fields) -> httpx.Response:
    return server.post(*request_for(prompt, **fields))


def text_of(response: httpx.Response, index=0) -> str:
    assert response.status_code == 200, response.text
    choice = response.json()["choices"][index]
    return choice["text"] if "text" in choice else choice["message"]["content"]


@dataclass
class Stream:
    chunks: list[dict]
    done: bool
    error: dict | None
    comments: list[str]

    @classmethod
    def of(cls, response: httpx.Response) -> "Stream":
        assert response.status_code == 200, response.text
        return cls.parse(response.text)

    @classmethod
    def parse(cls, text: str) -> "Stream":
        *events, rest = text.split("\n\n")
        assert rest == "", "the stream ends in half an event"
        comments = [event for event in events if event.startswith(":")]
        events = [event for event in events if not event.startswith(":")]
        assert all(event.startswith("data: ") for event in events)
        done = events[-1] == "data: [DONE]"
        chunks = [json.loads(event[6:]) for event in events[: len(events) - done]]
        error = chunks.pop()["error"] if chunks and "error" in chunks[-1] else None
        return cls(chunks, done, error, comments)

    def choices(self, index=0) -> list[dict]:
        return [c for chunk in self.chunks for c in chunk["choices"] if c["index"] == index]

    def text(self, index=0) -> str:
        pieces = (
            c["text"] if "text" in c else c["delta"].get("content") for c in self.choices(index)
        )
        return "".join(piece or "" for piece in pieces)

    def finish_reasons(self, index=0) -> list[str]:
        return [c["finish_reason"] for c in self.choices(index) if c.get("finish_reason")]

    def usage(self) -> tuple[int, int, int]:
        (usage,) = [chunk["usage"] for chunk in self.chunks if chunk.get("usage")]
        return usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]


def stream(server, prompt, **fields) -> Stream:
    options = {"stream": True, "stream_options": {"include_usage": True}}
    return Stream.of(ask(server, prompt, **options | fields))


def dial(server) -> socket.socket:
    url = httpx.URL(server.url)
    return socket.create_connection((url.host, url.port), timeout=30)


def open_request(server, prompt, **fields) -> socket.socket:
    """Send a request as HTTP/1.0, whose answer is not framed, and leave the answer unread."""
    path, body = request_for(prompt, **fields)
    payload = json.dumps(body)
    sock = dial(server)
    sock.sendall(
        f"POST {path} HTTP/1.0\r\ncontent-length: {len(payload)}\r\n\r\n{payload}".encode()
    )
    return sock


def stall(sockets: ExitStack, server, sent: bytes):
    sock = sockets.enter_context(dial(server))
    with suppress(ConnectionError):  # It may be refused before it has all been sent.
        sock.sendall(sent)
    return sock


def upload(path: str, declared: int, sent: int) -> bytes:
    return b"POST %b HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % (path.encode(), declared) + bytes(
        sent
    )


def read_all(sock: socket.socket) -> str:
    with sock:
        return b"".join(iter(lambda: sock.recv(1 << 20), b"")).decode()


def finish_stream(sock: socket.socket) -> Stream:
    head, _, body = read_all(sock).partition("\r\n\r\n")
    assert head.startswith("HTTP/1.1 200"), head + body
    return Stream.parse(body)


def await_first_token(sock: socket.socket):
    assert sock.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
