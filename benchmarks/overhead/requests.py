"""The requests that are sent, made of English prose so that a tokenizer has ordinary work."""

import random
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import msgspec

from benchmarks.overhead.workers import MODEL, answer

PROSE = " ".join(word for page in topics.values() for word in page.split() if word.isalpha())
KEY = "sk-overhead"  # Every router is sent it, as the SDKs always send one.
PASSAGE = 200  # Characters copied from one place in the prose: too few for prompts to share blocks.


@dataclass(frozen=True)
class Request:
    wire: bytes
    expected: str


class Writer:
    """Writes requests that differ from their first word on, the same ones for the same seed."""

    def __init__(self, seed: str) -> None:
        self._random = random.Random(seed)

    def text(self, size: int) -> str:
        starts = (self._random.randrange(len(PROSE) - PASSAGE) for _ in range(size // PASSAGE + 1))
        passages = (PROSE[start : start + PASSAGE] for start in starts)
        return f"{self._random.getrandbits(48)}.\n{'. '.join(passages)}"[:size]

    def completion(self, size: int, **fields: Any) -> Request:
        prompt = self.text(size)
        return _request("/v1/completions", [prompt], {"prompt": prompt} | fields)

    def chat(self, texts: list[str] | list[list[Any]]) -> Request:
        """A chat in which the user and the assistant say these texts or lists of parts in turn."""
        roles = ("user", "assistant")
        messages = [{"role": roles[turn % 2], "content": text} for turn, text in enumerate(texts)]
        return _request("/v1/chat/completions", list(map(str, texts)), {"messages": messages})


def _request(path: str, texts: list[str], fields: dict[str, Any]) -> Request:
    fields = {"max_tokens": 16} | fields
    return Request(post(path, fields), "".join(answer(texts, fields["max_tokens"])))


def post(path: str, fields: dict[str, Any]) -> bytes:
    body = msgspec.json.encode({"model": MODEL, "temperature": 0} | fields)
    head = (
        f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\n"
        f"authorization: Bearer {KEY}\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body
