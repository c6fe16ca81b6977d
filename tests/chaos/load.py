"""Clients that check every answer, behind a balancer that only knows `/health`."""

import asyncio
import json
import random
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field

from devengine.simulated import WORDS, expected_text
from tests.proxy.streams import Stream, request_for

CHECK_INTERVAL = 0.5
PATIENCE = 90.0  # For one request. Nothing should come near it.
NOTICEABLE = 0.04  # Two tokens' time. Shorter gaps are not recorded.
PING = b": ping\n\n"  # It does not end a gap.


@dataclass
class Tally:
    right: int = 0
    refused: int = 0  # Not admitted, by a proxy that a flood had filled.
    wrong: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    gaps: list[tuple[float, float]] = field(default_factory=list)  # Their starts and ends.

    @property
    def total(self) -> int:
        return self.right + len(self.wrong) + len(self.failed)


class Load:
    def __init__(self, ports: list[int], seed: int):
        self.tally = Tally()
        self._ports = ports
        self._ready = set(ports)
        self._dice = random.Random(seed)
        self._topics = [self._words(96) for _ in range(8)]  # Shared prefixes, for the caches.

    async def run(self, users: int, until):
        """No request is ever sent twice."""

        async def user():
            while not until():
                await self._one_request()

        checks = [asyncio.create_task(self._check(port)) for port in self._ports]
        try:
            await asyncio.gather(*(user() for _ in range(users)))
        finally:
            for check in checks:
                check.cancel()

    async def _check(self, port: int):
        while True:
            status = b""
            with suppress(OSError):
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
                with closing(writer):
                    writer.write(b"GET /health HTTP/1.0\r\n\r\n")
                    status = (await reader.read())[9:12]
            (self._ready.add if status == b"200" else self._ready.discard)(port)
            await asyncio.sleep(CHECK_INTERVAL)

    async def _one_request(self):
        prompt, fields = self._invent()
        expected = expected_text(prompt, fields["max_tokens"], stop=fields.get("stop", ()))
        try:
            async with asyncio.timeout(PATIENCE):
                answer = await self._send(*request_for(prompt, **fields))
            if answer.startswith("HTTP/1.1 429") and '"overloaded"' in answer:
                self.tally.refused += 1
                await asyncio.sleep(CHECK_INTERVAL)
                return
            texts = _texts(answer, fields)
        except (OSError, AssertionError, IndexError) as error:
            self.tally.failed.append(f"{time.strftime('%X')} {fields}: {error!r}")
            await asyncio.sleep(CHECK_INTERVAL)
            return
        if texts == [expected] * fields["n"]:
            self.tally.right += 1
        else:
            self.tally.wrong.append(f"{prompt!r} {fields}: {texts!r} is not {expected!r}")

    def _invent(self):
        dice = self._dice
        text = dice.choice(self._topics) + self._words(dice.randrange(1, 40))
        text += dice.choice(["", "", " emoji"])
        prompt = dice.choice([text, [{"role": "user", "content": text}]])
        fields = {
            "max_tokens": dice.randrange(1, 40),
            "stream": dice.random() < 0.8,
            "n": dice.choice([1] * 19 + [2]),
        }
        if dice.random() < 0.2 and (words := expected_text(prompt, 30).split()[-3:]):
            fields["stop"] = [" ".join(words)]
        return prompt, fields

    async def _send(self, path: str, body: dict) -> str:
        payload = json.dumps(body)
        port = self._dice.choice(sorted(self._ready))
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with closing(writer):
            head = f"POST {path} HTTP/1.0\r\ncontent-length: {len(payload)}\r\n\r\n"
            writer.write((head + payload).encode())
            answer, heard = await reader.read(1 << 16), time.monotonic()
            while piece := await reader.read(1 << 16):
                answer += piece
                if piece.replace(PING, b""):
                    if (now := time.monotonic()) - heard > NOTICEABLE:
                        self.tally.gaps.append((heard, now))
                    heard = now
        return answer.decode()

    def _words(self, count: int) -> str:
        return "".join(f" {word}" for word in self._dice.choices(WORDS, k=count))


def _texts(answer: str, fields: dict) -> list[str]:
    head, _, body = answer.partition("\r\n\r\n")
    assert head.startswith("HTTP/1.1 200"), answer
    if fields["stream"]:
        stream = Stream.parse(body)
        assert stream.done, stream.error
        return [stream.text(index) for index in range(fields["n"])]
    choices = json.loads(body)["choices"]
    return [c["text"] if "text" in c else c["message"]["content"] for c in choices]
